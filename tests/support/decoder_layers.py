"""Single layers of today's decoders, as ONNX Runtime's own operators, for tests and as the fuzzer's seeds."""

import numpy as np

from support.decoders import MS

OPTIONAL = "cos", "sin", "positions", "bias", "sinks", "key_scale", "value_scale", "query_gain", "key_gain", "counts"
WINDOW = {"local_window_size": 5, "sliding_window_cache": 1}
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.7, "activation_beta": 1.0}
SWIGLU |= {"swiglu_limit": 1.5, "normalize_routing_weights": 1}


def grouped(b, count, past, lengths, total=None, new=None, cache=(np.float32, 16), outputs=3, **settings):
    """Four heads in two groups. Among the `settings` are the optional inputs."""
    batch, new = len(lengths), count if new is None else new
    parts = [b.input((batch, rows, heads * 16)) for rows, heads in ((count, 4), (new, 2), (new, 2))]
    pasts = [b.input(b.noise(batch, 2, past, cache[1], dtype=cache[0]), name) for name in ("keys", "values")]
    settings |= {"cos": b.noise(200, 8), "sin": b.noise(200, 8), "do_rotary": 1, "num_heads": 4, "kv_num_heads": 2}
    optional = [settings.pop(name, None) for name in OPTIONAL]
    lengths = b.input(np.int32(lengths) - 1, "last"), np.int32(total or max(lengths))
    return b.node(MS + "GroupQueryAttention", *parts, *pasts, *lengths, *optional, outputs=outputs, **settings)


def routed(b, tokens, width, experts=5):
    """The first expert is popular, and the last is never chosen."""
    scores = b.noise(tokens, experts) + np.float32([1, *[0] * (experts - 2), -9])
    return b.input((1, tokens, width), "x", [1, "tokens", width]), b.input(scores, "scores", ["tokens", experts])


def mixture(b, tokens, width=24, inner=70, rounded=np.asarray, **settings):
    channels = inner * (2 if "swiglu_fusion" in settings else 1)
    weights = rounded(b.noise(5, channels, width) / 4), b.noise(5, channels), rounded(b.noise(5, width, inner)), None
    return b.node(MS + "MoE", *routed(b, tokens, width), *weights, **{"k": 2} | settings)


def quantised(b, tokens, bits, block, has_zeros=False, width=64, inner=96, shares=None, **settings):
    inputs, zeros = list(routed(b, tokens, width)), []
    for channels, depth in ((2 * inner, width), (width, inner)):
        blocks = (depth // block,) if block else ()
        scales = (b.noise(5, channels, *blocks) + 2) / np.float32(2 ** (bits + 2))
        inputs += [b.noise(5, channels, depth * bits // 8, dtype=np.uint8), scales, b.noise(5, channels)]
        *outer, count = scales.shape
        zeros.append(b.noise(*outer, -(-count * bits // 8), dtype=np.uint8) if has_zeros else None)
    settings = SWIGLU | {"k": 2, "expert_weight_bits": bits} | ({"block_size": block} if block else {}) | settings
    return b.node(MS + "QMoE", *inputs, None, None, None, *zeros, None, shares, **settings)


def written_out_mixture(b, used=range(4), activations=("Sigmoid",) * 4, factors=(0.5,) * 4, bits=0, reduces=False):
    """Four experts, node for node as Optimum exports Qwen3-MoE. It needs opset 18."""

    def dense(x):
        if not bits:
            return b.MatMul(x, b.noise(32, 32) / 4)
        weights = b.noise(32, 2, 8, dtype=np.uint8), b.noise(32, 2) / 20, b.noise(32, 1, dtype=np.uint8)
        return b.node(MS + "MatMulNBits", x, *weights, K=32, N=32, bits=bits, block_size=16)

    x = b.input((9, 32), "x", ["tokens", 32])
    shares, choices = b.TopK(b.Softmax(b.MatMul(x, b.noise(32, 4))), [2], outputs=2)
    mask, total = b.Transpose(b.OneHot(choices, 4, [0, 1], axis=-1), perm=[2, 1, 0]), b.ConstantOfShape(b.Shape(x))
    for expert in used:
        pairs = b.Transpose(b.NonZero(b.Cast(b.Gather(mask, expert), to=9)), perm=[1, 0])
        slot, token = (b.Squeeze(column, [1]) for column in b.Split(pairs, [1, 1], axis=1, outputs=2))
        rows = b.Reshape(b.Gather(b.Unsqueeze(x, [0]), token, axis=1), b.Concat([-1], [32], axis=0))
        gate = b.Mul(dense(rows), factors[expert])
        result = dense(b.Mul(b.Mul(gate, b.node(activations[expert], gate)), dense(rows)))
        spaced = b.Unsqueeze(shares, [2])
        index = b.Add(slot, b.Mul(token, b.Gather(b.Shape(spaced), [1])))
        share = b.Reshape(b.Gather(b.Flatten(spaced, axis=2), index), [-1, 1])
        weighted = b.Cast(b.Mul(result, b.Reshape(share, b.Concat(b.Shape(index), [1], axis=0))), to=1)
        updates = b.Expand(weighted, b.Shape(b.Slice(total, [0, 0], [1, 2**63 - 1], [0, 1])))
        places = b.Expand(b.Unsqueeze(token, [1]), b.Shape(updates))
        if reduces:
            total = b.ScatterElements(total, places, updates, reduction="add")
        else:
            total = b.Add(total, b.ScatterElements(b.ConstantOfShape(b.Shape(total)), places, updates))
    return total


def _eight_bit_cache(b):
    settings = {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": 8}
    return grouped(b, 2, 4, [6], cache=(np.int8, 16), key_scale=b.noise(32), value_scale=b.noise(32), **settings)


def _linear_layer(b):
    x, state = b.node(MS + "CausalConvWithState", b.input((1, 8, 3)), b.noise(8, 1, 3), outputs=2, activation="silu")
    x, gate = b.Transpose(x, perm=[0, 2, 1]), b.input((1, 3, 2))
    gates = b.node(MS + "LinearAttentionGate", gate, b.noise(2), b.noise(2), gate, outputs=2)
    settings = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "gated_delta"}
    y, memory = b.node(MS + "LinearAttention", x, x, x, b.input((1, 2, 4, 4)), *gates, outputs=2, **settings)
    return b.node(MS + "GatedRMSNorm", y, b.noise(4), x), state, memory


def _delta_net(b):
    inputs = b.input((3, 24)), None, None, None, b.input((3, 2)), b.input((3, 2)), b.input((1, 2, 4, 4))
    return b.node(MS + "GatedDeltaNet", *inputs, *b.noise(2, 2), outputs=2, gate_activation="softplus", qk_l2_norm=1)


def _fixed_cache(b):
    x, past, beams = b.input((2, 1, 8)), b.input((2, 2, 6, 4)), b.input(np.ones((1, 2, 6), np.int32))
    inputs = x, x, x, b.noise(24), np.int32([4, 2]), None, past, past, b.input(np.int32([3])), beams
    return b.node(MS + "MultiHeadAttention", *inputs, outputs=3, num_heads=2)


def _quantised_attention(b):
    x, scale, zero = b.DynamicQuantizeLinear(b.input((1, 3, 8)), outputs=3)
    inputs = x, b.noise(8, 24, dtype=np.int8), b.noise(24), scale, b.noise(24), np.int32([3, 1]), zero
    return [b.node(MS + "QAttention", *inputs, num_heads=2)]


def _rotary(b):
    inputs = b.input((1, 2, 16)), b.input(np.ones((3, 1, 2), np.int64)), *b.noise(2, 5, 4)
    return [b.node(MS + "MRotaryEmbedding", *inputs, num_heads=2, mrope_section=[2, 1, 1], mrope_layout=1)]


def _four_bits(b):
    x, levels, sizes = b.input((2, 32)), b.noise(3, 2, 8, dtype=np.uint8), {"K": 32, "N": 3, "block_size": 16}
    ordered = b.node(MS + "MatMulNBits", x, levels, b.noise(6), None, np.int32([1, 0] * 16), bits=4, **sizes)
    return ordered, b.node(MS + "MatMulBnb4", x, levels.ravel(), b.noise(6), quant_type=1, **sizes)


# Each adds a layer to a builder, and gives its outputs.
USES = (
    lambda b: grouped(b, 1, 6, [9, 3], sinks=b.noise(4), bias=b.noise(1, 1, 1, 9), **WINDOW),
    lambda b: grouped(b, 3, 6, [9], counts=b.input(np.int32([2])), **WINDOW),
    lambda b: grouped(b, 2, 6, [5], new=0, query_gain=b.noise(16), key_gain=b.noise(16), outputs=4, qk_output=2),
    lambda b: [mixture(b, 3, 8, 6, **SWIGLU)],
    lambda b: [quantised(b, 2, 4, 16, True, 32, 32)],
    _eight_bit_cache,
    _linear_layer,
    _delta_net,
    _fixed_cache,
    _quantised_attention,
    _rotary,
    _four_bits,
    lambda b: [written_out_mixture(b, bits=4)],
)
