"""Published models, against ONNX Runtime."""

import functools

import numpy as np
import onnx
import pytest
from PIL import Image

import neurun_py
from support.compare import FAST_BACKENDS, assert_close, random_pins
from support.onnx_quantizer import imagenet_input
from support.peers import run_onnxruntime
from support.shared import large_model, seeds, shared_path


def text_image(height, width):
    pixels = np.asarray(Image.open(shared_path("inputs/text.png")).convert("RGB").resize((width, height)), np.float32)
    return {"x": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None] / 127.5 - 1)}


def tokens(batch, length):
    rng = np.random.default_rng(length)
    mask = np.arange(length) < rng.integers(2, length + 1, (batch, 1))
    ids = rng.integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


MODELS = {
    "ocr_direction": lambda: (shared_path("models/ocr_direction.onnx"), text_image(48, 192)),
    "ocr_detection": lambda: (shared_path("models/ocr_detection.onnx"), text_image(320, 320)),
    "resnet18": lambda: (large_model("resnet18.onnx"), {"image": imagenet_input("cat.jpg")}),
    "resnet50": lambda: (large_model("resnet50.onnx"), {"image": imagenet_input("cat.jpg")}),
    "minilm": lambda: (large_model("minilm.onnx"), tokens(2, 19)),
}


@functools.cache
def case(name):
    path, feed = MODELS[name]()
    return path, feed, run_onnxruntime(path, feed)


def checked_steps(name, config):
    path, feed, expected = case(name)
    session = neurun_py.load(path, config)
    assert_close(session.run(feed), expected)
    steps = session.describe()["steps"]
    assert "reference" not in [step.get("backend") for step in steps]
    return steps


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_on_one_backend_with_no_needless_permute(name, backend):
    _, feed, expected = case(name)
    steps = checked_steps(name, {"backends": [backend]})
    if name != "minilm":
        images = [x for x in (*feed.values(), *expected.values()) if x.ndim == 4]
        moves = [step for step in steps if step["op"] in ("Permute", "Transpose")]
        assert len(moves) <= (len(images) if backend == "cpu" else 0)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("name", MODELS)
def test_under_random_placement(name, seed):
    steps = checked_steps(name, random_pins(len(onnx.load(case(name)[0]).graph.node), seed))
    assert {step.get("backend") for step in steps} >= set(FAST_BACKENDS)


def test_the_detector_finds_text_in_the_image():
    (probabilities,) = case("ocr_detection")[2].values()
    assert 0.03 < np.mean(probabilities > 0.5) < 0.15


def test_minilm_follows_its_requests_from_shape_to_shape():
    session = neurun_py.load(large_model("minilm.onnx"))
    for feed in (tokens(1, 5), tokens(3, 33), tokens(1, 5)):
        assert_close(session.run(feed), run_onnxruntime(large_model("minilm.onnx"), feed))


@pytest.mark.parametrize(("rate", "samples"), [(16000, 576), (8000, 288)])
def test_silero_vad_carries_its_state_over_100_chunks(rate, samples):
    path = shared_path("models/tasks/silero_vad.onnx")
    ours, theirs = neurun_py.load(path), pytest.importorskip("onnxruntime").InferenceSession(str(path))
    # Bursts of a gliding voice with harmonics, over faint noise.
    time = np.arange(100 * samples) / rate
    phase = 2 * np.pi * np.cumsum(130 + 40 * np.sin(2 * np.pi * 1.3 * time)) / rate
    voice = sum(np.sin(harmonic * phase) * np.exp(-(((harmonic - 5) / 4) ** 2)) for harmonic in range(1, 25))
    signal = 0.1 * voice * (np.sin(2 * np.pi * 2 * time) > 0) + np.random.default_rng(0).normal(0, 0.01, time.size)
    our_state = their_state = np.zeros((2, 1, 128), np.float32)
    probabilities = []
    for chunk in signal.astype(np.float32).reshape(100, 1, samples):
        feed = {"input": chunk, "sr": np.array(rate)}
        probability, our_state = ours.run({**feed, "state": our_state}).values()
        expected, their_state = theirs.run(None, {**feed, "state": their_state})
        assert_close([probability, our_state], [expected, their_state])
        probabilities.append(expected.item())
    assert np.ptp(probabilities) > 0.1
    assert "reference" not in [step.get("backend") for step in ours.describe()["steps"]]
