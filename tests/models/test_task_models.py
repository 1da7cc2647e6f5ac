"""A detector and two audio models against LiteRT."""

import numpy as np
import pytest

import neurun_py
from support.compare import assert_close, assert_equal
from support.peers import run_litert
from support.shared import photo, shared_model

FAST = {"backends": ["cpu", "acl_like"], "placement": "auto"}
CONFIGS = pytest.mark.parametrize("config", [FAST, {"backends": ["reference"]}], ids=["fast", "reference"])


def sounds(count, rate):
    return {
        "tone": (0.5 * np.sin(2 * np.pi * 440 / rate * np.arange(count))).astype(np.float32),
        "noise": np.random.default_rng(0).uniform(-0.5, 0.5, count).astype(np.float32),
        "silence": np.zeros(count, np.float32),
    }


@CONFIGS
def test_ssd_finds_the_cat(config):
    path, image = shared_model("tasks/ssd_mobilenet_uint8"), photo("cat.jpg", (1, 300, 300, 3))
    session = neurun_py.load(path, config)
    boxes, *others = session.run(image).values()
    expected_boxes, *expected = run_litert(path, image).values()
    assert [spec.shape for spec in session.outputs] == [(1, 10, 4), (1, 10), (1, 10), (1,)]
    assert_equal(others, expected)
    assert_close(boxes, expected_boxes)
    assert session.labels[int(others[0][0, 0])] == "cat"


@CONFIGS
def test_yamnet_names_the_same_class(config):
    path = shared_model("tasks/yamnet_mixed")
    session = neurun_py.load(path, config)
    heard = {}
    for kind, sound in sounds(15600, 16000).items():
        (scores,), (expected,) = session.run(sound).values(), run_litert(path, sound).values()
        assert scores.argmax() == expected.argmax()
        heard[kind] = session.labels[scores.argmax()]
    assert heard["silence"] == "Silence" and len(set(heard.values())) == 3


@CONFIGS
def test_basic_pitch(config):
    path, parts = shared_model("tasks/basic_pitch"), sounds(43844, 22050)
    sound = (parts["tone"] + 0.1 * parts["noise"]).reshape(1, -1, 1)
    assert_close(neurun_py.load(path, config).run(sound), run_litert(path, sound, "xnnpack"), 1e-3)
