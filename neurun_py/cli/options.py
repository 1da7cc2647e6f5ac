"""The options that choose a model and its placement, which most commands share."""

import argparse
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from neurun_py.cli.files import located
from neurun_py.config import Config
from neurun_py.errors import ConfigError, printable
from neurun_py.ir import Graph, Shape
from neurun_py.session import Session, load

FROM_ENVIRONMENT = "env"
CONFIG_HELP = f"a YAML config, a config.cfg, or `{FROM_ENVIRONMENT}` for neurun's variables (BACKENDS and so on)"


def at_least(least: float, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    """An argparse type for a finite number."""

    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"it takes a number from {least} up, not {text}")
        return value

    return number


def _shape(text: str) -> tuple[str | None, Shape]:
    name, _, extents = text.rpartition("=")
    parts = re.split(r"\s*[x,]\s*|\s+", extents.lower().strip("()[], "))
    if not all(part.isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"it takes [NAME=]1x3x48x192, not {text!r}")
    return name or None, tuple(map(int, parts))


def declare_model(parser: argparse.ArgumentParser, placement: bool = True) -> None:
    parser.add_argument("model", type=located, metavar="MODEL", help="a model file, or an nnpackage's folder or zip")
    group = parser.add_argument_group("model")
    if placement:
        group.add_argument("-c", "--config", metavar="FILE", help=CONFIG_HELP)
        group.add_argument("-b", "--backend", metavar="NAME[,NAME]", help="the backends allowed, by preference")
    group.add_argument("-t", "--threads", type=at_least(1), metavar="N", help="threads for one run")
    group.add_argument(
        "--shape", type=_shape, action="append", default=[], metavar="[NAME=]DIMS", help="an input's, as 1x3x48x192"
    )
    group.add_argument(
        "--outputs", action="extend", nargs="+", metavar="TENSOR", help="compute these tensors, inner ones included"
    )


def config_from(file: str | None, backends: str | None = None) -> Config:
    config = Config.from_env() if file == FROM_ENVIRONMENT else Config.of(None if file is None else located(file))
    if backends is None:
        return config
    origin = "--backend" if file is None else f"{config.origin} with --backend"
    return replace(config, backends=backends.split(","), origin=origin, _settings=None)


def open_session(arguments: argparse.Namespace, config: Config | None = None) -> Session:
    config = config or config_from(arguments.config, arguments.backend)
    shapes = {}
    for name, shape in arguments.shape:
        name = name or _only_input(arguments)
        if name in shapes:
            raise ConfigError(f"--shape is given twice for {printable(name)}")
        shapes[name] = shape
    return load(arguments.model, config, threads=arguments.threads, shapes=shapes, outputs=arguments.outputs)


def _only_input(arguments: argparse.Namespace) -> str:
    from neurun_py import frontends

    model = frontends.read(arguments.model)
    names = [spec.name for spec in (model.select(arguments.outputs) if arguments.outputs else model).inputs]
    if len(names) != 1:
        raise ConfigError(f"--shape needs NAME=, since {model.origin} has the inputs {printable(', '.join(names))}")
    return names[0]


def declare_tolerance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=at_least(0, float),
        default=1e-4,
        metavar="T",
        help="how far floats may differ, as a share of max(1, the largest value) (default: %(default)s)",
    )


def files_read(arguments: argparse.Namespace) -> list[Path]:
    """Those that no output may overwrite."""
    return [arguments.model, *([located(arguments.config)] if arguments.config else [])]


def importer(session: Session, feed: Mapping[str, np.ndarray]) -> Callable[[], Graph]:
    """A source of new graphs, as imported for these inputs."""
    session._program_for(feed)
    _, binding = session._current()
    return lambda: session._model.build(binding)
