"""Cases on floats and plain integers. An operation's first case is its most ordinary use."""

from collections.abc import Iterator
from dataclasses import replace

from neurun_py.conformance.case import Case, Use, Values, constant, declared, single
from neurun_py.ir import ops
from neurun_py.ir.tensor import BOOL, COMPLEX64, FLOAT32, FLOAT64, INT32, INT64, UINT8

# No two dimensions are equal, so that a wrong order shows; CUBE is the opposite, and hides it from shape checks.
IMAGE = Values((2, 9, 7, 12))
CUBE = Values((1, 6, 6, 6))
POSITIVE = replace(IMAGE, low=0.25)
NEGATIVE = replace(IMAGE, high=-0.25)
TRUTHS = replace(IMAGE, dtype=BOOL)
WHOLE = replace(IMAGE, dtype=INT32, low=-50, high=50)
CHANNELS = constant(12)
SAME = (1, 1, 1, 1)

# What some elementwise operations need beyond their family's defaults.
ATTRIBUTES: dict[type, dict[str, float]] = {ops.LeakyRelu: {"alpha": 0.2}, ops.Clip: {"low": -1.0, "high": 0.5}}
DOMAINS: dict[type, list[Values]] = {
    **{kind: [POSITIVE] for kind in (ops.Log, ops.Sqrt, ops.Rsqrt, ops.Reciprocal)},
    **{kind: [IMAGE, POSITIVE] for kind in (ops.Div, ops.Mod, ops.FloorDiv, ops.FloorMod)},
    **{kind: [WHOLE, replace(WHOLE, low=0, high=8)] for kind in (ops.ShiftLeft, ops.ShiftRight)},
    ops.Pow: [POSITIVE, IMAGE],
    ops.PRelu: [IMAGE, CHANNELS],
}


def _convolutions() -> Iterator[Case]:
    kernel, bias = constant(10, 3, 3, 12), constant(10)
    yield single(ops.Conv2D(padding=SAME), IMAGE, kernel, bias)
    yield single(ops.Conv2D(clamp=(0, 1)), IMAGE, constant(10, 1, 1, 12), bias, note="1x1 with an activation")
    uneven = ops.Conv2D(stride=(2, 1), padding=(0, 1, 2, 0))
    yield single(uneven, IMAGE, constant(10, 2, 3, 12), bias, note="stride and uneven padding")
    yield single(ops.Conv2D(dilation=(2, 3), padding=(2, 2, 3, 3)), IMAGE, kernel, bias, note="dilation")
    yield single(ops.Conv2D(groups=2), IMAGE, constant(10, 3, 3, 6), bias, note="groups")
    yield single(ops.Conv2D(), IMAGE, replace(kernel, constant=False), bias, note="weights that are not constant")
    taps = constant(1, 3, 3, 12)
    yield single(ops.DepthwiseConv2D(padding=SAME), IMAGE, taps, CHANNELS)
    yield single(ops.DepthwiseConv2D(stride=(2, 2), padding=(0, 1, 0, 1)), IMAGE, taps, CHANNELS, note="stride")
    yield single(ops.DepthwiseConv2D(dilation=(2, 2)), IMAGE, taps, CHANNELS, note="dilation")
    yield single(ops.DepthwiseConv2D(), IMAGE, constant(1, 3, 3, 24), constant(24), note="depth multiplier")
    yield single(ops.TransposeConv2D(stride=(2, 2), padding=(0, 1, 0, 1)), IMAGE, kernel, bias)


def _images() -> Iterator[Case]:
    for kind in declared(ops.Pooling):
        yield single(kind(window=(2, 2), stride=(2, 2)), IMAGE)
        yield single(kind(window=(3, 2), padding=(1, 1, 0, 1)), NEGATIVE, note="padding around negative values")
    yield single(ops.AveragePool2D(window=(3, 3), padding=SAME, counted_padding=SAME), IMAGE, note="counted padding")
    yield single(ops.Resize(size=(18, 14), mode="linear", coordinates="half_pixel"), IMAGE)
    yield single(ops.Resize(size=(5, 13), mode="linear", coordinates="align_corners"), IMAGE, note="aligned corners")
    yield single(ops.Resize(size=(22, 4), mode="nearest"), IMAGE, note="nearest")
    yield single(ops.Resize(size=(11, 9), mode="cubic", coordinates="half_pixel"), IMAGE, note="cubic")
    for kind in (ops.DepthToSpace, ops.SpaceToDepth):
        yield single(kind(block=2), Values((2, 4, 6, 8)))
        yield single(kind(block=2, channel_major=True), Values((2, 4, 6, 8)), note="channel-major")
    yield single(ops.GroupNorm(groups=3), IMAGE, CHANNELS, CHANNELS)


def _matrices() -> Iterator[Case]:
    weights, bias = constant(11, 37), constant(11)
    yield single(ops.FullyConnected(), Values((1, 37)), weights, bias)
    yield single(ops.FullyConnected(clamp=(0, 6)), Values((3, 5, 37)), weights, bias, note="batch and activation")
    yield single(ops.FullyConnected(), Values((3, 601)), constant(11, 601), bias, note="few deep rows")
    yield single(ops.BatchMatMul(), Values((2, 5, 7)), Values((2, 7, 9)))
    both = ops.BatchMatMul(transpose_lhs=True, transpose_rhs=True)
    yield single(both, Values((2, 3, 7, 5)), Values((3, 9, 7)), note="transposed and broadcast")
    blocks = Values((11, 3, 8), UINT8, 0, 256, constant=True), constant(11, 3), constant(11, 3, low=0, high=15)
    yield single(ops.BlockFullyConnected(bits=4, block=16), Values((5, 37)), *blocks, bias)
    queries, keys = Values((2, 6, 5, 16)), Values((2, 3, 5, 16))
    yield single(ops.Rotary(width=12), queries, Values((2, 1, 5, 6)), Values((2, 1, 5, 6)))
    no_last, no_sinks = Values((0,), INT32, constant=True), constant(0)
    yield single(ops.Attention(scale=0.25), queries, keys, keys, Values((2, 1, 5, 5)), no_last, no_sinks)
    past, last, evicted = Values((2, 3, 9, 16)), Values((2,), INT32, 4, 12), Values((2,), INT32, 0, 3)
    cached = ops.CachedAttention(scale=0.25, length=12, causal=True, window=6)
    yield single(cached, queries, keys, keys, constant(1, 1, 1, 12), last, constant(6), past, past, evicted)
    yield single(ops.TensorScatter(axis=2, circular=True), past, keys, last)
    tokens, gates = Values((2, 5, 3, 16), low=-0.3, high=0.3), [Values((2, 5, 3, *n), low=0, high=1) for n in ([1], [])]
    yield single(ops.LinearAttention(scale=0.25), tokens, tokens, tokens, Values((2, 3, 16, 16)), *gates)
    rows, choices = Values((5, 1, 37)), Values((5, 2), INT64, 0, 4)
    yield single(ops.RoutedFullyConnected(), rows, constant(4, 11, 37), constant(4, 11), choices)
    experts = [replace(table, shape=(4, *table.shape)) for table in (*blocks, bias)]
    yield single(ops.RoutedBlockFullyConnected(bits=4, block=16), rows, *experts, choices)


def _elementwise() -> Iterator[Case]:
    for kind in (*declared(ops.Unary), *declared(ops.Binary)):
        op = kind(**ATTRIBUTES.get(kind, {}))
        x = IMAGE if "f" in kind.kinds else WHOLE if "i" in kind.kinds else TRUTHS
        yield single(op, *DOMAINS.get(kind, [x] * len(op.roles)))
    yield single(ops.Add(clamp=(0, 1)), IMAGE, CHANNELS, note="a constant for each channel, and an activation")
    yield single(ops.Sub(), Values((7, 12)), IMAGE, note="a lower rank on the left")
    yield single(ops.Mul(), Values((2, 1, 7, 1)), Values((9, 1, 12)), note="both sides broadcast")
    yield single(ops.Add(), WHOLE, WHOLE, note="int32")
    yield single(ops.FloorMod(), replace(WHOLE, dtype=INT64), Values((12,), INT64, 1, 9), note="int64")
    yield single(ops.Where(), TRUTHS, IMAGE, CHANNELS)
    yield single(ops.BatchNorm(), IMAGE, CHANNELS, CHANNELS)
    yield single(ops.Cast(dtype=INT32), replace(IMAGE, low=-50, high=50))
    yield single(ops.Cast(dtype=FLOAT32), WHOLE, note="from int32")
    yield single(ops.BitCast(dtype=INT32), IMAGE)
    yield single(ops.FakeQuant(low=-1.0, high=1.5), IMAGE)


def _along_axes() -> Iterator[Case]:
    for kind in declared(ops.Reduction):
        op = kind(axes=(3,))
        x = replace(TRUTHS, low=-0.2) if isinstance(op, ops.ReduceAll) else IMAGE
        yield single(op, replace(TRUTHS, high=0.2) if isinstance(op, ops.ReduceAny) else x)
    yield single(ops.Mean(axes=(1, 2)), IMAGE, note="over the image")
    yield single(ops.ReduceMax(axes=(0, 2), keep_dims=True), IMAGE, note="keeping the rank")
    yield single(ops.ArgMax(axes=(1,), dtype=INT32), CUBE, note="equal dimensions")
    for kind in (ops.Softmax, ops.LogSoftmax, ops.L2Normalization, ops.CumSum):
        yield single(kind(axis=3), IMAGE)
    yield single(ops.Softmax(axis=1, beta=0.5), replace(IMAGE, low=-300, high=300), note="inner axis, large values")
    # A device cuts a long line into pieces.
    line, counts = Values((1, 9001), low=0), Values((2, 1001, 3), INT32, -9, 9)
    yield single(ops.ReduceSum(axes=(0, 1)), Values((3, 11001), low=0), note="a long line")
    yield single(ops.Mean(axes=(0,)), Values((9001, 3), low=0), note="long columns")
    yield single(ops.ArgMin(axes=(1,)), line, note="a long line")
    yield single(ops.ArgMax(axes=(1,), last=True), counts, note="long lines with ties")
    yield single(ops.ReduceSum(axes=(1,)), counts, note="long lines of integers")
    yield single(ops.CumSum(axis=1, exclusive=True, reverse=True), counts, note="long lines of integers")
    yield single(ops.TopK(axis=3, k=4), IMAGE)
    yield single(ops.LRN(axis=3, before=2, after=2, bias=1.0, alpha=0.1, beta=0.75), IMAGE)
    for kind in declared(ops.Normalization):
        yield single(kind(axes=(1, 2) if kind is ops.InstanceNorm else (3,)), IMAGE, CHANNELS, CHANNELS)


def _movement() -> Iterator[Case]:
    yield single(ops.Reshape(shape=(2, 756)), IMAGE)
    yield single(ops.Transpose(permutation=(0, 2, 3, 1)), IMAGE)
    yield single(ops.Concat(axis=3), IMAGE, Values((2, 9, 7, 5)))
    yield single(ops.Concat(axis=1), CUBE, CUBE, CUBE, note="equal dimensions")
    yield single(ops.Split(axis=3, sizes=(5, 7)), IMAGE)
    yield single(ops.Pack(axis=1), Values((3, 4, 5)), Values((3, 4, 5)))
    yield single(ops.Unpack(axis=0), IMAGE)
    yield single(ops.Slice(starts=(0, 2, 1, 4), sizes=(2, 5, 6, 7), steps=(1, 1, 1, 1)), IMAGE)
    yield single(ops.StridedSlice(starts=(1, 8, 0, 1), sizes=(1, 3, 4, 5), steps=(1, -3, 2, 2)), IMAGE)
    pads = ((0, 0), (1, 2), (3, 0), (0, 1))
    yield single(ops.Pad(pads=pads, value=0.5), IMAGE)
    yield single(ops.Pad(pads=pads, mode="reflect"), IMAGE, note="reflected")
    yield single(ops.Tile(repeats=(1, 2, 1, 3)), IMAGE)
    yield single(ops.Expand(shape=IMAGE.shape), Values((2, 1, 7, 1)))
    yield single(ops.Gather(axis=2), IMAGE, Values((3, 2), INT32, 0, 7))
    yield single(ops.GatherNd(), IMAGE, Values((5, 2), INT32, 0, 2))
    yield single(ops.GatherElements(axis=3), IMAGE, Values((2, 9, 7, 3), INT64, 0, 12))
    scattered = IMAGE, Values((5, 2), INT64, 0, 2), Values((5, 7, 12))
    yield single(ops.ScatterNd(), *scattered)
    yield single(ops.ScatterNd(reduction="add"), *scattered, note="adding")
    beyond = IMAGE, Values((2, 9, 3, 12), INT32, -9, 9), Values((2, 9, 3, 12))
    yield single(ops.ScatterElements(axis=2, reduction="max", skips_outside=True), *beyond)
    yield single(ops.OverlapAdd(size=50), Values((3, 6, 21)), Values((6,), INT32, 0, 30))
    table = Values((11, 21))
    yield single(ops.WeightedGather(), table, Values((4, 3, 5), INT32, -2, 11), Values((4, 3, 5)))
    members, bounds = (
        (Values((30,), INT64, -11, 11), Values((30,))),
        (Values((6,), INT64, 0, 15), Values((6,), INT64, 15, 40)),
    )
    yield single(ops.EmbeddingBag(), table, *members, *bounds)
    yield single(ops.EmbeddingBag(reduction="mean"), table, *members, *bounds, note="the mean")


def _sequences() -> Iterator[Case]:
    def gates(count: int, width: int = 6) -> list[Values]:
        return [Values((5, 2, count * 6)), constant(count * 6, width), Values((2, width))]

    cell = [Values((2, 6)), constant(3, 6)]
    yield single(ops.RNN(), *gates(1))
    yield single(ops.GRU(), *gates(3), constant(6))
    yield single(ops.GRU(reverse=True, reset_after=True), *gates(3), constant(6), note="reversed, reset after")
    yield single(ops.LSTM(), *gates(4), *cell)
    yield single(ops.LSTM(ragged=True, reverse=True), *gates(4), *cell, Values((2,), INT32, 1, 4), note="ragged")
    yield single(ops.LSTM(normalized=True), *gates(4), cell[0], constant(11, 6), note="normalised")
    yield single(ops.ProjectedLSTM(), *gates(4, 4), *cell, constant(4, 6), constant(4))
    yield single(ops.SVDF(rank=2), Values((2, 6)), constant(6, 5), constant(3), Values((2, 6, 5)))
    yield single(ops.RealFFT(), Values((3, 32)))
    yield single(ops.RealFFT(rank=2), Values((3, 4, 16)), note="two axes")
    yield single(ops.DFT(length=60), Values((3, 60, 2)))
    yield single(ops.DFT(length=35, inverse=True, onesided=True), Values((3, 18, 2)), note="inverse, to a real signal")
    for kind in declared(ops.OfComplex):
        yield single(kind(), Values((3, 17), COMPLEX64))


def _detection() -> Iterator[Case]:
    op = ops.DetectionPostProcess(
        classes=3, scales=(10, 10, 5, 5), score_threshold=0.3, iou_threshold=0.4, detections=6
    )
    inputs = Values((1, 40, 4)), Values((1, 40, 4), low=0, high=1), constant(40, 4, low=0.2, high=0.8)
    yield single(op, *inputs)
    yield single(replace(op, detections_per_class=3), *inputs, note="each class apart")
    overlap, threshold, sigma = (Values((), low=0.2, high=0.5) for _ in range(3))
    limit = Values((), INT64, 20, 30)
    yield single(ops.NonMaxSuppression(most=40), Values((2, 50, 4)), Values((2, 3, 50)), limit, overlap, threshold)
    yield single(ops.SoftNonMaxSuppression(most=30), Values((50, 4)), Values((50,)), overlap, threshold, sigma)
    regions = IMAGE, Values((5, 4), high=10), Values((5,), INT64, 0, 2)
    yield single(ops.RoiAlign(size=(3, 2), samples=2), *regions)
    yield single(ops.RoiAlign(size=(2, 3), half_pixel=False, largest=True), *regions, note="largest")


def _selections() -> Iterator[Case]:
    yield single(ops.NonZero(), TRUTHS)
    yield single(ops.NonZero(axis=0), replace(WHOLE, low=0, high=1.1), note="a row for each element")
    yield single(ops.Compress(axis=1), IMAGE, Values((8,), BOOL))
    yield single(ops.Unique(), Values((200,), INT32, -20, 20))
    yield single(ops.Unique(axis=1, sorted=False), Values((2, 40, 2), INT32, 0, 2), note="slices, unsorted")


def _random() -> Iterator[Case]:
    for kind in declared(ops.Random):
        yield single(kind(shape=(3, 37)), Values((), INT64, 0, 1 << 32))
    yield single(ops.Philox(key=-7, stream=1 << 40), Values((37,), INT64, 0, 1 << 50))
    yield single(ops.Multinomial(), Values((3, 37)), Values((3, 5), FLOAT64, 0, 1))


def _custom() -> Iterator[Case]:
    """A backend declines the custom operators that it does not know."""
    doubling = ops.CustomDefinition(lambda _, x: x, lambda _, x: 2 * x)
    yield single(ops.Custom(operator="neurun.check.Double", use=ops.CustomUse(doubling, {})), IMAGE)


def _graphs() -> Iterator[Case]:
    convolution = Use(ops.Conv2D(padding=SAME), [CUBE, constant(6, 3, 3, 6), constant(6)])
    second = replace(convolution, inputs=[0, *convolution.inputs[1:]])
    yield Case("a residual block", [convolution, second, Use(ops.Add(), [1, 0]), Use(ops.Relu(), [2])])
    yield Case("a result that is an output and is used", [convolution, Use(ops.Relu(), [0])], exposed=[0])
    yield Case("one operand used twice", [convolution, Use(ops.Mul(), [0, 0])])
    yield Case("two users of one result", [convolution, Use(ops.Tanh(), [0]), Use(ops.Relu(), [0])])
    flatten, dense = Use(ops.Reshape(shape=(1, 54)), [1]), Use(ops.FullyConnected(), [2, constant(5, 54), constant(5)])
    pooling = Use(ops.MaxPool2D(window=(2, 2), stride=(2, 2)), [0])
    yield Case("convolution, pooling, then a dense layer", [convolution, pooling, flatten, dense])


def cases() -> Iterator[Case]:
    groups = (_convolutions, _images, _matrices, _elementwise, _along_axes, _movement, _sequences, _detection)
    for group in (*groups, _selections, _random, _custom, _graphs):
        yield from group()
