"""The choice between threads and one thread, on a clock that the test moves."""

import numpy as np
import pytest

from neurun_py.runtime.pace import LONGEST_SECONDS, Pace
from neurun_py.session import inside
from support.compare import assert_equal
from support.onnx_builder import OnnxBuilder


class Runs:
    def __init__(self):
        self.now = 1.0
        self.pace = Pace(2, lambda: self.now)

    def share_alone(self, count, shared, alone, pause=0.0):
        """Of so many runs, which take the given seconds."""
        choices = []
        for _ in range(count):
            self.now += pause
            choices.append(self.pace.start())
            assert self.pace.word.value == 1 + choices[-1]
            self.now += shared if choices[-1] else alone
            self.pace.stop()
        return 1 - np.mean(choices)


def test_it_follows_the_quicker_way():
    runs = Runs()
    assert runs.share_alone(2000, shared=1e-4, alone=2e-4) < 0.01
    assert runs.share_alone(2000, shared=3e-4, alone=2e-4) > 0.98
    runs.share_alone(1100, shared=1e-4, alone=2e-4)
    assert runs.share_alone(2000, shared=1e-4, alone=2e-4) < 0.01


def test_long_runs_and_those_after_a_pause_are_always_shared():
    assert Runs().share_alone(100, shared=2 * LONGEST_SECONDS, alone=LONGEST_SECONDS) == 0
    runs = Runs()
    assert runs.share_alone(10, shared=4e-4, alone=3e-4) > 0
    assert runs.share_alone(100, shared=4e-4, alone=3e-4, pause=0.03) == 0


def test_a_short_run_wakes_no_helper_until_more_follow_at_once():
    runs = Runs()
    assert runs.share_alone(100, shared=2e-5, alone=3e-5, pause=0.03) == pytest.approx(0.99)
    assert runs.share_alone(1000, shared=2e-5, alone=3e-5) < 0.02


def test_a_run_alone_gives_the_same_bits():
    b = OnnxBuilder()
    y = b.Conv(b.Relu(b.input((1, 32, 40, 40))), b.noise(64, 32, 3, 3))
    session = b.check(y, config={"threads": 2}, tolerance=1e-4)
    shared, pace = session.run(b.feed), inside(session).plans.latest.plan._idle[0][1].pace
    pace._clock = lambda: pace._ended
    pace._change(False)
    assert_equal(session.run(b.feed), shared)
    assert not pace.shares
