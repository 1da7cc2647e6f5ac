"""The kinds of cache that attention operators have, and their rarer inputs and outputs, against ONNX Runtime."""

import numpy as np
import pytest

from neurun_py import InputError, ModelError
from support.compare import assert_close, assert_equal
from support.decoder_layers import WINDOW, grouped
from support.decoders import MS
from support.onnx_builder import REFERENCE, OnnxBuilder, compiled
from support.peers import run_onnxruntime

both = pytest.mark.parametrize("config", [compiled(), REFERENCE], ids=["cpu", "reference"])


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    monkeypatch.setenv("NEURUN_GUARD_ARENA", "1")


def check_rows(b, outputs, config, queries, rows):
    """For each of the batch, only so many rows of the result and of the cache are specified."""
    ours, theirs = b.load(*outputs, config=config).run(b.feed), run_onnxruntime(b.model(*outputs), b.feed)
    for name, counts in zip(outputs, (queries, rows, rows), strict=True):
        assert ours[name].shape == theirs[name].shape
        for item, count in enumerate(counts):
            assert_close(ours[name][item, ..., :count, :], theirs[name][item, ..., :count, :], 1e-5, name)


def resident(total, capacity, window=5):
    step = capacity - window + 1
    return total if total <= capacity else total - step * -((capacity - total) // step)


@both
@pytest.mark.parametrize(("count", "past"), [(1, 130), (37, 0), (35, 70)])
@pytest.mark.parametrize("kind", ["sinks", "smooth", "not causal"])
def test_other_softmaxes(kind, count, past, config):
    b = OnnxBuilder()
    settings = {"sinks": {"sinks": np.float32([-np.inf, 0.5, 4, 90])}, "smooth": {"smooth_softmax": 1}}
    b.check(*grouped(b, count, past, [past + count], **settings.get(kind, {"causal": 0})), config=config)


@both
@pytest.mark.parametrize("causal", [0, 1])
def test_a_prompt_that_is_padded_on_the_right(causal, config):
    b = OnnxBuilder()
    b.check(*grouped(b, 6, 9, [6, 2], causal=causal), config=config)


@both
@pytest.mark.parametrize(
    ("count", "capacity", "lengths"),
    [
        (1, 5, [2, 5, 6, 40]),
        (1, 8, [1, 8, 9, 10, 12, 13]),
        (1, 70, [71, 137, 70]),
        (12, 7, [12]),
        (3, 7, [8]),
        (9, 5, [30]),
    ],
)
def test_a_sliding_cache(count, capacity, lengths, config):
    b = OnnxBuilder()
    outputs = grouped(b, count, capacity, lengths, bias=b.input((1, 4, count, max(lengths))), **WINDOW)
    check_rows(b, outputs, config, [count] * len(lengths), [resident(total, capacity) for total in lengths])


def test_a_sliding_cache_may_start_empty_but_not_short():
    def first_run(capacity):
        b = OnnxBuilder()
        outputs = grouped(b, 200, 8, [200], **WINDOW)
        for info in b.inputs[3:5]:
            info.type.tensor_type.shape.dim[2].dim_param = "past"
        feed = b.feed | dict.fromkeys(("keys", "values"), np.zeros((1, 2, capacity, 16), np.float32))
        return list(b.load(*outputs).run(feed).values())

    empty = first_run(0)
    assert_equal(empty, first_run(empty[1].shape[2]))
    with pytest.raises((InputError, ModelError), match="shorter than its window of 5"):
        first_run(4)


@both
@pytest.mark.parametrize(("count", "past", "lengths"), [(1, 70, [70, 9]), (3, 9, [7]), (6, 6, [6, 4])])
def test_a_layer_that_reads_the_cache_of_another(count, past, lengths, config):
    b = OnnxBuilder()
    b.check(*grouped(b, count, past, lengths, new=0, sinks=b.noise(4)), config=config)


@both
@pytest.mark.parametrize("settings", [{}, WINDOW], ids=["fixed", "sliding"])
@pytest.mark.parametrize(("count", "counts"), [(4, [2, 0, 4]), (1, [1, 0, 1])])
def test_padded_chunks(count, counts, settings, config):
    b, lengths, capacity = OnnxBuilder(), [9, 3, 4], 7 if settings else 12
    outputs = grouped(b, count, capacity, lengths, total=12, counts=b.input(np.int32(counts), "counts"), **settings)
    check_rows(b, outputs, config, counts, [resident(total, capacity) for total in lengths])
    for wrong in (-1, count + 1):
        with pytest.raises(InputError, match="node 0"):
            b.load(*outputs, config=config).run(b.feed | {"counts": np.int32([wrong, 0, 1])})


@both
@pytest.mark.parametrize(("count", "past", "total"), [(1, 70, 71), (35, 0, 35), (3, 100, 99)])
@pytest.mark.parametrize(("bits", "kind"), [(8, "PER_TENSOR"), (8, "PER_CHANNEL"), (4, "PER_CHANNEL")])
def test_a_quantised_cache(bits, kind, count, past, total, config):
    b = OnnxBuilder()
    shape = (1,) if kind == "PER_TENSOR" else (1, 2, 1, 16)
    settings = {name: (b.noise(*shape) + 2) / np.float32(2**bits) for name in ("key_scale", "value_scale")}
    settings |= {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits, "softcap": 3.0}
    cache = (np.int8, 16) if bits == 8 else (np.uint8, 8)
    b.check(*grouped(b, count, past, [total], cache=cache, **settings), config=config)


def test_normalised_heads_are_those_that_the_graph_normalises():
    """ONNX Runtime has them only for GPUs."""
    gains, results = OnnxBuilder().noise(2, 16), []
    for is_fused in (True, False):
        b = OnnxBuilder()
        fused = {"query_gain": gains[0], "key_gain": gains[1], "qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.1}
        outputs = grouped(b, 3, 4, [7], **(fused if is_fused else {}))
        if not is_fused:
            attention = b.nodes.pop()
            for number, epsilon in enumerate((0.5, 0.1)):
                heads = b.Reshape(attention.input[number], [0, -1, 16])
                normal = b.SimplifiedLayerNormalization(heads, gains[number], epsilon=epsilon)
                attention.input[number] = b.Reshape(normal, [0, 3, -1])
            b.nodes[0].name = b.nodes[0].output[0] = b.nodes[1].input[0] = "heads"
            attention.name = "attention"
            b.nodes.append(attention)
        results.append(b.load(*outputs).run(b.feed) if is_fused else run_onnxruntime(b.model(*outputs), b.feed))
    assert_close(*results, 1e-5)


@pytest.mark.parametrize("mode", [1, 2])
@pytest.mark.parametrize(("count", "past"), [(1, 9), (4, 0), (3, 12)])
def test_the_scores_of_grouped_attention(mode, count, past):
    b, total = OnnxBuilder(), min(past + count, 10)
    settings = {"qk_output": mode, "softcap": 2.0, "local_window_size": 3, "sinks": b.noise(4)}
    *outputs, scores = grouped(b, count, past, [total], outputs=4, bias=b.input((1, 1, count, total)), **settings)
    b.check(*outputs, b.typed(scores))


@both
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("shows_scores", [False, True])
def test_multi_head_attention_with_a_cache_of_a_fixed_length(count, shows_scores, config):
    b = OnnxBuilder()
    news, pasts = [b.input((4, count, 32)) for _ in range(3)], [b.input((4, 2, 12, 16)) for _ in range(2)]
    mask, beams = b.input(np.int32(b.noise(4, 5 + count) > -0.5) | np.int32(np.arange(5 + count) == 0)), None
    if count == 1 and not shows_scores:
        beams = b.input(b.rng.integers(0, 2, (2, 2, 12), np.int32))
    inputs = *news, b.noise(96), mask, b.input((1, 2, count, 5 + count)), *pasts, b.input(np.int32([5])), beams
    outputs = b.node(MS + "MultiHeadAttention", *inputs, outputs=3 + shows_scores, num_heads=2)
    b.check(*outputs[:3], *map(b.typed, outputs[3:]), config=config)


def test_whispers_masked_attention():
    b = OnnxBuilder()
    news, pasts = [b.input((2, 1, 32)) for _ in range(3)], [b.input((2, 2, 12, 16)) for _ in range(2)]
    search = b.input(np.int32([5])), np.int32([2]), b.input(b.rng.integers(0, 2, (1, 2, 12), np.int32))
    kind = MS + "DecoderMaskedMultiHeadAttention"
    own = b.node(kind, *news, None, None, *pasts, *search, outputs=3, num_heads=2, past_present_share_buffer=1)
    cross = b.node(kind, news[0], *pasts, outputs=4, num_heads=2, output_qk=1)
    b.nodes[-1].output[1:3] = "", ""
    b.check(*own, cross[0], b.typed(cross[3]), config=compiled())


@pytest.mark.parametrize("mask", [[5, 3], [5, 4, 0, 2], [2, 4, 0, 5, 10, 0, 5, 10], [[1], [1]]])
def test_masks_of_ends_and_starts(mask):
    b = OnnxBuilder()
    inputs = b.input((2, 5, 32)), b.noise(32, 96) / 4, b.noise(96), b.input(np.int32(mask))
    b.check(b.node(MS + "Attention", *inputs, num_heads=2))


@pytest.mark.parametrize(("dtype", "columns"), [(np.int8, ()), (np.uint8, (96,))])
def test_quantised_attention(dtype, columns):
    b = OnnxBuilder()
    x, scale, zero = b.DynamicQuantizeLinear(b.input((2, 3, 32)), outputs=3)
    weights, zeros = b.noise(32, 96, dtype=dtype) // 2, b.noise(*columns, dtype=dtype) // 4
    inputs = x, weights, b.noise(96), scale, (b.noise(*columns) + 2) / 900, b.input(np.int32([7, 5])), zero, zeros
    outputs = b.node(MS + "QAttention", *inputs, b.input((2, 2, 2, 4, 16)), outputs=2, num_heads=2, unidirectional=1)
    b.check(*outputs, config=compiled())


@both
@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 4]), ("circular", [5, 20]), ("linear", None)])
@pytest.mark.parametrize(("axis", "dtype"), [(-2, np.float32), (1, np.int8), (3, np.int64)])
def test_tensor_scatter(axis, dtype, mode, starts, config):
    b, shape = OnnxBuilder(opset=24), [2, 3, 5, 19]
    cache, update = (b.input(b.noise(*np.where(np.arange(4) == axis % 4, n, shape), dtype=dtype)) for n in (7, 3))
    y = b.TensorScatter(cache, update, starts and b.input(np.int64(starts), "starts"), axis=axis, mode=mode)
    session = b.check(y, config=config)
    for wrong in [-1, *[5, 2**63 - 1] * (mode == "linear")] if starts else ():
        with pytest.raises(InputError, match=r"TensorScatter.*outside its cache"):
            session.run(b.feed | {"starts": np.int64([0, wrong])})


@pytest.mark.parametrize("shape", [(2, 3, 48), (2, 2, 3, 24)])
@pytest.mark.parametrize(
    "settings",
    [
        {"mrope_section": [6, 4, 2], "scale": 1.5},
        {"mrope_section": [3, 3, 2], "mrope_layout": 1, "rotary_embedding_dim": 16, "interleaved": 1},
        {"mrope_section": [1, 2, 9], "mrope_layout": 1},
    ],
)
def test_multimodal_rotary(shape, settings):
    b = OnnxBuilder()
    inputs = b.input(shape), b.input(b.rng.integers(0, 20, (3, 2, 3))), *b.noise(2, 20, sum(settings["mrope_section"]))
    b.check(b.node(MS + "MRotaryEmbedding", *inputs, num_heads=2, **settings))
