"""Elementwise operations: floats in vectors and with an epilogue, all other types one value at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.backends.opencl import quantization
from neurun_py.backends.opencl.epilogue import ACTIVATIONS, Epilogue, epilogue
from neurun_py.backends.opencl.nests import broadcast_strides, nest, strides_of
from neurun_py.backends.opencl.programs import ELEMENTWISE, MIXED
from neurun_py.backends.opencl.rules import builds, not_floats, wrong_type
from neurun_py.backends.opencl.steps import Buffer, Builder
from neurun_py.ir import Node, Operand, Shape, ops
from neurun_py.ir.graph import is_bytes
from neurun_py.semantics.domains import faults_of

_SHARED: dict[type[ops.Op], str] = {
    kind: kind.name.upper() for kind in (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Mod, ops.Maximum, ops.Minimum)
}
_OF_FLOATS: dict[type[ops.Op], str] = {
    **_SHARED,
    ops.SquaredDifference: "SQUARED_DIFFERENCE",
    ops.PRelu: "PRELU",
    ops.Pow: "POWER",
}
_OF_INTEGERS: dict[type[ops.Op], str] = {
    **_SHARED,
    ops.FloorDiv: "FLOOR_DIV",
    ops.FloorMod: "FLOOR_MOD",
    ops.Neg: "NEG",
    ops.Abs: "ABS",
    ops.LogicalAnd: "AND",
    ops.LogicalOr: "OR",
    ops.LogicalNot: "NOT",
}
_OUTCOMES: dict[type[ops.Op], tuple[str, ...]] = {
    ops.IsNaN: ("UNORDERED",),  # its one input stands for both sides
    ops.Equal: ("EQUAL",),
    ops.NotEqual: ("BELOW", "ABOVE", "UNORDERED"),
    ops.Less: ("BELOW",),
    ops.LessEqual: ("BELOW", "EQUAL"),
    ops.Greater: ("ABOVE",),
    ops.GreaterEqual: ("ABOVE", "EQUAL"),
}
# These mean the same for stored values as for plain ones.
_ON_STORED_VALUES = (ops.Maximum, ops.Minimum, ops.FloorDiv, ops.FloorMod)


def on_floats(
    b: Builder, function: str, sides: Sequence[tuple[Buffer, Shape]], shape: Shape, end: Epilogue | int
) -> None:
    """`end` is an epilogue, or just the output."""
    if isinstance(end, int):
        end = Epilogue({"low": -math.inf, "high": math.inf}, [None] * 3, end)
    loops = nest(shape, *(broadcast_strides(own, len(shape)) for _, own in sides), strides_of(shape))
    vectors = b.vectors(loops["extents"][0])
    fields = {"items": vectors * math.prod(loops["extents"][1:]), "vectors": vectors, "function": function}
    activation = end.fields.get("activation", {}).get("function", "NONE")
    codes = ELEMENTWISE.enums
    b.launch(
        ELEMENTWISE,
        "elementwise",
        {**fields, "nest": loops, "epilogue": end.fields},
        [*(buffer for buffer, _ in sides), end.y, *end.buffers],
        ALL_FUNCTIONS=codes[function] >= codes["POWER"] or codes[activation] >= codes["ABS"],
    )


@builds(*_OF_FLOATS, unless=not_floats, epilogue=True)
def binary(b: Builder, op: ops.Op, node: Node, tail: Sequence[Node]) -> None:
    sides = [(b.read(x), x.shape) for x in node.inputs]
    on_floats(b, _OF_FLOATS[type(op)], sides, node.output.shape, epilogue(b, node, tail))


@builds(*ACTIVATIONS, unless=not_floats)
def unary(b: Builder, op: ops.Op, node: Node, _: Sequence[Node]) -> None:
    (x,) = node.inputs
    on_floats(b, "FIRST", [(b.read(x), x.shape)] * 2, x.shape, epilogue(b, node, [node]))


def affine(b: Builder, x: tuple[Buffer, Shape], scale: Operand, offset: Operand, y: Operand) -> None:
    shape = np.broadcast_shapes(x[1], scale.shape)
    scaled = b.scratch(4 * math.prod(shape))
    on_floats(b, "MUL", [x, (b.read(scale), scale.shape)], shape, scaled)
    on_floats(b, "ADD", [(scaled, shape), (b.read(offset), offset.shape)], y.shape, b.write(y))


@builds(ops.BatchNorm, unless=not_floats)
def batch_norm(b: Builder, op: ops.Op, node: Node, _: Sequence[Node]) -> None:
    x, scale, offset = node.inputs
    affine(b, (b.read(x), x.shape), scale, offset, node.output)


def type_name(operand: Operand) -> str:
    return operand.dtype.name.upper()


def unknown_type(node: Node) -> str | None:
    operands = (*node.inputs, *node.outputs)
    if any(operand.quantization and operand.quantization.axis is not None for operand in operands):
        return "it takes one scale for each tensor"
    return None if all(type_name(x) in MIXED.enums for x in operands) else wrong_type(node)


def _is_quantized(node: Node) -> bool:
    return bool(getattr(node.op, "rescale", None)) or any(x.quantization for x in (*node.inputs, *node.outputs))


def _map(b: Builder, node: Node, function: str, table: np.ndarray | None = None, **fields: Any) -> None:
    y, inputs = node.output, (node.inputs * 3)[:3]
    loops = nest(y.shape, *(broadcast_strides(x.shape, len(y.shape)) for x in inputs))
    if faults := faults_of(node):
        check = {"items": y.type.size, "type": type_name(inputs[1]), "nest": loops}
        check |= {"zero": faults.zero, "overflows": faults.least is not None, "is_root": faults.is_root}
        b.launch(MIXED, "check_domain", check, [*map(b.read, inputs[:2]), b.scratch(f"{node}: {faults.problem}")])
    fields |= {f"type_{side}": type_name(x) for side, x in zip("abcy", (*inputs, y), strict=True)}
    fields |= {"items": y.type.size, "function": function, "nest": loops}
    b.launch(MIXED, "map", fields, [*map(b.read, inputs), b.write(y), None if table is None else b.table(table)])


def _not_integers(node: Node) -> str | None:
    if node.output.dtype.kind == "f" or (_is_quantized(node) and not isinstance(node.op, _ON_STORED_VALUES)):
        return wrong_type(node)
    has_clamp = getattr(node.op, "clamp", ops.NO_CLAMP) != ops.NO_CLAMP
    return "it takes no activation of plain integers" if has_clamp else unknown_type(node)


@builds(*_OF_INTEGERS, unless=_not_integers)
def integers(b: Builder, op: ops.Op, node: Node, _: Sequence[Node]) -> None:
    _map(b, node, _OF_INTEGERS[type(op)])


@builds(*_OUTCOMES, unless=lambda node: wrong_type(node) if _is_quantized(node) else unknown_type(node))
def compare(b: Builder, op: ops.Op, node: Node, _: Sequence[Node]) -> None:
    _map(b, node, "COMPARE", outcomes=sum(1 << MIXED.enums[outcome] for outcome in _OUTCOMES[type(op)]))


def _saturates(node: Node) -> str | None:
    return "its Cast does not saturate" if getattr(node.op, "saturate", False) else unknown_type(node)


@builds(ops.Where, ops.Cast, unless=_saturates)
def select_or_cast(b: Builder, op: ops.Op, node: Node, _: Sequence[Node]) -> None:
    _map(b, node, op.name.upper())


def _not_scaled(node: Node) -> str | None:
    if not _is_quantized(node) or any(x.dtype.itemsize > 4 for x in (*node.inputs, *node.outputs)):
        return wrong_type(node)
    return unknown_type(node) or quantization.odd_rescale(node)


@builds(*quantization.COMBINATIONS, unless=_not_scaled)
def combine(b: Builder, op: ops.Op, node: Node, _: Sequence[Node]) -> None:
    _map(b, node, "COMBINE", numbers=quantization.combination(node))


@builds(ops.Quantize, unless=_not_scaled)
def quantize(b: Builder, op: ops.Quantize, node: Node, _: Sequence[Node]) -> None:
    y = node.output
    scale = {"scale": y.quantization.scale if y.quantization else 1, "rounding": op.rounding.name}
    _map(b, node, "QUANTIZE", numbers={"result": scale, "range": quantization.value_range(y)})


@builds(ops.Dequantize, unless=_not_scaled)
def dequantize(b: Builder, op: ops.Dequantize, node: Node, _: Sequence[Node]) -> None:
    scales = node.inputs[0].quantization
    assert scales
    _map(b, node, "DEQUANTIZE", numbers={"zero_a": scales.zero_point, "result": {"scale": scales.scale}})


@builds(ops.Requantize, unless=_not_scaled)
def requantize(b: Builder, op: ops.Requantize, node: Node, _: Sequence[Node]) -> None:
    numbers = {"result": quantization.rescale_fields(op.rescale), "range": quantization.value_range(node.output)}
    _map(b, node, "REQUANTIZE", numbers={"zero_a": quantization.stored_zero(node.inputs[0]), **numbers})


def _no_table(node: Node) -> str | None:
    fits = is_bytes(node.inputs[0]) and node.output.dtype.kind != "f" and node.output.dtype.itemsize <= 4
    return unknown_type(node) if fits else wrong_type(node)


@builds(ops.Unary, ops.Lookup, unless=_no_table)
def look_up(b: Builder, op: ops.Op, node: Node, _: Sequence[Node]) -> None:
    _map(b, node, "LOOKUP", quantization.byte_table(node).astype(np.int32))
