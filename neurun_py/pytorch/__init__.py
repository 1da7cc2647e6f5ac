"""The backend of `torch.compile(module, backend="neurun")`. PyTorch finds it by an entry point."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from neurun_py.config import Config
from neurun_py.errors import ConfigError
from neurun_py.pytorch.compiled import CompiledGraph


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> CompiledGraph:
    """The work waits for the first call, whose errors PyTorch neither wraps nor answers by running eagerly."""
    options = dict(options or {})
    config = Config.of(options.pop("config", None))
    if unknown := [*options, *([f"mode={mode}"] if mode else [])]:
        raise ConfigError(f'torch.compile: the backend neurun takes only options={{"config": ...}}, not {unknown[0]}')
    return CompiledGraph(graph, config)
