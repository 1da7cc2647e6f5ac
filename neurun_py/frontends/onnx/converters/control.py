"""Branches that are decided at load, short loops, and the sequences that go with them.

For any other branch or loop these raise `NotKnown`, and a control runs it.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from neurun_py.executable.controls import Scanned
from neurun_py.frontends.known import NotKnown
from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.bags import all_passes_at_once
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.onnx.file import FileGraph, FileNode
from neurun_py.frontends.stages import MOST_UNROLLED, MOST_UNROLLED_NODES
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, Shape, ops
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import BOOL

# Each length of a sequence needs a plan of its own, so a loop that carries one is unrolled much further.
LONGEST_SEQUENCE = 4096


@converts("If")
def branch(node: Builder, condition: Operand) -> list[Any]:
    return node.inline(node["then_branch" if node.scalar(condition) else "else_branch"], [])


def _check_length(count: int) -> None:
    if count > LONGEST_SEQUENCE:
        raise Unsupported(f"its sequence is longer than the limit of {LONGEST_SEQUENCE}")


def _stacked(node: Builder, steps: list[Operand], axis: int = 0) -> Operand:
    if not steps:
        raise NotKnown
    return node.stack(steps, node.axis(axis, len(steps[0].shape) + 1))


def number_shape(body: FileGraph) -> Shape:
    """A Loop's body gets the pass's number as a scalar, or where it declares that as a vector of one."""
    return (1,) if body.inputs and len(body.declared[body.inputs[0]].shape) == 1 else ()


@converts("Loop", sequences=True)
def loop(node: Builder, count: Operand | None = None, condition: Operand | None = None, *states: Any) -> list[Any]:
    body, carried = node["body"], list(states)
    collected: list[list[Any]] = [[] for _ in body.outputs[1 + len(states) :]]
    going: Any = condition or node.constant(True, BOOL)
    if results := all_passes_at_once(node, count, going, states, number_shape(body)):
        return results
    has_sequence = any(isinstance(state, list) for state in states)
    most = LONGEST_SEQUENCE if has_sequence else MOST_UNROLLED
    if count and not has_sequence and not (count.constant and (condition or node.integer(count) <= most)):
        raise NotKnown
    most_nodes = math.inf if has_sequence else len(node.graph) + MOST_UNROLLED_NODES
    for step in range(node.integer(count)) if count else itertools.count():
        if condition and going.constant and not node.scalar(going):
            break
        if step == most or len(node.graph) > most_nodes or (condition and not going.constant):
            raise NotKnown
        going, *results = node.inline(body, [node.constant(np.full(number_shape(body), step)), going, *carried])
        carried = results[: len(states)]
        for steps, result in zip(collected, results[len(states) :], strict=True):
            steps.append(result)
    return [*carried, *(_stacked(node, steps) for steps in collected)]


@converts("Scan")
def scan(node: Builder, *inputs: Any) -> list[Any]:
    form = ScanForm.of(node.node)
    carried, scanned = list(inputs[: form.states]), inputs[form.states :]
    collected: list[list[Any]] = [[] for _ in form.outputs]
    pieces, most_nodes = [], len(node.graph) + MOST_UNROLLED_NODES
    for x, (axis, direction) in zip(scanned, form.inputs, strict=True):
        axis = node.axis(axis, len(x.shape))
        if is_open(x.shape[axis]) or x.shape[axis] > MOST_UNROLLED:
            raise NotKnown
        pieces.append(_unstacked(node, x, axis)[::direction])
    for step in zip(*pieces, strict=True):
        if len(node.graph) > most_nodes:
            raise NotKnown
        results = node.inline(node["body"], [*carried, *step])
        carried = results[: form.states]
        for steps, result in zip(collected, results[form.states :], strict=True):
            steps.append(result)
    outputs = zip(collected, form.outputs, strict=True)
    return [*carried, *(_stacked(node, steps[::direction], axis) for steps, (axis, direction) in outputs)]


class ScanForm(NamedTuple):
    states: int
    inputs: tuple[Scanned, ...]  # those that follow the states
    outputs: tuple[Scanned, ...]

    @staticmethod
    def of(node: FileNode) -> "ScanForm":
        if node.opset < 9:
            raise Unsupported("its form in opset 8, with a batch axis, is not supported")
        states = len(node.inputs) - node.attributes["num_scan_inputs"]
        require(0 <= states < len(node.inputs), "num_scan_inputs does not fit its inputs")

        def settings(side: str, count: int) -> tuple[Scanned, ...]:
            axes, backward = (
                node.attributes.get(f"scan_{side}_{name}", [0] * count) for name in ("axes", "directions")
            )
            require(len(axes) == len(backward) == count, f"it needs an axis and a direction for each {side}")
            return tuple(Scanned(axis, -1 if back else 1) for axis, back in zip(axes, backward, strict=True))

        collected = len(node.attributes["body"].outputs) - states
        return ScanForm(states, settings("input", len(node.inputs) - states), settings("output", collected))


def _unstacked(node: Builder, x: Operand, axis: int) -> list[Operand]:
    _check_length(x.shape[axis])
    return [node.pick(x, axis, index) for index in range(x.shape[axis])]


@converts("SequenceEmpty", "SequenceConstruct")
def sequence(node: Builder, *items: Operand) -> list[list[Operand]]:
    return [list(items)]


@converts("SequenceLength", sequences=True)
def sequence_length(node: Builder, items: list[Operand]) -> Operand:
    return node.constant(len(items))


def _position(node: Builder, position: Operand, items: list[Operand], spare: int = 0) -> int:
    index = node.integer(position)
    require(-len(items) <= index < len(items) + spare, f"position {index} is outside a sequence of {len(items)}")
    return index + len(items) if index < 0 else index


@converts("SequenceAt", sequences=True)
def sequence_at(node: Builder, items: list[Operand], position: Operand) -> Operand:
    return items[_position(node, position, items)]


@converts("SequenceInsert", sequences=True)
def sequence_insert(node: Builder, items: list[Operand], x: Operand, position: Operand | None = None) -> list[Any]:
    index = _position(node, position, items, spare=1) if position else len(items)
    return [[*items[:index], x, *items[index:]]]


@converts("SequenceErase", sequences=True)
def sequence_erase(node: Builder, items: list[Operand], position: Operand | None = None) -> list[Any]:
    index = _position(node, position or node.constant(-1), items)
    return [items[:index] + items[index + 1 :]]


@converts("SplitToSequence")
def split_to_sequence(node: Builder, x: Operand, split: Operand | None = None) -> list[Any]:
    axis = node.axis(node["axis"], len(x.shape))
    if split is None and not node["keepdims"]:
        return [_unstacked(node, x, axis)]
    sizes, extent = node.ints(split) or [1], x.shape[axis]
    if split is None or not split.shape:
        require(sizes[0] > 0, "its parts are empty")
        _check_length(extent // sizes[0])
        sizes = [min(sizes[0], extent - start) for start in range(0, extent, sizes[0])]
    return [list(node.emit_all(ops.Split(axis=axis, sizes=tuple(sizes)), [x]))]


@converts("ConcatFromSequence", sequences=True)
def concat_from_sequence(node: Builder, items: list[Operand]) -> Operand:
    require(items, "its sequence is empty")
    if node["new_axis"]:
        return _stacked(node, items, node["axis"])
    return node.concat(items, node.axis(node["axis"], len(items[0].shape)))
