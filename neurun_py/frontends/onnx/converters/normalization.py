"""The normalisations."""

import math

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.onnx.converters.windows import from_image, to_image
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import equal

# In deviations. `x * gain + shift` loses as many digits as this ratio has, so a farther mean is subtracted first.
_FARTHEST_FOLDED_MEAN = 8


def _per_channel(node: Builder, values: Operand, x: Operand) -> Operand:
    channels = x.shape[1:2] or (1,)
    fits = len(values.shape) == 1 and equal(*values.shape, *channels)
    require(fits, f"{values.type} does not have one value for each channel of {x.type}")
    return node.along(node.cast(values, x.dtype), 1, len(x.shape))


@converts("BatchNormalization")
def batch_norm(
    node: Builder, x: Operand, scale: Operand, offset: Operand, mean: Operand, variance: Operand
) -> list[Operand]:
    """In training mode it normalises by the batch's own statistics. Before opset 14, further outputs ask for that."""
    scale, offset, mean, variance = (node.cast(values, x.dtype) for values in (scale, offset, mean, variance))
    if not (node.get("training_mode") if node.node.opset >= 14 else len(node.node.outputs) > 1):
        return [_normalized(node, x, scale, offset, mean, variance)]
    if node.wants(3) or node.wants(4) or not node.get("spatial", 1):
        raise Unsupported("in training mode, its saved statistics and spatial = 0 are not supported")
    average = ops.Mean(axes=(0, *range(2, len(x.shape))))
    own_mean = node.emit(average, x)
    own_variance = node.emit(average, node.emit(ops.SquaredDifference(), x, _per_channel(node, own_mean, x)))
    running = [
        node.emit(
            ops.Add(), node.emit(ops.Mul(), old, node["momentum"]), node.emit(ops.Mul(), new, 1 - node["momentum"])
        )
        for old, new in ((mean, own_mean), (variance, own_variance))
    ]
    return [_normalized(node, x, scale, offset, own_mean, own_variance), *running]


def _normalized(
    node: Builder, x: Operand, scale: Operand, offset: Operand, mean: Operand, variance: Operand
) -> Operand:
    deviation = node.emit(ops.Sqrt(), node.emit(ops.Add(), variance, node["epsilon"]))
    gain = node.emit(ops.Div(), scale, deviation)

    def aligned(values: Operand) -> Operand:
        return _per_channel(node, values, x) if node.get("spatial", 1) else values

    distance = node.emit(ops.Div(), mean, deviation)
    if distance.constant and (np.abs(distance.data) <= _FARTHEST_FOLDED_MEAN).all():
        offset = node.emit(ops.Sub(), offset, node.emit(ops.Mul(), mean, gain))
    else:
        x = node.emit(ops.Sub(), x, aligned(mean))
    return node.emit(ops.BatchNorm(), x, aligned(gain), aligned(offset))


@converts("InstanceNormalization")
def instance_norm(node: Builder, x: Operand, scale: Operand, offset: Operand) -> Operand:
    op = ops.InstanceNorm(axes=tuple(range(2, len(x.shape))), epsilon=node["epsilon"])
    return node.emit(op, x, _per_channel(node, scale, x), _per_channel(node, offset, x))


@converts("GroupNormalization")
def group_norm(node: Builder, x: Operand, scale: Operand, offset: Operand) -> Operand:
    require(len(x.shape) >= 2, "it needs an input of rank 2 or above")
    groups, channels = node["num_groups"], x.shape[1]
    if node.node.opset < 21 and scale.shape == (groups,):
        by_group = (node.expand(node.along(part, 0, 2), (groups, channels // groups)) for part in (scale, offset))
        scale, offset = (node.reshape(part, (channels,)) for part in by_group)
    planes = x if len(x.shape) == 4 else node.reshape(x, (*x.shape[:2], math.prod(x.shape[2:])))
    result = node.emit(ops.GroupNorm(groups=groups, epsilon=node["epsilon"]), to_image(node, planes), scale, offset)
    return node.reshape(from_image(node, result, len(planes.shape)), x.shape)


def _trailing_axes(node: Builder, x: Operand) -> tuple[int, ...]:
    return tuple(range(node.axis(node.get("axis", -1), len(x.shape)), len(x.shape)))


@converts("LayerNormalization")
def layer_norm(node: Builder, x: Operand, scale: Operand, offset: Operand | None = None) -> list[Operand | None]:
    axes, epsilon = _trailing_axes(node, x), node.get("epsilon", 1e-5)
    op = ops.LayerNorm(axes=axes, epsilon=epsilon)
    result = node.emit(op, x, scale, offset or node.full(scale.shape, 0, x.dtype))
    return [result, *_statistics(node, x, op)]


def _statistics(node: Builder, x: Operand, op: ops.LayerNorm | ops.RMSNorm) -> list[Operand | None]:
    """The mean that is taken away, and the factor, if the node names either."""
    if not (node.wants(1) or node.wants(2)):
        return [None, None]
    average = ops.Mean(axes=op.axes, keep_dims=True)
    mean = node.emit(average, x)
    mean = node.full(mean.shape, 0, x.dtype) if isinstance(op, ops.RMSNorm) else mean
    variance = node.emit(average, node.emit(ops.SquaredDifference(), x, mean))
    return [mean, node.emit(ops.Rsqrt(), node.emit(ops.Add(), variance, op.epsilon))]


def _skip_sum(node: Builder, x: Operand, skip: Operand, bias: Operand | None) -> Operand:
    return node.emit(ops.Add(), node.emit(ops.Add(), x, bias) if bias else x, skip)


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    node: Builder, x: Operand, skip: Operand, scale: Operand, offset: Operand | None = None, bias: Operand | None = None
) -> list[Operand | None]:
    total = _skip_sum(node, x, skip, bias)
    op = ops.LayerNorm(axes=_trailing_axes(node, total), epsilon=node.get("epsilon", 1e-12))
    return [
        node.emit(op, total, scale, offset or node.full(scale.shape, 0, x.dtype)),
        *_statistics(node, total, op),
        total,
    ]


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    node: Builder, x: Operand, skip: Operand, scale: Operand, bias: Operand | None = None
) -> list[Operand | None]:
    total = _skip_sum(node, x, skip, bias)
    op = ops.RMSNorm(axes=_trailing_axes(node, total), epsilon=node.get("epsilon", 1e-12))
    return [node.emit(op, total, scale, node.full(scale.shape, 0, x.dtype)), *_statistics(node, total, op), total]


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(node: Builder, x: Operand, scale: Operand) -> Operand:
    op = ops.RMSNorm(axes=_trailing_axes(node, x), epsilon=node.get("epsilon", 1e-5))
    return node.emit(op, node.cast(x, scale.dtype), scale, node.full(scale.shape, 0, scale.dtype))


@converts("LRN")
def local_response_normalization(node: Builder, x: Operand) -> Operand:
    size = node["size"]
    require(size > 0, "its size is not positive")
    op = ops.LRN(
        axis=1,
        before=(size - 1) // 2,
        after=size // 2,
        bias=node["bias"],
        alpha=node["alpha"] / size,
        beta=node["beta"],
    )
    return node.emit(op, x)


@converts("LpNormalization")
def lp_normalization(node: Builder, x: Operand) -> Operand:
    axis, least = node.axis(node["axis"], len(x.shape)), float(np.finfo(x.dtype).tiny)
    if node.choose("p", {1: False, 2: True}):
        return node.emit(ops.L2Normalization(axis=axis, epsilon=least), x)
    total = node.emit(ops.ReduceSum(axes=(axis,), keep_dims=True), node.emit(ops.Abs(), x))
    return node.emit(ops.Div(), x, node.emit(ops.Maximum(), total, least))
