"""What the runtime does for a device with a queue and memory of its own."""

import gc
import importlib
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

import neurun_py
from neurun_py import BackendError, ConfigError, timing, tuning
from neurun_py.backends import largest_groups
from neurun_py.compiler.program import build_program
from neurun_py.ir import ops
from neurun_py.runtime import executor, plans
from neurun_py.session import inside
from support.commands import DIGITS, install_plug_in, neurun, refusal
from support.compare import assert_close, random_pins
from support.ir_graphs import Net, feed_for, interpret, stand_in, stand_ins
from support.onnx_builder import OnnxBuilder
from support.peers import run_litert
from support.shared import seeds

IMAGE = np.random.default_rng(0).uniform(0, 255, (1, 28, 28, 1)).astype(np.float32)


@pytest.fixture
def events(tmp_path, monkeypatch):
    source = (Path(__file__).parents[1] / "support" / "sleepy_device.py").read_text()
    install_plug_in(tmp_path, monkeypatch, "sleepy", source)
    return importlib.import_module("plug_in_sleepy").EVENTS


def on_sleepy(nodes=None, **options):
    placed = {"backends": ["cpu"], "nodes": nodes} if nodes else {"backends": ["sleepy"]}
    return placed | {"options": {"sleepy": options}}


def chain(*kinds):
    net = Net()
    x = net.input(2, 3)
    for kind in kinds:
        x = net(kind(), x)
    return net.done(x)


def test_each_handle_is_released_once_after_its_last_use(events):
    graph = chain(ops.Tanh, ops.Identity, ops.Sin, ops.Identity, ops.Identity, ops.Cos, ops.Exp, ops.Neg)
    feed = feed_for(graph)
    expected = interpret(graph, feed)
    program = build_program(graph, on_sleepy() | {"optimize": False})
    assert_close(program.run(feed), expected)
    program.profile(feed, 2)
    device = program.backends["sleepy"].memory
    assert (device.live, device.most_live) == (set(), 2)


def test_a_failure_in_the_queue_names_its_step_and_leaves_no_handle(events):
    program = build_program(chain(ops.Tanh, ops.Sin, ops.Cos), on_sleepy(fails_on="Sin"))
    with pytest.raises(BackendError, match=r'backend sleepy .* failed on node 1 \(Sin "n1"\) of net: OSError: bus'):
        program.run(feed_for(program.plan.graph))
    assert not program.backends["sleepy"].memory.live


def test_plans_share_their_uploads_and_teardown_comes_last(events, monkeypatch):
    b = OnnxBuilder()
    y = b.Add(b.MatMul(b.input((1, 4), "x", ["n", 4]), b.noise(4, 5)), b.noise(5))
    session = neurun_py.load(b.model(y).SerializeToString(), on_sleepy())
    monkeypatch.setattr(plans, "MOST_PLANS", 1)
    for rows in (2, 3, 4):
        session.run(np.ones((rows, 4), np.float32))
        gc.collect()
    weights = len(inside(session).catalog.compiler.backends["sleepy"].memory.live)
    assert weights and events.count("copy in") == weights + 3
    assert not any(event.startswith("teardown") for event in events)
    del session
    while gc.collect():
        pass
    assert [event for event in events if event.startswith("teardown")] == ["teardown with 0 handles"]


@pytest.mark.parametrize("transposes", [False, True])
def test_a_device_may_change_layouts_itself(events, transposes):
    config = on_sleepy({0: "acl_like", "2..3": "sleepy", 4: "acl_like"}, transposes=transposes)
    session = neurun_py.load(DIGITS, config | {"optimize": False, "nodes": {1: "acl_like", **config["nodes"]}})
    assert_close(session.run(IMAGE), run_litert(DIGITS, IMAGE))
    assert events.count("transpose") == 2 * transposes
    assert len(inside(session).catalog.compiler.backends["sleepy"].memory.live) == 2  # the weights and the bias


@pytest.fixture
def branches(tmp_path):
    """The host's branch comes first in the file, so the file's order would overlap nothing."""
    b = OnnxBuilder()
    x = b.input((4, 5), "x")
    y = b.Add(b.Cos(x), b.Exp(b.Tanh(b.Sin(x))))
    (tmp_path / "m.onnx").write_bytes(b.model(y).SerializeToString())
    config = on_sleepy({0: "reference", "2..3": "sleepy"}, seconds=0.02)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return tmp_path / "m.onnx", tmp_path / "c.yaml"


def test_the_host_works_between_queueing_and_waiting(events, branches):
    steps = neurun_py.load(*branches).describe()["steps"]
    assert [step["op"] for step in steps] == ["Sin", "Permute", "Tanh", "Exp", "Cos", "Permute", "Add"]


def test_the_profile_blames_the_step_and_the_trace_shows_the_overlap(events, branches, tmp_path, monkeypatch):
    """The clock ticks once for each reading, and by a thousand for each step that the device has slept through."""
    ticks, slept = itertools.count(), []
    clock = SimpleNamespace(perf_counter=lambda: next(ticks) + 1000 * len(slept))
    monkeypatch.setattr(executor, "time", clock)
    plug_in = importlib.import_module("plug_in_sleepy")
    queued = []
    for name in ("wait", "copy_out"):

        def catching_up(*arguments, real=getattr(plug_in.SleepyMemory, name)):  # noqa: B008
            slept.extend(event for event in events[len(queued) :] if event in ("Tanh", "Exp"))
            queued[:] = events
            return real(*arguments)

        monkeypatch.setattr(plug_in.SleepyMemory, name, catching_up)
    real_cos = np.cos
    monkeypatch.setitem(neurun_py.semantics.elementwise._FUNCTIONS, ops.Cos, lambda x: (next(ticks), real_cos(x))[1])
    model, config = branches
    words = ("bench", model, "-c", config, "-n", 3, "--profile", "--json", "--trace", tmp_path / "t.json")
    assert [step["seconds"] for step in json.loads(neurun(*words))["steps"]] == [0, 0, 1000, 1000, 1, 0, 0]
    trace = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    spans = {event["name"]: (event["ts"], event["ts"] + event["dur"]) for event in trace if event["ph"] == "X"}
    assert spans["Tanh"][0] <= spans["Cos"][0] < spans["Cos"][1] < spans["Exp"][1] <= spans["Add"][0]


@pytest.mark.parametrize("seed", seeds(4))
def test_whole_groups_give_the_same_results(events, seed):
    config = random_pins(8, seed, ("sleepy", "sleepy", "cpu", "acl_like")) | {"options": {"sleepy": {"whole": True}}}
    assert_close(neurun_py.load(DIGITS, config).run(IMAGE), run_litert(DIGITS, IMAGE))


def grouped(graph, pins):
    kinds = [stand_in(name, memory=name, partition=lambda _, *x: largest_groups(*x)) for name in ("a", "b")]
    backends = stand_ins(*kinds)
    for name in ("a", "b"):
        backends[name].compile = lambda group, weights: list
    steps = build_program(graph, {"backends": ["cpu"], "nodes": pins, "optimize": False}, backends).plan.steps
    return sorted([node.sources[0].index for node in s.group.nodes] for s in steps if s.backend in ("a", "b"))


def test_groups_that_form_a_cycle_name_their_backend():
    net = Net()
    first = net(ops.Tanh(), net.input(3))
    graph = net.done(net(ops.Add(), first, net(ops.Exp(), first)))
    backends = stand_ins(stand_in("greedy", memory="greedy", partition=lambda _, graph, nodes: [nodes]))
    with pytest.raises(BackendError, match=r"node 0 .*the steps of greedy wait for each other"):
        build_program(graph, {"backends": ["cpu"], "nodes": {0: "greedy", 2: "greedy"}, "optimize": False}, backends)


def test_a_group_ends_only_where_a_path_leaves_it_and_comes_back():
    net = Net()
    x = net.input(3)
    first, apart = net(ops.Tanh(), x), net(ops.Sin(), net(ops.Cos(), x))
    graph = net.done(net(ops.Neg(), net(ops.Add(), first, net(ops.Exp(), first))), apart)
    assert grouped(graph, {0: "a", 2: "a", "4..5": "a"}) == [[0, 2], [4, 5]]


def test_two_devices_that_feed_each_other_do_not_wait_for_each_other():
    net = Net()
    x = net.input(3)
    graph = net.done(net(ops.Sin(), net(ops.Tanh(), x)), net(ops.Cos(), net(ops.Exp(), x)))
    assert grouped(graph, {0: "a", 1: "b", 2: "b", 3: "a"}) == [[0, 3], [1], [2]]


def test_options_from_yaml_take_the_types_of_their_defaults(events, tmp_path):
    (tmp_path / "c.yaml").write_text("backends: [sleepy]\noptions: {sleepy: {seconds: 1e-4, whole: on, fails_on: 7}}")
    own = inside(neurun_py.load(DIGITS, tmp_path / "c.yaml")).catalog.compiler.backends["sleepy"].options.own
    assert own == {"seconds": 1e-4, "whole": True, "fails_on": "7", "transposes": False, "units": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sleepy": {"second": 1}}, "options: sleepy: unknown option 'second'; did you mean seconds"),
        ({"sleepy": {"units": 1.5}}, "options: sleepy: units: it takes a whole number, not 1.5"),
        ({"sleepy": {"seconds": "soon"}}, "options: sleepy: seconds: it takes a number, not 'soon'"),
        ({"sleepy": {"units": [1]}}, "options: sleepy: units: it takes a number, a word, true or false, not a list"),
        ({"sleepy": {"units": "-2"}}, "options: sleepy: units: it cannot be negative"),
        ({"sleepy": 3}, "options: sleepy: it takes a mapping"),
        ({"cpu": {"units": 1}}, "options: cpu: unknown option 'units'; it has no options"),
        ({"sleppy": {}}, "options: unknown backend 'sleppy'; did you mean sleepy"),
    ],
)
def test_a_wrong_option_is_named(events, options, message):
    with pytest.raises(ConfigError, match=f"^config: {message}"):
        neurun_py.load(DIGITS, {"backends": ["sleepy"], "options": options})


def test_availability_and_devices(events, tmp_path):
    assert "sleepy device 0: the only one" in neurun("backends")
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(on_sleepy(units=0)))
    assert refusal("run", DIGITS, "-c", tmp_path / "c.yaml") == "backend sleepy is not available: no unit answers"


def test_tune_measures_a_device_by_its_work_and_not_by_its_queueing(events, tmp_path, monkeypatch):
    solved, solve = [], tuning._solve
    monkeypatch.setattr(tuning, "_solve", lambda *arguments: solved.append(solve(*arguments)) or solved[-1])
    (tmp_path / "c.yaml").write_text("backends: [sleepy, cpu]\noptions: {sleepy: {seconds: 0.002, units: 1}}")
    tuned = neurun("tune", DIGITS, "-c", tmp_path / "c.yaml", "--seconds", 0, "--threads", 1)
    assert yaml.safe_load(tuned)["options"] == {"sleepy": {"seconds": "0.002", "units": "1"}}
    assert solved[1] and set(solved[1].values()) == {"cpu"}  # the first is the greedy plan


def test_tune_searches_the_options_that_a_backend_offers(events, monkeypatch):
    def race(calls, seconds):
        backends = [call.args[0][0].backends["sleepy"] for call in calls]
        return [{1: 5.0, 3: 2.0, 2: 3.0}[backend.options.own["units"]] for backend in backends]

    monkeypatch.setattr(timing, "race", race)
    tuned = neurun("tune", DIGITS, "-b", "sleepy", "--seconds", 0, "--threads", 1)
    assert yaml.safe_load(tuned)["options"] == {"sleepy": {"units": 3}}


def test_ranges_of_nodes_rank_below_indices_and_names():
    nodes = {"0..5": "acl_like", 0: "cpu", "conv2": "reference", "4..7": "reference"}
    steps = neurun_py.load(DIGITS, {"nodes": nodes, "optimize": False}).describe()["steps"]
    backends = [step["backend"] for step in steps if step.get("node") is not None]
    assert backends[:8] == ["cpu", "acl_like", "reference", *["acl_like"] * 3, "reference", "reference"]
    for key in ("5..2", "90..99", "1..", "1..2..3"):
        with pytest.raises(ConfigError, match=f"no node of .* matches '{key}'"):
            neurun_py.load(DIGITS, {"nodes": {key: "cpu"}})
