"""Generation with small decoders, against ONNX Runtime."""

import numpy as np
import pytest

import neurun_py
from neurun_py.session import inside
from support.compare import assert_close, assert_equal
from support.decoders import STYLES, Decoder
from support.onnx_builder import REFERENCE, operations
from support.peers import run_onnxruntime


def prompt(length, batch=1):
    return np.random.default_rng(length).integers(1, 50, (batch, length))


def checked(decoder, ids, counts, config=None, tolerance=1e-4):
    model = decoder.model().SerializeToString()
    session = neurun_py.load(model, config, threads=2)
    for feed, results in decoder.steps(session.run, ids, counts):
        assert_close(results, run_onnxruntime(model, feed), tolerance)
    return session


@pytest.mark.parametrize("style", STYLES)
def test_each_exporters_attention_is_one_step_and_needs_two_plans(style):
    decoder = Decoder(style)
    session = checked(decoder, prompt(62), [1] * 4)
    found = operations(session)
    assert found.count("CachedAttention") == decoder.layers and not {"Softmax", "BatchMatMul", "Expand"} & set(found)
    assert found.count("RMSNorm") == 7 and found.count("Rotary") == (0 if style in ("merged_heads", "standard") else 4)
    list(decoder.steps(session.run, prompt(7), [1] * 30))
    assert [plan.executable.why_exact for plan in inside(session).plans.plans] == ["", ""]


@pytest.mark.parametrize("config", [None, REFERENCE])
@pytest.mark.parametrize("style", STYLES)
def test_several_tokens_after_a_past(style, config):
    checked(Decoder(style, layers=1), prompt(5), [40, 1], config)


@pytest.mark.parametrize("style", ["written", "merged_heads"])
def test_a_batch_that_is_padded_on_the_left(style):
    ids = prompt(80, batch=3)
    ids[0, :70] = ids[2, :3] = 0
    checked(Decoder(style, layers=1), ids, [1, 1])


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_in_blocks(bits):
    session = checked(Decoder("grouped", bits=bits), prompt(9), [1, 1])
    assert operations(session).count("BlockFullyConnected") == 14


def test_inputs_of_8_bits_lose_no_more_than_onnx_runtimes():
    decoder, exact = Decoder("grouped", bits=4, accuracy_level=4), Decoder("grouped", bits=4).model()
    model, errors = decoder.model().SerializeToString(), []
    for feed, results in decoder.steps(neurun_py.load(model).run, prompt(40), [1] * 3):
        expected = run_onnxruntime(exact, feed)["logits"]
        errors.append([np.square(x["logits"] - expected).sum() for x in (results, run_onnxruntime(model, feed))])
    ours, theirs = np.sqrt(np.sum(errors, axis=0))
    assert ours < 1.2 * theirs


def test_the_count_of_threads_changes_no_bit():
    decoder = Decoder(layers=1)
    sessions = [neurun_py.load(decoder.model().SerializeToString(), threads=threads) for threads in (1, 3)]
    alone, shared = ([results for _, results in decoder.steps(each.run, prompt(400), [1])] for each in sessions)
    assert_equal(alone, shared)


@pytest.mark.parametrize("inputs", [{"input_ids": [1, 2, 3]}, {"input_ids": 7}, {"input_ids": [[[1]]]}, {}])
def test_a_stream_blames_the_tokens_and_not_the_mask_that_it_fills_in(inputs):
    stream = neurun_py.load(Decoder(layers=1).model().SerializeToString()).stream()
    for _ in range(2):
        with pytest.raises(neurun_py.InputError, match="input_ids") as caught:
            stream.run(inputs)
        assert "attention_mask" not in str(caught.value)
        stream.run({"input_ids": prompt(3)})
