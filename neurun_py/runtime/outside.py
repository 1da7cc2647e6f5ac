"""Memory for the inputs and outputs that stay outside the arena.

A kernel's pointer is an offset from the arena's start, so it reaches any memory once its word is patched.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neurun_py.executable.arrays import address_of
from neurun_py.executable.ranges import Feed
from neurun_py.executable.records import OutputGroup, Outside
from neurun_py.executable.specs import Shape
from neurun_py.runtime.caches import Caches, stack_bytes, stacked

# The C library keeps smaller blocks for reuse itself.
LEAST_LEASED_BYTES = 4 << 20

_cache_spares: "weakref.WeakValueDictionary[tuple[str, ...], deque[np.ndarray]]" = weakref.WeakValueDictionary()


class _Lease:
    """The owner of arrays that a caller was given. Once none is left, their memory serves again."""

    def __init__(self, memory: np.ndarray, home: deque[np.ndarray]) -> None:
        self._memory, self._home = memory, home
        self.__array_interface__ = memory.__array_interface__

    def __del__(self) -> None:
        self._home.append(self._memory)


class OutsideArrays(NamedTuple):
    """Those of one run."""

    results: dict[str, np.ndarray]
    addresses: list[int]  # of the inputs, and then of the outputs
    spare_rows: list[int]  # likewise: by how much the capacity exceeds the extent
    sources: list[np.ndarray]  # the inputs, which must outlive the run


class OutsideMemory:
    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._names = [name for name, _ in outside.inputs]
        self.release_spares()

    def release_spares(self) -> None:
        # What the caller has let go of, by outputs. New memory costs a fault on each page.
        self._spares: dict[tuple[str, ...], deque[np.ndarray]] = {}

    def arrays(self, feed: Feed, shapes: Sequence[Shape], caches: Caches | None) -> OutsideArrays:
        """`shapes` are those of the groups of outputs."""
        sources = list(map(feed.__getitem__, self._names))
        addresses, spare_rows = [0] * len(sources), [0] * len(sources)
        results: dict[str, np.ndarray] = {}
        for group, shape in zip(self._outside.outputs, shapes, strict=True):
            names, spare = group.names, 0
            if caches and group.pasts and caches.outputs.issuperset(names):
                pasts = list(map(sources.__getitem__, group.pasts))
                whole, starts, made = caches.extended(names, pasts, shape)
                capacity = whole.shape[-2]
                spare = capacity - shape[-2]
                for number, past, start in zip(group.pasts, pasts, starts, strict=True):
                    addresses[number], spare_rows[number] = start, capacity - past.shape[-2]
            else:
                memory = self._leased(group, stack_bytes(len(names), shape, group.dtype))
                stack, starts = stacked(memory, len(names), shape, group.dtype)
                made = list(stack)
            results.update(zip(names, made, strict=True))
            addresses += starts
            spare_rows += [spare] * len(names)
        for number, source in enumerate(sources):
            if not addresses[number]:
                sources[number] = source = np.ascontiguousarray(source, self._outside.inputs[number][1])
                addresses[number] = address_of(source)
        return OutsideArrays(results, addresses, spare_rows, sources)

    def _leased(self, group: OutputGroup, nbytes: int) -> np.ndarray:
        if not group.are_caches and nbytes < LEAST_LEASED_BYTES:
            return np.empty(nbytes, np.uint8)
        if (spares := self._spares.get(group.names)) is None:
            spares = deque(maxlen=1)
            if group.are_caches:  # those of a prompt's plan are let go of while the plan for further tokens runs
                spares = _cache_spares.setdefault(group.names, spares)
            self._spares[group.names] = spares
        try:
            memory = spares.pop()
        except IndexError:
            memory = None
        if memory is None or not nbytes <= len(memory) <= 4 * nbytes:
            # Caches grow, and what is not touched costs nothing.
            memory = np.empty(nbytes * (2 if group.are_caches else 1), np.uint8)
        return np.asarray(_Lease(memory, spares))
