"""Folds into neighbours: the operations before and after. `compile_checked` also compares the results."""

from collections import Counter

import numpy as np
import pytest

from neurun_py.ir import Constant, Quantization, TensorType, ops
from support.ir_graphs import Net, compile_checked, listing, only

INT8 = {"dtype": np.int8, "quantization": Quantization((0.1,), (-7,))}
AROUND = ((0, 0), (1, 2), (1, 0), (0, 0))

LAYERS = {
    "Conv2D": lambda net, x: net.conv(x, size=2),
    "DepthwiseConv2D": lambda net, x: net(ops.DepthwiseConv2D(), x, net.random(1, 2, 2, 4), net.random(4)),
    "FullyConnected": lambda net, x: net.dense(x, 4),
}
AFFINES = [
    lambda net, x: net(ops.BatchNorm(), x, net.random(4), net.random(1, 4)),
    lambda net, x: net(ops.Add(), net.random(4), net(ops.Mul(), x, 3)),
    lambda net, x: net(ops.Sub(), net.random(4), net(ops.Div(), x, 2 + net.random(4))),
]


@pytest.mark.parametrize("affine", AFFINES)
@pytest.mark.parametrize("layer", LAYERS)
def test_scales_and_offsets_fold_from_both_sides(layer, affine):
    net = Net()
    graph = net.done(affine(net, LAYERS[layer](net, affine(net, net.input(2, 4, 4, 4)))))
    count = len(graph)
    compile_checked(graph, **only("fold_batch_norm"))
    assert listing(graph) == [layer]
    assert len(graph.nodes[0].sources) == count


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda net, x: net.conv(net(ops.Add(), x, 1), padding=(1, 0, 0, 0)), ["Add", "Conv2D"]),
        (lambda net, x: net.conv(net(ops.Div(), net(ops.Sub(), x, 1), 3)), ["Sub", "Conv2D"]),
        (lambda net, x: net.conv(net(ops.Add(), net(ops.Mul(), x, 3), 1e4)), ["Mul", "Add", "Conv2D"]),
        (lambda net, x: net(ops.Add(), net.conv(x), 1e4), ["Conv2D", "Add"]),
        (lambda net, x: net(ops.Mul(), net.conv(x), 1e-30), ["Conv2D", "Mul"]),
        (lambda net, x: net.conv(net(ops.Mul(), x, 2), padding=(1, 0, 0, 0)), ["Conv2D"]),
        (lambda net, x: net(ops.Mul(), net.conv(x, clamp=(0, 6)), -2), ["Conv2D", "Mul"]),
        (lambda net, x: net(ops.Mul(), net.conv(x), net.random(4, 1)), ["Conv2D", "Mul"]),
        (lambda net, x: net(ops.Div(), net.conv(x), 0), ["Conv2D", "Div"]),
        (lambda net, x: net(ops.Div(), 2, net.conv(x)), ["Conv2D", "Div"]),
        (lambda net, x: net(ops.Add(), y := net.conv(x), net(ops.Mul(), y, 2)), ["Conv2D", "Mul", "Add"]),
    ],
)
def test_a_fold_that_would_change_the_result_is_left(build, expected):
    net = Net()
    graph = net.done(build(net, net.input(1, 4, 4, 4)))
    compile_checked(graph)
    assert listing(graph) == expected


def test_floats_that_feed_a_quantiser_keep_their_arithmetic():
    net = Net()
    x = net(ops.Relu(), net(ops.Mul(), net.conv(net.input(1, 4, 4, 4)), 0.3))
    graph = net.done(net(ops.Quantize(dtype=np.dtype(np.int8)), x, quantization=INT8["quantization"]))
    compile_checked(graph, tolerance=0)
    assert listing(graph) == ["Conv2D", "Mul", "Quantize"]


def test_large_folded_weights_are_lazy_and_have_the_same_key_in_each_plan():
    reads = []
    weights = Constant(b"weights", lambda: reads.append(1) or np.full((64, 64), 0.3, np.float32))
    keys = []
    for batch in (1, 2):
        net = Net()
        operand = net.graph.new_operand(TensorType((64, 64), np.dtype(np.float32)), constant=weights)
        x = net(ops.FullyConnected(), net.input(batch, 64), operand, np.zeros(64, np.float32))
        graph = net.done(net(ops.Mul(), x, np.arange(64, dtype=np.float32)))
        compile_checked(graph)
        keys.append(graph.nodes[0].inputs[1].constant.key)
    assert keys[0] == keys[1] != weights.key
    assert len(reads) == 5, "the fold looks at the weights once, and the two checks of each plan read them"


@pytest.mark.parametrize(
    ("own", "activation", "clamp"),
    [
        (ops.NO_CLAMP, ops.Relu6(), (0, 6)),
        ((-1, 1), ops.Relu(), (0, 1)),
        ((-1, 1), ops.Clip(low=2, high=3), (2, 2)),
    ],
)
def test_activations_become_clamps(own, activation, clamp):
    net = Net()
    graph = net.done(net(activation, net.conv(net.input(1, 4, 4, 4), clamp=own)))
    compile_checked(graph, **only("fuse_activation"))
    assert [node.op.clamp for node in graph.nodes] == [clamp]


@pytest.mark.parametrize(
    ("rescaled", "expected"), [(None, ["Conv2D"]), (Quantization((0.2,), (0,)), ["Conv2D", "Relu6"])]
)
def test_a_quantised_activation_fuses_only_if_it_does_not_rescale(rescaled, expected):
    net = Net()
    graph = net.done(net(ops.Relu6(), net.conv(net.input(1, 8, 8, 4, **INT8)), quantization=rescaled))
    compile_checked(graph, tolerance=0)
    assert listing(graph) == expected


@pytest.mark.parametrize(
    ("options", "pad", "folds"),
    [
        ({}, ops.Pad(pads=AROUND), True),
        ({}, ops.Pad(pads=AROUND, value=1), False),
        ({}, ops.Pad(pads=AROUND, mode="reflect"), False),
        ({}, ops.Pad(pads=(*AROUND[:3], (0, 1))), False),
        (INT8, ops.Pad(pads=AROUND, value=-7), True),
        (INT8, ops.Pad(pads=AROUND, value=0), False),
    ],
)
def test_a_pad_of_zeros_folds_into_a_convolution(options, pad, folds):
    net = Net()
    graph = net.done(net.conv(net(pad, net.input(1, 4, 4, 2, **options)), size=3, padding=(1, 0, 0, 1)))
    compile_checked(graph, **only("fold_pad"))
    assert listing(graph) == ["Pad", "Conv2D"][folds:]


@pytest.mark.parametrize(("layer", "weights"), [(ops.Conv2D, (4, 3, 1, 2)), (ops.DepthwiseConv2D, (1, 3, 1, 4))])
@pytest.mark.parametrize(
    ("image", "padding", "turns"),
    [
        ((40, 1), (2, 1, 0, 0), True),
        ((40, 2), (2, 1, 0, 0), False),
        ((40, 1), (0, 0, 1, 0), False),
        ((9, 1), (0,) * 4, False),
    ],
)
def test_a_long_column_is_convolved_as_a_row(layer, weights, image, padding, turns):
    net = Net()
    op = layer(stride=(2, 3), dilation=(3, 2), padding=padding)
    graph = net.done(net(op, net.input(2, *image, 2), net.random(*weights), net.random(4)))
    compile_checked(graph, **only("column_as_row"))
    assert listing(graph) == (["Reshape", op.name, "Reshape"] if turns else [op.name])


@pytest.mark.parametrize(
    ("before", "pool", "folds"),
    [
        (ops.Neg(), ops.MaxPool2D(window=(3, 3)), False),
        (ops.Relu(), ops.MaxPool2D(window=(3, 3)), True),
        (ops.Relu(), ops.MaxPool2D(window=(2, 2)), False),
        (ops.Neg(), ops.AveragePool2D(window=(3, 3), padding=(1, 1, 1, 1)), True),
    ],
)
def test_a_pad_folds_into_a_pool_only_where_it_means_the_same(before, pool, folds):
    net = Net()
    graph = net.done(net(pool, net(ops.Pad(pads=AROUND), net(before, net.input(1, 4, 4, 8)))))
    compile_checked(graph, **only("fold_pad"))
    assert ("Pad" not in listing(graph)) == folds


@pytest.mark.parametrize(
    ("window", "options", "expected"),
    [((4, 5), {}, "Mean"), ((4, 4), {}, "AveragePool2D"), ((4, 5), INT8, "AveragePool2D")],
)
def test_a_float_pool_of_the_whole_image_is_a_mean(window, options, expected):
    net = Net()
    graph = net.done(net(ops.AveragePool2D(window=window, stride=(4, 4)), net.input(2, 4, 5, 3, **options)))
    compile_checked(graph)
    assert listing(graph) == [expected]


def test_constants_identities_and_dead_operations_go():
    net = Net()
    x = net.input(2, 3)
    net(ops.Exp(), net(ops.Neg(), x))
    constant = net(ops.Split(axis=0, sizes=(1, 2)), net.transpose(net.random(3, 3), (1, 0)))[1]
    x = net(ops.Mul(), net(ops.Identity(), net.transpose(net.reshape(x, 2, 3), (0, 1))), 1)
    x = net(ops.Slice(starts=(1, 0), sizes=(2, 3), steps=(-1, 1)), x)
    graph = net.done(net(ops.Add(), x, constant))
    compile_checked(graph, **only("remove_dead", "fold_constants", "remove_identities"))
    assert listing(graph) == ["Slice", "Add"]
    assert [source.index for source in graph.folded] == list(range(8))


def test_a_cast_that_only_relabels_stays():
    net = Net()
    x = net(ops.Cast(dtype=np.dtype(np.int8)), net.input(4, dtype=np.int8), quantization=INT8["quantization"])
    graph = net.done(net(ops.Dequantize(), x))
    compile_checked(graph)
    assert listing(graph) == ["Cast", "Dequantize"]


@pytest.mark.parametrize(
    ("mode", "size", "convolution", "expected"),
    [
        ("nearest", 8, {"clamp": (0, 1)}, ["Conv2D", "Resize"]),
        ("linear", 8, {}, ["Conv2D", "Resize"]),
        ("linear", 8, {"clamp": (0, 1)}, ["Conv2D", "Resize", "Clip"]),
        ("linear", 2, {}, ["Resize", "Conv2D"]),
        ("linear", 8, {"size": 2}, ["Resize", "Conv2D"]),
        ("linear", 8, {"stride": (2, 2)}, ["Resize", "Conv2D"]),
        ("linear", 8, {"padding": (0, 1, 0, 0)}, ["Resize", "Conv2D"]),
    ],
)
def test_a_pointwise_convolution_runs_before_an_enlarging_resize(mode, size, convolution, expected):
    net = Net()
    x = net(ops.Resize(size=(size, size), mode=mode, coordinates="half_pixel"), net.input(2, 3, 4, 5))
    graph = net.done(net.conv(x, 3, **convolution))
    compile_checked(graph, **only("convolve_before_resize"))
    assert listing(graph) == expected


@pytest.mark.parametrize(
    ("sides", "expected"),
    [
        ((4, 8), {"Conv2D": 2, "Resize": 1, "Add": 1}),
        ((8, 1, 8, 4), {"Conv2D": 3, "Resize": 2, "Add": 2, "Concat": 1}),
        ((2, 4), {"Conv2D": 2, "Resize": 2, "Add": 1}),
        ((7, 8), {"Conv2D": 1, "Resize": 1, "Concat": 1}),
    ],
)
def test_each_enlarged_part_of_a_concat_is_convolved_while_it_is_small(sides, expected):
    net, resize = Net(), ops.Resize(size=(8, 8), mode="linear", coordinates="half_pixel")
    parts = [net.input(2, side, side, 3 + number) for number, side in enumerate(sides)]
    joined = net(ops.Concat(axis=3), *[x if x.shape[1] == 8 else net(resize, x) for x in parts])
    graph = net.done(net.conv(joined, 5, clamp=(0, 1)))
    compile_checked(graph, **only("convolve_before_resize"))
    assert Counter(listing(graph)) == expected
    pixels = [node.output.shape[1] for node in graph.nodes if isinstance(node.op, ops.Conv2D)]
    assert set(pixels) == set(sides) - {7}


@pytest.mark.parametrize(
    ("window", "stride", "count"), [((3, 3), 1, 1), ((5, 5), 1, 2), ((7, 13), 2, 2), ((6, 6), 6, 1)]
)
def test_a_large_pool_is_separated(window, stride, count):
    net, settings = Net(), {"dilation": (2, 1), "padding": (2, 1, 0, 2), "clamp": (-0.5, 0.99)}
    graph = net.done(net(ops.MaxPool2D(window=window, stride=(stride,) * 2, **settings), net.input(2, 17, 23, 3)))
    compile_checked(graph, **only("separate_pool"))
    assert listing(graph) == ["MaxPool2D"] * count


@pytest.mark.parametrize("elements", [{}, INT8])
@pytest.mark.parametrize(
    ("stride", "dilation", "padding", "window"),
    [
        (1, 9, (18,) * 4, (1, 1)),
        (1, 5, (10,) * 4, (3, 1)),
        (3, 7, (15, 13, 14, 16), (2, 1)),
        (1, 1, (2,) * 4, (5, 5)),
    ],
)
def test_taps_that_meet_only_padding_are_dropped(stride, dilation, padding, window, elements):
    net, settings = Net(), {"stride": (stride,) * 2, "dilation": (dilation,) * 2, "padding": padding}
    graph = net.done(net.conv(net.input(2, 8, 5, 3, **elements), size=5, **settings))
    compile_checked(graph, **only("trim_window"))
    assert [node.inputs[1].shape[1:3] for node in graph.nodes] == [window]


def test_random_windows_keep_their_results_when_trimmed():
    rng, trimmed = np.random.default_rng(0), 0
    for _ in range(200):
        net, (stride, dilation, image) = Net(), map(tuple, rng.integers(1, 5, (3, 2)).tolist())
        padding = tuple(rng.integers(0, 9, 4).tolist())
        if all(image[n] + padding[2 * n] + padding[2 * n + 1] > 2 * dilation[n] for n in (0, 1)):
            graph = net.done(
                net.conv(net.input(1, *image, 2), size=3, stride=stride, dilation=dilation, padding=padding)
            )
            compile_checked(graph, **only("trim_window"))
            trimmed += next(iter(graph.nodes)).inputs[1].shape[1:3] != (3, 3)
    assert trimmed > 10
