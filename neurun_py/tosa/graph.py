"""A TOSA graph in memory: each tensor is an input, a constant or the result of an operator."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from neurun_py.ir import Shape


@dataclass(eq=False, slots=True)
class Tensor:
    shape: Shape
    dtype: np.dtype
    operator: str = ""  # empty for an input or a constant
    inputs: tuple["Tensor", ...] = field(default=(), repr=False)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    data: np.ndarray | None = field(default=None, repr=False)
    name: str = ""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class TosaGraph:
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]


def upstream(results: Iterable[Tensor]) -> list[Tensor]:
    """All tensors that the results depend on, themselves included, each after its inputs."""
    done: dict[Tensor, None] = {}
    stack = [(tensor, False) for tensor in reversed(list(results))]
    while stack:
        tensor, expanded = stack.pop()
        if expanded:
            done[tensor] = None
        elif tensor not in done:
            stack.append((tensor, True))
            stack.extend((source, False) for source in reversed(tensor.inputs))
    return list(done)
