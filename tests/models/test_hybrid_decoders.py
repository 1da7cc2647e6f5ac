"""Decoders with sliding windows, experts, convolutions and linear attention, from ONNX Runtime GenAI's builder."""

import numpy as np
import pytest

import neurun_py
from neurun_py.session import inside
from support.compare import assert_close
from support.hybrid_decoders import conversation, exported
from support.onnx_builder import compiled

FAMILIES = ("gemma2", "gpt_oss", "lfm2", "qwen3_5", "qwen3_vl")


def tokens(counts, batch=1):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 96, (batch, count)) for count in counts]


@pytest.mark.parametrize("bits", [32, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_runs_and_a_stream_follow_onnx_runtime_past_the_window(family, bits):
    model, settings = exported(family, bits)
    session = neurun_py.load(model, compiled("cpu", "acl_like"))
    stream = session.stream()
    for feed, expected in conversation(model, settings, tokens([11, 1, 1, 3, *[1] * 12])):
        assert_close(session.run(feed), expected)
        assert_close(stream.run(feed["input_ids"]), {"logits": expected["logits"]})
    plans = inside(session).plans.plans
    assert len(plans) <= 4 and not any(plan.executable.why_exact for plan in plans)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5"])
def test_a_stream_of_a_batch_that_starts_from_given_zeros(family):
    model, settings = exported(family)
    stream = neurun_py.load(model).stream()
    for number, (feed, expected) in enumerate(conversation(model, settings, tokens([3, *[1] * 9], batch=2))):
        given = {name: x for name, x in feed.items() if name == "input_ids" or (name.startswith("past") and not number)}
        assert_close(stream.run(given), {"logits": expected["logits"]})


def test_a_compiled_file_needs_no_shapes_for_its_sliding_caches_and_their_open_depth(tmp_path):
    model, settings = exported("gpt_oss", 4)
    shapes = {"input_ids": "1x1..3", "attention_mask": "1x1..14"}
    neurun_py.compile(model, tmp_path / "m.neurun", {"threads": 1}, shapes=shapes)
    session = neurun_py.load_compiled(tmp_path / "m.neurun")
    stream = session.stream()
    for feed, expected in conversation(model, settings, tokens([3, 1, 1, 3, *[1] * 6])):
        assert_close(session.run(feed)["logits"], expected["logits"])
        assert_close(stream.run(feed["input_ids"]), {"logits": expected["logits"]})
