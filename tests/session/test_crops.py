"""Crops and pads that are larger than any typical size, and typical sizes that are absurd, change no result."""

import numpy as np
import pytest

from neurun_py.session import inside
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder
from support.open_shapes import check_open_graph, config_for, no_plan_for_each_shape, with_typical_sizes
from support.peers import run_onnxruntime
from support.random_onnx import cropped
from support.shared import seeds

PLACEMENTS = ["cpu", "acl_like", "mixed"]
# Of the batch, the height and the width. Each exceeds the typical size of the class that it puts its axis in.
MARGINS = [(5, 0, 0), (0, 400, 330), (1100, 0, 0), (0, 0, 33_000)]
DEPTH = 8


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    monkeypatch.setenv("NEURUN_GUARD_ARENA", "1")


def a_layer_of_each_kind(b, x):
    """On an image of `DEPTH` channels."""
    pads, last = {"pads": [1] * 4}, b.Transpose(x, perm=[0, 2, 3, 1])
    rows = b.Reshape(last, [0, -1, DEPTH])
    signal, turned = b.Reshape(x, [0, DEPTH, -1]), b.Transpose(rows, perm=[0, 2, 1])
    depthwise = b.Conv(b.Relu(x), b.noise(DEPTH, 1, 3, 3), group=DEPTH, **pads)
    stored, scale, zero = b.DynamicQuantizeLinear(rows, outputs=3)
    return [
        last,
        b.Transpose(x, perm=[3, 0, 1, 2]),
        b.Conv(x, b.noise(20, DEPTH, 1, 1)),
        b.Conv(x, b.noise(2, DEPTH, 3, 2), strides=[2, 1], **pads),
        b.Conv(b.Conv(x, b.noise(32, DEPTH, 1, 1)), b.noise(32, 32, 3, 3) / 16, **pads),
        b.Conv(depthwise, b.noise(12, DEPTH, 1, 1)),
        b.Conv(signal, b.noise(DEPTH, 1, 5), group=DEPTH, pads=[2, 2]),
        b.ConvTranspose(x, b.noise(DEPTH, 3, 3, 2), strides=[2, 2]),
        b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
        b.AveragePool(x, kernel_shape=[3, 3], **pads),
        b.GlobalAveragePool(x),
        b.Resize(x, None, None, [13, 20], axes=[2, 3], mode="linear"),
        b.DepthToSpace(x, blocksize=2),
        b.Add(b.Tanh(x), b.ReduceMax(x, [3])),
        b.ReduceMean(x, [0, 2]),
        b.ArgMax(x, axis=2),
        b.CumSum(x, 3),
        b.Softmax(x, axis=2),
        b.LayerNormalization(last, *b.noise(2, DEPTH)),
        b.TopK(x, [2], outputs=2)[0],
        b.Concat(x, b.Neg(x), axis=3),
        b.Pad(x, [0, 0, 1, 2, 0, 0, 2, 1], mode="edge"),
        b.Tile(x, [1, 1, 2, 3]),
        b.Gather(x, [1, 0, -1], axis=3),
        b.MatMul(rows, b.noise(DEPTH, 21)),
        b.MatMul(turned, rows),
        b.MatMul(b.Softmax(b.MatMul(rows, turned)), rows),
        b.Mul(b.Cast(b.MatMulInteger(stored, b.noise(DEPTH, 21, dtype=np.int8) // 2, zero), to=1), scale),
        b.GRU(rows, b.noise(1, 12, DEPTH), b.noise(1, 12, 4), hidden_size=4),
    ]


def check_each_kind(placement, margins, pad=0, apart=False):
    """`apart` gives each layer a session of its own, so that it knows nothing from the guards of the others."""
    b = OnnxBuilder(19)
    x = b.input((2, DEPTH, 2, 2), "x", ["batch", DEPTH, "height", "width"])
    x = b.Pad(x, [0] * 7 + [pad], mode="edge") if pad else cropped(b, x, margins)
    outputs = a_layer_of_each_kind(b, x)
    sizes = [(2, 3, 4), (3, 2, 9)] if pad else [(3, 9, 11), (2, 4, 37)]
    feeds = [{"x": b.noise(batch, DEPTH, *image)} for batch, *image in np.add(sizes, margins).tolist()]
    expected = [run_onnxruntime(b.model(*outputs), feed) for feed in feeds]
    for some in [[y] for y in outputs] if apart else [outputs]:
        with no_plan_for_each_shape():
            session = b.load(*some, config=config_for(placement, b), threads=2)
            for feed, results in zip(feeds, expected, strict=True):
                assert_close(session.run(feed), {y: results[y] for y in some}, label=str(feed["x"].shape))


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("margins", MARGINS)
def test_a_crop_before_each_kind_of_kernel(margins, placement):
    check_each_kind(placement, margins, apart=margins == MARGINS[0])


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_pad_before_each_kind_of_kernel(placement):
    check_each_kind(placement, (0, 0, 0), pad=400)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("seed", seeds(2))
def test_each_kind_of_kernel_under_absurd_typical_sizes(seed, placement):
    with with_typical_sizes("absurd", seed):
        check_each_kind(placement, (5, 400, 0))


@pytest.mark.parametrize("typical_sizes", ["usual", "absurd"])
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("seed", seeds(3))
def test_random_graphs(seed, placement, typical_sizes):
    with with_typical_sizes(typical_sizes, seed):
        check_open_graph(seed, placement, [(2, 9, 11), (3, 21, 2), (8, 8, 33)], MARGINS[seed % 3])


@pytest.mark.parametrize("placement", PLACEMENTS[:2])
def test_one_plan_serves_a_crop_by_bounds_that_are_inputs(placement):
    b = OnnxBuilder(19)
    x = b.input((1, 3, 99, 99), "x", [1, 3, "height", "width"])
    crop = b.Slice(x, b.input(np.int64([5, 9]), "start"), b.input(np.int64([50, 70]), "end"), [2, 3])
    y = b.Resize(b.Conv(crop, b.noise(8, 3, 3, 3)), None, None, [1, 8, 32, 32], mode="linear")
    session = b.load(y, config=config_for(placement, b))
    for start, end in [((5, 9), (50, 70)), ((30, 2), (90, 41)), ((7, 7), (44, 98))]:
        feed = b.feed | {"start": np.int64(start), "end": np.int64(end)}
        assert_close(session.run(feed), run_onnxruntime(b.model(y), feed))
    assert [plan.executable.why_exact for plan in inside(session).plans.plans] == [""]


def test_sizes_that_build_on_each_other_are_spelt_by_short_names():
    b = OnnxBuilder(19)
    x = b.input((1, 4, 3001), "x", [1, 4, "length"])
    for layer in range(30):
        multiple = [3 + layer % 3]
        missing = b.Mod(b.Sub(multiple, b.Mod(b.Shape(x, start=2), multiple)), multiple)
        x = b.Tanh(b.Conv(b.Pad(x, b.Concat([0] * 5, missing, axis=0)), b.noise(4, 4, 3) / 3, pads=[1, 1]))
    session = b.load(x, config=None)
    assert_close(session.run(b.feed), run_onnxruntime(b.model(x), b.feed))
    assert max(map(len, session.lir().splitlines())) < 2000
    assert any(each.startswith("$") for each in session.describe()["stages"][0]["range"])


def test_a_node_that_needs_two_open_sizes_equal_gets_a_range():
    b = OnnxBuilder(19)
    x = b.input((2, 3, 3), "x", ["batch", "rows", "columns"])
    weights = b.input((4, 3, 2), "weights", ["channels", "depth", "taps"])
    outputs = b.Einsum(x, equation="bii->bi"), b.Conv(x, weights, kernel_shape=[2])
    session = b.load(*outputs, config=None)
    for batch in (2, 5):
        feed = b.feed | {"x": b.noise(batch, 3, 3)}
        assert_close(session.run(feed), run_onnxruntime(b.model(*outputs), feed))
    assert [plan.executable.why_exact for plan in inside(session).plans.plans] == [""]
