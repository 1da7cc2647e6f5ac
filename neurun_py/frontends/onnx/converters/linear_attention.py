"""The layers that decoders have in place of attention: a causal convolution, linear attention, and their gates."""

import math
from collections.abc import Sequence

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import equal

# Whether the state decays, and whether a value is first corrected by what the state holds for its key.
_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}
# Whether a gate bounds the decay.
_GATES = {"none": None, "softplus": False, "qwen": False, "sigmoid": True, "kda": True}
_SWAP = 0, 2, 1


@converts("CausalConvWithState", "com.microsoft.CausalConvWithState")
def causal_convolution(
    node: Builder, x: Operand, weights: Operand, bias: Operand | None = None, past: Operand | None = None
) -> list[Operand]:
    """It works with channels last, which is how a decoder's products give and take them."""
    is_last, dilation = bool(node.get("channels_last")), node.get("dilation", 1)
    require(len(weights.shape) == 3 and weights.shape[1] == 1, "its weights are not [channels, 1, taps]")
    require(len(x.shape) == 3 or (is_last and len(x.shape) > 3), "its input is not 3-D")
    (channels, _, taps), trailing = weights.shape, x.shape[2:]
    require(dilation > 0 and taps > 0, "its dilation or its count of taps is not positive")

    def rows(y: Operand) -> Operand:
        return node.reshape(y, (*y.shape[:2], math.prod(y.shape[2:]))) if is_last else node.transpose(y, _SWAP)

    def as_given(y: Operand) -> Operand:
        return node.reshape(y, (*y.shape[:2], *trailing)) if is_last else node.transpose(y, _SWAP)

    (batch, count, _), reach = (x := rows(x)).shape, (taps - 1) * dilation
    past = rows(past) if past else node.full((batch, reach, channels), 0, x.dtype)
    require(equal(past.shape[1], reach), f"its state does not hold {reach} positions")
    joined = node.emit(ops.Concat(axis=1), past, x)
    if count != 0:
        image = node.reshape(joined, (batch, reach + count, 1, joined.shape[2]))
        kernel = node.reshape(node.transpose(weights, (2, 1, 0)), (1, taps, 1, channels))
        op, bias = ops.DepthwiseConv2D(dilation=(dilation, 1)), bias or node.full((channels,), 0, x.dtype)
        y = node.emit(op, image, kernel, bias)
        is_swish = node.choose("activation", {"none": False, "silu": True, "swish": True}, "none")
        x = node.reshape(node.emit(ops.Swish(), y) if is_swish else y, x.shape)
    return [as_given(x), as_given(node.slice(joined, {1: Span(count, reach)}))]


def _heads(node: Builder, x: Operand, heads: int) -> Operand:
    require(len(x.shape) == 3 and heads > 0 and x.shape[2] % heads == 0, f"{x.type} does not hold {heads} heads")
    return node.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def _recur(
    node: Builder,
    tokens: Sequence[Operand],
    state: Operand | None,
    decay: Operand | None,
    rate: Operand | None,
    keeps_states: bool = False,
) -> Sequence[Operand]:
    """`tokens` are the queries, keys and values, of [batch, tokens, heads, depth]. The decay is a logarithm."""
    (queries, _, values), (decays, corrects) = tokens, node.choose("update_rule", _RULES, "gated_delta")
    (batch, count, heads, width), depth = values.shape, queries.shape[3]
    require((decay or not decays) and (rate or not corrects), "it lacks a gate that its update_rule needs")
    nothing = node.full((0,), 0, values.dtype)
    decay = node.emit(ops.Exp(), _heads(node, decay, heads)) if decay and decays else nothing
    rate = node.expand(rate, (batch, count, heads)) if rate and corrects else nothing
    op = ops.LinearAttention(scale=node.get("scale") or 1 / math.sqrt(depth), keeps_states=keeps_states)
    state = state or node.full((batch, heads, depth, width), 0, values.dtype)
    y, last, *states = node.emit_all(op, (*tokens, state, decay, rate))
    if count == 0:
        return [node.full(y.shape, 0, y.dtype), state, *[node.full(x.shape, 0, x.dtype) for x in states]]
    return [y, last, *states]


@converts("LinearAttention", "com.microsoft.LinearAttention")
def linear_attention(
    node: Builder,
    queries: Operand,
    keys: Operand,
    values: Operand,
    state: Operand | None = None,
    decay: Operand | None = None,
    rate: Operand | None = None,
) -> list[Operand]:
    queries = _heads(node, queries, node["q_num_heads"])
    keys = _heads(node, keys, keys.shape[-1] // queries.shape[3])  # they may have fewer heads than the values
    values = _heads(node, values, node.get("v_num_heads") or node["kv_num_heads"])
    y, *states = _recur(node, (queries, keys, values), state, decay, rate, node.wants(2))
    return [node.reshape(y, (*y.shape[:2], y.shape[2] * y.shape[3])), *states]


@converts("com.microsoft.GatedDeltaNet")
def gated_delta_net(
    node: Builder,
    queries: Operand,
    keys: Operand | None = None,
    values: Operand | None = None,
    offsets: Operand | None = None,
    decay: Operand | None = None,
    rate: Operand | None = None,
    state: Operand | None = None,
    log_speed: Operand | None = None,
    decay_bias: Operand | None = None,
) -> list[Operand]:
    """Linear attention with its gates, and a transposed state. The batch and the tokens may share an axis."""
    if offsets:
        raise Unsupported("packed sequences of unequal lengths are not supported")
    require(bool(keys) == bool(values) and (state or len(queries.shape) == 4), "it lacks keys, values or a state")
    outer = queries.shape[: -2 if keys else -1]
    batch = state.shape[0] if state else outer[0]
    count = math.prod(outer) // batch

    def flat(x: Operand) -> Operand:
        return node.reshape(x, (batch, count, math.prod(x.shape[len(outer) :])))

    if keys and values:
        tokens = [_heads(node, flat(x), x.shape[-2]) for x in (queries, keys, values)]
    else:
        require(state and len(state.shape) == 4, "its inputs are packed, but it lacks a 4-D state")
        assert state
        _, heads, width, depth = state.shape
        size = (queries.shape[-1] - heads * width) // 2
        parts = node.emit_all(ops.Split(axis=2, sizes=(size, size, heads * width)), [flat(queries)])
        tokens = [_heads(node, x, own) for x, own in zip(parts, (size // depth, size // depth, heads), strict=True)]
    if node.get("qk_l2_norm"):
        epsilon = 1e-6 if _GATES.get(node.get("gate_activation")) else 1e-12
        for number, x in enumerate(tokens[:2]):
            squares = node.emit(ops.ReduceSum(axes=(3,), keep_dims=True), node.emit(ops.Square(), x))
            tokens[number] = node.emit(ops.Mul(), x, node.emit(ops.Rsqrt(), node.emit(ops.Add(), squares, epsilon)))
    if rate and node.choose("beta_activation", {"none": False, "sigmoid": True}, "none"):
        rate = node.emit(ops.Sigmoid(), rate)
    if decay:
        decay = _gate(node, _heads(node, flat(decay), tokens[2].shape[2]), log_speed, decay_bias)
        decay = node.reshape(decay, (batch, count, math.prod(decay.shape[2:])))
    y, state = _recur(node, tokens, state and node.transpose(state, (0, 1, 3, 2)), decay, rate and flat(rate))
    return [node.reshape(y, (*outer, *y.shape[2:])), node.transpose(state, (0, 1, 3, 2))]


def _gate(node: Builder, x: Operand, log_speed: Operand | None, bias: Operand | None) -> Operand:
    if (is_bounded := node.choose("gate_activation", _GATES, "none")) is None:
        return x
    require(log_speed and bias, "its gate lacks a_log or dt_bias")
    assert log_speed and bias
    speed, heads = node.emit(ops.Exp(), node.along(log_speed, 0, 2)), x.shape[2]
    x = node.emit(ops.Add(), x, node.reshape(bias, (heads, bias.type.size // heads)))
    if is_bounded:
        gate = node.emit(ops.Sigmoid(), node.emit(ops.Mul(), x, speed))
        return node.emit(ops.Mul(), gate, node.get("gate_lower_bound", -5.0))
    return node.emit(ops.Mul(), node.emit(ops.Softplus(), x), node.emit(ops.Neg(), speed))


@converts("com.microsoft.LinearAttentionGate")
def linear_attention_gate(
    node: Builder, a: Operand, bias: Operand, scale: Operand, b: Operand | None = None
) -> list[Operand]:
    decay = node.emit(ops.Mul(), node.emit(ops.Softplus(), node.emit(ops.Add(), a, bias)), scale)
    return [decay, *([node.emit(ops.Sigmoid(), b)] if b else [])]


@converts("com.microsoft.GatedRMSNorm")
def gated_rms_norm(node: Builder, x: Operand, scale: Operand, gate: Operand) -> Operand:
    require(len(scale.shape) == 1 and x.shape[-1] % scale.shape[0] == 0, "its scale does not fit its input")
    rows = node.reshape(x, (x.type.size // scale.shape[0], *scale.shape))
    op = ops.RMSNorm(axes=(1,), epsilon=node.get("epsilon", 1e-5))
    normal = node.reshape(node.emit(op, rows, scale, node.full(scale.shape, 0, x.dtype)), x.shape)
    activation = node.choose(
        "activation", {"silu": ops.Swish(), "swish": ops.Swish(), "sigmoid": ops.Sigmoid()}, "silu"
    )
    return node.emit(ops.Mul(), normal, node.emit(activation, gate))


@converts("com.microsoft.GatedAdd")
def gated_add(node: Builder, x: Operand, y: Operand, gate: Operand, weights: Operand | None = None) -> Operand:
    if weights:
        raise Unsupported("a gate_weight, which is defined for bfloat16 alone, is not supported")
    return node.emit(ops.Add(), x, node.emit(ops.Mul(), y, gate))
