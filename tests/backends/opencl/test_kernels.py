"""The kernels, against `reference`, LiteRT and ONNX Runtime. Each buffer is fenced, so a stray write shows."""

import shutil

import numpy as np
import pytest

import neurun_py
from neurun_py.backends.opencl import driver, elementwise, programs, tiles
from neurun_py.session import inside
from support import random_onnx, random_tflite
from support.commands import ROOT, neurun, python
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder, operations
from support.opencl import ALONE, GPU_TILES, fence_buffers
from support.shared import TEST_SCALE, seeds

WHERE_IT_CAN = {"backends": ["opencl", "reference"]}


@pytest.fixture(autouse=True)
def _fenced(monkeypatch):
    fence_buffers(monkeypatch.setattr)


def test_the_check_passes_and_takes_no_fewer_cases():
    _, passed, _, failed, *_ = neurun("check", "opencl").split()
    assert int(failed) == 0 and int(passed) >= 194


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
@pytest.mark.parametrize("seed", seeds(1))
def test_each_tflite_operator(dtype, seed):
    for name in random_tflite.recipes_for(dtype):
        case = random_tflite.random_operator(name, dtype, seed)
        assert_close(neurun_py.load(case.model, WHERE_IT_CAN).run(case.feed), case.expected, label=case.summary)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
@pytest.mark.parametrize("seed", seeds(4))
def test_random_tflite_graphs(dtype, seed):
    case = random_tflite.random_graph(dtype, seed)
    assert_close(neurun_py.load(case.model, WHERE_IT_CAN).run(case.feed), case.expected, label=case.summary)


@pytest.mark.parametrize("seed", seeds(8))
def test_random_onnx_graphs(seed):
    b, outputs = random_onnx.random_graph(seed)
    b.check(*outputs, config=WHERE_IT_CAN, tolerance=1e-4)


@pytest.mark.parametrize("seed", seeds(6))
def test_transposed_convolutions_by_phases(seed):
    b = OnnxBuilder(seed=seed)
    window, strides, dilations = b.rng.integers(1, 5, (3, 2)).tolist()
    groups, extra = int(b.rng.integers(1, 3)), [int(b.rng.integers(stride)) for stride in strides]
    settings = {"strides": strides, "dilations": dilations, "output_padding": extra, "pads": [1, 0, 1, 2]}
    y = b.ConvTranspose(b.input((2, 3 * groups, 5, 7)), b.noise(3 * groups, 9, *window), group=groups, **settings)
    b.check(y, config=ALONE)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_padding(mode):
    b = OnnxBuilder(19)
    x, small = b.input((2, 5, 4, 6)), b.input(b.noise(4, 3, dtype=np.int8))
    pads = ([0, 4, 1, 0, 0, 2, 3, 0], [1, 0, 0, 5, 1, 0, 0, 1])
    b.check(*(b.Pad(x, each, mode=mode) for each in pads), b.Pad(small, [3, 2, 1, 0], mode=mode), config=ALONE)


def test_an_epilogue_with_a_residual_an_activation_a_scale_and_an_offset():
    b = OnnxBuilder()
    x = b.MaxPool(b.input((1, 16, 8, 9)), kernel_shape=[2, 1])
    y = b.Add(b.Mul(b.HardSwish(b.Add(b.Conv(x, b.noise(16, 16, 1, 1)), x)), 1.5), -2.0)
    z = b.Add(b.Sigmoid(b.Conv(y, b.noise(5, 16, 3, 3))), 3.0)
    assert operations(b.check(z, config=ALONE)) == ["MaxPool2D", "Conv2D", "Conv2D"]


def test_what_encoders_do_with_masks_and_positions():
    b = OnnxBuilder()
    mask, x = b.input(b.rng.integers(0, 2, (3, 11))), b.input(np.array([[1, np.nan, -np.inf, 4]] * 2, np.float32))
    positions = b.CumSum(mask, 1)
    outputs = [positions, b.CumSum(b.input((3, 4, 5)), 1, exclusive=1, reverse=1), b.IsNaN(x), b.ReduceSum(mask, [0])]
    outputs += [b.ReduceMax(positions, axes=[1]), b.GatherElements(b.input((4, 12)), b.Neg(positions), axis=1)]
    b.check(*outputs, config=ALONE)


@pytest.mark.parametrize("offset", [0, 2, -2])
def test_dynamic_quantisation_and_integer_products(offset):
    b = OnnxBuilder()
    levels, scale, zero = b.DynamicQuantizeLinear(b.input(b.noise(2, 3, 7, 20) + offset), outputs=3)
    product = b.MatMulInteger(levels, b.noise(20, 13, dtype=np.uint8), zero, np.uint8(9))
    image = b.ConvInteger(levels, b.noise(5, 3, 3, 3, dtype=np.uint8), zero, pads=[1] * 4)
    b.check(levels, scale, zero, product, image, config=ALONE, tolerance=0)
    totals = b.MatMulInteger(levels, b.noise(20, 13, dtype=np.uint8))
    b.check(b.Clip(totals, np.int32(300_000)), config=WHERE_IT_CAN, tolerance=0)  # no epilogue of floats may take it


def test_quantising_beside_ties_on_a_device_whose_division_is_not_exact(monkeypatch):
    monkeypatch.setattr(driver.chosen(""), "divides_exactly", False)
    b = OnnxBuilder()
    for scale in b.rng.uniform(0.01, 3, 4).astype(np.float32):
        ties = (np.arange(-130, 130, dtype=np.float32) + 0.5) * scale
        x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), np.float32([0, 1e-40])])
        y = b.QuantizeLinear(b.input(x), scale, np.int8(0))
        b.check(y, *b.DynamicQuantizeLinear(b.input(x), outputs=3), config=ALONE, tolerance=0)


def test_a_floor_after_a_quotient_or_a_root_on_such_a_device(monkeypatch):
    """Its `/` and `sqrt` are made as bad as the specification lets them be."""
    monkeypatch.setattr(driver.chosen(""), "divides_exactly", False)
    coarse = programs.Source("floats", "elementwise")
    coarse.text = coarse.text.replace("a / b", "a / b * 0.9999998f").replace("= sqrt(x)", "= sqrt(x) * 0.9999998f")
    monkeypatch.setattr(elementwise, "ELEMENTWISE", coarse)
    b = OnnxBuilder()
    quotients, divisors = b.rng.integers(1, 2000, (2, 203)).astype(np.float32)
    results = b.Div(b.input(quotients * divisors), b.input(divisors)), b.Sqrt(b.input(quotients**2))
    b.check(*map(b.Floor, results), config=ALONE, tolerance=0)


def test_long_lines_and_deep_rows_are_shared_out(monkeypatch):
    launched, enqueue = [], driver.cl.enqueue_nd_range_kernel
    monkeypatch.setattr(driver.cl, "enqueue_nd_range_kernel", lambda *x: launched.append(x[2][0]) or enqueue(*x))
    monkeypatch.setattr(tiles, "GROUPS_PER_UNIT", 256)
    values = np.random.default_rng(0).integers(-50, 50, 1 << 18)
    with_nans = np.where(np.arange(len(values)) % 70_001 == 70_000, np.nan, values).astype(np.float32)
    graphs = [
        lambda b: b.ArgMax(b.input(values.astype(np.float32)), select_last_index=1),
        lambda b: b.ReduceSum(b.input(values.astype(np.float32))),
        lambda b: b.CumSum(b.input(values), 0),
        lambda b: b.MatMul(b.input((1, 1024)), b.noise(1024, 100)),
    ]
    for make in graphs:
        launched.clear()
        b = OnnxBuilder()
        b.check(make(b), config=ALONE | {"options": {"opencl": GPU_TILES}})
        assert max(launched) >= 512
    b = OnnxBuilder()
    assert list(b.load(b.ArgMin(b.input(with_nans)), config=ALONE).run(b.feed).values()) == [70_000]


def test_a_device_with_little_room_for_arguments(monkeypatch):
    """The embedded profile promises 256 bytes."""
    device = driver.Device(driver.chosen("").device)
    device.most_argument_bytes = 256
    monkeypatch.setattr(driver, "chosen", lambda _: device)
    b = OnnxBuilder()
    session = b.check(b.Less(b.Neg(b.input((3, 5))), b.input((5,))), config=ALONE)
    steps = inside(session).plans.plans[-1].compiled.get().program.plan.steps
    launches = [launch for step in steps if step.backend for launch in step.step.launches]
    assert [type(launch.arguments[0]) for launch in launches] == [driver.cl.Buffer] * 2


def under_oclgrind(*words):
    if not shutil.which("oclgrind"):
        pytest.skip("oclgrind is not installed")
    wrapper = ("oclgrind", "--data-races", "--uniform-writes")
    return python("-m", "support.oclgrind", *words, wrapper=wrapper, cwd=ROOT / "tests")


@pytest.mark.parametrize("tiles", ["gpu", "avx2", "avx512"][: 1 if TEST_SCALE == 1 else None])
def test_oclgrind_finds_no_race_and_no_stray_access(tiles):
    outcome = under_oclgrind(tiles, "some" if TEST_SCALE == 1 else "all")
    assert (outcome.status, outcome.err) == (0, "")


@pytest.mark.parametrize(("fault", "report"), [("barrier", "data race"), ("slack", "Invalid read")])
def test_oclgrind_would_notice(fault, report):
    assert report in under_oclgrind("gpu", fault).err
