"""A workspace: an arena and a copy of the parameters, bound to one set of shapes at a time."""

import ctypes
from collections.abc import Iterable, Sequence

import numpy as np

from neurun_py.errors import ModelError
from neurun_py.executable import limits
from neurun_py.executable.arrays import address_of, aligned
from neurun_py.executable.calling import ALIGNMENT, ROW_WORDS, RunParameters
from neurun_py.executable.ranges import Feed
from neurun_py.executable.records import Output, Sizes, Slot, Stretch, View
from neurun_py.executable.specs import Shape
from neurun_py.runtime.caches import Caches
from neurun_py.runtime.guard import Guard
from neurun_py.runtime.loader import Loaded
from neurun_py.runtime.outside import OutsideArrays, OutsideMemory
from neurun_py.runtime.pace import Pace
from neurun_py.runtime.routines import Evaluator, routine, yield_core_address
from neurun_py.runtime.threads import POOL

_ONE_THREAD = ctypes.c_int64(1)
# Room to grow into costs nothing until it is touched, and spares the page faults of a new arena.
_MOST_SPARE_BYTES = 256 << 20


class _Arena:
    """The memory, with all that holds its address. So Ctrl-C cannot leave an address without its memory."""

    def __init__(self, memory: np.ndarray, guard: Guard | None = None) -> None:
        self.memory = memory[-address_of(memory) % ALIGNMENT :]
        self.address, self.guard = address_of(self.memory), guard
        self.loops: dict[range, Stretch] = {}


class Workspace:
    """For one run at a time. If `bind` is cut short, nothing may run until it has been called again."""

    def __init__(self, loaded: Loaded) -> None:
        self.loaded, self.executable = loaded, loaded.executable
        executable, evaluate = self.executable, loaded.entries.evaluate
        self._formulas = (
            executable.formulas if evaluate is None else Evaluator(executable.formulas, loaded.code, evaluate)
        )
        self._words = aligned(loaded.words)
        self._words[executable.words.pointers[0]] += address_of(self._words)
        self.arena = _Arena(np.empty(0, np.uint8))
        self.touched_bytes = 0
        self.outside = OutsideMemory(executable.outside) if executable.outside else None
        self.callbacks = executable.callbacks() if executable.callbacks else None
        self.pace = Pace(loaded.threads) if loaded.threads > 1 else None

    def bind(self, sizes: Sizes) -> None:
        """To sizes that lie in the executable's range. Kernels check no bounds."""
        executable, words = self.executable, self._words
        slots = self._formulas.evaluate(sizes)
        nbytes = None if slots is None else slots.item(executable.arena_bytes)
        if slots is None or nbytes is None or nbytes > limits.ARENA_BYTES:
            needed = "too many" if nbytes is None else nbytes
            raise ModelError(
                f"{self.loaded.origin}: it needs {needed} bytes at once; the limit is {limits.ARENA_BYTES}"
            )
        self.slots = slots
        if self.callbacks:
            self.callbacks.bind(sizes)
        if nbytes > len(self.arena.memory) or executable.guarded_blocks is not None:
            self.arena = self._new_arena(nbytes)
        self.touched_bytes = max(self.touched_bytes, nbytes)
        places, numbers = executable.words.slots
        words[places] = slots[numbers]
        if executable.tables:
            self._tables = [aligned(table.fill(slots)) for table in executable.tables]
            places, numbers = executable.words.tables
            words[places] = np.array(list(map(address_of, self._tables)), np.int64)[numbers]
        if executable.outside:
            self._outside_words = words[executable.words.outside[0]]
            self._outside_shapes = [self.shape(group.shape) for group in executable.outside.outputs]
        if self.pace:
            self.pace.forget()

    def shape(self, slots: Iterable[Slot]) -> Shape:
        return tuple(map(self.slots.item, slots))

    def view(self, tensor: View | Output) -> np.ndarray:
        assert tensor.offset is not None
        return np.ndarray(self.shape(tensor.shape), tensor.dtype, self.arena.memory, self.slots.item(tensor.offset))

    def point_outside(self, feed: Feed, caches: Caches | None) -> OutsideArrays:
        """Point the kernels at the inputs that stay outside, and at new outputs."""
        assert self.outside
        arrays = self.outside.arrays(feed, self._outside_shapes, caches)
        places, numbers = self.executable.words.outside
        amounts = np.array(arrays.addresses + arrays.spare_rows, np.int64)
        amounts[: len(arrays.addresses)] -= self.arena.address
        self._words[places] = self._outside_words + amounts[numbers]
        return arrays

    def stretch(self, steps: range) -> Stretch:
        """A function that runs these steps: compiled ones, or one callback."""
        if self.callbacks and steps and self.executable.steps[steps[0]].is_callback:
            return self.callbacks.bound(steps[0], self.view)
        loops = self.arena.loops
        if steps not in loops:
            loops[steps] = self.loop(steps)
        return loops[steps]

    def loop(self, steps: range, copies: Sequence[int] = ()) -> Stretch:
        """`copies` are the last four of `RunParameters`."""
        loaded = self.loaded
        first, stop = loaded.first_calls[steps.start], loaded.first_calls[steps.stop]
        rows = address_of(self._words) + self._words.itemsize * ROW_WORDS * first
        threads = ctypes.addressof(self.pace.word if self.pace else _ONE_THREAD)
        parameters = rows, stop - first, self.arena.address, POOL.address, threads, yield_core_address()
        return routine(loaded.code, loaded.entries.run, RunParameters(*parameters, *copies))

    def _new_arena(self, nbytes: int) -> _Arena:
        blocks = self.executable.guarded_blocks
        spare = min(3 * nbytes, _MOST_SPARE_BYTES) if self.executable.is_open else 0
        try:
            if blocks is None:
                return _Arena(np.zeros(nbytes + spare + ALIGNMENT, np.uint8))
            guard = Guard(nbytes, [(name, *self.shape(slots)) for name, *slots in blocks])  # type: ignore[misc]
            return _Arena(guard.memory, guard)
        except (MemoryError, OSError):
            raise ModelError(f"{self.loaded.origin}: it needs {nbytes} bytes, more than is free") from None
