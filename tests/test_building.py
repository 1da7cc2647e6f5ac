"""A first compilation survives a fork and a Ctrl-C. Each case needs a new process and an empty cache."""

import os

import pytest

from support.commands import python
from support.onnx_builder import OnnxBuilder

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has neither forks nor signals")

START = """
import faulthandler, os, signal, sys, threading, time
faulthandler.dump_traceback_later(120, exit=True)
assert "logging" not in sys.modules
import neurun_py
import numpy as np

def run():
    (y,) = neurun_py.load("negate.onnx").run(np.ones(3, np.float32)).values()
    print(y.tolist(), flush=True)
"""
FORK = """
thread = threading.Thread(target=run)
thread.start()
while "numba" not in sys.modules:
    time.sleep(0.001)
if not (child := os.fork()):
    signal.alarm(120)
    run()
    os._exit(0)
thread.join()
assert os.waitpid(child, 0)[1] == 0
"""
CTRL_C = """
class Interrupter:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
try:
    run()
except KeyboardInterrupt:
    print("interrupted")
run()
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
"""
RESULT = "[-1.0, -1.0, -1.0]"


@pytest.fixture(autouse=True)
def with_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEURUN_CACHE_DIR", str(tmp_path / "cache"))
    b = OnnxBuilder()
    (tmp_path / "negate.onnx").write_bytes(b.model(b.Neg(b.input((3,)))).SerializeToString())


def test_a_fork_during_the_first_compilation():
    outcome = python("-c", START + FORK)
    assert (outcome.status, outcome.out.count(RESULT)) == (0, 2), outcome
    assert "Exception ignored" not in outcome.err


@pytest.mark.parametrize("module", ["numba.core.types.scalars", "numba.np.arraymath", "google.protobuf.descriptor"])
def test_ctrl_c_while_a_module_is_imported(module):
    outcome = python("-c", START + CTRL_C, module)
    assert (outcome.status, outcome.out.splitlines()) == (0, ["interrupted", RESULT]), outcome
