"""The kernel cache, seen from processes that share a folder."""

import os
import platform
import subprocess
import sys

import pytest

HELPER = """
from neurun_py.simd import unrolled

@unrolled
def changed(x):
    return x * {factor}
"""
PROGRAM = """
import logging, sys
import numpy as np
from helper import changed
from support.lone_kernel import callable_of
from neurun_py.simd import Kernel, Pointer, aligned, parameters

@parameters
class Change(Kernel):
    x: Pointer

    def run(self, worker, workers):
        self.x[0] = changed(self.x[0])

logging.basicConfig(level=logging.WARNING)
logging.getLogger("neurun_py.compile").setLevel(logging.INFO)
x = aligned(np.array([7]))
callable_of(Change(x=x))()
print(x[0], "numba" in sys.modules)
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def start(factor=2, **variables):
        if not (tmp_path / f"{factor}").exists():
            (tmp_path / f"{factor}").mkdir()
            (tmp_path / f"{factor}" / "helper.py").write_text(HELPER.format(factor=factor))
        path = os.pathsep.join([str(tmp_path / f"{factor}"), *sys.path])
        environment = {**os.environ, "NEURUN_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": path, **variables}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, tmp_path / "program.py"], env=environment, **pipes)

    return start


def outcome(process):
    """The result, whether the process imported numba to compile, and its log."""
    out, log = process.communicate()
    assert process.returncode == 0, log
    value, compiled = out.split()
    return int(value), compiled == "True", log


def test_first_runs_at_once_leave_one_entry_that_later_runs_load_without_numba(start, tmp_path):
    results = [outcome(process) for process in [start(), start()]]
    assert [value for value, _, _ in results] == [14, 14]
    assert any("compiling kernel 1 of 1 (Change)" in log for _, _, log in results)
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".kernel"]
    assert outcome(start()) == (14, False, "")


def test_a_damaged_entry_is_replaced_and_a_half_written_one_ignored(start, tmp_path):
    outcome(start())
    (entry,) = (tmp_path / "cache").iterdir()
    whole = entry.read_bytes()
    entry.with_suffix(".0.draft").write_bytes(whole[:100])
    for damaged in (whole[: len(whole) // 2], whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]):
        entry.write_bytes(damaged)
        assert outcome(start())[:2] == (14, True)
    assert outcome(start())[:2] == (14, False)


def test_an_edit_in_another_module_and_another_processor_get_code_of_their_own(start):
    outcome(start())
    assert outcome(start(factor=3))[:2] == (21, True)
    plainest = "x86-64" if platform.machine() in ("x86_64", "AMD64") else "generic"
    assert outcome(start(NUMBA_CPU_NAME=plainest, NUMBA_CPU_FEATURES=""))[:2] == (14, True)


def test_a_cache_that_cannot_be_written_is_a_warning(start, tmp_path):
    value, _, log = outcome(start(NEURUN_CACHE_DIR=str(tmp_path / "program.py" / "cache")))
    assert value == 14
    assert "cannot be cached here" in log
