"""A workspace: an arena and a copy of the parameters, bound to one set of shapes at a time."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neurun_py.backends.registry import blamed_on
from neurun_py.config.backend_names import BUILT_IN
from neurun_py.contract import CompiledStep, Group
from neurun_py.errors import BackendError, InputError, ModelError
from neurun_py.ir import HOST, Operand, ops
from neurun_py.ir.fixing import FixedCopy
from neurun_py.ir.symbolic import Sizes, Tape, is_open, smaller
from neurun_py.runtime.arena import Arena
from neurun_py.runtime.guard import Guard
from neurun_py.runtime.handles import Handles, last_uses
from neurun_py.runtime.linking import NO_SLOTS, Linker, address_of, callable_of
from neurun_py.runtime.loop import ROW_WORDS, RunCalls
from neurun_py.runtime.outside import Caches, Outside, Placed, Placer
from neurun_py.runtime.pace import Pace
from neurun_py.runtime.plan import Plan, PlannedStep, check_size
from neurun_py.runtime.threads import POOL, yield_core_address
from neurun_py.simd.kernel import ALIGNMENT, SLACK, aligned

# It returns None or 0, or the failed call's number plus one.
Stretch = Callable[[], int | None]

_SMALL_BLOCK = 1 << 18  # bytes
_NEVER = aligned(np.zeros(1, np.int64))


class LinkedPlan:
    """What all workspaces of a plan share. It never changes."""

    def __init__(self, plan: Plan) -> None:
        self.plan, arena = plan, plan.arena
        tape = Tape(plan.graph.trace) if plan.graph.trace else None
        calls = [(call.form, call.words, smaller(call.parts, plan.threads)) for step in arena.calls for call in step]
        self.linker = Linker(calls, arena.homes, tape, plan.threads)
        self.threads = max((plan.threads if is_open(parts) else parts for _, _, parts in calls), default=1)
        self.first_calls = list(itertools.accumulate(map(len, arena.calls), initial=0))  # of each step
        # The steps that run without a return to the executor: consecutive compiled ones, or one in Python.
        self.stretches: list[range] = []
        in_python = [number for number, each in enumerate(plan.steps) if not isinstance(each.step, CompiledStep)]
        for before, number in itertools.pairwise([-1, *in_python, len(plan.steps)]):
            if self.first_calls[number] > self.first_calls[before + 1]:
                self.stretches.append(range(before + 1, number))
            self.stretches += [range(number, number + 1)] * (number < len(plan.steps))
        self.has_devices = any(step.device for step in plan.steps)
        self.last_uses = last_uses(plan.steps) if self.has_devices else {}
        self.outside = Outside(plan)
        self.outside_places = self.linker.places_of(self.outside.blocks, self.outside.operands)
        # A copy, since a constant may be a view of a mapped file.
        self.constants = {x: np.array(x.data) for x in plan.graph.outputs.values() if x.constant}
        self.open_blocks = [block for block, size in enumerate(arena.sizes) if is_open(size)]
        self.size_slots: list[int] = []
        # For each operand that Python sees, the slots of its offset within its block and of its shape.
        self.view_slots: dict[Operand, list[int]] = {}
        self.formulas = None
        if tape is not None:
            groups = [plan.steps[number].group for number in in_python]
            seen = [*plan.graph.inputs.values(), *plan.graph.outputs.values()]
            seen += [operand for group in groups for operand in (*group.inputs, *group.outputs)]
            self.size_slots = list(map(tape.slot, arena.sizes))
            self.view_slots = {x: list(map(tape.slot, (arena.homes[x][1], *x.shape))) for x in seen if x in arena.homes}
            self.formulas = tape.finish()


class Workspace:
    def __init__(self, linked: LinkedPlan, borrows: bool = False) -> None:
        """With `borrows`, the plan's outside operands have no place here, and each run begins with `place`."""
        self._linked, self._plan = linked, linked.plan
        self.placer = Placer(linked.outside) if borrows and linked.outside.blocks else None
        outside = set(linked.outside.operands if self.placer else ())
        self._unused = linked.outside.blocks if self.placer else []
        # Those that are copied in, with their positions in the feed, and those that are copied out.
        self._copied_in = [(n, x) for n, x in enumerate(self._plan.graph.inputs.values()) if x not in outside]
        self._copied_out = [(name, x) for name, x in self._plan.graph.outputs.items() if x not in outside]
        # The blocks' sizes lie in few slots of the tape. For each: the bytes that such a block has, and their count.
        self._room: list[tuple[int, int, int]] = []
        self._words = linked.linker.new_words()
        self._memory = np.empty(0, np.uint8)
        self._loops: dict[range, Stretch] = {}
        self.sizes: Sizes | None = None  # those that it is bound to
        self.touched_bytes = 0
        self.guard: Guard | None = None
        self.pace = Pace() if linked.threads > 1 else None
        self.handles = Handles(self._plan.steps)
        if not linked.formulas:
            self._lay_out([block.offset for block in self._plan.blocks], self._plan.arena_bytes, self._plan.arena)
            self._fill(NO_SLOTS)

    def bind(self, sizes: Sizes) -> None:
        linked = self._linked
        assert linked.formulas and self._plan.range
        if not self._plan.range.holds(sizes):  # kernels check no bounds
            raise ValueError(f"{self._plan.graph.origin}: the plan does not serve these shapes")
        self.sizes, self._next_sizes = None, sizes
        if self.pace:
            self.pace.forget()
        slots = linked.formulas.evaluate([sizes[place] for place in self._plan.range.trace.inputs])
        if slots is None:
            raise ModelError(f"{self._plan.graph.origin}: its sizes do not fit 64 bits")
        values = slots.tolist()
        if not self._has_room_for(values):
            self._make_room(values)
        self._fill(slots)
        self.sizes = sizes

    def place(self, arrays: Sequence[np.ndarray], caches: Caches | None) -> Placed | None:
        """Copy the inputs that have a place here, and point the kernels at the others and at new outputs."""
        for position, view in self.fed:
            view[...] = arrays[position]
        if not self.placer:
            return None
        placed = self.placer.place(arrays, self._written_shapes, caches)
        places, numbers = self._linked.outside_places
        amounts = np.array(placed.addresses + placed.spare_rows, np.int64)
        amounts[: len(placed.addresses)] -= self._address
        self._words[places] = self._unplaced + amounts[numbers]
        return placed

    def stretch(self, steps: range) -> Stretch:
        """A function that runs these steps: compiled ones, or one in Python."""
        if steps and not isinstance(self._plan.steps[steps[0]].step, CompiledStep):
            return self._python_step(self._plan.steps[steps[0]], self._linked.last_uses.get(steps[0], ()))
        if steps not in self._loops:
            first, stop = (self._linked.first_calls[number] for number in (steps.start, steps.stop))
            loop = RunCalls(
                table=address_of(self._words) + 8 * ROW_WORDS * first,
                count=stop - first,
                arena=self._address,
                pool=POOL.words,
                shares_work=self.pace.word if self.pace else _NEVER,
                yield_core=yield_core_address(),
            )
            self._loops[steps] = callable_of(loop)
        return self._loops[steps]

    def _has_room_for(self, values: Sequence[Any]) -> bool:
        """Whether the blocks can stay where they are. Far smaller ones close up, for the sake of the cache."""
        if not self._room or any(values[slot] > nbytes for slot, nbytes, _ in self._room):
            return False
        return sum((nbytes - 3 * values[slot]) * count for slot, nbytes, count in self._room) <= 0

    def _make_room(self, values: Sequence[Any]) -> None:
        linked, arena, self._room = self._linked, self._plan.arena, []
        sizes = [values[slot] for slot in linked.size_slots]
        if arena.guarded:
            arena = arena.resized(sizes)
            self._lay_out([block.offset for block in arena.blocks], arena.nbytes, arena)
            return
        # A decoder's sizes grow with each token, and laying out its blocks would be most of each binding.
        for block in linked.open_blocks:
            sizes[block] *= 2 if sizes[block] < _SMALL_BLOCK else 1
        rooms = list(zip(linked.size_slots, sizes, strict=True))
        for block in self._unused:
            sizes[block], rooms[block] = 0, (-1, 0)
        starts, end = arena.stacking.offsets(sizes)
        self._lay_out(starts, end + SLACK, arena)
        self._room = [(slot, nbytes, count) for (slot, nbytes), count in Counter(rooms).items() if slot >= 0]

    def _lay_out(self, starts: list[int], nbytes: int, arena: Arena) -> None:
        check_size(nbytes, self._plan.graph)
        if nbytes > len(self._memory) or arena.guarded:
            self._allocate(nbytes, arena)
        self.touched_bytes = max(self.touched_bytes, nbytes)
        for block in self._unused:
            starts[block] = 0
        self._starts, self._bases = starts, self._linked.linker.fill_starts(self._words, starts)
        self._unplaced = self._words[self._linked.outside_places[0]]

    def _fill(self, values: np.ndarray) -> None:
        linked, self._values = self._linked, values.tolist()
        if self.placer:
            self._words[linked.outside_places[0]] = self._unplaced
        self._tables = linked.linker.fill_sizes(self._words, self._bases, values)
        if self.placer:
            self._unplaced = self._words[linked.outside_places[0]]
            self._written_shapes = [self._extents(each.operands[0])[1:] for each in linked.outside.written]
        self.fed = [(position, self._view(operand)) for position, operand in self._copied_in]
        self.outputs = [(name, self._view(operand)) for name, operand in self._copied_out]
        self.stretches = [(steps, self.stretch(steps)) for steps in linked.stretches]

    def _allocate(self, nbytes: int, arena: Arena) -> None:
        self._loops.clear()
        # Room to grow into costs nothing until it is touched, and spares the page faults of a new arena.
        spare = min(3 * nbytes, 256 << 20) if self._linked.formulas else 0
        try:
            self.guard = Guard(arena) if arena.guarded else None
            space = self.guard.memory if self.guard else np.zeros(nbytes + spare + ALIGNMENT, np.uint8)
        except (MemoryError, OSError):
            raise ModelError(f"{self._plan.graph.origin}: it needs {nbytes} bytes, more than is free") from None
        self._memory = space[-address_of(space) % ALIGNMENT :]
        self._address = address_of(self._memory)

    def _extents(self, operand: Operand) -> tuple[int, ...]:
        """Its offset within its block, and then its shape."""
        if self._linked.formulas:
            return tuple(map(self._values.__getitem__, self._linked.view_slots[operand]))
        return self._plan.arena.homes[operand][1], *operand.shape

    def _view(self, operand: Operand) -> np.ndarray:
        if operand.constant:
            return self._linked.constants[operand]
        within, *shape = self._extents(operand)
        start = self._starts[self._plan.arena.homes[operand][0]]
        return np.ndarray(shape, operand.dtype, self._memory, start + within)

    def _python_step(self, planned: PlannedStep, ending: Sequence[Operand]) -> Stretch:
        handles, function, group, backend = self.handles, planned.step, planned.group, _culprit(planned)
        if planned.for_shapes and self._plan.graph.trace:
            copy = FixedCopy(group.nodes, self._plan.graph.trace.evaluator(self._next_sizes))
            function = planned.for_shapes(Group(tuple(copy.nodes.values())))
        assert not isinstance(function, CompiledStep)
        views = {o: self._view(o) for o in (*group.inputs, *group.outputs) if o.memory == HOST}
        for operand in set(group.inputs).intersection(views):
            views[operand].flags.writeable = False
        where = f"{planned.node} of {self._plan.graph.origin}"

        inputs, outputs, origin = group.inputs, group.outputs, self._plan.graph.origin

        # Entering `blamed_on` costs as much as queueing a kernel, so that waits until something has failed.
        def run() -> None:
            try:
                results = list(function(*[views[o] if o in views else handles[o] for o in inputs]))
            except (Exception, SystemExit) as error:
                if isinstance(error, InputError) and backend in BUILT_IN:
                    raise InputError(f"{origin}: {error}") from None
                with blamed_on(backend, f"failed on {where}"):
                    raise
            if len(results) != len(outputs):
                raise BackendError(f"{backend} gave {len(results)} results for {where}, not {len(outputs)}")
            for operand, result in zip(outputs, results):  # noqa: B905
                if operand not in views:
                    handles[operand] = result
                    continue
                array, view = np.asarray(result), views[operand]
                if (array.shape, array.dtype) != (view.shape, view.dtype):
                    wanted = operand.type.with_shape(view.shape)
                    raise BackendError(f"{backend} gave {array.dtype}{list(array.shape)} for {where}, not {wanted}")
                view[...] = array
            try:
                for operand in ending:
                    handles.release(operand)
            except (Exception, SystemExit):
                with blamed_on(backend, f"failed to release an operand of {where}"):
                    raise

        return run


def wait_for(planned: PlannedStep, origin: str) -> None:
    """Let a step's device finish it."""
    if planned.device:
        try:
            planned.device.wait()
        except (Exception, SystemExit):
            with blamed_on(_culprit(planned), f"failed on {planned.node} of {origin}"):
                raise


def _culprit(planned: PlannedStep) -> str:
    """The backend whose code a Python step runs."""
    op = planned.node.op
    if isinstance(op, ops.Permute):
        ends = zip((op.source, op.target), (planned.node.inputs[0], planned.node.output), strict=True)
        return " or ".join(dict.fromkeys(name for name, operand in ends if operand.memory != HOST))
    return str(planned.backend)
