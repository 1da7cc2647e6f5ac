"""samples/generate_text.py on a small decoder with random weights."""

import json

import numpy as np
import onnx
import pytest

from support.commands import ROOT, python
from support.decoders import Decoder
from support.hybrid_decoders import conversation, exported
from support.peers import run_onnxruntime

pytest.importorskip("jinja2")
tokenizers = pytest.importorskip("tokenizers")
SAMPLE = ROOT / "samples" / "generate_text.py"


def greedy(decoder, model, ids, count):
    """ONNX Runtime's tokens, each from the whole text so far and no past."""
    for _ in range(count):
        ((_, results),) = decoder.steps(lambda feed: run_onnxruntime(model, feed), [ids], [])
        ids = [*ids, int(results["logits"][0, -1].argmax())]
    return ids[-count:]


def write_tokenizer(folder, count):
    words = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(count)}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def test_it_prints_the_tokens_that_onnx_runtime_picks(tmp_path):
    decoder = Decoder("grouped")
    onnx.save(model := decoder.model(), tmp_path / "model.onnx")
    write_tokenizer(tmp_path, decoder.vocabulary)
    template = "{% generation %}w1 {% endgeneration %}{{ messages[0].content }} {{ strftime_now('w2') }}"
    (tmp_path / "chat_template.jinja").write_text(template)
    outcome = python(SAMPLE, tmp_path, "w7 w30", "--tokens", 6)
    assert outcome.out.split() == [f"w{n}" for n in greedy(decoder, model, [1, 7, 30, 2], 6)], outcome


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5"])
def test_it_carries_a_sliding_cache_and_recurrent_states(family, tmp_path):
    model, settings = exported(family)
    (tmp_path / "model.onnx").write_bytes(model)
    write_tokenizer(tmp_path, 96)
    ids = [7, 30, 5]
    for _ in range(12):
        ((_, results),) = conversation(model, settings, [np.array([ids])])
        ids.append(int(results["logits"][0, -1].argmax()))
    outcome = python(SAMPLE, tmp_path, "w7 w30 w5", "--tokens", 12)
    assert outcome.out.split() == [f"w{n}" for n in ids[3:]], outcome


def test_a_folder_without_a_model_is_named(tmp_path):
    outcome = python(SAMPLE, tmp_path, "text")
    assert outcome.status == 1 and outcome.err.startswith(f"error: {tmp_path}: it has no")
