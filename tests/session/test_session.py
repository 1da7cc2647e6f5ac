import gc
import pickle
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import neurun_py
from neurun_py import ConfigError, InputError
from neurun_py.backends import WeightStore
from neurun_py.ir import Graph
from neurun_py.runtime import plans
from neurun_py.session import inside
from support.commands import DIGITS
from support.compare import assert_close, assert_equal
from support.onnx_builder import OnnxBuilder
from support.peers import random_feed
from support.shared import resident_bytes

WEIGHTS = np.random.default_rng(0).uniform(-1, 1, (64, 48)).astype(np.float32)


def onnx_model(nodes, inputs, initializers=()):
    inputs = [helper.make_tensor_value_info(*each) for each in inputs]
    output = helper.make_tensor_value_info("y", inputs[0].type.tensor_type.elem_type, None)
    graph = helper.make_graph(nodes, "graph", inputs, [output], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


DENSE = onnx_model(
    [helper.make_node("MatMul", ["x", "w"], ["y"])],
    [("x", TensorProto.FLOAT, ["rows", 64])],
    [numpy_helper.from_array(WEIGHTS, "w")],
)


@pytest.fixture(scope="module")
def digits():
    loaded = neurun_py.load(DIGITS, threads=2)
    (x,) = random_feed(loaded.inputs).values()
    return loaded, x, loaded.run(x)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        lambda x: np.repeat(x, 2, axis=2)[:, :, ::2],
        np.asfortranarray,
        read_only,
        np.ndarray.tolist,
    ],
)
def test_any_array_of_floats_is_taken(digits, disguise):
    loaded, x, expected = digits
    assert_equal(loaded.run(disguise(x)), expected)


@pytest.mark.parametrize(
    ("feed", "problem"),
    [
        (lambda name, x: x[0], r"it takes the shape \[1, .*\], not \["),
        (lambda name, x: np.broadcast_to(0.0, (10**6, 10**6)), "it takes the shape"),
        (lambda name, x: x.astype(np.uint8), "it takes float32, not uint8"),
        (lambda name, x: "seven.png", "it takes float32, not <U9"),
        (lambda name, x: [[1.0], [2.0, 3.0]], "it is no array"),
        (lambda name, x: {}, "no array was given for"),
        (lambda name, x: {name: x, "\x1b[2J": x}, r'it has no input "\\x1b\[2J"'),
    ],
)
def test_a_wrong_input_is_one_clear_error(digits, feed, problem):
    loaded, x, _ = digits
    with pytest.raises(InputError, match=rf"digits\.tflite: .*{problem}"):
        loaded.run(feed(loaded.inputs[0].name, x))


def test_integers_convert_only_where_they_fit():
    loaded = neurun_py.load(onnx_model([helper.make_node("Neg", ["x"], ["y"])], [("x", TensorProto.INT32, [2])]))
    assert loaded.run([1, -2])["y"].tolist() == [-1, 2]
    with pytest.raises(InputError, match="its values do not fit int32"):
        loaded.run([1, 1 << 40])


@pytest.mark.parametrize(
    ("arguments", "error", "problem"),
    [
        ({"shapes": {"z": (1, 64)}}, InputError, 'it has no input "z"'),
        ({"shapes": {"x": (1, 65)}}, InputError, r"it takes the shape \[rows, 64\], not \[1, 65\]"),
        ({"shapes": {"x": (-1, 64)}}, InputError, "negative dimension"),
        ({"shapes": {"x": "1,64"}}, InputError, "is no shape"),
        ({"shapes": [(1, 64)]}, InputError, "it takes a dict"),
        ({"outputs": []}, ConfigError, "one or more tensor names"),
        ({"threads": 0}, ConfigError, "threads"),
        ({"config": {"backends": ["gpu"]}}, ConfigError, "unknown backend 'gpu'"),
    ],
)
def test_wrong_arguments_are_refused_at_load(arguments, error, problem):
    with pytest.raises(error, match=problem):
        neurun_py.load(DENSE, **arguments)


def test_open_dimensions_are_bound_by_shapes_or_by_the_arrays():
    loaded = neurun_py.load(DENSE)
    assert loaded.inputs[0].shape == ("rows", 64)
    assert 'float32[rows,64] "x"' in loaded.lir()
    bound = neurun_py.load(DENSE, shapes={"x": (5, 64)})
    assert (bound.inputs[0].shape, bound.outputs[0].shape) == ((5, 64), (5, 48))
    for rows in (5, 12, 0, 5):
        x = np.ones((rows, 64), np.float32)
        for each in (loaded, bound):
            assert_close(each.run(x)["y"], x @ WEIGHTS)


def test_plans_are_bounded_and_share_their_weights(monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 2)
    loaded = neurun_py.load(DENSE)
    cache = inside(loaded).plans
    first = weakref.ref(cache.choose({"x": np.ones((6, 64), np.float32)}).plan)
    packed = set(map(id, inside(loaded).catalog.compiler.weights._arrays.values()))
    for rows in (1, 100, 200):
        loaded.run(np.ones((rows, 64)))
    gc.collect()
    assert first() is None
    assert len(cache.plans) == 2
    assert packed and set(map(id, inside(loaded).catalog.compiler.weights._arrays.values())) == packed


def test_a_view_keeps_a_packed_array_in_the_store():
    store, weights = WeightStore(), Graph().add_constant(WEIGHTS)
    view = store.array(weights).view(np.uint8)[1:]
    gc.collect()
    assert np.shares_memory(store.array(weights), view)


def test_an_input_that_decides_a_shape_is_bound_by_its_value():
    inputs = [("x", TensorProto.FLOAT, [6]), ("shape", TensorProto.INT64, [2])]
    loaded = neurun_py.load(onnx_model([helper.make_node("Reshape", ["x", "shape"], ["y"])], inputs))
    x = np.arange(6, dtype=np.float32)
    for shape in ([2, 3], [3, 2], [2, 3]):
        assert_equal(loaded.run({"x": x, "shape": np.array(shape)})["y"], x.reshape(shape))
    with pytest.raises(InputError, match='this value of "shape"') as caught:
        loaded.run({"x": x, "shape": np.array([4, 4])})
    assert isinstance(caught.value, neurun_py.ModelError)


def test_outputs_are_never_overwritten(digits):
    loaded, x, expected = digits
    kept = loaded.run(x)
    loaded.run(1 - x)
    assert_equal(kept, expected)


def test_eight_threads_on_one_session_match_one_thread(digits):
    loaded, x, _ = digits
    inputs = [np.roll(x, shift) for shift in range(16)]
    expected = [neurun_py.load(DIGITS, threads=1).run(each) for each in inputs]

    def mismatches(first):
        pairs = ((loaded.run(inputs[n % 16]), expected[n % 16]) for n in range(first, first + 1250))
        return sum(not np.array_equal(ours[name], right[name]) for ours, right in pairs for name in right)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(mismatches, range(8))) == [0] * 8


@pytest.mark.parametrize(("fresh", "count"), [(False, 100_000), (True, 200)], ids=["runs", "loads"])
def test_memory_stays_flat(fresh, count):
    x, kept = np.ones((6, 64), np.float32), neurun_py.load(DENSE)
    big = np.ones((1200, 64), np.float32)

    def repeat(times):
        for number in range(times):
            neurun_py.load(DENSE).run(big) if fresh else kept.run(x)
            if fresh and number % 10 == 0:
                gc.collect()
        return resident_bytes()

    settled = repeat(count // 10)
    assert repeat(count) - settled < 8 << 20


def test_a_pickle_holds_the_model_and_its_settings(tmp_path, digits):
    _, x, _ = digits
    copy = Path(shutil.copy(DIGITS, tmp_path))
    loaded = neurun_py.load(copy, {"backends": ["acl_like"]}, threads=1)
    copy.unlink()
    restored = pickle.loads(pickle.dumps(loaded))
    assert restored.describe() == loaded.describe()
    assert_equal(restored.run(x), loaded.run(x))


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
def test_running_out_of_memory_is_a_clear_error(tmp_path):
    b = OnnxBuilder()
    x = b.input((1,), "x", ["length"])
    (tmp_path / "model.onnx").write_bytes(b.model(b.Identity(x)).SerializeToString())
    code = """if True:
        import mmap, pathlib, resource, sys, numpy as np, neurun_py
        session = neurun_py.load(sys.argv[1], {"backends": ["reference"]})
        session.run(np.ones(1 << 24, np.float32))
        used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20),) * 2)
        for one in (np.float64(1), np.float32(1)):
            try:
                session.run(np.broadcast_to(one, 1 << 24))
            except neurun_py.NeurunError as error:
                print(error)
    """
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "model.onnx"], capture_output=True, timeout=120)
    assert b'"x": there is not enough memory to convert it' in done.stdout, done.stderr
    assert b"there is not enough memory for its results" in done.stdout


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_index_out_of_range_names_the_file_and_the_node(backend):
    b = OnnxBuilder()
    session = b.load(b.Gather(b.input((3,)), b.input(np.int64([3]))), config={"backends": [backend]})
    with pytest.raises(InputError, match=r"^model bytes: node 0 \(Gather"):
        session.run(b.feed)
