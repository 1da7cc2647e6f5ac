"""Compiling in further processes."""

import logging
import os
import select
import subprocess
import sys
import time

import numpy as np
import pytest

from neurun_py.compiler.program import build_program
from neurun_py.ir import ops
from neurun_py.simd import cache, compilers
from neurun_py.simd.fingerprint import fingerprint
from support.commands import start_python
from support.ir_graphs import Net, feed_for


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Its kernel has a lambda among its static values, and is in no cache."""
    monkeypatch.setenv("NEURUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(compilers, "KERNELS_FOR_A_PROCESS", 1)
    monkeypatch.setattr(cache, "_by_form", {})
    monkeypatch.setattr(cache, "_by_key", {})
    net = Net()
    return build_program(net.done(net(ops.HardSwish(), net.input(4, 64))), {"backends": ["cpu"], "threads": 2})


def assert_runs(program):
    feed = feed_for(program.plan.graph)
    (x,), (y,) = feed.values(), program.run(feed).values()
    np.testing.assert_allclose(y, x * np.clip(x / 6 + 0.5, 0, 1), atol=1e-6)


def test_another_process_files_a_kernel_where_its_parent_looks(program, tmp_path, caplog):
    (form,) = [call.form for step in program.plan.arena.calls for call in step]
    entry, deadline = tmp_path / f"{fingerprint(form, *cache._environment())}.kernel", time.monotonic() + 600
    with compilers.compiling_elsewhere([form], cores=2):
        while not entry.exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)
    with caplog.at_level(logging.INFO, "neurun_py.compile"):
        assert_runs(program)
    assert "RunCalls" in caplog.text
    assert form.detail.__name__ not in caplog.text


def test_a_process_that_cannot_start_costs_only_time(program, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    assert_runs(program)


@pytest.mark.parametrize(("executable", "cores"), [("/opt/application", 2), (sys.executable, 1)])
def test_no_process_starts_in_an_application_or_for_one_thread(program, monkeypatch, executable, cores):
    monkeypatch.setattr(sys, "executable", executable)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a process was started"))
    with compilers.compiling_elsewhere([call.form for call in program.plan.arena.calls[0]], cores):
        pass


ORPHANING = """
import os, time
from neurun_py.simd import compilers

class Slow:
    def __reduce__(self):
        return eval, (f"open({PIPE!r}, 'w').write(__import__('time').sleep(60) or '')",)

os.cpu_count, compilers.KERNELS_FOR_A_PROCESS = lambda: 2, 1
with compilers.compiling_elsewhere([Slow()], cores=2):
    time.sleep(60)
"""


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a named pipe")
def test_a_process_ends_with_its_killed_parent(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with start_python("-c", f"PIPE = {str(pipe)!r}{ORPHANING}") as parent, open(pipe) as held_by_the_child:
        parent.kill()
        assert select.select([held_by_the_child], [], [], 30)[0] and held_by_the_child.read() == ""
