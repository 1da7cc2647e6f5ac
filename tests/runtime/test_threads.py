import gc
import multiprocessing
import os
import struct
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import neurun_py
from neurun_py import InputError
from neurun_py.compiler.program import build_program
from neurun_py.ir import ops
from neurun_py.runtime import cores, routines, threads
from support.commands import DIGITS
from support.compare import assert_equal
from support.ir_graphs import Net, feed_for
from support.peers import random_feed


def layered_program(count):
    net = Net()
    x = net.input(96, 64)
    for _ in range(6):
        x = net(ops.Tanh(), net.dense(x, 64))
    return build_program(net.done(x), {"backends": ["cpu"], "threads": count})


@pytest.mark.parametrize("count", [2, 3, 8])
def test_results_do_not_depend_on_the_thread_count(count):
    alone, shared = layered_program(1), layered_program(count)
    assert shared.executable.threads > 1
    for seed in range(100):
        feed = feed_for(alone.plan.graph, seed)
        assert_equal(shared.run(feed), alone.run(feed))


def heavy_program(count):
    net = Net()
    x = net.input(1536, 128)
    for _ in range(4):
        x = net(ops.Tanh(), net.dense(x, 128))
    return build_program(net.done(x), {"backends": ["cpu"], "threads": count})


@pytest.mark.parametrize("count", [2, 3])
def test_long_calls_have_several_parts_for_each_thread(count):
    alone, shared = heavy_program(1), heavy_program(count)
    assert all(call.parts >= 2 * count for step in shared.plan.arena.calls for call in step)
    feed = feed_for(alone.plan.graph)
    expected = alone.run(feed)
    for _ in range(20):
        assert_equal(shared.run(feed), expected)


@pytest.mark.skipif(not routines.core_functions() or len(os.sched_getaffinity(0)) < 2, reason="no cores to lend")
def test_beside_a_busy_process_threads_keep_their_results_and_the_cores_they_may_use():
    alone, shared, allowed = heavy_program(1), heavy_program(2), os.sched_getaffinity(0)
    feed, two = feed_for(alone.plan.graph), set(sorted(allowed)[:2])
    expected = alone.run(feed)
    shared.run(feed)
    helper = next(thread.native_id for thread in threading.enumerate() if thread.name == "neurun-helper-1")
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as busy:
        try:
            for task, given in ((busy.pid, {max(two)}), (0, two), (helper, two)):
                os.sched_setaffinity(task, given)
            for _ in range(150):
                assert_equal(shared.run(feed), expected)
                assert os.sched_getaffinity(0) == two
            deadline = time.monotonic() + 60
            while 1 not in threads.POOL._asleep:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            assert os.sched_getaffinity(helper) == two
        finally:
            busy.kill()
            for task in (0, helper):
                os.sched_setaffinity(task, allowed)


def test_idle_helpers_sleep_and_wake_again():
    program = layered_program(3)
    feed = feed_for(program.plan.graph)
    for _ in range(2):
        program.run(feed)
        deadline = time.monotonic() + 60
        while not threads.POOL._asleep >= {1, 2}:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_helper_that_is_woken_on_its_way_to_sleep_serves_again(monkeypatch):
    pool, turns = threads.ThreadPool(), []

    def serve():
        turns.append(len(turns))
        if len(turns) == 1:
            pool.wake(2)

    monkeypatch.setattr(threads, "routine", lambda *_: serve)
    pool.offer_code(None, 0)
    pool.wake(2)
    deadline = time.monotonic() + 60
    while not pool._asleep:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(turns) > 1


def test_a_helper_that_cannot_start_is_a_warning(monkeypatch, caplog):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pool = threads.ThreadPool()
    for module in ("binding", "loader", "workspace"):
        monkeypatch.setattr(f"neurun_py.runtime.{module}.POOL", pool)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    alone, shared = layered_program(1), layered_program(2)
    feed = feed_for(alone.plan.graph)
    assert_equal(shared.run(feed), alone.run(feed))
    assert "neurun-helper-1 could not be started" in caplog.text


def test_a_failure_in_any_part_names_its_node_and_leaves_the_pool_usable():
    net = Net()
    graph = net.done(net(ops.Gather(), net.input(10, 4096), net.input(64, dtype=np.int32), name="pick"))
    program = build_program(graph, {"backends": ["cpu"], "threads": 2})
    table, indices = net.random(10, 4096), np.arange(64, dtype=np.int32) % 10
    with pytest.raises(InputError, match=r'net: node 0 \(Gather "pick"\)'):
        program.run({"x0": table, "x1": np.append(indices[1:], np.int32(10))})
    assert_equal(program.run({"x0": table, "x1": indices})["y0"], table[indices])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_child_forked_during_runs_and_loads_gets_helpers_of_its_own():
    program = layered_program(2)
    feed = feed_for(program.plan.graph)
    expected, stop = program.run(feed), threading.Event()
    digit = random_feed(neurun_py.load(DIGITS).inputs)
    scores = neurun_py.load(DIGITS).run(digit)

    def keep_running():
        while not stop.is_set():
            program.run(feed)
            neurun_py.load(DIGITS).run(digit)

    def in_child():
        assert_equal(program.run(feed), expected)
        assert_equal(neurun_py.load(DIGITS).run(digit), scores)
        assert gc.isenabled()
        sys.exit(not any(thread.name.startswith("neurun-helper") for thread in threading.enumerate()))

    runner = threading.Thread(target=keep_running)
    runner.start()
    try:
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
            child.start()
            child.join(120)
            assert child.exitcode == 0
    finally:
        stop.set()
        runner.join()


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, [2.5]),
        (
            "3:cpu,cpuacct:/docker/1\n2:memory:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [0.5],
        ),
        ("3:cpuacct,cpu:/", {"cpu,cpuacct/cpu.cfs_quota_us": "150", "cpu,cpuacct/cpu.cfs_period_us": "100"}, [1.5]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_limits_are_read(tmp_path, groups, files, quotas):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cores.cpu_quotas(str(tmp_path))) == quotas


@pytest.mark.parametrize(("allowed", "quotas", "count"), [(3, [], 3), (64, [], 8), (6, [2.5], 2), (6, [0.5], 1)])
def test_the_default_respects_the_cores_and_limits(monkeypatch, allowed, quotas, count):
    monkeypatch.setattr(cores, "performance_cores", lambda: allowed)
    monkeypatch.setattr(cores, "cpu_quotas", lambda: quotas)
    assert cores.default_threads() == count


def topology(siblings=(), capacities=()):
    files = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(siblings)}
    return files | {f"system/cpu/cpu{cpu}/cpu_capacity": str(number) for cpu, number in enumerate(capacities)}


HYBRID = topology(["0-1", "0-1", "2-3", "2-3", *"456789"]) | {"cpu_core/cpus": "0-3"}


@pytest.mark.parametrize(
    ("files", "allowed", "count"),
    [
        ({}, range(3), 3),
        ({}, range(200), 8),
        (topology(["0,2", "1,3"] * 2), range(4), 2),
        (topology(["0,2", "1,3"] * 2), (0, 1), 2),
        (HYBRID, range(10), 2),
        (HYBRID, (4, 5, 6), 3),
        (topology("01234567", [380] * 4 + [870] * 3 + [1024]), range(8), 4),
    ],
)
def test_physical_performance_cores_are_counted(tmp_path, files, allowed, count):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.linux_cores(set(allowed), str(tmp_path)) == count


def test_the_classes_of_cores_are_read_from_the_records_of_windows():
    records = [struct.pack("<IIBB", 0, size, 1, kind).ljust(size, b"\0") for size, kind in ((48, 1), (64, 1), (48, 0))]
    assert cores.efficiency_classes(b"".join(records)) == [1, 1, 0]
