"""In inference, `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call fused operators that the exporter lacks.

These stand in for them, under their parameters' names and order.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1  # the type of a mask with a row for each sequence; the others broadcast as they are


def attention(
    query: Tensor, key: Tensor, value: Tensor, embed_dim: int, num_head: int,
    qkv_weight: Tensor, qkv_bias: Tensor, proj_weight: Tensor, proj_bias: Tensor,
    mask: Tensor | None = None, need_weights: bool = True, average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    def heads(x: Tensor, part: int) -> Tensor:
        rows = slice(part * embed_dim, (part + 1) * embed_dim)
        return functional.linear(x, qkv_weight[rows], qkv_bias[rows]).unflatten(-1, (num_head, -1)).transpose(1, 2)

    scores = heads(query, 0) @ heads(key, 1).transpose(2, 3) * (embed_dim // num_head) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ heads(value, 2)).transpose(1, 2).flatten(2), proj_weight, proj_bias)
    return result, (weights.mean(1) if average_attn_weights else weights) if need_weights else None


def encoder_layer(
    src: Tensor, embed_dim: int, num_heads: int,
    qkv_weight: Tensor, qkv_bias: Tensor, proj_weight: Tensor, proj_bias: Tensor,
    use_gelu: bool, norm_first: bool, eps: float,
    norm_weight_1: Tensor, norm_bias_1: Tensor, norm_weight_2: Tensor, norm_bias_2: Tensor,
    ffn_weight_1: Tensor, ffn_bias_1: Tensor, ffn_weight_2: Tensor, ffn_bias_2: Tensor,
    mask: Tensor | None = None, mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return attention(x, x, x, embed_dim, num_heads, *weights, mask, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        wide = functional.linear(x, ffn_weight_1, ffn_bias_1)
        return functional.linear(functional.gelu(wide) if use_gelu else wide.relu(), ffn_weight_2, ffn_bias_2)

    x = src
    for block, *affine in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        if norm_first:
            x = x + block(functional.layer_norm(x, (embed_dim,), *affine, eps))
        else:
            x = functional.layer_norm(x + block(x), (embed_dim,), *affine, eps)
    return x


STAND_INS: dict[Any, Callable[..., Any]] = {
    torch._native_multi_head_attention: attention,
    torch._transformer_encoder_layer_fwd: encoder_layer,
}
