"""A plan in an arena of its own, with the copies in and out compiled too: for callers that keep their arrays.

A small model runs in a few microseconds, and numpy takes a tenth of one for each array that it copies.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep
from neurun_py.ir.symbolic import Sizes
from neurun_py.runtime.executor import Executor
from neurun_py.runtime.linking import address_of, callable_of
from neurun_py.runtime.threads import POOL
from neurun_py.runtime.workspace import Workspace
from neurun_py.simd import Kernel, Pointer, aligned, load, parameters, reinterpret, routine, store
from neurun_py.simd.control import call_step, words_at

# A plan that needs more runs so long that Python does not count, and had better share its arena.
MOST_ARENA_BYTES = 1 << 20

_SOURCE, _TARGET, _SIZE = range(3)
_COPY_WORDS = 3
_WIDTH = 64  # bytes


@routine
def _copy_all(table: Pointer, count: int) -> None:
    """The caller's arrays have no slack, so nothing is read beyond them."""
    for number in range(count):
        row = table + number * _COPY_WORDS
        source, target = reinterpret(words_at(row[_SOURCE]), np.uint8), reinterpret(words_at(row[_TARGET]), np.uint8)
        size = row[_SIZE]
        if size < _WIDTH:
            for index in range(size):
                target[index] = source[index]
        else:
            for index in range(0, size - _WIDTH, _WIDTH):
                store(target + index, load(source + index, _WIDTH))
            store(target + (size - _WIDTH), load(source + (size - _WIDTH), _WIDTH))


@parameters
class RunBetweenCopies(Kernel):
    before: Pointer
    before_count: int
    function: int  # the addresses of the loop over the plan's calls, and of its parameters
    block: int
    after: Pointer
    after_count: int

    def run(self, worker: int, workers: int) -> int:
        _copy_all(self.before, self.before_count)
        failed = call_step(self.function, self.block, self.block, 0, 1)
        if not failed:
            _copy_all(self.after, self.after_count)
        return failed


class Resident:
    """For one thread at a time. `inputs` and `outputs` are views of the arena."""

    def __init__(self, executor: Executor, space: Workspace) -> None:
        self._threads, self._space = executor.threads, space
        self.inputs = dict(zip(executor.plan.graph.inputs, [view for _, view in space.fed], strict=True))
        self.outputs = {name: np.require(view, requirements="C") for name, view in space.outputs}

    @classmethod
    def of(cls, executor: Executor, sizes: Sizes | None) -> "Resident | None":
        """None unless the whole plan is one compiled loop over a small arena."""
        plan = executor.plan
        is_compiled = all(isinstance(each.step, CompiledStep) for each in plan.steps)
        if not is_compiled or len(executor.linked.stretches) != 1 or plan.arena.guarded:
            return None
        space = Workspace(executor.linked)
        if sizes is not None:
            space.bind(sizes)
        return cls(executor, space) if space.touched_bytes <= MOST_ARENA_BYTES else None

    def call(self, sources: Mapping[str, np.ndarray], targets: Sequence[tuple[str, np.ndarray]]) -> Callable[[], int]:
        """A function that copies `sources` to those inputs, runs, and copies those outputs to `targets`.

        Where the run fails, it returns a number other than 0, and the targets are as they were.
        """
        before = [(array, self.inputs[name]) for name, array in sources.items()]
        after = [(self.outputs[name], array) for name, array in targets]
        loop: Any = self._space.stretches[0][1]
        kernel = RunBetweenCopies(
            before=_table(before),
            before_count=len(before),
            function=loop.addresses[0],
            block=loop.addresses[1],
            after=_table(after),
            after_count=len(after),
        )
        call: Any = callable_of(kernel)
        call.uses = self, before, after
        if not (pace := self._space.pace):
            return call

        def wake_and_call() -> int:
            if pace.start():
                POOL.wake(self._threads)
            failed: int = call()
            pace.stop()
            return failed

        return wake_and_call


def compile_copies() -> None:
    """Put the kernel of `Resident.call` into the cache."""
    callable_of(
        RunBetweenCopies(before=_table([]), before_count=0, function=0, block=0, after=_table([]), after_count=0)
    )


def _table(copies: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    for source, target in copies:
        is_dense = source.flags.c_contiguous and target.flags.c_contiguous
        if not is_dense or (source.shape, source.dtype) != (target.shape, target.dtype):  # kernels check no bounds
            raise ValueError("a compiled copy takes two contiguous arrays of one type and shape")
    return aligned(np.array([(address_of(x), address_of(y), x.nbytes) for x, y in copies], np.int64))
