"""A rule ties operations to kernels. A compiled backend is a list of rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from neurun_py.contract import CompiledStep, Options, WeightStore
from neurun_py.ir import Layout, Node, ops
from neurun_py.ir.symbolic import clamped, formula, larger, smaller
from neurun_py.ir.symbolic.terms import select
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels.loop import MOST_PARTS_OF_A_THREAD
from neurun_py.simd.machine import MACHINE

# The units of all costs. The counts that kernels multiply them by were fitted to timings on the default `Machine`.
CYCLE = 1 / MACHINE.cycles_per_second
MACS_PER_SECOND = MACHINE.macs_per_second
INSTRUCTIONS_PER_SECOND = 2 * MACS_PER_SECOND / MACHINE.instruction_set.lanes  # two for each vector multiply-add
BYTES_PER_SECOND = MACHINE.cache_bytes_per_second
MEMORY_BYTES_PER_SECOND = MACHINE.memory_bytes_per_second
STEP_SECONDS = 137.5 * CYCLE  # to call a kernel from the compiled loop
# Handing work to another thread costs a few hundred nanoseconds, and moves its data to another cache.
LEAST_SECONDS_FOR_A_THREAD = 30 * STEP_SECONDS
# A second thread pays sooner, above all by keeping its half of the rows from step to step.
_SHARE_FOR_A_SECOND_THREAD = 0.5
LEAST_SECONDS_FOR_A_FINER_PART = 600 * STEP_SECONDS

# Whether a node is on this backend and not yet part of another step.
IsFree = Callable[[Node], bool]


@dataclass(frozen=True)
class Context:
    options: Options
    layout: Layout  # the backend's
    weights: WeightStore

    def parts(self, seconds: float, pieces: int = 1 << 30) -> int:
        """A kernel's `parts`, given about how long it takes on one thread and how finely it can be cut."""
        threads = self.options.threads
        return clamped(_threads_worth(seconds), 1, threads, pieces) if threads > 1 else 1

    def finer(self, parts: int, seconds: float, pieces: int) -> int:
        """Several parts for each thread, so that a quick core can relieve a slow one. At most `pieces` are efficient.

        The kernel's `thread` stays below the given `parts`.
        """
        threads = self.options.threads
        if threads == 1:
            return 1
        each = clamped(seconds / (threads * LEAST_SECONDS_FOR_A_FINER_PART), 1, pieces // threads)
        return _finer(parts, threads, each)


@formula
def _finer(parts: int, threads: int, each: int) -> int:
    return select(parts == threads, threads * smaller(each, MOST_PARTS_OF_A_THREAD), parts)


@formula
def _threads_worth(seconds: float) -> float:
    worth = seconds / LEAST_SECONDS_FOR_A_THREAD
    return select(worth >= _SHARE_FOR_A_SECOND_THREAD, larger(2, worth), 1)


def memory_seconds(node: Node) -> float:
    """The cost of a step that only streams its operands."""
    return STEP_SECONDS + sum(operand.type.nbytes for operand in (*node.inputs, *node.outputs)) / BYTES_PER_SECOND


def needs_float32(node: Node) -> str | None:
    for operand in (*node.inputs, *node.outputs):
        if operand.dtype != FLOAT32:
            return f"it has no {node.op.name} on {operand.dtype}"
    return None


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The first of a backend's rules that lists a node's operation and does not refuse it serves that node."""

    operations: tuple[type[ops.Op], ...]  # with their subclasses
    # The node is first in the list, and those that `extend` gave follow.
    build: Callable[[Sequence[Node], Context], CompiledStep]
    refusal: Callable[[Node], str | None] = needs_float32
    cost: Callable[[Node, Options], float] = lambda node, options: memory_seconds(node)
    # More nodes for the same step. Whatever the step does not write out must be used only inside it.
    extend: Callable[[Node, IsFree], Sequence[Node]] | None = None
    # Rules of a higher priority choose their nodes first: 2 for convolutions and products, 0 for elementwise chains.
    priority: int = 0
    takes_empty: bool = False  # whether `build` copes with an operand of no elements
