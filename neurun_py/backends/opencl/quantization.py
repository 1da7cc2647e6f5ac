"""The fields of the structs in fixed_point.cl and bytes.cl."""

import math
from typing import Any

import numpy as np

from neurun_py import semantics
from neurun_py.backends.opencl.programs import MIXED
from neurun_py.ir import Node, Operand, Rescale, Rounding, ops

Fields = dict[str, Any]

COMBINATIONS = {ops.Add: "SUM", ops.Sub: "DIFFERENCE", ops.Mul: "PRODUCT", ops.SquaredDifference: "SQUARED_DIFFERENCE"}


def stored_zero(operand: Operand) -> int:
    return operand.quantization.zero_point if operand.quantization else 0


def flip_of(operand: Operand) -> int:
    return 128 * (operand.dtype == np.int8)


def encoding(operand: Operand) -> Fields:
    return (
        {} if operand.dtype.kind == "f" else {"flip": flip_of(operand), "zero": stored_zero(operand) + flip_of(operand)}
    )


def bounds(operand: Operand, clamp: ops.Clamp = ops.NO_CLAMP) -> Fields:
    limits = np.iinfo(operand.dtype)
    low, high = (int(min(max(bound, limits.min), limits.max)) for bound in clamp)
    return {"low": low, "high": high}


def value_range(operand: Operand, clamp: ops.Clamp = ops.NO_CLAMP) -> Fields:
    return {"zero": stored_zero(operand), **bounds(operand, clamp)}


def odd_rescale(node: Node) -> str | None:
    """Shifts in OpenCL C count modulo the width."""
    for rescale in filter(None, [getattr(node.op, "rescale", None), *(getattr(node.op, "input_rescales", ()) or ())]):
        is_fixed = rescale.rounding in (Rounding.DOUBLE, Rounding.SINGLE)
        if min(rescale.multipliers) < 0 or max(rescale.shifts) > 30 or (is_fixed and min(rescale.shifts) < -31):
            return "its scale is negative, or out of range"
    return None


def rescale_table(rescale: Rescale, channels: int) -> np.ndarray:
    table = np.zeros(channels, MIXED.structs["Rescale"])
    table["rounding"] = MIXED.enums[rescale.rounding.name]
    table["multiplier"], table["shift"], table["scale"] = rescale.multipliers, rescale.shifts, rescale.scales
    if rescale.rounding is Rounding.FLOAT64_AWAY:
        parts = [math.frexp(scale) for scale in rescale.scales]
        mantissas = np.array([int(math.ldexp(fraction, 53)) for fraction, _ in parts])
        table["upper"], table["lower"] = divmod(mantissas, 1 << 32)
        table["shift"] = [exponent - 53 for _, exponent in parts]
    return table


def rescale_fields(rescale: Rescale) -> Fields:
    (row,) = table = rescale_table(rescale, 1)
    return {name: row[name] for name in table.dtype.names or ()}


def combination(node: Node, first: int = 0) -> Fields:
    """A quantised Add or the like. `first` is the input that the kernel calls `a`."""
    op, order = node.op, {"a": first, "b": 1 - first}
    assert isinstance(op, ops.Arithmetic) and op.rescale
    fields = {f"zero_{side}": stored_zero(node.inputs[index]) for side, index in order.items()}
    scales = {side: rescale_fields(op.input_rescales[i]) for side, i in order.items()} if op.input_rescales else {}
    return {
        "function": COMBINATIONS[type(op)],
        "left_shift": op.left_shift,
        "rescales_inputs": bool(scales),
        "result": rescale_fields(op.rescale),
        "range": value_range(node.output, op.clamp),
        **fields,
        **scales,
    }


def byte_table(node: Node) -> np.ndarray:
    """The result for each of the 256 bytes, worked out at load."""
    return semantics.evaluate(node, [np.arange(256, dtype=np.uint8).view(node.inputs[0].dtype)], for_table=True)[0]
