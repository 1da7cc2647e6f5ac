"""Turn functions of one 8-bit tensor into tables, and keep such tensors out of floats that only lead to a Quantize.

x -> Dequantize -> Sigmoid -> Quantize -> y         x -> Lookup -> y
x -> Sigmoid -> Mul(x) -> y, all in 8 bits          x -> Lookup -> y
a, b -> Concat -> Quantize -> y                     a -> Quantize, b -> Quantize -> Concat -> y
"""

from dataclasses import replace

import numpy as np

from neurun_py import semantics
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.graph import is_bytes
from neurun_py.ir.symbolic import is_open
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter
from neurun_py.semantics.domains import faults_of

_MOST_NODES = 24
_FUNCTIONS = (ops.Unary, ops.Binary, ops.Where, ops.Cast, ops.Dequantize)
_LINKS = (ops.Unary, ops.Binary, ops.Requantize, ops.Lookup)


def _is_per_channel(operand: Operand) -> bool:
    return operand.quantization is not None and operand.quantization.axis is not None


def _is_byte(operand: Operand) -> bool:
    return is_bytes(operand) and not _is_per_channel(operand)


@rule(ops.Quantize, ops.Binary, outcome="functions of one byte that became tables: {}")
def tabulate(node: Node, rewriter: Rewriter) -> bool:
    """The table is filled from the definitions, so it holds what `reference` would give."""
    # Backends tabulate a plain chain of 8-bit operations by themselves.
    is_link = isinstance(node.op, ops.Binary) and _variable(node) is not None
    found = _function_of_a_byte(node) if _is_byte(node.output) and node.output.quantization and not is_link else None
    if not found:
        return False
    x, members = found
    if any(map(faults_of, members)):
        return False
    values = {x: np.arange(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max + 1, dtype=x.dtype)}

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
                if not _is_number(operand):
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
    links = [operand.producer for lineage in leaves for operand in lineage[: lineage.index(x)] if operand.producer]
    return x, [*members, *links]


def _lineage(operand: Operand) -> list[Operand]:
    """The operand, and the 8-bit ones of which it is a function."""
    found = [operand]
    while len(found) < _MOST_NODES and (maker := found[-1].producer) and isinstance(maker.op, _LINKS):
        x = _variable(maker)
        if not (x and _is_byte(x)) or is_open(maker.op) or semantics.refusal(maker):
            break
        found.append(x)
    return found


def _variable(node: Node) -> Operand | None:
    """The only input that is not a single constant."""
    others = {x for x in node.inputs if not _is_number(x)}
    return next((x for x in others if len(others) == 1 and not x.constant), None)


def _is_number(x: Operand) -> bool:
    return bool(x.constant) and x.type.size == 1 and not _is_per_channel(x)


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
