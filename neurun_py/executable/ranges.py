"""Which sizes of a feed are open."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from neurun_py.executable.records import Input
from neurun_py.executable.specs import TensorSpec

Feed = Mapping[str, np.ndarray]


def signature(specs: Mapping[str, TensorSpec], feed: Feed) -> tuple[Input, ...]:
    """All that decides an executable beside its guards: the types, the ranks, and the sizes that are not open."""
    return tuple([Input(name, x.dtype, fixed_sizes(specs.get(name), x.shape)) for name, x in feed.items()])


def fixed_sizes(declared: TensorSpec | None, shape: tuple[int, ...]) -> tuple[int | None, ...]:
    """The shape with None for each size that is open: any but 0, 1 and the one that is declared."""
    return _fixed_sizes(declared.shape if declared else (), shape)


@functools.lru_cache(maxsize=64)
def _fixed_sizes(stated: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[int | None, ...]:
    stated = stated if len(stated) == len(shape) else (None,) * len(shape)
    return tuple([extent if extent <= 1 or extent == stated[axis] else None for axis, extent in enumerate(shape)])
