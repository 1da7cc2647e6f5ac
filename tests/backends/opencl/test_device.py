"""Choosing a device, its memory, its caches, and all that can go wrong with it."""

import gc
import os
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml

import neurun_py
from neurun_py import BackendError, ConfigError, InputError, timing
from neurun_py.backends import opencl
from neurun_py.backends.opencl import driver, programs, tiles
from neurun_py.backends.registry import BackendSet
from neurun_py.compiler import shaped_steps
from neurun_py.ir import Graph, TensorType, ops
from neurun_py.session import inside
from support.backends import config_for
from support.commands import DIGITS, neurun, python
from support.compare import assert_close, assert_equal
from support.onnx_builder import OnnxBuilder
from support.opencl import ALONE, pool_of
from support.peers import run_litert
from support.shared import resident_bytes

IMAGE = np.random.default_rng(0).uniform(0, 255, (1, 28, 28, 1)).astype(np.float32)
PRELUDE = f"""
import numpy as np, neurun_py
MODEL, IMAGE, ALONE = {str(DIGITS)!r}, np.ones((1, 28, 28, 1), np.float32), {ALONE}

def attempt(action):
    try:
        action()
        print("works", flush=True)
    except neurun_py.BackendError as error:
        print(error, flush=True)

def on_reference():
    neurun_py.load(MODEL, {{"backends": ["reference"]}}).run(IMAGE)
"""


def script(text, first=""):
    outcome = python("-c", first + PRELUDE + textwrap.dedent(text))
    assert outcome.status == 0, outcome
    return outcome.out.splitlines()


def with_options(**options):
    return ALONE | {"options": {"opencl": options}}


def negation(shape):
    b = OnnxBuilder()
    return b.model(b.Neg(b.input((1,), "x", shape))).SerializeToString()


def test_it_is_listed_and_is_used_only_where_a_config_names_it():
    assert "opencl device 0: " in neurun("backends")
    text = "import sys; neurun_py.load(MODEL, {'placement': 'auto'}).lir(); print('pyopencl' in sys.modules)"
    assert script(text) == ["False"]


def test_a_device_is_chosen_by_its_index_or_its_name():
    first = driver.devices()[0]
    for device in (0, first.name[2:12].upper()):
        assert pool_of(neurun_py.load(DIGITS, with_options(device=device))).device is first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": 99}, "device: there is no device '99', only 0: "),
        ({"device": "Voodoo"}, "device: there is no device 'Voodoo'"),
        ({"width": 5}, "width: it takes one of 4, 8, 16, not 5"),
        ({"work_group": 48}, "work_group: it takes one of 1, 2, 4, "),
        ({"memory_limit": -1}, "memory_limit: it takes a count of MiB"),
    ],
)
def test_a_wrong_option(options, message):
    with pytest.raises(ConfigError, match=f"^config: options: opencl: {message}"):
        neurun_py.load(DIGITS, with_options(**options))


@pytest.mark.parametrize(
    ("first", "reason"),
    [
        ("import sys; sys.modules['pyopencl'] = None", "install neurun-py[opencl]"),
        ("import os; os.environ['OCL_ICD_VENDORS'] = {empty!r}", "no OpenCL driver offers a device"),
    ],
)
def test_without_a_driver_the_others_work(first, reason, tmp_path):
    text = "attempt(lambda: neurun_py.load(MODEL, ALONE)); attempt(on_reference)"
    refused, other = script(text, first.format(empty=str(tmp_path)))
    assert refused.startswith("backend opencl is not available: ") and reason in refused and other == "works"


def test_a_failed_build_names_the_node_and_quotes_the_compiler(monkeypatch):
    broken = programs.Source("floats", "elementwise")
    broken.text += "\nint broken() { return undeclared; }"
    with monkeypatch.context() as patch:
        patch.setattr(opencl.elementwise, "ELEMENTWISE", broken)
        with pytest.raises(
            BackendError, match=r"opencl .* node 0 \(Neg.* could not build elementwise.cl: .*undeclared"
        ):
            neurun_py.load(negation([3]), ALONE)
    assert_equal(neurun_py.load(negation([1]), ALONE).run(np.float32([2])), {"t0": np.float32([-2])})


def test_a_full_device_fails_one_run_and_loses_no_memory():
    session = neurun_py.load(negation(["n"]), with_options(memory_limit=1))
    for too_many in (150_000, 300_000):  # the result does not fit; the input does not
        with pytest.raises(BackendError, match=r"backend opencl .* is full: it has no room for"):
            session.run(np.ones(too_many, np.float32))
    assert_equal(session.run(np.ones(130_000, np.float32)), {"t0": np.full(130_000, -1, np.float32)})


def test_a_node_beyond_the_largest_buffer_goes_to_the_next_backend(monkeypatch):
    monkeypatch.setattr(driver.chosen(""), "largest_buffer", 10_000)
    b = OnnxBuilder()
    session = b.check(b.Neg(b.input((9,), "x", ["n"])), config={"backends": ["opencl", "reference"]})
    for length, backend in ((2000, "opencl"), (3000, "reference"), (2001, "opencl")):
        assert_equal(session.run(np.ones(length, np.float32)), {"t0": np.full(length, -1, np.float32)})
        assert [step["backend"] for step in session.describe()["steps"] if step["op"] == "Neg"] == [backend]
    b = OnnxBuilder()  # the weights take 4,000 bytes in the file, and a whole vector for each row on the device
    (step,) = b.load(b.MatMul(b.input((1, 1000)), b.noise(1000, 1)), config=config_for("opencl")).describe()["steps"]
    assert "and the device's largest has" in step["refusals"]["opencl"]


def test_the_queue_is_flushed_every_few_launches(monkeypatch):
    b, flushes = OnnxBuilder(), []
    x = b.input((2, 5))
    for _ in range(40):
        x = b.Softmax(x)
    session = b.check(x, config=ALONE)
    monkeypatch.setattr(driver.cl.CommandQueue, "flush", lambda _: flushes.append(1))
    session.run(b.feed)
    assert len(flushes) == 5


def test_a_node_with_one_line_is_not_priced_as_spread_over_the_device(monkeypatch):
    backend = BackendSet()["opencl"]
    monkeypatch.setattr(backend._device, "kind", "GPU")

    def cost(*shape):
        graph = Graph()
        return backend.cost(graph.add(ops.CumSum(axis=1), [graph.add_input("x", TensorType(shape, np.dtype("f4")))]))

    assert cost(1, 1 << 20) > 30 * cost(1 << 10, 1 << 10)


def test_weights_that_do_not_fit_name_their_node():
    b = OnnxBuilder()
    y = b.MatMul(b.input((2, 600)), b.noise(600, 600))
    with pytest.raises(BackendError, match=r"node 0 \(FullyConnected.* is full"):
        b.load(y, config=with_options(memory_limit=1))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_after_a_fork_the_child_gets_an_error_and_the_parent_goes_on():
    text = """
        import os, sys
        session = neurun_py.load(MODEL, ALONE)
        session.run(IMAGE)
        if not (child := os.fork()):
            attempt(lambda: session.run(IMAGE))
            attempt(lambda: neurun_py.load(MODEL, ALONE))
            attempt(on_reference)
            sys.exit(7)  # as a program ends, with all of its finalisers
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        attempt(lambda: session.run(IMAGE))
    """
    old, new, *rest = script(text)
    assert driver.FORKED in old and driver.FORKED in new and rest == ["works", "7", "works"]


def test_an_index_out_of_range_is_an_input_error_of_that_run_alone():
    b = OnnxBuilder()
    session = b.check(b.Neg(b.Gather(b.noise(5, 3), b.input(np.array([4, -5])))), config=ALONE)
    expected = session.run(b.feed)
    with pytest.raises(InputError, match=r"node 0 \(Gather.*out of range for an axis of 5"):
        session.run(np.array([1, 5]))
    assert_equal(session.run(b.feed), expected)


def test_memory_is_flat_over_10000_runs_and_is_given_back():
    b = OnnxBuilder()
    session = b.check(b.Neg(b.Gather(b.noise(5, 3), b.input(np.array([4, 0])))), config=ALONE)
    pool = pool_of(session)
    for _ in range(200):
        session.run(b.feed)
    held, resident = pool.held_bytes, resident_bytes()
    for _ in range(10_000):
        session.run(b.feed)
    assert pool.held_bytes == held and resident_bytes() < resident + (1 << 20)
    del session
    while gc.collect():
        pass
    assert pool.held_bytes == 0


def test_shapes_share_a_plan_and_its_weights_and_build_no_further_program():
    b = OnnxBuilder()
    session = b.check(b.MatMul(b.input((2, 256), "x", ["n", 256]), b.noise(256, 256)), config=ALONE)
    pool = pool_of(session)
    held, built = pool.held_bytes, len(pool.device._programs)
    for rows in range(3, 9):
        session.run(np.ones((rows, 256), np.float32))
    assert pool.held_bytes < 1.2 * held and len(pool.device._programs) == built
    assert len(inside(session).plans.plans) == 1


def test_the_tables_of_shapes_that_are_long_past_leave_the_device(monkeypatch):
    monkeypatch.setattr(shaped_steps, "MOST_SHAPES", 3)
    b = OnnxBuilder()
    session = b.check(b.AveragePool(b.input((1, 1, 2, 9), "x", [1, 1, 2, "n"]), kernel_shape=[2, 2]), config=ALONE)
    held = []
    for width in range(1000, 960, -1):
        session.run(np.ones((1, 1, 2, width), np.float32))
        held.append(pool_of(session).held_bytes)
    assert held[-1] <= held[5]


def test_threads_share_a_session():
    session, images = neurun_py.load(DIGITS, ALONE), [np.roll(IMAGE, shift) for shift in range(8)]
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(session.run, images * 25)), [run_litert(DIGITS, x) for x in images] * 25)


def test_auto_weighs_it_with_its_copies(monkeypatch):
    """On a device that is far faster than the host, a large product is worth its copies and a small one is not."""
    for rates in (opencl.MULTIPLIES_PER_SECOND, opencl.BYTES_PER_SECOND):
        monkeypatch.setitem(rates, "CPU" if driver.chosen("").kind == "CPU" else "GPU", 1e14)
    for size, backend in ((8, "cpu"), (512, "opencl")):
        b = OnnxBuilder()
        y = b.MatMul(b.input((size, size)), b.noise(size, size))
        steps = b.load(y, config={"backends": ["opencl", "cpu"], "placement": "auto"}).describe()["steps"]
        assert {step.get("backend", backend) for step in steps} == {backend}


def test_tune_searches_the_tiles_and_writes_a_config_that_runs(monkeypatch, tmp_path):
    def race(calls, seconds):
        return [1 / call.args[0][0].backends["opencl"].memory.tiles.map_group for call in calls]

    assert set(tiles.choices(driver.chosen(""))) == {"width", "rows", "vectors", "work_group", "map_group"}
    monkeypatch.setattr(tiles, "choices", lambda device: {"map_group": [128, 1]})
    monkeypatch.setattr(timing, "race", race)
    (tmp_path / "m.onnx").write_bytes(negation([3]))
    tuned = yaml.safe_load(neurun("tune", tmp_path / "m.onnx", "-b", "opencl", "--seconds", 0, "--threads", 1))
    assert tuned["options"] == {"opencl": {"map_group": 128}}
    assert pool_of(neurun_py.load(tmp_path / "m.onnx", tuned)).tiles.map_group == 128
