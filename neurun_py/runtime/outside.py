"""Inputs and outputs that stay outside the arena, since copying them in and out would be much of a run.

A kernel's pointer is an offset from the arena's start, so it reaches any memory once its word is patched.
"""

import ctypes
import math
import operator
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, cast

import numpy as np

from neurun_py.contract import CompiledStep
from neurun_py.ir import Operand, Shape
from neurun_py.ir.arithmetic import round_up
from neurun_py.ir.symbolic import typical
from neurun_py.runtime.linking import address_of
from neurun_py.runtime.plan import Plan
from neurun_py.simd.kernel import ALIGNMENT, SLACK

# A smaller output is copied in less time than it takes to give it an array of its own.
LEAST_OUTPUT_BYTES = 1 << 17
# A stream's cache gets room for half as many positions again, and at least for so many more.
LEAST_SPARE_ROWS = 128
# The C library keeps smaller blocks for reuse itself.
LEAST_LEASED_BYTES = 4 << 20
_MARGINS = 2 * SLACK + ALIGNMENT

_cache_spares: "weakref.WeakValueDictionary[tuple[str, ...], deque[np.ndarray]]" = weakref.WeakValueDictionary()


class Written(NamedTuple):
    """Outputs of one type that share an array: a decoder's many caches, or else a single one."""

    names: tuple[str, ...]
    operands: tuple[Operand, ...]
    are_caches: bool
    pasts: tuple[int, ...]  # the numbers among the borrowed inputs of those that they could extend in place, or none


class Outside:
    """Which of a plan's operands lie outside. Each fills a block of the arena, which then stays unused."""

    def __init__(self, plan: Plan) -> None:
        graph, arena = plan.graph, plan.arena
        lent: Counter[Operand] = Counter()
        pasts: dict[Operand, Operand] = {}
        in_python = set()
        for planned in plan.steps:
            if isinstance(planned.step, CompiledStep):
                lent.update(planned.step.borrows)
                pasts.update(planned.step.extends)
            else:
                in_python |= {
                    arena.homes[x][0] for x in (*planned.group.inputs, *planned.group.outputs) if x in arena.homes
                }
        inputs = [(number, x) for number, x in enumerate(graph.inputs.values()) if not x.output_names]
        # The position in the feed, and the operand.
        self.borrowed = [(n, x) for n, x in inputs if 0 < lent[x] == len(x.consumers) and not arena.guarded]
        numbers = {x: number for number, (_, x) in enumerate(self.borrowed) if lent[x] == 1}
        self.borrowed_types = [x.dtype for _, x in self.borrowed]
        alike: dict[Hashable, list[str]] = defaultdict(list)
        homes = {name: arena.homes[x][0] for name, x in graph.outputs.items() if x in arena.homes}
        tenants = Counter(homes.values())
        for name, block in homes.items() if not (arena.guarded or graph.counts) else ():
            y = graph.outputs[name]
            is_alone = tenants[block] == 1 and block not in in_python and arena.blocks[block].first >= 0
            is_large = graph.trace and typical(y.type.nbytes) >= LEAST_OUTPUT_BYTES
            if is_alone and (y in pasts or is_large) and arena.sizes[block] == y.type.nbytes:
                alike[(y.type, pasts[y] in numbers) if y in pasts else name].append(name)
        self.written: list[Written] = []
        for names in alike.values():
            ys = tuple(graph.outputs[name] for name in names)
            extended = tuple(numbers[pasts[y]] for y in ys if pasts.get(y) in numbers)
            self.written.append(Written(tuple(names), ys, ys[0] in pasts, extended))
        self.operands = [*(x for _, x in self.borrowed), *(y for each in self.written for y in each.operands)]
        self.blocks = [arena.homes[x][0] for x in self.operands]


def _address(array: np.ndarray) -> int:
    """Several times quicker than `address_of`, where the array can be written."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(cast(bytearray, array)))
    except (TypeError, ValueError):
        return address_of(array)


def _pitch(shape: Shape, dtype: np.dtype) -> int:
    return round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT)


def _stacked(memory: np.ndarray, count: int, shape: Shape, dtype: np.dtype) -> tuple[np.ndarray, list[int]]:
    """So many aligned arrays in `memory`, as one, and the address of each."""
    address, pitch = _address(memory), _pitch(shape, dtype)
    offset = SLACK + -address % ALIGNMENT
    rows = np.ndarray((count, math.prod(shape)), dtype, memory, offset, (pitch, dtype.itemsize))
    return rows.reshape(count, *shape), [address + offset + number * pitch for number in range(count)]


class _Lease:
    """The owner of arrays that a caller was given. Once none is left, their memory serves again."""

    def __init__(self, memory: np.ndarray, home: deque[np.ndarray]) -> None:
        self._memory, self._home = memory, home
        self.__array_interface__ = memory.__array_interface__

    def __del__(self) -> None:
        self._home.append(self._memory)


class Caches:
    """A stream's key-value caches. Each has room to grow, so a run adds its rows to those that are there."""

    def __init__(self, outputs: Collection[str]) -> None:
        self.outputs = frozenset(outputs)
        # By outputs: the whole rooms, their addresses, and the parts that the latest run has filled.
        self._rooms: dict[tuple[str, ...], tuple[np.ndarray, list[int], list[np.ndarray]]] = {}

    def extended(
        self, names: tuple[str, ...], pasts: Sequence[np.ndarray], shape: Shape
    ) -> tuple[list[np.ndarray], list[int], int]:
        """Arrays of that shape that begin with the pasts, their addresses, and their capacity.

        Any pasts but the latest move to new rooms, so the state that a stream had before a failed run stays whole.
        """
        rooms, addresses, latest = self._rooms.get(names) or (pasts[0], [], [])
        rows = shape[-2]
        if not (latest and all(map(operator.is_, pasts, latest))) or rows > rooms.shape[-2]:
            roomy, dtype = (*shape[:-2], rows + max(rows // 2, LEAST_SPARE_ROWS), shape[-1]), pasts[0].dtype
            memory = np.empty(len(names) * _pitch(roomy, dtype) + _MARGINS, np.uint8)
            rooms, addresses = _stacked(memory, len(names), roomy, dtype)
            for room, past in zip(rooms, pasts, strict=True):
                room[..., : past.shape[-2], :] = past
        presents = list(rooms[..., :rows, :])
        self._rooms[names] = rooms, addresses, presents
        return presents, addresses, rooms.shape[-2]


class Placed(NamedTuple):
    results: dict[str, np.ndarray]
    addresses: list[int]  # of `Outside.operands`
    spare_rows: list[int]  # likewise: by how much the capacity exceeds the extent
    sources: list[np.ndarray]  # the borrowed arrays, which must outlive the run


class Placer:
    """Finds memory for each run's outside operands."""

    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self.release_spares()

    def release_spares(self) -> None:
        # What the caller has let go of, by outputs. New memory costs a fault on each page.
        self._spares: dict[tuple[str, ...], deque[np.ndarray]] = {}

    def place(self, arrays: Sequence[np.ndarray], shapes: Sequence[Shape], caches: Caches | None) -> Placed:
        """`shapes` are those of `Outside.written`."""
        sources = [arrays[position] for position, _ in self._outside.borrowed]
        addresses, spare_rows = [0] * len(sources), [0] * len(sources)
        results: dict[str, np.ndarray] = {}
        for written, shape in zip(self._outside.written, shapes, strict=True):
            names, dtype, spare = written.names, written.operands[0].dtype, 0
            if caches and written.pasts and caches.outputs.issuperset(names):
                pasts = [sources[number] for number in written.pasts]
                made, starts, capacity = caches.extended(names, pasts, shape)
                spare = capacity - shape[-2]
                for number, past, start in zip(written.pasts, pasts, starts, strict=True):
                    addresses[number], spare_rows[number] = start, capacity - past.shape[-2]
            else:
                memory = self._leased(written, len(names) * _pitch(shape, dtype) + _MARGINS)
                stack, starts = _stacked(memory, len(names), shape, dtype)
                made = list(stack)
            results.update(zip(names, made, strict=True))
            addresses += starts
            spare_rows += [spare] * len(names)
        for number, source in enumerate(sources):
            if not addresses[number]:
                sources[number] = source = np.ascontiguousarray(source, self._outside.borrowed_types[number])
                addresses[number] = _address(source)
        return Placed(results, addresses, spare_rows, sources)

    def _leased(self, written: Written, nbytes: int) -> np.ndarray:
        if not written.are_caches and nbytes < LEAST_LEASED_BYTES:
            return np.empty(nbytes, np.uint8)
        if (spares := self._spares.get(written.names)) is None:
            spares = deque(maxlen=1)
            # The caches of a prompt's plan are let go of while that for further tokens runs.
            spares = self._spares[written.names] = (
                _cache_spares.setdefault(written.names, spares) if written.are_caches else spares
            )
        try:
            memory = spares.pop()
        except IndexError:
            memory = None
        if memory is None or not nbytes <= len(memory) <= 4 * nbytes:
            # Caches grow, and what is not touched costs nothing.
            memory = np.empty(nbytes * (2 if written.are_caches else 1), np.uint8)
        return np.asarray(_Lease(memory, spares))
