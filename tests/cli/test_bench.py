import json
from itertools import pairwise

from neurun_py import timing
from support.commands import DIGITS, MIXED, neurun


def test_the_profile_and_its_trace_cover_every_step(tmp_path):
    words = ("bench", DIGITS, "-c", MIXED, "--runs", 7, "--profile")
    report = json.loads(neurun(*words, "--json", "--trace", tmp_path / "trace.json"))
    steps = report["steps"]
    assert report["runs"] == 7 and 0 < report["min"] <= report["median"] <= report["p90"]
    assert [step["flops"] for step in steps if step.get("node") in (2, 7)] == [2 * 14 * 14 * 16 * 9 * 16, 2 * 288 * 10]
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [event["dur"] for event in events] == [step["seconds"] * 1e6 for step in steps]
    assert all(abs(a["ts"] + a["dur"] - b["ts"]) < 1e-3 for a, b in pairwise(events))

    text = neurun(*words)
    permutes = sum(step["op"] == "Permute" for step in steps)
    assert "GFLOP/s" in text and ["permutes", str(permutes)] in [line.split()[:2] for line in text.splitlines()]


def test_calls_take_turns_and_each_gets_its_runs(monkeypatch):
    monkeypatch.setattr(timing, "TURN_SECONDS", -1)
    order = []
    samples = timing.interleaved([lambda: order.append("a"), lambda: order.append("b")], 0, runs=2)
    assert list(map(len, samples)) == [2, 2] and "".join(order) == "ab" + "aabb" * 2
