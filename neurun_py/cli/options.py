"""The options that choose a model and its placement, which most commands share."""

import argparse
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from neurun_py.cli.files import located
from neurun_py.config import Config
from neurun_py.config.backend_names import places_operations
from neurun_py.errors import ConfigError, printable
from neurun_py.executable.interface import Variant
from neurun_py.executable.specs import TensorSpec
from neurun_py.session import Session, inside, load_compiled
from neurun_py.session.cached import open_catalog
from neurun_py.session.catalog import Catalog
from neurun_py.session.loaded import LoadedModel
from neurun_py.session.ranges import Sweep, completed, parse_extents

logger = logging.getLogger("neurun_py")

Given = Sequence[tuple[str | None, Sequence[int | Sweep]]]  # by --shape

FROM_ENVIRONMENT = "env"
CONFIG_HELP = f"a YAML config, a config.cfg, or `{FROM_ENVIRONMENT}` for neurun's variables (BACKENDS and so on)"


def at_least(least: float, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    """An argparse type for a finite number."""

    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"it takes a number from {least} up, not {text}")
        return value

    return number


def _shape(text: str) -> tuple[str | None, tuple[int | Sweep, ...]]:
    name, _, extents = text.rpartition("=")
    try:
        return name or None, parse_extents(extents)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"it takes [NAME=]1x3x48x192, or a range as 1..4x3x48x32..800, not {text!r}"
        ) from None


def declare_model(parser: argparse.ArgumentParser, placement: bool = True, compiled: bool = False) -> None:
    parser.add_argument("model", type=located, metavar="MODEL", help="a model file, or an nnpackage's folder or zip")
    group = parser.add_argument_group("model")
    if compiled:
        group.add_argument("--compiled", action="store_true", help="MODEL is from `neurun compile`, and is trusted")
    if placement:
        group.add_argument("-c", "--config", metavar="FILE", help=CONFIG_HELP)
        group.add_argument("-b", "--backend", metavar="NAME[,NAME]", help="the backends allowed, by preference")
    group.add_argument("-t", "--threads", type=at_least(1), metavar="N", help="threads for one run")
    declare_shape(group)
    group.add_argument(
        "--outputs", action="extend", nargs="+", metavar="TENSOR", help="compute these tensors, inner ones included"
    )


def declare_shape(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--shape", type=_shape, action="append", default=[], metavar="[NAME=]DIMS", help="an input's, as 1x3x48x192"
    )


def config_from(file: str | None, backends: str | None = None) -> Config:
    if file is None and backends is None and (unread := list(filter(places_operations, os.environ))):
        logger.warning(f"{printable(unread[0])} is set, but counts only with --config {FROM_ENVIRONMENT}")
    config = Config.from_env() if file == FROM_ENVIRONMENT else Config.of(None if file is None else located(file))
    if backends is None:
        return config
    origin = "--backend" if file is None else f"{config.origin} with --backend"
    return replace(config, backends=backends.split(","), origin=origin, _settings=None)


def open_session(arguments: argparse.Namespace, config: Config | None = None) -> Session:
    if getattr(arguments, "compiled", False):
        for option in ("config", "backend", "outputs"):
            if getattr(arguments, option):
                raise ConfigError(f"--{option} is settled when a model is compiled; give it to `neurun compile`")
        session = load_compiled(arguments.model, threads=arguments.threads)
        loaded = inside(session)
        shapes = loaded.checker.shapes(shapes_from(loaded.catalog, loaded.variant.outputs, arguments.shape))
        session.inputs = tuple(_as_compiled(spec, loaded, shapes) for spec in session.inputs)
        return session
    catalog = open_catalog(
        arguments.model, config or config_from(arguments.config, arguments.backend), arguments.threads
    )
    outputs = outputs_from(arguments)
    return Session(catalog, shapes_from(catalog, outputs, arguments.shape), outputs)


def outputs_from(arguments: argparse.Namespace) -> tuple[str, ...] | None:
    return tuple(dict.fromkeys(arguments.outputs)) if arguments.outputs else None


def shapes_from(catalog: Catalog, outputs: tuple[str, ...] | None, given: Given) -> Any:
    if any(isinstance(extent, Sweep) for _, shape in given for extent in shape):
        raise ConfigError("--shape: only `neurun warmup` and `neurun compile` take ranges")
    return completed(given, catalog.interface(Variant(outputs)).accepted, catalog.origin) if given else {}


def _as_compiled(spec: TensorSpec, loaded: LoadedModel, shapes: Mapping[str, tuple[int, ...]]) -> TensorSpec:
    """The input with the shape that is given, or else with each size that its range leaves no choice of."""
    bounds = loaded.interface.bounds[spec.name]
    labels = spec.shape if len(spec.shape) == len(bounds) else [None] * len(bounds)
    extents = [low if low == high else label for (low, high), label in zip(bounds, labels, strict=True)]
    return replace(spec, shape=shapes.get(spec.name, tuple(extents)))


def declare_tolerance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=at_least(0, float),
        default=1e-4,
        metavar="T",
        help="how far floats may differ, as a share of max(1, the largest value) (default: %(default)s)",
    )
