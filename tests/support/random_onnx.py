"""Seeded random ONNX graphs of the layers that CNNs and encoders use, with shared tensors and transposes."""

import math

import numpy as np

from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime


def random_graph(seed, layers=10):
    """The builder, and the names of the outputs."""
    b = OnnxBuilder(19, seed)
    shape = tuple(int(b.rng.choice(extents)) for extents in ((1, 1, 2), (1, 3, 4, 8, 17), (4, 7, 8), (4, 8, 9)))
    tensors = [(b.input(shape), shape)]
    for _ in range(layers):
        x, shape = tensors[-1] if b.rng.random() < 0.7 else _one_of(b, tensors)
        layer = _one_of(b, _ANY_RANK + (_IMAGE * 2 if len(shape) in (3, 4) else ()))
        y = layer(b, x, shape, tensors)
        result = run_onnxruntime(b.model(y), b.feed)[y]
        tensors.append((y, result.shape) if result.ndim and 1 < result.size <= 20_000 else (x, shape))
    read = {name for node in b.nodes for name in node.input}
    return b, [node.output[0] for node in b.nodes if node.output[0] not in read or b.rng.random() < 0.1]


def _one_of(b, choices):
    return choices[b.rng.integers(len(choices))]


def _ints(b, low, high, count):
    return b.rng.integers(low, high, count, endpoint=True).tolist()


def _axis(b, shape):
    return int(b.rng.integers(-len(shape), len(shape)))


def _window(b, shape, dilate):
    sizes = [min(size, extent) for size, extent in zip(_ints(b, 1, 3, len(shape) - 2), shape[2:], strict=True)]
    return {
        "kernel_shape": sizes,
        "strides": [_one_of(b, (1, 1, 2)) for _ in sizes],
        "dilations": [_one_of(b, (1, 1, 2)) if dilate and extent >= 5 else 1 for extent in shape[2:]],
        "pads": [int(b.rng.integers(size)) for size in sizes * 2],
    }


def _convolution(b, x, shape, _):
    groups = _one_of(b, (1, 1, shape[1], math.gcd(shape[1], 2)))
    window, channels = _window(b, shape, True), groups * _one_of(b, (1, 2) if groups > 2 else (1, 3, 8, 17))
    weights = b.noise(channels, shape[1] // groups, *window["kernel_shape"])
    return b.Conv(
        x, weights / math.sqrt(weights[0].size), *[b.noise(channels)][: b.rng.integers(2)], group=groups, **window
    )


def _transposed_convolution(b, x, shape, _):
    count = len(shape) - 2
    weights = b.noise(shape[1], 3, *_ints(b, 1, 4, count)) / shape[1]
    return b.ConvTranspose(x, weights, b.noise(3), strides=_ints(b, 1, 2, count))


def _pool(b, x, shape, _):
    kind, more = _one_of(b, (("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})))
    return b.node(kind, x, **_window(b, shape, False), ceil_mode=int(b.rng.integers(2)), **more)


def _channel_layer(b, x, shape, _):
    if b.rng.random() < 0.3:
        return b.Mul(x, b.HardSigmoid(b.GlobalAveragePool(x)))
    if b.rng.random() < 0.3:
        return b.InstanceNormalization(x, *b.noise(2, shape[1]), epsilon=0.01)
    return b.BatchNormalization(x, *b.noise(3, shape[1]), b.noise(shape[1]) + 1.5)


def _resize(b, x, shape, _):
    sizes = [*shape[:2], *(extent + more for extent, more in zip(shape[2:], _ints(b, 0, 6, 2), strict=False))]
    coordinates = _one_of(b, ("half_pixel", "asymmetric", "align_corners"))
    mode = _one_of(b, ("nearest", "linear"))
    return b.Resize(x, None, None, sizes, mode=mode, coordinate_transformation_mode=coordinates)


def _activation(b, x, shape, _):
    kind = _one_of(
        b, ("Relu", "Relu", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu", "Elu", "Erf", "Abs", "Clip", "Mish")
    )
    return b.node(kind, x, *((-0.5, 0.75) if kind == "Clip" else ()))


def _binary(b, x, shape, tensors):
    kind = _one_of(b, ("Add", "Add", "Sub", "Mul", "Max", "PRelu"))
    if b.rng.random() < 0.5:
        return b.node(kind, x, _one_of(b, [name for name, other in tensors if other == shape]))
    smaller = tuple(_one_of(b, (1, extent)) for extent in shape[b.rng.integers(len(shape) + 1) :])
    other = b.noise(*smaller) if b.rng.random() < 0.6 else b.input(smaller)
    return b.node(kind, *(x, other)[:: 1 if kind == "PRelu" else _one_of(b, (1, -1))])


def _rearrangement(b, x, shape, _):
    if b.rng.random() < 0.6:
        return b.Transpose(x, perm=b.rng.permutation(len(shape)).tolist())
    if len(shape) > 3:
        return b.Reshape(x, b.Concat(b.Shape(x, end=int(b.rng.integers(1, 3))), [-1], axis=0))
    return b.Unsqueeze(x, [_axis(b, shape)])


def _cut_or_join(b, x, shape, tensors):
    axis, choice = _axis(b, shape), b.rng.integers(4)
    if choice == 0:
        return b.Concat(x, _one_of(b, [name for name, other in tensors if other == shape]), axis=axis)
    if choice == 1:
        return b.Slice(x, *_one_of(b, ([[shape[axis] // 3], [99], [axis], [1]], [[-1], [-99], [axis], [-2]])))
    if choice == 2:
        return b.Gather(x, b.rng.integers(-shape[axis], shape[axis], _one_of(b, ((), (3,)))), axis=axis)
    pads = [int(b.rng.integers(2)) if axis % len(shape) >= len(shape) - 2 else 0 for axis in range(2 * len(shape))]
    return b.Pad(x, pads, mode=_one_of(b, ("constant", "constant", "edge")))


def _along_axes(b, x, shape, _):
    kind = _one_of(b, ("Softmax", "LogSoftmax", "ReduceMean", "ReduceMax", "LayerNormalization"))
    if kind == "LayerNormalization":
        return b.LayerNormalization(x, *b.noise(2, shape[-1]), epsilon=0.01)
    if kind.endswith("Softmax"):
        return b.node(kind, x, axis=_axis(b, shape))
    return b.node(kind, x, np.unique(b.rng.integers(len(shape), size=2)), keepdims=int(b.rng.integers(2)))


def _product(b, x, shape, _):
    if len(shape) > 1 and b.rng.random() < 0.4:
        swapped = b.Transpose(x, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
        return b.Div(b.MatMul(b.Tanh(x), swapped), float(shape[-1]))
    columns = _one_of(b, (1, 5, 16))
    return b.Add(b.MatMul(x, b.noise(shape[-1], columns) / math.sqrt(shape[-1])), b.noise(columns))


_IMAGE = (_convolution, _convolution, _transposed_convolution, _pool, _channel_layer, _resize)
_ANY_RANK = (
    _activation,
    _activation,
    _binary,
    _binary,
    _rearrangement,
    _rearrangement,
    _cut_or_join,
    _along_axes,
    _product,
)


def open_graph(seed, layers=8, margins=(0, 0, 0)):
    """A graph whose batch, height and width are open. Returns the builder, the outputs and a source of new feeds.

    With `margins`, its input is so much larger than a feed's sizes, and is cropped first. Some layers then run padded.
    """
    b = OnnxBuilder(19, seed)
    channels = _one_of(b, (1, 3, 8) if any(margins) else (1, 3, 8, 17, 32))

    def feed(*sizes):
        batch, height, width = np.add(sizes, margins).tolist()
        return {**b.feed, "x": b.noise(batch, channels, height, width)}

    shape = (2, channels, 9, 11)
    x = b.input(feed(2, 9, 11)["x"], "x", declared=["batch", channels, "height", "width"])
    tensors = [(cropped(b, x, margins) if any(margins) else x, shape)]
    while len(tensors) <= layers:
        x, shape = tensors[-1] if b.rng.random() < 0.7 else _one_of(b, tensors)
        sizes = [len(each) for each in (b.nodes, b.inputs, b.initializers)]
        image_layers = (*_IMAGE[:-1], _scaled_image, _same_convolution) * 2 if len(shape) in (3, 4) else ()
        layer = _one_of(b, (*_ANY_RANK, _by_shape, *image_layers))
        y = (_padded(layer) if any(margins) and b.rng.random() < 0.3 else layer)(b, x, shape, tensors)
        try:  # a layer that holds a dimension to its present size is dropped
            run_onnxruntime(b.model(y), feed(3, 14, 20))
            result = run_onnxruntime(b.model(y), b.feed)[y]
        except Exception:
            result = np.zeros(())
        if result.ndim and 1 < result.size <= 20_000:
            tensors.append((y, result.shape))
        else:
            for each, size in zip((b.nodes, b.inputs, b.initializers), sizes, strict=True):
                del each[size:]
            b.feed = {each.name: b.feed[each.name] for each in b.inputs}
    read = {name for node in b.nodes for name in node.input}
    return b, [name for name, _ in tensors[1:] if name not in read], feed


def cropped(b, x, margins, axes=(0, 2, 3)):
    return b.Slice(x, list(margins), [2**63 - 1] * len(axes), list(axes))


def _padded(layer):
    """The layer on a last axis that is longer by more than a typical size, with most of that cropped again."""

    def padded(b, x, shape, _):
        x, shape = b.Pad(x, [0] * (2 * len(shape) - 1) + [700], mode="edge"), (*shape[:-1], shape[-1] + 700)
        return b.Slice(layer(b, x, shape, [(x, shape)]), [0], [-340], [-1])

    return padded


def _scaled_image(b, x, shape, _):
    scales = [1.0, 1.0, *(_one_of(b, (2.0, 0.5, 1.5)) for _ in shape[2:])]
    return b.Resize(x, None, scales, mode=_one_of(b, ("nearest", "linear")))


def _same_convolution(b, x, shape, _):
    groups, size, count = _one_of(b, (1, shape[1])), _one_of(b, (1, 3, 3, 5)), len(shape) - 2
    weights = b.noise(shape[1] if groups > 1 else 16, shape[1] // groups, *[size] * count)
    strides = [_one_of(b, (1, 2))] * count
    return b.Conv(x, weights / math.sqrt(weights[0].size), group=groups, strides=strides, auto_pad="SAME_UPPER")


def _by_shape(b, x, shape, _):
    """What exporters compute from a shape: a position code, a scale, a mask or a half."""
    axis, choice = _axis(b, shape), b.rng.integers(4)
    last, extent = b.Gather(b.Shape(x), -1), b.Gather(b.Shape(x), [axis])
    if choice == 0:
        return b.Add(x, b.Sin(b.Cast(b.Range(0, last, 1), to=1)))
    if choice == 1:
        return b.Div(x, b.Sqrt(b.Cast(last, to=1)))
    if choice == 2 and len(shape) > 1:
        return b.Mul(x, b.Trilu(b.Expand(1.0, b.Shape(x, start=-2))))
    return b.Slice(x, [0], b.Div(b.Add(extent, [1]), [2]), [axis])
