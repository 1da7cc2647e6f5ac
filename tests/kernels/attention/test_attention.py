"""The attention operators alone, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from neurun_py import InputError
from support.compare import assert_close
from support.decoders import MS
from support.onnx_builder import REFERENCE, OnnxBuilder, operations

CPU = {"backends": ["cpu"], "threads": 2}
both = pytest.mark.parametrize("config", [CPU, REFERENCE], ids=["cpu", "reference"])


def grouped(b, count, past, lengths, total=None, depth=16, packed=False, turned=0, extra=(), **settings):
    batch = len(lengths)
    parts = [b.input((batch, count, heads * depth)) for heads in ([10] if packed else [6, 2, 2])] + [None] * 2 * packed
    pasts = [b.input((batch, 2, past, depth)) for _ in range(2)]
    tables = [b.noise(200, turned // 2) if turned else None for _ in range(2)]
    inputs = *parts, *pasts, b.input(np.int32(lengths) - 1, "last"), np.int32(total or max(lengths)), *tables, *extra
    settings |= {"num_heads": 6, "kv_num_heads": 2, "do_rotary": int(turned > 0)}
    return b.node(MS + "GroupQueryAttention", *inputs, outputs=3, **settings)


@both
@pytest.mark.parametrize(("count", "past"), [(1, 130), (37, 0), (35, 70)])
@pytest.mark.parametrize(
    "settings",
    [
        {"packed": True, "turned": 16, "local_window_size": 9, "scale": 0.7},
        {"depth": 48, "turned": 32, "rotary_interleaved": 1, "softcap": 1.5},
    ],
)
def test_grouped_attention(count, past, settings, config):
    b = OnnxBuilder()
    b.check(*grouped(b, count, past, [past + count], **settings), config=config)


@both
@pytest.mark.parametrize(("past", "lengths"), [(70, [71, 3, 65]), (100, [40, 66])], ids=["growing", "fixed"])
def test_each_of_the_batch_has_a_length_of_its_own(past, lengths, config):
    b = OnnxBuilder()
    b.check(*grouped(b, 1, past, lengths, turned=16), config=config)


@both
@pytest.mark.parametrize(("count", "past"), [(1, 20), (5, 20), (5, 0)])
def test_grouped_attention_with_positions_and_a_bias(count, past, config):
    b = OnnxBuilder()
    extra = b.input(np.int64([[9, 2, 7, 7, 30][:count]])), b.input((1, 6, count, past + count))
    b.check(*grouped(b, count, past, [past + count], turned=16, extra=extra), config=config)


@both
@pytest.mark.parametrize("last", [-1, 21, 2**31 - 1])
def test_a_length_outside_the_cache_is_an_error(last, config):
    b = OnnxBuilder()
    session = b.load(*grouped(b, 1, 20, [21]), config=config)
    with pytest.raises(InputError, match=r"node 0 .*put the new keys outside the cache"):
        session.run(b.feed | {"last": np.int32([last])})


@both
@pytest.mark.parametrize("count", [1, 34])
@pytest.mark.parametrize(("depth", "width"), [(5, 21), (16, 264)])
def test_odd_heads_and_a_mask_with_holes(count, depth, width, config):
    b = OnnxBuilder(opset=23)
    mask = b.noise(2, 4, count, 150)
    mask[b.noise(*mask.shape) > 0.5] = -np.inf
    mask[0, 0], mask[0, 1, :, :70], mask[0, 2, :, 60:], mask[1, 0] = -np.inf, -np.inf, -np.inf, 0
    mask[1, 1] = np.finfo(np.float32).min / 2
    inputs = [b.input(shape) for shape in ((2, 4, count, depth), (2, 2, 150, depth), (2, 2, 150, width), mask)]
    session = b.load(b.Attention(*inputs), config=config)
    assert "Attention" in operations(session)
    assert_close(list(session.run(b.feed).values()), ReferenceEvaluator(b.model("t0")).run(None, b.feed), 1e-5)


@both
@pytest.mark.parametrize("shape", [(2, 3, 80), (2, 2, 3, 40)])
@pytest.mark.parametrize(("interleaved", "width"), [(0, 0), (1, 0), (0, 6), (1, 36)])
def test_rotary_embedding(shape, interleaved, width, config):
    b = OnnxBuilder()
    positions = np.int64([[4, 0, 9], [1, 1, 2]] if interleaved else [5])
    inputs = b.input(shape), b.input(positions), *[b.noise(10, width // 2 or 20) for _ in range(2)]
    settings = {"rotary_embedding_dim": width, "num_heads": 2} if width else {}
    b.check(b.node(MS + "RotaryEmbedding", *inputs, interleaved=interleaved, **settings), config=config)


@pytest.mark.parametrize("keys", [(2, 7, 32), (2, 2, 7, 16)], ids=["own", "an encoder's"])
@pytest.mark.parametrize("mask", [np.int32([7, 4]), np.int32([[1] * 7, [0, 1, 1, 0, 1, 1, 1]])])
def test_multi_head_attention(keys, mask):
    b = OnnxBuilder()
    inputs = b.input((2, 3, 32)), b.input(keys), b.input(keys), b.noise(96), b.input(mask), b.input((1, 2, 3, 7))
    b.check(b.node(MS + "MultiHeadAttention", *inputs, num_heads=2, scale=0.4))


@pytest.mark.parametrize("count", [1, 3])
def test_projected_attention_with_a_past(count):
    b = OnnxBuilder()
    mask = b.input(np.int32([[1] * (5 + count), [0, 0] + [1] * (3 + count)]))
    inputs = b.input((2, count, 32)), b.noise(32, 96) / 4, b.noise(96), mask, b.input((2, 2, 2, 5, 16))
    session = b.check(*b.node(MS + "Attention", *inputs, outputs=2, num_heads=2, unidirectional=1))
    assert "CachedAttention" in operations(session)


def test_a_cache_that_the_queries_come_from_stays_a_step_of_its_own():
    b = OnnxBuilder()
    keys, values = (b.Concat(b.input((1, 2, 5, 16)), b.input((1, 2, 1, 16)), axis=2) for _ in range(2))
    scores = b.MatMul(b.ReduceMean(values, axes=[2]), b.Transpose(keys, perm=[0, 1, 3, 2]))
    found = operations(b.check(b.MatMul(b.Softmax(scores), values), keys, values))
    assert found.count("Concat") == 2 and "Attention" in found


def written_out(b, weigh, heads=4):
    """Two sequences with an open past. `weigh` takes the scores, with the batch and the heads on one axis."""
    queries = b.input((2, heads, 3, 16), declared=[2, heads, "count", 16])
    caches = [
        b.Concat(*[b.input((2, heads, size, 16), declared=[2, heads, name, 16]) for name, size in parts], axis=2)
        for parts in [[("past", 5), ("count", 3)]] * 2
    ]
    queries, keys, values = (b.Reshape(x, [2 * heads, -1, 16]) for x in (queries, *caches))
    return b.MatMul(weigh(b.MatMul(queries, b.Transpose(keys, perm=[0, 2, 1]))), values), *caches


def padding(b):
    mask = np.zeros((2, 1, 3, 8), np.float32)
    mask[1, :, :, :6] = mask[1, :, 0] = np.finfo(np.float32).min
    return b.input(mask)


@pytest.mark.parametrize("alibi", [(8, 1, 8), (1, 3, 8), (8,)])
def test_a_bias_on_merged_heads_and_a_softmax_apart_from_them_as_in_bloom(alibi):
    def weigh(scores):
        biased = b.Reshape(b.Add(b.Mul(scores, 0.25), b.input(alibi)), [2, 4, 3, 8])
        return b.Reshape(b.Softmax(b.Add(biased, padding(b))), [8, 3, 8])

    b = OnnxBuilder()
    assert "CachedAttention" in operations(b.check(*written_out(b, weigh), config=CPU))


@pytest.mark.parametrize("divisor", [4.0, -4.0])
def test_scores_that_are_scaled_after_their_mask_as_in_codegen(divisor):
    def weigh(scores):
        masked = b.Add(b.Add(b.Reshape(scores, [2, 4, 3, 8]), b.input((4, 3, 8))), padding(b))
        return b.Softmax(b.Reshape(b.Div(masked, divisor), [8, 3, 8]))

    b = OnnxBuilder()
    assert ("CachedAttention" in operations(b.check(*written_out(b, weigh), config=CPU))) == (divisor > 0)
