"""Compiles a model ahead of time: to a `.neurun` file, or to an object for C."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neurun_py.config import Config, ConfigLike
from neurun_py.errors import ConfigError, printable
from neurun_py.executable import encoding
from neurun_py.executable.shipped import Contents, Listed
from neurun_py.executable.targets import TARGETS, Target
from neurun_py.files.writing import check_target, replacing
from neurun_py.runtime import processor
from neurun_py.session.ranges import Extents, parse_extents
from neurun_py.shipping.orders import Order, carried_out
from neurun_py.version import __version__

NATIVE = "native"


def compile(
    model: str | os.PathLike[str] | bytes,
    output: str | os.PathLike[str],
    config: ConfigLike = None,
    targets: Sequence[str] = (NATIVE,),
    shapes: Mapping[str, str | Sequence[int]] | None = None,
    *,
    outputs: Sequence[str] | None = None,
    values: Mapping[str, Any] | None = None,
) -> None:
    """Write a model as one file that `load_compiled` runs with numpy alone.

    `shapes` gives each input that has open dimensions a shape, or a range such as "1..4x3x48x32..800".
    `values` gives those of inputs that are settings, such as an axis. `config` and `outputs` are as for `load`.
    """
    if not isinstance(shapes or {}, Mapping) or not isinstance(values or {}, Mapping):
        raise ConfigError("compile: shapes and values are each a dict by the names of inputs")
    given = [(name, _extents(name, shape)) for name, shape in (shapes or {}).items()]
    arrays = {name: _array(name, value) for name, value in (values or {}).items()}
    if not isinstance(output, str | os.PathLike):
        raise ConfigError(f"compile: the output is a path, not {type(output).__name__}")
    model = bytes(model) if isinstance(model, bytearray | memoryview) else model
    write_compiled(Order(model, Config.of(config), given, outputs, arrays), Path(output), targets)


def write_compiled(order: Order, path: Path, targets: Sequence[str]) -> list[Listed]:
    if not (targets and isinstance(targets, Sequence)):
        raise ConfigError("targets: it takes a list of one or more names")
    chosen = list(dict.fromkeys(map(target_named, [targets] if isinstance(targets, str) else targets)))
    model = Path(order.model) if isinstance(order.model, str | os.PathLike) else None
    check_target(path, model, Path(order.config.origin))
    builds = [carried_out("builds", order._replace(output=path), target) for target in chosen]
    listed = [Listed(each.name, each.needs, sum(map(len, pieces))) for each, pieces in zip(chosen, builds, strict=True)]
    with replacing(path) as stream:
        for pieces in (encoding.encode(Contents(__version__, tuple(listed))), *builds):
            stream.writelines(pieces)
    return listed


def target_named(name: str) -> Target:
    if name == NATIVE:
        return processor.native()
    if not isinstance(name, str) or name not in TARGETS:
        raise ConfigError(f"unknown target {printable(repr(name))}; choose from {', '.join([NATIVE, *TARGETS])}")
    return TARGETS[name]


def _array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:
        raise ConfigError(f"values: {printable(str(name))}: it is neither a number nor an array") from None


def _extents(name: str, shape: Any) -> Extents:
    try:
        return parse_extents(shape)
    except ValueError:
        problem = f'it takes a shape, or a range such as "1..4x3x48x32..800", not {printable(repr(shape))}'
        raise ConfigError(f"shapes: {printable(str(name))}: {problem}") from None
