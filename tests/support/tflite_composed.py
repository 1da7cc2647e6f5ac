"""Random uses of the TFLite operators that are composed of others, as a model and a feed, by name and seed."""

import numpy as np
from flatbuffers import flexbuffers

from support.tflite_builder import TfliteBuilder

USES = {}
_BODIES = ["STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM"]


class Draft(TfliteBuilder):
    def __init__(self, seed):
        super().__init__()
        self.rng, self.feed = np.random.default_rng(seed), {}

    def between(self, low, high, count=None):
        return self.rng.integers(low, np.add(high, 1), count).tolist()

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def some(self, count, among):
        return self.rng.permutation(among)[:count].tolist()

    def noise(self, *shape):
        return self.rng.uniform(-1, 1, shape).astype(np.float32)

    def fed(self, array):
        tensor = self.input(array.shape, array.dtype)
        self.feed[tensor.name] = array
        return tensor

    def body(self, kind, dtype="float32"):
        """The index of a subgraph that combines two values or, without a `kind`, takes the second."""
        body = TfliteBuilder(self)
        old, new = body.input((), dtype), body.input((), dtype)
        body.set_outputs(body.op(kind, old, new) if kind else new)
        return body.index


def use(function):
    def build(seed):
        d = Draft(seed)
        return d.finish(function(d)), d.feed

    USES[function.__name__] = build


def _volume_options(d):
    options = {"padding": d.between(0, 1), "fusedActivationFunction": d.pick([0, 1, 3])}
    for letter in "DHW":
        options |= {f"stride{letter}": d.between(1, 3), f"dilation{letter}Factor": d.pick([1, 1, 2])}
    return options


@use
def convolution(d):
    channels, bias = d.pick([3, 16]), d.pick([None, d.noise(5)])
    x, weights = d.fed(d.noise(2, *d.between(5, 7, 3), channels)), d.noise(*d.between(1, 3, 3), channels, 5)
    return d.op("CONV_3D", x, weights, bias, **_volume_options(d))


@use
def transposed_convolution(d):
    options, size, window = _volume_options(d), d.between(5, 8, 3), d.between(1, 3, 3)
    places = [
        (n - 1 - options["padding"] * (taps - 1) * options[f"dilation{letter}Factor"]) // options[f"stride{letter}"] + 1
        for letter, n, taps in zip("DHW", size, window, strict=True)
    ]
    inputs = [2, *size, 3], d.noise(*window, 3, 4), d.fed(d.noise(2, *places, 4)), d.noise(3)
    return d.op("CONV_3D_TRANSPOSE", *inputs, out=d.tensor(), **options)


def _windows(d, shape):
    """The starts, some of them outside, and the options that a gather and a scatter share."""
    rank, batch = len(shape), d.between(1, 3, d.between(0, 2))
    indexed, lacking = d.some(d.between(1, rank), rank), sorted(d.some(d.between(0, rank - 1), rank))
    sizes = [1 if axis in lacking else d.pick([n, d.between(1, n)]) for axis, n in enumerate(shape)]
    kept = [size for axis, size in enumerate(sizes) if axis not in lacking]
    places, along = sorted(d.some(len(kept), len(batch) + len(kept))), d.between(0, len(batch))
    starts = d.rng.integers(-1, 4, (*batch[:along], len(indexed), *batch[along:])).astype(d.pick(["i4", "i8"]))
    windows = [(kept if place in places else batch).pop(0) for place in range(len(batch) + len(kept))]
    return d.fed(starts), sizes, windows, (places, lacking, indexed, along)


@use
def gather(d):
    x = d.fed(d.noise(*d.between(2, 5, d.between(1, 4))))
    starts, sizes, windows, settings = _windows(d, x.shape)
    options = dict(zip(("offsetDims", "collapsedSliceDims", "startIndexMap", "indexVectorDim"), settings, strict=True))
    return d.op("STABLEHLO_GATHER", x, starts, out=d.tensor(windows), sliceSizes=sizes, **options)


@use
def scatter(d):
    x = d.fed(d.noise(*d.between(2, 5, d.between(1, 4))))
    starts, _, windows, settings = _windows(d, x.shape)
    names = "updateWindowDims", "insertedWindowDims", "scatterDimsToOperandDims", "indexVectorDim"
    # Which of two overlapping windows stays is not defined.
    body = d.body(d.pick(_BODIES) if len(windows) > len(settings[0]) else None)
    options = dict(zip(names, settings, strict=True), updateComputationSubgraphIndex=body)
    return d.op("STABLEHLO_SCATTER", x, starts, d.fed(d.noise(*windows)), **options)


@use
def window_reduction(d):
    rank, kind = d.between(1, 3), d.pick([*_BODIES, "ADD", "LOGICAL_OR"])
    values = d.noise(*d.between(11, 13, rank))
    x, start = (values > 0.9, np.False_) if kind == "LOGICAL_OR" else (values, np.float32(0.5))
    return d.op(
        "STABLEHLO_REDUCE_WINDOW",
        d.fed(x),
        start,
        windowDimensions=d.between(1, 5, rank),
        windowStrides=d.between(1, 3, rank),
        baseDilations=d.between(1, 2, rank),
        windowDilations=d.between(1, 2, rank),
        padding=d.between(-1, 2, 2 * rank),
        bodySubgraphIndex=d.body(kind, x.dtype),
    )


@use
def plain_window_reduction(d):
    settings = [np.int64(d.between(1, most, 2)) for most in (5, 3, 2)]
    return d.op("REDUCE_WINDOW", d.fed(d.noise(9, 10)), np.float32(0.25), *settings, reduceFunction=d.between(1, 4))


@use
def padding(d):
    x = d.op("DILATE", d.fed(d.noise(4, 5)), d.between(1, 3, 2), np.float32(-2))
    sides = {"edgePaddingLow": d.between(-1, 2, 2), "edgePaddingHigh": d.between(-1, 2, 2)}
    return d.op("STABLEHLO_PAD", x, np.float32(3), interiorPadding=d.between(0, 2, 2), **sides)


@use
def angles(d):
    values = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 1, -1, *d.noise(6)])
    return d.op("ATAN2", *[d.fed(side.copy()) for side in np.meshgrid(values, values)])


@use
def integer_arithmetic(d):
    x, counts = (d.fed(np.int32(d.between(low, 9, (3, 4)))) for low in (-9, 0))
    y = d.op(d.pick([*_BODIES, "STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT"]), x, counts)
    return d.op("BITCAST", y, out=d.tensor((), "uint32"))


@use
def unsorted_segments(d):
    x = d.pick([d.noise(4, 3, 5), np.int32(d.between(-9, 9, (4, 3, 5)))])
    numbers = np.int32(d.between(-2, 5, x.shape[: d.between(1, 3)]))
    return d.op(f"UNSORTED_SEGMENT_{d.pick(['SUM', 'PROD', 'MAX', 'MIN'])}", d.fed(x), d.fed(numbers), 7)


@use
def segment_sum(d):
    numbers = np.cumsum([0, *d.between(0, 1, 8)], dtype=np.int32)
    return d.op("NEG", d.op("SEGMENT_SUM", d.fed(d.noise(9, 3)), d.fed(numbers) if d.between(0, 1) else numbers))


@use
def reversed_sequences(d):
    (batch, time), x = d.pick([(0, 1), d.some(2, 3)]), d.fed(d.noise(3, 4, 5))
    lengths = np.array(d.between(0, x.shape[time], x.shape[batch]), d.pick(["i4", "i8"]))
    return d.op("REVERSE_SEQUENCE", x, d.fed(lengths), seqDim=time, batchDim=batch)


@use
def hadamard_rotation(d):
    size = d.pick([1, 16, 64, 256, 8192])
    options = flexbuffers.Dumps({"hadamard_size": size, "random_binary_vector": d.between(-1, 1, 4)})
    x = d.fed(d.noise(2, 3, 2 * size))
    return d.op("aeq.hadamard_rotation", x, out=d.tensor(x.shape), custom_options=bytes(options))


@use
def seeded_numbers(d):
    seeds = {"seed": d.between(-(1 << 62), 1 << 62), "seed2": d.between(-1, 1)}
    if kind := d.pick(["RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", None]):
        return d.op("ADD", d.fed(d.noise(1)), d.op(kind, d.between(1, 9, 2), out=d.tensor(), **seeds))
    return d.op("MULTINOMIAL", d.fed(d.noise(3, 20)), d.between(1, 9), out=d.tensor((), d.pick(["i4", "i8"])), **seeds)
