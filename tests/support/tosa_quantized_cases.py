"""One small graph for each quantised TOSA mapping, in int8 and in uint8."""

from functools import partial

import numpy as np

from neurun_py.ir import Quantization, Rescale, Rounding, ops
from support.tosa_cases import IMAGE, MOVEMENTS

LARGE = (2, 24, 20, 4)  # enough values to meet every rounding case


def scaled(dtype, scale, zero_point):
    return Quantization((float(np.float32(scale)),), (zero_point + 128 * (dtype == np.uint8),))


def of(op, *shapes, result=(0.04, -9), first=(0.05, 7)):
    """Inputs differ in scale and zero point. With no `result`, all operands share one."""

    def case(dtype, net):
        labels = [first, (0.03, -20)] if result else [first] * max(len(shapes), 1)
        pairs = zip(shapes or [LARGE], labels, strict=False)
        inputs = [net.input(*shape, dtype=dtype, quantization=scaled(dtype, *label)) for shape, label in pairs]
        return net(op(dtype) if callable(op) else op, *inputs, quantization=result and scaled(dtype, *result))

    return case


def product(kind, shape, weights_shape, channels, rounding=Rounding.DOUBLE, scales=None, **attributes):
    def case(dtype, net):
        x = net.input(*shape, dtype=dtype, quantization=scaled(dtype, 0.05, 7))
        weights = net.rng.integers(-3, 4, weights_shape) + scaled(dtype, 1, 0).zero_point
        weights = net.graph.add_constant(weights.astype(dtype), quantization=scaled(dtype, 0.01, -(dtype == np.uint8)))
        # A scale of 1/16 makes many ties, of either sign.
        rescale = Rescale.from_scales(scales or [1 / 16, *net.rng.uniform(0.01, 0.2, channels - 1)], rounding)
        low = scaled(dtype, 1, -100).zero_point
        op = kind(rescale=rescale, clamp=(low, low + 210), **attributes)
        bias = net.rng.integers(-99, 99, channels, np.int32)
        return net(op, x, weights, bias, quantization=scaled(dtype, 0.1, -5))

    return case


def between_multipliers(dtype, net):
    """Scales so small that for some no 31-bit multiplier steps where float64 does, and totals beside each step."""
    scales = net.rng.uniform(1e-7, 2e-7, 200)
    steps = net.rng.integers(-127, 127, 200) + 0.5
    x = net.input(64, 1, dtype=dtype, quantization=scaled(dtype, 1, 0))
    weights = net.graph.add_constant(np.full((200, 1), scaled(dtype, 1, 1).zero_point, dtype), "", x.quantization)
    op = ops.FullyConnected(rescale=Rescale.from_scales(scales, Rounding.FLOAT64_AWAY))
    small = net(ops.Clip(low=-2, high=2), x)
    return net(op, small, weights, (steps / scales).astype(np.int32), quantization=scaled(dtype, 1, 0))


def dead_channel(dtype, net):
    """Converters give a channel without weights a scale near zero, and so a bias near the limit."""
    x = net.input(*IMAGE, dtype=dtype, quantization=scaled(dtype, 1, 0))
    weights = net.graph.add_constant(np.ones((2, 1, 1, 4), dtype), "", x.quantization)
    op = ops.Conv2D(rescale=Rescale.from_scales([0.01, 1e-12]))
    return net(op, x, weights, np.array([5, -(2**30) - 99_999], np.int32))


def quantize(rounding):
    def case(dtype, net):
        # Halfway between the levels, as nearly as float32 can say.
        whole = net(ops.Cast(dtype=np.dtype(np.float32)), net.input(2000, dtype=np.int8))
        halfway = net(ops.Mul(), net(ops.Add(), whole, 0.5), 0.013)
        x = net(ops.Concat(axis=0), halfway, net.input(500), np.array([np.inf, -np.inf, np.nan, 1e30], np.float32))
        return net(ops.Quantize(dtype=np.dtype(dtype), rounding=rounding), x, quantization=scaled(dtype, 0.013, 11))

    return case


def dequantize(dtype, net):
    return net(ops.Dequantize(), net.input(*IMAGE, dtype=dtype, quantization=scaled(dtype, 0.05, 7)))


def comparison(dtype, net):
    lhs, rhs = (net.input(*LARGE, dtype=dtype, quantization=scaled(dtype, scale, 3)) for scale in (0.001, 0.002))
    return net(ops.Less(), lhs, rhs), net(ops.Equal(), lhs, rhs)


def arg_max(dtype, net):
    x = net.input(*IMAGE, dtype=dtype, quantization=scaled(dtype, 0.05, 7))
    return net(ops.ArgMax(axes=(1,), dtype=np.dtype(np.int32)), x)


def _rescale(scale, rounding=Rounding.DOUBLE):
    return Rescale.from_scales([scale], rounding)


_TERMS = {"left_shift": 20, "input_rescales": (_rescale(0.5), _rescale(0.3)), "rescale": _rescale(2.5 / 2**20)}
_UNARY = "Relu Relu6 Sigmoid Tanh HardSwish HardSigmoid Gelu Exp Log Abs"
_SOFTMAX = (1 / 256, -128)
_POOL = {"window": (3, 2), "stride": (2, 2), "padding": (1, 1, 0, 1)}

_CASES = {
    **{name: of(ops.OPERATIONS[name]()) for name in _UNARY.split()},
    "Rsqrt": of(ops.Rsqrt(), first=(0.05, -128)),
    "LeakyRelu": of(ops.LeakyRelu(alpha=0.2)),
    "Relu6 in place": of(ops.Relu6(), result=None),
    "PRelu": of(ops.PRelu(), LARGE, (4,)),
    "Add": of(ops.Add(**_TERMS, clamp=(3, 120)), LARGE, LARGE),
    "Sub": of(ops.Sub(**_TERMS), LARGE, (20, 1)),
    "Mul": of(ops.Mul(rescale=_rescale(1 / 64)), LARGE, LARGE),
    "Div": of(ops.Div(rescale=_rescale(41.6)), LARGE, (20, 4)),
    "SquaredDifference": of(ops.SquaredDifference(**{**_TERMS, "left_shift": 7}), LARGE, LARGE),
    "Maximum": of(ops.Maximum(), IMAGE, IMAGE, result=None),
    "Minimum": of(ops.Minimum(), IMAGE, (4,), result=None),
    "comparisons": comparison,
    **{
        f"Conv2D {rounding}": product(ops.Conv2D, LARGE, (5, 3, 3, 4), 5, rounding, padding=(1, 1, 0, 1), stride=(2, 2))
        for rounding in Rounding
    },
    "Conv2D one scale": product(ops.Conv2D, LARGE, (6, 1, 1, 2), 6, scales=[0.7], groups=2),
    "Conv2D dead channel": dead_channel,
    "DepthwiseConv2D": product(ops.DepthwiseConv2D, LARGE, (1, 3, 3, 8), 8, dilation=(2, 2), padding=(2,) * 4),
    "TransposeConv2D": product(ops.TransposeConv2D, IMAGE, (3, 3, 3, 4), 3, stride=(2, 2), dilation=(1, 2)),
    "FullyConnected": product(ops.FullyConnected, (300, 9), (5, 9), 5, Rounding.FLOAT64_AWAY),
    "FullyConnected between multipliers": between_multipliers,
    "BatchMatMul": of(ops.BatchMatMul(transpose_rhs=True, rescale=_rescale(0.003)), (3, 14, 5), (1, 12, 5)),
    "MaxPool2D": of(ops.MaxPool2D(**_POOL, clamp=(10, 100)), result=None),
    "AveragePool2D": of(ops.AveragePool2D(**_POOL), result=None),
    "AveragePool2D counted": of(ops.AveragePool2D(**_POOL, counted_padding=(1, 1, 0, 1)), result=None),
    "Mean": of(ops.Mean(axes=(1, 3), rescale=_rescale(0.05))),
    "ReduceSum": of(ops.ReduceSum(axes=(3,), keep_dims=True, rescale=_rescale(0.25))),
    "ReduceProd": of(ops.ReduceProd(axes=(3,)), result=(2.0, 0)),
    "ReduceMax": of(ops.ReduceMax(axes=(1, 2)), result=None),
    "ReduceMin": of(ops.ReduceMin(axes=(0,)), result=None),
    "ArgMax": arg_max,
    "Softmax": of(ops.Softmax(axis=3), result=_SOFTMAX),
    "Softmax beta": of(ops.Softmax(axis=1, beta=4.3), result=_SOFTMAX),
    "Softmax of many": of(ops.Softmax(axis=1, beta=0.01), (3, 1500), result=_SOFTMAX),
    "Softmax of one": of(ops.Softmax(axis=1), (3, 1), result=_SOFTMAX),
    "Quantize": quantize(Rounding.FLOAT_AWAY),
    "Quantize to even": quantize(Rounding.FLOAT_EVEN),
    "Dequantize": dequantize,
    "Requantize": of(lambda dtype: ops.Requantize(dtype=np.dtype(dtype), rescale=_rescale(1.25))),
    "Resize nearest": of(ops.Resize(size=(11, 9), mode="nearest"), IMAGE, result=None),
    **{
        f"Resize {coordinates}": of(
            ops.Resize(size=(28, 11), mode="linear", coordinates=coordinates), IMAGE, result=None
        )
        for coordinates in ("asymmetric", "align_corners", "half_pixel")
    },
    "Resize far down": of(ops.Resize(size=(5, 1), mode="linear"), LARGE, result=None),
    **{name: of(op, *[IMAGE] * count, result=None) for name, (op, count) in MOVEMENTS.items()},
}

QUANTIZED = {
    f"{name} {dtype.__name__}": partial(case, dtype) for name, case in _CASES.items() for dtype in (np.int8, np.uint8)
}
