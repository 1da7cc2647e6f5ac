"""ONNX's own node suite, through the standard backend interface: every case passes or is refused as unsupported."""

import pathlib
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from neurun_py import ConfigError, InputError, UnsupportedError, onnx_backend
from support.compare import assert_equal
from support.onnx_builder import REFERENCE, OnnxBuilder
from support.shared import TEST_SCALE

# Of the 2,228 cases of onnx 1.24. Older releases have fewer, and so the floor is a share.
LEAST_PASSING_SHARE = 0.7
# Before 1.24, the suite expected other values for these six than ONNX Runtime gives.
SINCE_CORRECTED = re.compile(r"test_(resize_downsample_scales_(linear|cubic)_align_corners|qlinearmatmul_.D_int8_.*)")
# These expect one draw of numpy's generator, which the suite itself says that no runtime need match.
RANDOM = re.compile(r"test_bernoulli.*")
# Where the true value is 0, these expect the 1.9e-7 that numpy's float32 FFT leaves, which is above their tolerance.
NOISY = re.compile(r"test_dft_inverse.*")


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    found = [case for case in found if not RANDOM.fullmatch(case.name)]
    is_old = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)
    return [case for case in found if not (is_old and SINCE_CORRECTED.fullmatch(case.name))]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def model_and_data(case):
    """Newer releases of onnx make the cases in memory, and older ones ship them as files."""
    if case.model:
        return case.model, case.data_sets
    folder = pathlib.Path(case.model_dir)
    tensors = (
        (onnx.load_tensor(path) for path in sorted(folder.glob(f"test_data_set_0/{side}_*.pb")))
        for side in ("input", "output")
    )
    return onnx.load(folder / "model.onnx"), [tuple(tensors)]


def passes(case, config):
    """False where the case is refused. A wrong value or another error fails the test."""
    model, data_sets = model_and_data(case)
    try:
        prepared = onnx_backend.prepare(model, config=config)
        for inputs, outputs in data_sets:
            results = prepared.run(list(map(as_array, inputs)))
            for result, expected in zip(results, map(as_array, outputs), strict=True):
                atol = 3e-7 if NOISY.fullmatch(case.name) else case.atol
                np.testing.assert_allclose(result, expected, case.rtol, atol, strict=True)
    except UnsupportedError:
        return False
    except Exception as error:
        error.add_note(f"in {case.name}")
        raise
    return True


def test_node_suite_on_reference(cases):
    passed = sum(passes(case, REFERENCE) for case in cases)
    assert passed >= max(700, LEAST_PASSING_SHARE * len(cases))


@pytest.mark.parametrize("backend", ["cpu", "acl_like"])
def test_a_sample_of_the_node_suite_on_a_fast_backend(cases, backend):
    """Each case compiles kernels of its own. With NEURUN_TEST_SCALE=300 the sample is the whole suite."""
    sample = [cases[index] for index in np.random.default_rng(0).permutation(len(cases))[: 8 * TEST_SCALE]]
    outcomes = [passes(case, {"backends": [backend, "reference"]}) for case in sample]
    assert outcomes == [passes(case, REFERENCE) for case in sample]


def test_inputs_by_position_by_name_or_alone():
    b = OnnxBuilder()
    model, x = b.model(b.Neg(b.input((3,), "x"))), b.feed["x"]
    prepared = onnx_backend.prepare(model, config=REFERENCE)
    for inputs in ([x], {"x": x}, x):
        assert_equal(prepared.run(inputs)[0], -x)
    assert_equal(onnx_backend.run_model(model, [x], config=REFERENCE)["t0"], -x)
    with pytest.raises(InputError, match="takes 1 inputs"):
        prepared.run([x, x])


def test_run_node():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    (result,) = onnx_backend.run_node(node, [np.float16([1, 5]), np.float16(2)], config=REFERENCE)
    assert_equal(result, np.float16([1, 2]))


def test_devices_options_and_compatibility():
    b = OnnxBuilder()
    x = b.input((2, 2))
    model = b.model(b.Neg(x))
    assert onnx_backend.is_compatible(model)
    assert not onnx_backend.is_compatible(model, "CUDA")
    assert not onnx_backend.is_compatible(b.model(b.Det(x)))
    with pytest.raises(UnsupportedError, match="CUDA"):
        onnx_backend.prepare(model, "CUDA:0")
    with pytest.raises(ConfigError, match="speed"):
        onnx_backend.prepare(model, speed=11)
