"""The memory planner: one arena, in which operands whose lifetimes do not meet share their bytes."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from neurun_py.compiler.offsets import Allocation, Stacking, most_live_bytes, pack, spread
from neurun_py.contract import CompiledStep, Group, Step, View
from neurun_py.executable.calling import SLACK
from neurun_py.ir import HOST, Graph, Operand
from neurun_py.ir.symbolic import clamped, is_open, typical
from neurun_py.simd.block import Form, flatten, walk
from neurun_py.simd.kernel import Buffer, Kernel, Scratch


@dataclass(frozen=True)
class Call:
    """A kernel, with its parameters as words."""

    form: Form
    words: list[Any]
    parts: int


@dataclass(frozen=True)
class Arena:
    """With open dimensions, `blocks` and `nbytes` are for typical shapes. A binding lays the blocks out anew."""

    nbytes: int
    blocks: Sequence[Allocation]
    sizes: Sequence[int]  # of the blocks, open or not
    homes: dict[Hashable, tuple[int, int]]  # for operands and scratch: the block's number, and the offset within it
    calls: Sequence[Sequence[Call]]  # for each step; which copies are needed depends on the plan
    guarded: bool

    @cached_property
    def stacking(self) -> Stacking:
        return Stacking(self.blocks)

    @property
    def live_bytes(self) -> int:
        return most_live_bytes(self.blocks) + 2 * SLACK

    def offsets(self, sizes: Sequence[Any], largest: Callable[[Iterable[Any]], Any] = max) -> tuple[list[Any], Any]:
        """Where blocks of these sizes start, and the arena's size. Any numbers serve that `largest` can compare."""
        starts, end = spread(sizes) if self.guarded else self.stacking.offsets(sizes, largest)
        return starts, end + SLACK

    def resized(self, sizes: Sequence[int]) -> "Arena":
        starts, nbytes = self.offsets(sizes)
        laid_out = zip(self.blocks, sizes, starts, strict=True)
        blocks = [replace(block, nbytes=size, offset=start) for block, size, start in laid_out]
        return replace(self, nbytes=nbytes, blocks=blocks, sizes=sizes)


def plan_arena(graph: Graph, steps: Sequence[tuple[Group, Step]]) -> Arena:
    lifetimes = _lifetimes(graph, steps)
    sharing = _Sharing(lifetimes)
    calls = []
    for number, (group, step) in enumerate(steps):
        kernels = sharing.resolve(number, group, step) if isinstance(step, CompiledStep) else []
        calls.append([_call(kernel) for kernel in kernels])
        for word in (word for call in calls[-1] for word in walk(call.words)):
            if isinstance(word, Buffer) and isinstance(word.owner, Scratch):
                sharing.blocks[word.owner] = Allocation(None, word.owner.nbytes, number, number)
    blocks = list(sharing.blocks.values())
    sizes = [block.nbytes for block in blocks]
    for block in blocks:
        block.nbytes = clamped(typical(block.nbytes), 1) if is_open(block.nbytes) else block.nbytes
    guarded = bool(os.environ.get("NEURUN_GUARD_ARENA"))
    if guarded:
        starts, end = spread([block.nbytes for block in blocks])
        for block, start in zip(blocks, starts, strict=True):
            block.offset = start
    else:
        end = pack(blocks)
    homes: dict[Hashable, tuple[int, int]] = {owner: (number, 0) for number, owner in enumerate(sharing.blocks)}
    for operand in sharing.homes:
        root, offset = sharing.root(operand)
        homes[operand] = homes[root][0], offset
    return Arena(end + SLACK, blocks, sizes, homes, calls, guarded)


def _call(kernel: Kernel) -> Call:
    words: list[Any] = []
    return Call(flatten(kernel, words), words, kernel.parts)


def _lifetimes(graph: Graph, steps: Sequence[tuple[Group, Step]]) -> dict[Any, Allocation]:
    blocks = {operand: Allocation(operand, operand.type.nbytes, -1, -1) for operand in graph.inputs.values()}
    for number, (group, _) in enumerate(steps):
        for operand in group.inputs:
            if operand.memory == HOST:
                blocks[operand].last = number
        for operand in group.outputs:
            if operand.memory == HOST:
                blocks[operand] = Allocation(operand, operand.type.nbytes, number, number)
    for operand in graph.outputs.values():
        if operand.constant is None:
            blocks[operand].last = len(steps)
    return blocks


class _Sharing:
    """Which operands lie inside others. Only the outermost keeps a block, whose life covers them all."""

    def __init__(self, blocks: dict[Any, Allocation]) -> None:
        self.blocks = blocks
        self.homes: dict[Operand, tuple[Operand, int]] = {}

    def root(self, operand: Operand) -> tuple[Operand, int]:
        path, offset = [], 0
        while operand in self.homes:
            path.append((operand, offset))
            operand, distance = self.homes[operand]
            offset += distance
        for inner, passed in path:
            self.homes[inner] = operand, offset - passed
        return operand, offset

    def resolve(self, number: int, group: Group, step: CompiledStep) -> list[Kernel]:
        """Take up what the step offers, and return the kernels that it then has to run."""
        for view in step.views:
            self._move_into(view)
        for output, source in step.overwrites:
            root = self._whole_block(source)
            if not root or self.blocks[root].last != number or output not in self.blocks:
                continue
            # A part of the block that is read beside the whole would be overwritten too early.
            if all(self._whole_block(other) for other in group.inputs if self.root(other)[0] is root):
                self._move_into(View(output, source))
                self.blocks[root].last = max(self.blocks[root].last, number + 1)  # so that it is overwritten once
        copies = []
        for view, copy in step.placements:
            root = self._whole_block(view.part)
            # A part keeps its whole alive, so only a part that is needed no longer than that moves in.
            if root and root is not view.whole and self.blocks[root].last == number:
                self._move_into(View(root, view.whole, view.offset))
            else:
                copies.append(copy)
        return [*step.kernels, *copies]

    def _whole_block(self, operand: Operand) -> Operand | None:
        if operand.constant is not None:
            return None
        root, _ = self.root(operand)
        return root if root.type.nbytes == operand.type.nbytes else None

    def _move_into(self, view: View) -> None:
        part, whole = self.blocks.pop(view.part), self.blocks[self.root(view.whole)[0]]
        whole.first, whole.last = min(whole.first, part.first), max(whole.last, part.last)
        self.homes[view.part] = view.whole, view.offset
