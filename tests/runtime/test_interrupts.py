"""Ctrl-C may come at any line of a run. The next run must be right, and write through no stale address."""

import contextlib
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import neurun_py
from neurun_py import runtime
from neurun_py.session import inside
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime


def interrupted(work, line):
    """Whether the runtime ran so many lines. Then Ctrl-C came before the last."""
    folder, lines, before = str(Path(runtime.__file__).parent), itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(folder) else None

    sys.settrace(trace)
    with contextlib.suppress(KeyboardInterrupt):
        work()
    sys.settrace(before)
    return next(lines) > line


@pytest.mark.parametrize("following", ["small", "large"])
def test_ctrl_c_while_a_workspace_is_bound_to_a_larger_shape(following):
    b = OnnxBuilder()
    x = b.Resize(b.input((1, 2, 4, 4), "x", [1, 2, "h", "w"]), "", np.float32([1, 1, 2, 2]), mode="linear")
    model = b.model(b.ReduceSum(b.Conv(x, b.noise(4, 2, 3, 3)), [2, 3])).SerializeToString()
    session, feeds = neurun_py.load(model, threads=1), {"small": b.noise(1, 2, 4, 4), "large": b.noise(1, 2, 40, 50)}
    expected = run_onnxruntime(model, {"x": feeds[following]})
    for line in itertools.count():
        session.run(feeds["small"])
        for plan in inside(session).plans.plans:
            plan.release_arenas()
        session.run(feeds["small"])
        if not interrupted(lambda: session.run(feeds["large"]), line):
            break
        assert_close(session.run(feeds[following]), expected, label=f"line {line}")
    assert line > 100
