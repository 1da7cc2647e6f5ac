"""Reductions, softmax and normalisations."""

from collections.abc import Sequence

from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import FLOAT32, INT32
from neurun_py.tosa import operators as tosa
from neurun_py.tosa.graph import Tensor
from neurun_py.tosa.mapping import stored
from neurun_py.tosa.mapping.table import maps
from neurun_py.tosa.mapping.unary import square_root, truncated
from neurun_py.tosa.operators import add, mul, reduce, sub, unary

REDUCTIONS: dict[type[ops.Reduction], str] = {
    ops.ReduceAll: "REDUCE_ALL",
    ops.ReduceAny: "REDUCE_ANY",
    ops.ReduceMax: "REDUCE_MAX",
    ops.ReduceMin: "REDUCE_MIN",
    ops.ReduceProd: "REDUCE_PRODUCT",
    ops.ReduceSum: "REDUCE_SUM",
}
_BELOW_HALF = 0.5 - 2**-25


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    total = reduce("REDUCE_SUM", x, axes)
    count = x.size // total.size
    return tosa.binary("INTDIV", total, count) if x.dtype == INT32 else mul(total, 1 / count)


@maps(*REDUCTIONS)
@maps(ops.ReduceMax, ops.ReduceMin, operands="quantized")
def reduction(op: ops.Reduction, node: Node, x: Tensor) -> Tensor:
    return tosa.reshape(reduce(REDUCTIONS[type(op)], x, op.axes), node.output.shape)


@maps(ops.Mean)
def mean(op: ops.Mean, node: Node, x: Tensor) -> Tensor:
    stored.require_computable(node)
    return tosa.reshape(_mean(x, op.axes), node.output.shape)


@maps(ops.ArgMax, ops.ArgMin, operands="any")
def arg_extreme(op: ops.ArgReduction, node: Node, x: Tensor) -> Tensor:
    (axis,) = op.axes
    if isinstance(op, ops.ArgMin):
        x = tosa.negate(x) if x.dtype == FLOAT32 else unary("BITWISE_NOT", x)
    if op.last:
        x = tosa.emit("REVERSE", [x], axis=axis)
    index = tosa.emit("ARGMAX", [x], (*x.shape[:axis], *x.shape[axis + 1 :]), INT32, axis=axis)
    return tosa.reshape(sub(x.shape[axis] - 1, index) if op.last else index, node.output.shape)


@maps(ops.Softmax, ops.LogSoftmax)
def softmax(op: ops.Softmax | ops.LogSoftmax, node: Node, x: Tensor) -> Tensor:
    shifted = sub(x, reduce("REDUCE_MAX", x, [op.axis]))
    beta = getattr(op, "beta", 1)
    weights = unary("EXP", shifted if beta == 1 else mul(shifted, beta))
    total = reduce("REDUCE_SUM", weights, [op.axis])
    return tosa.divide(weights, total) if isinstance(op, ops.Softmax) else sub(shifted, unary("LOG", total))


def _standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return mul(x, unary("RSQRT", add(_mean(mul(x, x), axes), epsilon)))


@maps(ops.LayerNorm, ops.InstanceNorm, ops.RMSNorm)
def normalization(op: ops.Normalization, node: Node, x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    centred = x if isinstance(op, ops.RMSNorm) else sub(x, _mean(x, op.axes))
    return add(mul(_standardised(centred, op.axes, op.epsilon), scale), offset)


@maps(ops.GroupNorm)
def group_norm(op: ops.GroupNorm, node: Node, x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    batch, height, width, channels = x.shape
    groups = tosa.reshape(x, (batch, height * width, op.groups, channels // op.groups))
    standardised = _standardised(sub(groups, _mean(groups, (1, 3))), (1, 3), op.epsilon)
    return add(mul(tosa.reshape(standardised, x.shape), scale), offset)


@maps(ops.QuantizeItems)
def quantize_items(op: ops.QuantizeItems, node: Node, x: Tensor) -> list[Tensor]:
    def nearest(value: Tensor, least: float) -> Tensor:
        value = tosa.clamp(value, least, 127)
        return truncated(add(value, tosa.select(tosa.at_least(value, 0), _BELOW_HALF, -_BELOW_HALF)))

    tosa.require(op.levels != "unsigned", "it has a mapping only for TFLite's levels")
    axes = [axis for axis in range(len(x.shape)) if axis != op.axis]
    low = tosa.binary("MINIMUM", reduce("REDUCE_MIN", x, axes), 0)
    high = tosa.binary("MAXIMUM", reduce("REDUCE_MAX", x, axes), 0)
    is_symmetric = op.levels == "symmetric"
    step = (
        mul(tosa.binary("MAXIMUM", high, tosa.negate(low)), 1 / 127) if is_symmetric else mul(sub(high, low), 1 / 255)
    )
    step = tosa.select(tosa.binary("EQUAL", high, low), 1.0, step)
    if is_symmetric:
        return [nearest(tosa.divide(x, step), -127), step]
    zero = nearest(sub(-128.0, tosa.divide(low, step)), -128)
    return [sub(nearest(add(zero, tosa.divide(x, step)), -128), zero), step]


@maps(ops.L2Normalization)
def l2_normalization(op: ops.L2Normalization, node: Node, x: Tensor) -> Tensor:
    length = square_root(reduce("REDUCE_SUM", mul(x, x), [op.axis]))
    return tosa.divide(x, tosa.binary("MAXIMUM", length, op.epsilon))
