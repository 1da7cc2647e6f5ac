import itertools

from neurun_py import timing


def test_a_race_is_not_decided_by_a_change_in_the_machines_speed(monkeypatch):
    """The machine speeds up within the second round. The median over all runs would favour the slower call."""
    rounds = itertools.cycle([[[20.0], [26.0]], [[20.0], [13.0]], [[10.0], [13.0]]])
    monkeypatch.setattr(timing, "interleaved", lambda calls, seconds: next(rounds))
    faster, slower = timing.race([int, int], 0)
    assert round(slower / faster, 6) == 1.3
