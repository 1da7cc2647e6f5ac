"""Ranges of shapes, as `neurun warmup` and `neurun compile` take them."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from neurun_py.errors import ConfigError, printable
from neurun_py.executable.specs import TensorSpec


@dataclass(frozen=True, eq=False)
class Sweep:
    """The sizes `first` to `last`. Axes that hold the very same one move together."""

    first: int
    last: int


Extents = Sequence[int | Sweep]
Ranges = Mapping[str, Extents]


def parse_extents(given: Any) -> tuple[int | Sweep, ...]:
    """From text such as "1..4x3x48x32..800", or from a shape. Anything else is a ValueError."""
    if not isinstance(given, str):
        try:
            given = "x".join([each if isinstance(each, str) else str(operator.index(each)) for each in given])
        except TypeError:
            raise ValueError(given) from None
        if not given:
            return ()
    parts = [part.split("..") for part in re.split(r"\s*[x,]\s*|\s+", given.lower().strip("()[], "))]
    if not all(
        len(ends) <= 2 and all(map(str.isdecimal, ends)) and int(ends[0]) <= int(ends[-1]) < 1 << 40 for ends in parts
    ):
        raise ValueError(given)
    return tuple(Sweep(*map(int, ends)) if int(ends[0]) < int(ends[-1]) else int(ends[0]) for ends in parts)


def bounds_of(extent: int | Sweep) -> tuple[int, int]:
    return (extent.first, extent.last) if isinstance(extent, Sweep) else (extent, extent)


def at_end(ranges: Ranges, end: int) -> dict[str, tuple[int, ...]]:
    """The shapes with each sweep at its first size (0) or at its last (1)."""
    return {name: tuple(bounds_of(extent)[end] for extent in shape) for name, shape in ranges.items()}


def completed(given: Sequence[tuple[str | None, Extents]], inputs: Sequence[TensorSpec], origin: str) -> Ranges:
    """The shapes that are given, and those that follow from them through the names of open dimensions.

    A shape without a name is that of all open inputs of its rank.
    """
    specs = {spec.name: spec.shape for spec in inputs}
    shapes: dict[str, Extents] = {}
    for name, shape in given:
        fitting = [n for n, declared in specs.items() if len(declared) == len(shape) and not is_fixed(declared)]
        names = [name] if name else list(specs) if len(specs) == 1 else fitting
        if not names:
            raise ConfigError(f"--shape needs NAME=, since {origin} has the inputs {printable(', '.join(specs))}")
        if twice := [each for each in names if each in shapes]:
            raise ConfigError(f"--shape is given twice for {printable(twice[0])}")
        shapes |= dict.fromkeys(names, shape)
    pairs = (pair for name, shape in shapes.items() for pair in zip(specs.get(name, ()), shape, strict=False))
    known: dict[object, int | Sweep] = {label: n for label, n in pairs if isinstance(label, str) and label != "?"}
    for name, declared in specs.items():
        if not is_fixed(declared) and all(isinstance(extent, int) or extent in known for extent in declared):
            shapes.setdefault(name, tuple(extent if isinstance(extent, int) else known[extent] for extent in declared))

    def tied(label: object, extent: int | Sweep) -> int | Sweep:
        """Equal ranges of dimensions with one name move together."""
        other = known.get(label)
        return other if isinstance(other, Sweep) and bounds_of(extent) == bounds_of(other) else extent

    labels = {name: (*specs.get(name, ()), *[None] * len(shape)) for name, shape in shapes.items()}
    return {name: tuple(map(tied, labels[name], shape)) for name, shape in shapes.items()}


def is_fixed(shape: Sequence[object]) -> bool:
    return all(isinstance(extent, int) for extent in shape)
