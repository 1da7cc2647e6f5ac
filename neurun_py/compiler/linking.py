"""From a plan to its executable: every size becomes a slot, and every address a word that the loader completes."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from neurun_py.compiler.callbacks import PythonSteps
from neurun_py.compiler.layout import Layout, tape_of
from neurun_py.compiler.outside import choose_outside
from neurun_py.compiler.plan import Plan, PlannedStep
from neurun_py.contract import CompiledStep
from neurun_py.executable import records
from neurun_py.executable.arrays import address_of, aligned, aligned_whole
from neurun_py.executable.calling import ALIGNMENT
from neurun_py.executable.formulas import Table
from neurun_py.executable.records import Code, Executable, Lazy, Output, Slot, Step, View
from neurun_py.ir import Operand, ops
from neurun_py.ir.symbolic import Dim, OpenTable, Real, is_open
from neurun_py.kernels.formulas import Evaluate
from neurun_py.kernels.loop import Help, RunCalls
from neurun_py.runtime import processor
from neurun_py.runtime.tickets import TICKETS
from neurun_py.simd import cache
from neurun_py.simd.block import Form, Nested, flatten
from neurun_py.simd.kernel import Buffer, Capacity, Words

_WORD_BYTES = 8


def link(plan: Plan, all_in_arena: bool = False) -> Executable:
    return _Linker(plan, all_in_arena).executable()


def compile_together(executables: Iterable[Executable], cores: int) -> None:
    """Compile the kernels of several that `link` gave, with one count of progress."""
    cache.machine_code([form for each in executables for form in cast(_Kernels, each.code).forms], cores)


class _Kernels(Lazy[Code]):
    def __init__(self, forms: list[Form], has_threads: bool, is_open: bool, cores: int) -> None:
        super().__init__(functools.partial(_code, forms, has_threads, is_open, cores))
        self.forms = forms


class _Linker:
    def __init__(self, plan: Plan, all_in_arena: bool) -> None:
        self._plan, self._homes, self._tape = plan, plan.arena.homes, tape_of(plan)
        # These come first, so that a sketch of the outputs need not lay out the arena.
        self._outputs = [self._output(name) for name in plan.graph.outputs]
        self._outside, operands = (None, []) if all_in_arena or plan.arena.guarded else choose_outside(plan, self._tape)
        self._outside_operands = {operand: number for number, operand in enumerate(operands)}
        self._outside_blocks = {self._homes[operand][0]: number for number, operand in enumerate(operands)}
        self._layout = Layout(plan.arena, self._tape, self._outside_blocks)
        self._words: list[Any] = []
        # For each field of `records.Words`: pairs of a word's place and a number.
        self._patches: dict[str, list[tuple[int, int]]] = {field: [] for field in records.Words._fields[1:]}
        self._forms: dict[Form, int] = {}
        self._tables: dict[int, tuple[int, Table]] = {}  # like the arrays
        self._arrays: dict[int, tuple[int, np.ndarray]] = {}  # by identity, each with its number

    def executable(self) -> Executable:
        plan, tape = self._plan, self._tape
        calls = [call for step in plan.arena.calls for call in step]
        self._append([word for call in calls for word in (call.form, Words(call.words), call.parts)])
        threads = min(plan.threads, max((plan.threads if is_open(x.parts) else x.parts for x in calls), default=1))
        inputs = {name: self._view(x) for name, x in plan.graph.inputs.items() if x not in self._outside_operands}
        outputs = tuple(map(self._placed, self._outputs))
        steps = tuple(map(self._step, plan.steps, map(len, plan.arena.calls)))
        groups = [planned.group for planned, step in zip(plan.steps, steps, strict=True) if step.is_callback]
        views = {x: self._view(x) for group in groups for x in (*group.inputs, *group.outputs) if x in self._homes}
        tables, guarded_blocks = tuple(table for _, table in self._tables.values()), self._guarded_blocks()
        patches = [np.array(pairs, np.int64).reshape(-1, 2).T.copy() for pairs in self._patches.values()]
        return Executable(
            formulas=tape.finish(),
            is_open=bool(plan.range),
            arena_bytes=self._layout.nbytes,
            inputs=inputs,
            outputs=outputs,
            outside=self._outside,
            steps=steps,
            threads=threads,
            words=records.Words(np.array(self._words, np.int64), *patches),
            tables=tables,
            arrays=tuple(array for _, array in self._arrays.values()),
            code=_Kernels(list(self._forms), threads > 1, bool(plan.range), plan.threads),
            guarded_blocks=guarded_blocks,
            callbacks=PythonSteps(plan, views) if groups or plan.shaped else None,
        )

    def _view(self, operand: Operand) -> View:
        offset = self._tape.slot(self._layout.offset(*self._homes[operand]))
        return View(operand.dtype, offset, tuple(map(self._tape.slot, operand.shape)))

    def _output(self, name: str) -> Output:
        graph = self._plan.graph
        y = graph.outputs[name]
        output = Output(
            name, y.dtype, tuple(map(self._tape.slot, y.shape)), y.quantization, counted=graph.counts.get(name)
        )
        if y.constant:
            return output._replace(constant=np.array(y.data))
        return output._replace(elements=self._elements(y))

    def _placed(self, output: Output) -> Output:
        y = self._plan.graph.outputs[output.name]
        return output if y.constant or y in self._outside_operands else output._replace(offset=self._view(y).offset)

    def _elements(self, operand: Operand) -> tuple[Slot, ...] | None:
        while operand.producer and isinstance(operand.producer.op, ops.Permute):
            (operand,) = operand.producer.inputs
        if not (operand.producer and isinstance(operand.producer.op, ops.Sizes)):
            return None
        plain = float if operand.dtype.kind == "f" else int
        return tuple(self._tape.slot(x if is_open(x) else plain(x)) for x in operand.producer.op.values)

    def _step(self, planned: PlannedStep, calls: int) -> Step:
        if not isinstance(planned.step, CompiledStep):
            return Step(0, is_callback=True)
        return Step(
            calls, (f"{planned.node}: ", *self._tape.text(planned.step.failure)) if planned.step.failure else ()
        )

    def _guarded_blocks(self) -> tuple[tuple[str, Slot, Slot], ...] | None:
        arena, layout = self._plan.arena, self._layout
        if not arena.guarded:
            return None
        return tuple(
            (
                f"{block.operand or 'scratch'} of step {block.first}",
                self._tape.slot(layout.offset(n, 0)),
                self._tape.slot(size),
            )
            for n, (block, size) in enumerate(zip(arena.blocks, arena.sizes, strict=True))
        )

    def _append(self, words: Sequence[Any]) -> int:
        start = len(self._words)
        self._words += words
        for place, word in enumerate(words, start):
            if type(word) is not int:
                self._words[place] = self._resolved(place, word)
        return start

    def _resolved(self, place: int, word: Any) -> int:
        if isinstance(word, Form):
            return self._patched("kernels", place, self._forms.setdefault(word, len(self._forms)))
        if isinstance(word, Nested | Words):
            start = self._append([word.form, *word.words] if isinstance(word, Nested) else word)
            return self._patched("pointers", place, 0, _WORD_BYTES * start)
        if isinstance(word, Buffer):
            block, within = self._homes[word.owner]
            return self._number(
                place, self._layout.offset(block, within + word.offset), self._outside_blocks.get(block)
            )
        if isinstance(word, Capacity):
            number = self._outside_operands.get(word.owner)
            spare_rows = None if number is None else len(self._outside_operands) + number
            return self._number(place, word.owner.shape[-2], spare_rows)
        if isinstance(word, Dim):
            return self._number(place, word)
        if isinstance(word, Real):
            return self._patched("slots", place, self._tape.float_word(word))
        if isinstance(word, OpenTable):
            table = self._tape.table(word)
            return self._patched("tables", place, self._tables.setdefault(id(table), (len(self._tables), table))[0])
        return self._array(place, word) if isinstance(word, np.ndarray) else int(word)

    def _number(self, place: int, value: Any, outside: int | None = None) -> int:
        """A word that is moved for each run is a slot in any case, so that a binding restores it."""
        if outside is not None:
            self._patched("outside", place, outside)
        elif isinstance(value, int | np.integer):
            return int(value)
        return self._patched("slots", place, self._tape.slot(value))

    def _array(self, place: int, array: np.ndarray) -> int:
        if array is TICKETS:
            return self._patched("arrays", place, -1)
        array = array if array.size else aligned(array)
        whole = aligned_whole(array)
        if whole is None or address_of(array) % ALIGNMENT or not array.flags.c_contiguous:
            raise TypeError("a kernel takes only arrays from `aligned` or a WeightStore")
        number, _ = self._arrays.setdefault(id(whole), (len(self._arrays), whole))
        return self._patched("arrays", place, number, address_of(array) - address_of(whole))

    def _patched(self, field: str, place: int, number: int, word: int = 0) -> int:
        self._patches[field].append((place, number))
        return word


def _code(forms: list[Form], has_threads: bool, is_open: bool, cores: int) -> Code:
    nothing = np.zeros(0, np.int32), 0, np.zeros(0, np.int64)
    own = [RunCalls(), has_threads and Help(), is_open and Evaluate(code=nothing[0], count=0, slots=nothing[2])]
    routines = [flatten(kernel, []) if kernel else None for kernel in own]
    wanted = [*forms, *filter(None, routines)]
    content, offsets = bytearray(), {}
    for form, code in zip(wanted, cache.machine_code(wanted, cores), strict=True):
        offsets[form] = len(content)
        content += code + bytes(-len(code) % ALIGNMENT)
    run, *others = [form and offsets[form] for form in routines]
    kernels = tuple(offsets[form] for form in forms)
    return Code(processor.target().needs, np.frombuffer(content, np.uint8), kernels, run, *others)  # type: ignore[arg-type]
