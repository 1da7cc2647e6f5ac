"""The search among the values that a backend offers for its options, such as tile sizes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from neurun_py import timing
from neurun_py.config import Config
from neurun_py.errors import BackendError, ConfigError

logger = logging.getLogger("neurun_py")

# A challenger must win by more than the noise of measuring.
MARGIN = 0.02


def search(
    config: Config,
    backend: str,
    choices: Mapping[str, Sequence[Any]],
    runner: Callable[[Config], Callable[[], object]],
    seconds: float,
) -> Config:
    """The config with the fastest values, found one option after another. Those that it gives already stay.

    `runner` builds the model for a config. Only two builds are alive at once, since each fills a device's memory.
    """
    trials = [(key, x) for key, values in choices.items() if key not in config.options.get(backend, {}) for x in values]
    if not trials:
        return config
    best = runner(config)
    for key, value in trials:
        logger.info(f"trying {key}: {value} on {backend}")
        tried = replace(config, options={**config.options, backend: {**config.options.get(backend, {}), key: value}})
        try:
            challenger = runner(tried)
            old, new = timing.race([best, challenger], seconds / 2)
        except (BackendError, ConfigError) as error:  # such as a tile that needs more registers than there are
            logger.warning(f"{key}: {value} does not work: {error}")
            continue
        if new * (1 + MARGIN) < old:
            config, best = tried, challenger
        del challenger
    return config
