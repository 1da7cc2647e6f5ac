"""Keep 8-bit tensors out of floats where the floats only lead to the next Quantize.

x -> Dequantize -> Sigmoid -> Quantize -> y         x -> Lookup -> y
a, b -> Concat -> Quantize -> y                     a -> Quantize, b -> Quantize -> Concat -> y
"""

from dataclasses import replace

import numpy as np

from neurun_py import semantics
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.symbolic import is_open
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter

_MOST_NODES = 24
_FUNCTIONS = (ops.Unary, ops.Binary, ops.Where, ops.Cast, ops.Dequantize)


def _is_byte(operand: Operand) -> bool:
    quantization = operand.quantization
    return (
        operand.dtype.kind in "iu"
        and operand.dtype.itemsize == 1
        and not (quantization and quantization.axis is not None)
    )


@rule(ops.Quantize, outcome="functions of one byte that became tables: {}")
def tabulate(node: Node, rewriter: Rewriter) -> bool:
    """The table is filled from the definitions, so it holds what `reference` would give."""
    found = _function_of_a_byte(node) if _is_byte(node.output) else None
    if not found:
        return False
    x, members = found
    values = {x: np.arange(256).astype(x.dtype) + x.dtype.type(np.iinfo(x.dtype).min)}

    def value_of(operand: Operand) -> np.ndarray:
        if operand.constant:
            return operand.data.reshape(1)
        if operand not in values:
            assert operand.producer
            (values[operand],) = semantics.evaluate(operand.producer, list(map(value_of, operand.producer.inputs)))
        return values[operand]

    table = value_of(node.output)
    if x.type == node.output.type and (table == values[x]).all() and not any(each.pin for each in members):
        rewriter.bypass(node, x)
        return True
    return rewriter.replace(node, ops.Lookup(dtype=node.output.dtype, table=tuple(table.tolist())), [x], members)


def _function_of_a_byte(last: Node) -> tuple[Operand, list[Node]] | None:
    """The nearest 8-bit operand on which alone the result depends, and the nodes from there on."""
    members, leaves = [last], []
    for node in members:
        if len(members) > _MOST_NODES or is_open(node.op) or semantics.refusal(node):
            return None
        for operand in node.inputs:
            maker = operand.producer
            if operand.constant:
                if operand.type.size != 1 or operand.quantization:
                    return None
            elif _is_byte(operand):
                leaves.append(_lineage(operand))
            elif not (maker and isinstance(maker.op, _FUNCTIONS)) or operand.quantization:
                return None
            elif maker not in members:
                members.append(maker)
    x = next((x for x in leaves[0] if all(x in other for other in leaves)), None) if leaves else None
    if x is None or x.shape != last.output.shape:
        return None
    tables = [operand.producer for lineage in leaves for operand in lineage[: lineage.index(x)] if operand.producer]
    return x, [*members, *tables]


def _lineage(operand: Operand) -> list[Operand]:
    """The operand, and those from which it comes through tables."""
    found = [operand]
    while len(found) < _MOST_NODES and (maker := found[-1].producer) and isinstance(maker.op, ops.Lookup):
        if not _is_byte(maker.inputs[0]) or maker.inputs[0].constant:
            break
        found.append(maker.inputs[0])
    return found


@rule(ops.Quantize, outcome="concats and pads that move bytes instead of floats: {}")
def quantize_before_move(node: Node, rewriter: Rewriter) -> bool:
    (moved,), y = node.inputs, node.output
    move = moved.producer
    if not (move and isinstance(move.op, ops.Concat | ops.Pad) and moved.sole_consumer and _is_byte(y)):
        return False
    if node.pin or move.pin or not any(x.producer and x.producer.op == ops.Dequantize() for x in move.inputs):
        return False
    op = move.op
    if isinstance(op, ops.Pad):
        if is_open(op.value):
            return False
        op = replace(op, value=semantics.evaluate(node, [np.array([op.value]).astype(moved.dtype)])[0].item())
    parts = {x: rewriter.graph.new_operand(y.type.with_shape(x.shape), x.name) for x in move.inputs}
    inputs = tuple(parts[x] for x in move.inputs)
    if not rewriter.support.takes(replace(move, op=op, inputs=inputs, outputs=(y,)), move):
        return False
    rewriter.graph.remove(node)
    rewriter.graph.remove(move)
    for x, part in parts.items():
        rewriter.add(node.op, [x], [part], like=replace(node, position=move.position))
    rewriter.add(op, inputs, [y], like=move)
    return True
