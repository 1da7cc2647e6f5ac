"""One small graph for each TOSA mapping. A case takes a Net and returns its results."""

import math

import numpy as np

from neurun_py.ir import Layout, Quantization, ops

IMAGE = (2, 7, 6, 4)


def of(op, *shapes, dtype=np.float32):
    return lambda net: net(op, *[net.input(*shape, dtype=dtype) for shape in shapes or [IMAGE]])


def with_constants(op, shape, *constant_shapes):
    return lambda net: net(op, net.input(*shape), *[net.random(*each) for each in constant_shapes])


def of_whole_numbers(op, dtype):
    def case(net):
        a, b = (net(ops.Cast(dtype=np.dtype(dtype)), net.input(9, 40, dtype=np.int8)) for _ in "ab")
        if dtype == "int32":
            b = net(ops.Where(), net(ops.Equal(), b, np.int32([0])), np.int32([1]), b)
        return net(op, a, b)

    return case


def of_bools(op, count):
    return lambda net: net(op, *[net(ops.Greater(), net.input(5, 2, 3), 0) for _ in range(count)])


def hybrid(net):
    quantization = Quantization((0.01, 0.02, 0.03), (0, 0, 0), axis=0)
    weights = net.graph.add_constant(net.rng.integers(-127, 128, (3, 4), np.int8), quantization=quantization)
    return net(ops.FullyConnected(), net.input(2, 4), weights, net.random(3))


def cast(source, target):
    def case(net):
        x = net.input(4, 64, dtype=source)
        return net(
            ops.Cast(dtype=np.dtype(target)), net(ops.Mul(), net(ops.Abs(), x), 50) if source == "float32" else x
        )

    return case


_UNARY = "Relu Relu6 Sigmoid Tanh HardSwish HardSigmoid Swish Gelu Erf Exp Log Rsqrt Sqrt Reciprocal Abs Neg Sign"
_UNARY += " Square Floor Ceil Round Sin Cos Softplus Identity Elu"
_BINARY = (
    "Add Sub Mul Div Maximum Minimum SquaredDifference Pow PRelu Equal NotEqual Less LessEqual Greater GreaterEqual"
)
_REDUCTIONS = "Mean ReduceSum ReduceMax ReduceMin ReduceProd"
_POOLS = {
    "same": {"window": (3, 3), "stride": (2, 2), "padding": (1, 1, 0, 1)},
    "ragged": {"window": (2, 3), "stride": (2, 2), "clamp": (0, 1)},
}
_CASTS = "float32-int8 float32-uint8 float32-int32 float32-bool int8-float32 uint8-float32 uint8-int8 int8-uint8"
_CASTS += " int32-uint8 uint8-bool int32-int16 float32-float16 float16-float32 float16-int8 uint8-float16"
_INDEX = np.dtype(np.int32)

PLAIN = {
    **{name: of(ops.OPERATIONS[name]()) for name in _UNARY.split()},
    "Clip": of(ops.Clip(low=-1, high=0.5)),
    "LeakyRelu": of(ops.LeakyRelu(alpha=0.1)),
    "Gelu tanh": of(ops.Gelu(approximate=True)),
    "HardSigmoid 0.2": of(ops.HardSigmoid(alpha=0.2)),
    "IsNaN": lambda net: net(ops.IsNaN(), net(ops.Sqrt(), net.input(20))),
    **{name: of(ops.OPERATIONS[name](), IMAGE, (6, 1)) for name in _BINARY.split()},
    "Add scalars": of(ops.Add(clamp=(0, 1)), (), ()),
    "Div constant": with_constants(ops.Div(), IMAGE, (4,)),
    "PRelu constant": with_constants(ops.PRelu(), IMAGE, (1, 1, 4)),
    "Pow cube": lambda net: net(ops.Pow(), net.input(30), 3),
    "Pow whole": lambda net: net(ops.Pow(), net.input(30, 1), np.arange(-2, 6, dtype=np.float32)),
    **{
        f"{name} {dtype}": of_whole_numbers(ops.OPERATIONS[name](), dtype)
        for name in ("Div", "FloorDiv", "FloorMod", "Mod", "Mul")
        for dtype in ("int32", "float32")
        if (name, dtype) not in [("Div", "float32"), ("FloorDiv", "float32")]
    },
    "FloorDiv": of(ops.FloorDiv(), IMAGE, IMAGE),
    "Less uint8": of(ops.Less(), IMAGE, IMAGE, dtype=np.uint8),
    "LogicalAnd": of_bools(ops.LogicalAnd(), 2),
    "LogicalOr": of_bools(ops.LogicalOr(), 2),
    "LogicalNot": of_bools(ops.LogicalNot(), 1),
    "ReduceAny": of_bools(ops.ReduceAny(axes=(1,)), 1),
    "ReduceAll": of_bools(ops.ReduceAll(axes=(1,)), 1),
    "Where": lambda net: net(ops.Where(), net(ops.Less(), net.input(3, 1), 0), net.input(2, 3, 4), net.random(4)),
    "BatchNorm": with_constants(ops.BatchNorm(), IMAGE, (4,), (4,)),
    **{f"Cast {pair}": cast(*pair.split("-")) for pair in _CASTS.split()},
    "Conv2D": with_constants(ops.Conv2D(padding=(1, 1, 1, 1), clamp=(0, 6)), IMAGE, (5, 3, 3, 4), (5,)),
    "Conv2D trimmed padding": with_constants(ops.Conv2D(stride=(2, 2), padding=(1,) * 4), IMAGE, (5, 3, 3, 4), (5,)),
    "Conv2D trimmed input": with_constants(ops.Conv2D(stride=(4, 2)), IMAGE, (5, 1, 1, 4), (5,)),
    "Conv2D dilated": with_constants(ops.Conv2D(dilation=(2, 3), padding=(0, 2, 3, 0)), IMAGE, (5, 3, 2, 4), (5,)),
    "Conv2D grouped": with_constants(ops.Conv2D(groups=2), IMAGE, (6, 2, 2, 2), (6,)),
    "Conv2D NCHW": with_constants(ops.Conv2D(layout=Layout.NCHW), IMAGE, (5, 2, 2, 7), (5,)),
    "Conv2D dynamic weights": of(ops.Conv2D(), IMAGE, (5, 2, 2, 4), (5,)),
    "DepthwiseConv2D": with_constants(ops.DepthwiseConv2D(stride=(2, 2)), IMAGE, (1, 3, 3, 8), (8,)),
    "TransposeConv2D": with_constants(
        ops.TransposeConv2D(stride=(2, 3), padding=(1, 0, 0, -1)), IMAGE, (3, 3, 2, 4), (3,)
    ),
    "TransposeConv2D dilated": with_constants(
        ops.TransposeConv2D(stride=(2, 2), dilation=(2, 1), padding=(1, 0, 3, 2), groups=2), IMAGE, (6, 2, 2, 2), (6,)
    ),
    "FullyConnected": with_constants(ops.FullyConnected(clamp=(0, math.inf)), (2, 3, 9), (5, 9), (5,)),
    "FullyConnected hybrid": hybrid,
    "BatchMatMul": of(ops.BatchMatMul(), (3, 4, 5), (3, 5, 2)),
    "BatchMatMul broadcast": of(ops.BatchMatMul(transpose_lhs=True, transpose_rhs=True), (2, 1, 5, 4), (3, 2, 5)),
    "BatchMatMul constant": with_constants(ops.BatchMatMul(), (2, 3, 4, 5), (5, 2)),
    **{
        f"{kind.name} {name}": of(kind(**attributes))
        for kind in (ops.MaxPool2D, ops.AveragePool2D, ops.L2Pool2D)
        for name, attributes in _POOLS.items()
    },
    "AveragePool2D counted": of(ops.AveragePool2D(**_POOLS["same"], counted_padding=(1, 0, 0, 1))),
    "MaxPool2D wide padding": of(ops.MaxPool2D(window=(1, 2), padding=(1, 0, 0, 0))),
    **{name: of(ops.OPERATIONS[name](axes=(1, 2))) for name in _REDUCTIONS.split()},
    "Mean kept": of(ops.Mean(axes=(0, 3), keep_dims=True)),
    "Mean of all": of(ops.Mean(axes=(0, 1, 2, 3))),
    "Mean int32": of(ops.Mean(axes=(1,)), dtype=np.int32),
    "ArgMax": of(ops.ArgMax(axes=(1,), dtype=_INDEX)),
    "ArgMin last": of(ops.ArgMin(axes=(1,), dtype=_INDEX, last=True, keep_dims=True), (9, 300), dtype=np.uint8),
    "Softmax": of(ops.Softmax(axis=3)),
    "Softmax beta": of(ops.Softmax(axis=1, beta=2.5)),
    "LogSoftmax": of(ops.LogSoftmax(axis=2)),
    "LayerNorm": with_constants(ops.LayerNorm(axes=(3,)), IMAGE, (4,), (4,)),
    "RMSNorm": with_constants(ops.RMSNorm(axes=(3,)), IMAGE, (4,), (4,)),
    "InstanceNorm": with_constants(ops.InstanceNorm(axes=(1, 2)), IMAGE, (4,), (4,)),
    "GroupNorm": with_constants(ops.GroupNorm(groups=2), IMAGE, (4,), (4,)),
    "L2Normalization": of(ops.L2Normalization(axis=3)),
    **{
        f"Resize {mode} {coordinates}": of(ops.Resize(size=(12, 4), mode=mode, coordinates=coordinates))
        for mode in ("nearest", "linear")
        for coordinates in ("asymmetric", "align_corners", "half_pixel", "tf_half_pixel_for_nn")
    },
    "Resize 26 to 64": of(ops.Resize(size=(64, 64), mode="nearest", arithmetic="onnx"), (1, 26, 26, 1)),
    "Resize cubic": of(ops.Resize(size=(9, 13), mode="cubic", coordinates="half_pixel")),
    "Resize by scales": of(ops.Resize(size=(10, 9), mode="linear", scales=(1.5, 1.6), arithmetic="onnx")),
    "constant output": lambda net: (net.graph.add_constant(net.random(3)), net(ops.Abs(), net.input(2))),
}

# Each with the number of its inputs.
MOVEMENTS = {
    "Reshape": (ops.Reshape(shape=(14, 24)), 1),
    "Transpose": (ops.Transpose(permutation=(2, 0, 3, 1)), 1),
    "Concat": (ops.Concat(axis=2), 3),
    "Concat of many": (ops.Concat(axis=0), 70),
    "Pack": (ops.Pack(axis=1), 2),
    "Unpack": (ops.Unpack(axis=0), 1),
    "Split": (ops.Split(axis=1, sizes=(2, 1, 4)), 1),
    "Slice": (ops.Slice(starts=(1, 2, 0, 1), sizes=(1, 3, 6, 2), steps=(1,) * 4), 1),
    "StridedSlice": (ops.StridedSlice(starts=(1, 6, 1, 0), sizes=(2, 3, 2, 2), steps=(-1, -2, 3, 2)), 1),
    "Pad": (ops.Pad(pads=((0, 0), (1, 2), (0, 1), (3, 0)), value=5), 1),
    "Pad reflect": (ops.Pad(pads=((0, 0), (1, 2), (3, 1), (0, 0)), mode="reflect"), 1),
    "Tile": (ops.Tile(repeats=(1, 2, 1, 3)), 1),
    "DepthToSpace": (ops.DepthToSpace(block=2), 1),
}
PLAIN |= {name: of(op, *[IMAGE] * count) for name, (op, count) in MOVEMENTS.items()}
PLAIN |= {
    "SpaceToDepth": of(ops.SpaceToDepth(block=2, channel_major=True), (1, 4, 6, 3)),
    "Expand": of(ops.Expand(shape=(3, 4)), (3, 1)),
    "Gather": lambda net: net(ops.Gather(axis=1), net.input(*IMAGE), np.array([[0, -1], [3, 3]], np.int64)),
}
