import time

import numpy as np
import pytest
import yaml

import neurun_py
from neurun_py import Config, timing, tuning
from neurun_py.compiler.program import Program
from support.commands import DIGITS, install_toy, neurun, placed
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder
from support.peers import run_litert

IMAGE = np.random.default_rng(0).uniform(0, 255, (1, 28, 28, 1)).astype(np.float32)
QUICK = ("--seconds", 0, "--threads", 1)


@pytest.fixture
def machine(monkeypatch):
    """Replaces the clock: `acl_like` is faster at the first two operations and slower at the rest."""

    def step_seconds(step):
        if not step.backend or not step.node.sources or step.node.implied:
            return 0.01
        return sum(1 if (n.sources[0].index < 2) == (step.backend == "acl_like") else 2 for n in step.group.nodes)

    def install(penalty_for_mixing=0):
        def whole(program):
            mixed = len({step.backend for step in program.plan.steps} - {None}) > 1
            return sum(map(step_seconds, program.plan.steps)) + penalty_for_mixing * mixed

        monkeypatch.setattr(Program, "profile", lambda self, *_: [step_seconds(step) for step in self.plan.steps])
        monkeypatch.setattr(timing, "profile", lambda profile, *_: profile())
        monkeypatch.setattr(timing, "interleaved", lambda calls, _: [[whole(*call.args[0])] for call in calls])

    return install


def test_it_writes_the_mix_that_the_measurements_favour(tmp_path, machine):
    machine()
    assert "<- chosen" in neurun("tune", DIGITS, "-o", tmp_path / "tuned.yaml")
    backends = placed(tmp_path / "tuned.yaml")
    assert [backends[node] for node in (0, 1, 2, 4, 7)] == ["acl_like"] * 2 + ["cpu"] * 3
    assert '0: acl_like # Conv2D "conv1": ' in (tmp_path / "tuned.yaml").read_text()


def test_a_mix_that_loses_end_to_end_gives_way_to_the_best_single_backend(machine):
    machine(penalty_for_mixing=100)
    assert set(placed(yaml.safe_load(neurun("tune", DIGITS))).values()) == {"cpu"}


def test_the_users_pins_and_settings_stay(tmp_path, machine):
    machine()
    (tmp_path / "base.yaml").write_text("nodes: {conv3: acl_like}\npasses: {winograd: false}")
    config = Config.of(yaml.safe_load(neurun("tune", DIGITS, "-c", tmp_path / "base.yaml", "--threads", 3)))
    assert placed(config)[4] == "acl_like" and config.passes == {"winograd": False} and config.threads == 3


def test_a_really_tuned_config_is_right_and_knows_its_model(tmp_path, caplog):
    tuned = tmp_path / "tuned.yaml"
    neurun("tune", DIGITS, "-o", tuned, *QUICK)
    assert_close(neurun_py.load(DIGITS.read_bytes(), tuned).run(IMAGE), run_litert(DIGITS, IMAGE))
    assert "another model" not in caplog.text
    neurun_py.load(DIGITS.read_bytes().replace(b"digits", b"Digits"), tuned)
    assert "tuned.yaml was tuned for another model" in caplog.text


def test_measuring_sees_through_a_plug_in_whose_estimates_are_too_good(tmp_path, monkeypatch):
    install_toy(tmp_path, monkeypatch, "slow", ("return LAUNCH_SECONDS + SECONDS_PER_MULTIPLY *", "return 0 *"))
    import plug_in_slow

    monkeypatch.setattr(plug_in_slow, "fetch", lambda b, fetch=plug_in_slow.fetch: time.sleep(0.001) or fetch(b))
    assert "slow" not in placed(yaml.safe_load(neurun("tune", DIGITS, "-b", "slow,cpu", *QUICK))).values()


def test_names_from_the_model_stay_comments(tmp_path, machine, monkeypatch):
    machine()
    monkeypatch.setattr(tuning, "MARGIN", -0.5)
    b = OnnxBuilder(prefix='"; a: b\nthreads: 9 <script>')
    y = b.input((1, 4, 6, 6), name="x\nfallback: true")
    for _ in range(4):
        y = b.Conv(y, b.noise(4, 4, 1, 1))
    (tmp_path / "m.onnx").write_bytes(b.model(y).SerializeToString())
    text = neurun("tune", tmp_path / "m.onnx")
    assert '"; a: b\\nthreads: 9 <script>0' in text
    assert set(yaml.safe_load(text)) == {"version", "backends", "placement", "nodes", "tuned_for"}
