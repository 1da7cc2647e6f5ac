"""Linear attention, its gates and the causal convolution, against ONNX Runtime."""

import pytest
from onnx.reference import ReferenceEvaluator

from neurun_py import UnsupportedError
from support.compare import assert_close
from support.decoders import MS
from support.onnx_builder import REFERENCE, OnnxBuilder, compiled

both = pytest.mark.parametrize("config", [compiled(), REFERENCE], ids=["cpu", "reference"])


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    monkeypatch.setenv("NEURUN_GUARD_ARENA", "1")


def tokens(b, count, heads, depth, width):
    return [b.input(b.noise(2, count, n * size) / 2) for n, size in zip(heads, (depth, depth, width), strict=True)]


@both
@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.parametrize(
    ("rule", "heads", "width", "decays", "rates"),
    [
        ("gated_delta", (2, 2, 4), 128, 4, 4),
        ("gated_delta", (6, 2, 2), 70, 2 * 11, 1),
        ("gated", (4, 1, 2), 5, 2, 0),
        ("delta", (2, 4, 4), 16, 0, 4),
        ("linear", (1, 1, 1), 16, 0, 0),
    ],
)
def test_linear_attention(rule, heads, width, decays, rates, count, config):
    b = OnnxBuilder()
    state = None if rule == "linear" else b.input((2, heads[2], 11, width))
    gates = [b.input(sign * abs(b.noise(2, count, n))) if n else None for sign, n in ((-1, decays), (1, rates))]
    settings = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    inputs = *tokens(b, count, heads, 11, width), state, *gates
    b.check(*b.node(MS + "LinearAttention", *inputs, outputs=2, **settings), config=config)


def test_the_standard_operator_with_the_state_after_each_token():
    b = OnnxBuilder(opset=29)
    inputs = *tokens(b, 3, (2, 2, 4), 8, 20), b.input((2, 4, 8, 20)), b.input((2, 3, 4)), b.input((2, 3, 4))
    outputs = b.LinearAttention(*inputs, outputs=3, q_num_heads=2, kv_num_heads=2, v_num_heads=4)
    expected = ReferenceEvaluator(b.model(*outputs)).run(None, b.feed)
    assert_close(list(b.load(*outputs, config=compiled()).run(b.feed).values()), expected, 1e-5)


@pytest.mark.parametrize("outer", [(2, 3), (6,)])
@pytest.mark.parametrize(
    ("is_packed", "gate", "rows"), [(False, "softplus", ()), (True, "kda", (8,)), (False, "none", (8,))]
)
def test_gated_delta_net(outer, is_packed, gate, rows):
    b = OnnxBuilder()
    shapes = [(96,)] if is_packed else [(2, 8), (2, 8), (4, 16)]
    inputs = [*[b.input(b.noise(*outer, *shape) / 1000) for shape in shapes], None, None, None][:4]
    inputs += [b.input(-abs(b.noise(*outer, 4, *rows))), b.input((*outer, 4)), b.input((2, 4, 16, 8))]
    inputs += [] if gate == "none" else [b.noise(4), b.noise(4, *rows)]
    settings = {"gate_activation": gate, "beta_activation": "sigmoid", "qk_l2_norm": 1}
    b.check(*b.node(MS + "GatedDeltaNet", *inputs, outputs=2, **settings))


@both
@pytest.mark.parametrize("count", [1, 2, 20])
@pytest.mark.parametrize(
    ("taps", "settings"), [(4, {"activation": "silu"}), (1, {}), (3, {"dilation": 2, "channels_last": 1})]
)
def test_causal_convolution(taps, settings, count, config):
    b, reach = OnnxBuilder(), (taps - 1) * settings.get("dilation", 1)
    x, state = (b.input((2, n, 4, 5) if "channels_last" in settings else (2, 20, n)) for n in (count, reach))
    inputs = x, b.noise(20, 1, taps), b.noise(20), None if count == 2 else state
    b.check(*b.node(MS + "CausalConvWithState", *inputs, outputs=2, **settings), config=config)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gates(activation):
    b = OnnxBuilder()
    x, y = b.input((2, 3, 12)), b.input(b.noise(2, 3, 12) * 100)
    gates = b.node(MS + "LinearAttentionGate", y, b.noise(12), b.noise(12), x, outputs=2)
    normal = b.node(MS + "GatedRMSNorm", x, b.noise(4), y, activation=activation)
    b.check(*gates, normal, b.node(MS + "GatedAdd", x, y, b.input((2, 3, 1))))


@pytest.mark.parametrize("settings", [{"state_window": 2}, {"ndim": 2}])
def test_what_only_gpus_have_is_refused_at_load(settings):
    b = OnnxBuilder()
    x = b.input((1, 4, 3), declared=[1, 4, "count"])
    with pytest.raises(UnsupportedError, match=f"CausalConvWithState.*{min(settings)} = 2"):
        b.load(*b.node(MS + "CausalConvWithState", x, b.noise(4, 1, 3), outputs=2, **settings))
