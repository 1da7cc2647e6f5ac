"""Each of `acl_like`'s float methods serves all image sizes from one plan, against ONNX Runtime in a guarded arena."""

import numpy as np
import pytest

from neurun_py.backends.acl_like import convolution
from neurun_py.session import inside
from support.compare import assert_close, assert_equal
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime
from support.shared import seeds

# Below, at and above a vector, a tile and a block, odd and even.
IMAGES = [(9, 11), (3, 3), (4, 4), (3, 16), (8, 8), (16, 17), (5, 33), (37, 3), (21, 64), (70, 45), (4, 2500)]
LENGTHS = [(length,) for length in (40, 4, 5, 15, 16, 17, 63, 64, 65, 130, 999, 4095)]
DEPTH = 8
PADS = {"pads": [1, 1, 1, 1]}
SAME = {"auto_pad": "SAME_UPPER", "strides": [2, 2]}


def conv(b, x, channels, *window, depth=DEPTH, density=1, **attributes):
    weights = b.noise(channels, depth // attributes.get("group", 1), *window)
    return b.Conv(x, weights * (b.rng.random(weights.shape) < density), b.noise(channels), **attributes)


def depthwise(b, x, *window, **attributes):
    return conv(b, x, DEPTH, *window, group=DEPTH, **attributes)


def transposed(b, x, *window, **attributes):
    return b.ConvTranspose(x, b.noise(DEPTH, 3, *window), b.noise(3), **attributes)


def resize(b, x, *scales, **attributes):
    return b.Resize(x, "", np.float32([1, 1, *scales]), **attributes)


def deep_and_sparse(b, x):
    return conv(b, conv(b, x, 400, 1, 1), 18, 1, 1, depth=400, density=0.2)


IMAGE_LAYERS = {
    "pointwise": (lambda b, x: b.Add(conv(b, x, DEPTH, 1, 1), x), "dense product"),
    "copied pointwise": (lambda b, x: conv(b, x, 29, 1, 1), "dense product"),
    "sparse": (deep_and_sparse, "sparse product"),
    "unfolded": (lambda b, x: conv(b, x, 6, 2, 3, pads=[1, 1, 0, 1], group=2), "dense product"),
    "same": (lambda b, x: conv(b, x, 6, 3, 3, **SAME), "dense product"),
    "sparse window": (lambda b, x: conv(b, x, 16, 3, 3, density=0.1, **SAME), "sparse product"),
    "far taps": (lambda b, x: conv(b, x, 6, 2, 2, dilations=[5, 20], strides=[1, 3], pads=[3, 20, 2, 2]), "dense"),
    "winograd": (lambda b, x: b.Add(conv(b, x, DEPTH, 3, 3, **PADS), x), "Winograd"),
    "depthwise": (lambda b, x: b.Add(depthwise(b, x, 3, 3, **PADS), x), ""),
    "same depthwise": (lambda b, x: depthwise(b, x, 5, 5, auto_pad="SAME_LOWER", strides=[2, 2]), ""),
    "separable": (lambda b, x: conv(b, depthwise(b, x, 3, 3, **SAME), 29, 1, 1), "in bands"),
    "max": (lambda b, x: b.MaxPool(x, kernel_shape=[3, 3], **SAME), ""),
    "mean": (lambda b, x: b.AveragePool(x, kernel_shape=[3, 3], **PADS), ""),
    "mean of whole windows": (lambda b, x: b.AveragePool(x, kernel_shape=[2, 2]), ""),
    "global": (lambda b, x: b.Add(b.GlobalAveragePool(x), b.GlobalMaxPool(x)), ""),
    "repeated": (lambda b, x: resize(b, x, 2, 4), "repeated pixels"),
    "nearest": (lambda b, x: resize(b, x, 3, 3), ""),
    "linear": (lambda b, x: resize(b, x, 2, 1.5, mode="linear"), ""),
    "cubic": (lambda b, x: resize(b, x, 0.75, 0.75, mode="cubic"), ""),
    "transposed": (lambda b, x: transposed(b, x, 2, 2, strides=[2, 2]), "each phase"),
    "unlike phases": (lambda b, x: transposed(b, x, 3, 2, strides=[2, 3], **PADS), "each phase"),
}
SIGNAL_LAYERS = {
    "dilated": (lambda b, x: b.Add(conv(b, x, DEPTH, 7, dilations=[3], pads=[9, 9]), x), "dense product"),
    "same": (lambda b, x: conv(b, x, 6, 3, auto_pad="SAME_UPPER", strides=[2]), "dense product"),
    "depthwise": (lambda b, x: depthwise(b, x, 7, pads=[3, 3]), ""),
    "transposed": (lambda b, x: transposed(b, x, 8, strides=[4], pads=[2, 2]), "each phase"),
}


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    monkeypatch.setenv("NEURUN_GUARD_ARENA", "1")


def check_sweep(layer, method, shapes, declared, plans=1):
    b = OnnxBuilder(19)
    y = layer(b, b.input(shapes[0], "x", declared=declared))
    config = {"backends": ["acl_like"], "passes": {"winograd": method == "Winograd", "sparse_kernels": True}}
    session, alone = (b.load(y, config=config, threads=threads) for threads in (3, 1))
    for shape in shapes:
        feed = {"x": b.noise(*shape)}
        results = session.run(feed)
        assert_close(results, run_onnxruntime(b.model(y), feed), label=str(shape))
        assert_equal(alone.run(feed), results)
    made = inside(session).plans.plans
    assert [plan.executable.why_exact for plan in made] == [""] * (plans or len(made))
    assert not plans or any(method in step.method for step in made[0].compiled.get().program.plan.steps)


@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_one_plan_serves_every_image(name, monkeypatch):
    monkeypatch.setattr(convolution, "WINOGRAD_MARGIN", np.inf)
    shapes = [(2 + number % 2, DEPTH, *image) for number, image in enumerate(IMAGES)]
    check_sweep(*IMAGE_LAYERS[name], shapes, ["batch", DEPTH, "height", "width"])


@pytest.mark.parametrize("name", SIGNAL_LAYERS)
def test_one_plan_serves_every_length(name):
    check_sweep(*SIGNAL_LAYERS[name], [(1, DEPTH, *length) for length in LENGTHS], [1, DEPTH, "length"])


@pytest.mark.parametrize("side", [1, 2])
def test_a_table_of_positions_fixes_the_area_but_not_the_sides(side):
    def embedded(b, x):
        patches = conv(b, x, 16, side, side, strides=[side, side])
        return b.Add(b.Reshape(patches, [1, 16, -1]), b.noise(16, 24))

    shapes = [(1, DEPTH, side * rows, side * 24 // rows) for rows in (4, 6, 2, 8)]
    check_sweep(embedded, "dense product", shapes, [1, DEPTH, "height", "width"], plans=None)


def test_a_tile_that_passes_the_last_of_some_very_long_rows():
    shapes = [(1, DEPTH, 3, 20_000), (1, DEPTH, 5, 4096)]
    check_sweep(lambda b, x: depthwise(b, x, 1, 3), "", shapes, [1, DEPTH, "height", "width"])


@pytest.mark.parametrize("seed", seeds(4))
def test_any_of_the_sizes_may_be_open_or_tiny(seed, monkeypatch):
    monkeypatch.setattr(convolution, "WINOGRAD_MARGIN", np.inf)
    rng = np.random.default_rng(seed)
    layer, method = list(IMAGE_LAYERS.values())[7 * seed % len(IMAGE_LAYERS) + seed // 3 % 7]
    sizes = [(1, 2, 5), (2, 3, 6, 13, 40), (2, 3, 7, 16, 31, 150)]
    open_axes = [(0,), (1,), (2,), (1, 2), (0, 2)][rng.integers(5)]
    batch, *image = (f"n{axis}" if axis in open_axes else int(rng.choice(sizes[axis])) for axis in range(3))
    declared = [batch, DEPTH, *image]
    shapes = [
        tuple(int(rng.choice(sizes[int(size[1])])) if isinstance(size, str) else size for size in declared)
        for _ in range(10)
    ]
    check_sweep(layer, method, shapes, declared, plans=None)
