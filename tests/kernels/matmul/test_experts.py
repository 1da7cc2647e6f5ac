"""Mixtures of experts and the rarer forms of 4-bit weights, against ONNX Runtime."""

import numpy as np
import pytest

from neurun_py import InputError, UnsupportedError
from neurun_py.session import inside
from support.compare import assert_close, assert_equal
from support.decoder_layers import SWIGLU, mixture, quantised, routed
from support.decoders import MS, as_bfloat16
from support.onnx_builder import REFERENCE, OnnxBuilder, compiled, operations
from support.peers import run_onnxruntime

both = pytest.mark.parametrize("config", [compiled(), REFERENCE], ids=["cpu", "reference"])


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    monkeypatch.setenv("NEURUN_GUARD_ARENA", "1")


@both
@pytest.mark.parametrize("tokens", [1, 3, 29])
@pytest.mark.parametrize("settings", [SWIGLU, {"activation_type": "gelu", "k": 3}], ids=["swiglu", "gelu"])
def test_floats(settings, tokens, config):
    b = OnnxBuilder()
    b.check(mixture(b, tokens, **settings), config=config)


@pytest.mark.parametrize("activation", ["relu", "silu", "identity"])
def test_activations_and_equal_scores(activation):
    b = OnnxBuilder()
    y = mixture(b, 4, activation_type=activation)
    b.feed["scores"][:2] = [[0] * 5, [1, 2, 1, 1, 0]]
    b.check(y)


def test_weights_that_fit_16_bits_and_span_several_blocks():
    b = OnnxBuilder()
    session = b.check(mixture(b, 17, 512, 320, as_bfloat16, **SWIGLU), config=compiled())
    assert "stored as bfloat16" in session.lir(verbose=True)


def test_one_plan_serves_every_routing_and_reads_only_the_chosen_experts():
    b = OnnxBuilder()
    weights = b.noise(5, 32, 32)
    spoilt = np.concatenate([weights[:4], np.full((1, 32, 32), np.nan, np.float32)])
    y = b.node(MS + "MoE", *routed(b, 9, 32), spoilt, None, spoilt, k=2)
    sessions = [b.load(y, config=compiled() | {"threads": threads}) for threads in (1, 3)]
    for tokens in (9, 2, 40, 9):
        feed = {"x": b.noise(1, tokens, 32), "scores": b.noise(tokens, 5) - np.float32([0, 0, 0, 0, 9])}
        assert_close(sessions[0].run(feed), run_onnxruntime(b.model(y), feed), 1e-5)
        assert_equal(*[session.run(feed) for session in sessions])
    assert len(inside(sessions[0]).plans.plans) == 1


@pytest.mark.parametrize("fusion", [0, 2])
def test_the_other_arrangements_of_a_gate_give_the_same(fusion):
    """ONNX Runtime has them only for GPUs."""
    b = OnnxBuilder()
    inputs, first, last = routed(b, 4, 8), b.noise(5, 12, 8), b.noise(5, 8, 6)
    expected = run_onnxruntime(b.model(b.node(MS + "MoE", *inputs, first, None, last, k=2, **SWIGLU)), b.feed)
    gate, linear = first[:, ::2], first[:, 1::2]
    weights = (np.hstack([gate, linear]), None, last) if fusion else (gate, None, last, None, linear)
    y = b.node(MS + "MoE", *inputs, *weights, k=2, **SWIGLU | {"swiglu_fusion": fusion})
    assert_close(b.load(y).run(b.feed)[y], *expected.values(), 1e-5)


def test_weights_that_come_at_run_time():
    b = OnnxBuilder()
    b.check(b.node(MS + "MoE", *routed(b, 3, 8), b.input((5, 6, 8)), None, b.input((5, 8, 6)), k=2), config=compiled())


@both
@pytest.mark.parametrize("tokens", [1, 29])
@pytest.mark.parametrize(
    ("bits", "block", "has_zeros", "sizes"),
    [
        (4, 32, False, (64, 96)),
        (4, 16, True, (48, 80)),
        (4, 0, True, (24, 20)),
        (8, 0, False, (64, 96)),
        (2, 32, True, (64, 96)),
    ],
)
def test_levels(bits, block, has_zeros, sizes, tokens, config):
    b = OnnxBuilder()
    b.check(quantised(b, tokens, bits, block, has_zeros, *sizes), config=config)


@pytest.mark.parametrize("tokens", [1, 29])
@pytest.mark.parametrize("bits", [4, 8])
def test_inputs_of_8_bits_lose_no_more_than_onnx_runtimes(bits, tokens):
    b = OnnxBuilder()
    y = quantised(b, tokens, bits, 32, accuracy_level=4)
    exact, ours = (b.load(y, config=config).run(b.feed)[y] for config in (REFERENCE, compiled()))
    theirs = run_onnxruntime(b.model(y), b.feed)[y]
    assert np.linalg.norm(ours - exact) < 1.2 * np.linalg.norm(theirs - exact) < 0.03 * np.linalg.norm(exact)


@pytest.mark.parametrize("has_shares", [False, True])
@pytest.mark.parametrize("normalises", [0, 1])
def test_the_shares_of_quantised_experts(normalises, has_shares):
    b = OnnxBuilder()
    shares = b.input((b.noise(9, 5) + 0.7) * np.float32(np.arange(9) > 0)[:, None]) if has_shares else None
    b.check(quantised(b, 9, 4, 32, shares=shares, normalize_routing_weights=normalises))


@pytest.mark.parametrize("settings", [{"use_sparse_mixer": 1}, {"quant_type": "fp4"}])
def test_other_mixtures_are_refused_at_load(settings):
    b = OnnxBuilder()
    with pytest.raises(UnsupportedError, match=f"QMoE.*{min(settings)}"):
        b.load(quantised(b, 2, 4, 32, **settings))


@both
@pytest.mark.parametrize("wrong", [-1, 3, 2**40])
def test_an_expert_that_is_not_there(wrong, config):
    b = OnnxBuilder(opset=29)
    x, weights, choices = b.input((2, 8)), b.noise(3, 8, 5), np.int64([[0, 2, 2], [1, 0, 2]])
    session = b.load(b.GroupedMatMul(x, weights, b.input(choices, "choices")), config=config)
    assert_close(*session.run(b.feed).values(), np.einsum("mk,mskn->msn", b.feed[x], weights[choices]), 1e-5)
    with pytest.raises(InputError, match=r"node 0.*an expert that it does not have"):
        session.run(b.feed | {"choices": np.where(choices == 1, wrong, choices)})


@pytest.mark.parametrize("order", ["shuffled", "in order", "uneven", "at run time"])
@pytest.mark.parametrize("depth", [96, 80])
def test_blocks_whose_members_lie_anywhere(depth, order):
    b = OnnxBuilder()
    groups = np.int32(np.arange(depth) // 32)
    groups = {"in order": groups, "uneven": b.rng.integers(0, 3, depth, np.int32)}.get(order, b.rng.permutation(groups))
    weights = b.noise(10, 3, 16, dtype=np.uint8), b.noise(10, 3), b.noise(10, 3) * 4 + 8
    inputs = b.input((2, depth)), *weights, b.input(groups) if order == "at run time" else groups, b.noise(10)
    session = b.check(b.node(MS + "MatMulNBits", *inputs, K=depth, N=10, bits=4, block_size=32), config=compiled())
    assert ("BlockFullyConnected" in operations(session)) == (order in ("shuffled", "in order"))


def test_packed_zero_points_count_where_there_is_a_g_idx():
    """ONNX Runtime leaves them out, and takes them as floats."""
    b, zeros = OnnxBuilder(), np.uint8([[1, 14], [7, 3]])
    inputs, groups = (b.input((3, 32)), b.noise(2, 2, 8, dtype=np.uint8), b.noise(2, 2)), np.int32([0, 1] * 16)
    kinds = np.float32(zeros), zeros[:, :1] | zeros[:, 1:] << 4
    floats, packed = (b.node(MS + "MatMulNBits", *inputs, x, groups, K=32, N=2, bits=4, block_size=16) for x in kinds)
    assert_close(b.load(packed).run(b.feed)[packed], run_onnxruntime(b.model(floats), b.feed)[floats], 1e-5)


def test_a_projection_that_is_left_out():
    b = OnnxBuilder()
    inputs = b.input((2, 32)), np.zeros((0, 1, 16), np.uint8), np.zeros((0, 1), np.float32), None, None, b.noise(10)
    b.check(b.node(MS + "MatMulNBits", *inputs, K=32, N=10, bits=4, block_size=32))


@both
@pytest.mark.parametrize(("kind", "rows", "depth"), [(0, 1, 128), (1, 7, 96), (1, 2, 21)])
def test_the_codes_of_bitsandbytes(kind, rows, depth, config):
    b, size = OnnxBuilder(), 37 * depth
    weights = b.noise(-(-size // 2), dtype=np.uint8), b.noise(-(-size // 64))
    settings = {"K": depth, "N": 37, "block_size": 64, "quant_type": kind}
    y = b.node(MS + "MatMulBnb4", b.input((rows, depth)), *weights, **settings)
    assert ("BlockFullyConnected" in operations(b.check(y, config=config))) == (depth != 21)

    # ONNX Runtime's backward product is wrong, so its forward one gives the matrix.
    matrix = b.node(MS + "MatMulBnb4", np.eye(depth, dtype=np.float32), *weights, **settings)
    backward = b.node(MS + "MatMulBnb4", y, *weights, transB=0, **settings)
    expected = run_onnxruntime(b.model(y, matrix), b.feed)
    assert_close(b.load(backward, config=config).run(b.feed)[backward], expected[y] @ expected[matrix].T, 1e-5)
