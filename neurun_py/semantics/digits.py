"""What a plan knows of the values, and so which layers must not have their arithmetic regrouped."""

from collections.abc import Callable, Hashable

import numpy as np

from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.symbolic import is_open

# Weights of this many binary digits, such as those of a difference or a box filter, can give exact sums.
_EXACT_WEIGHT_BITS = 4

_MOST_ANSWERS = 4096
_answers: dict[Hashable, bool] = {}


def may_sum_exactly(layer: Node) -> bool:
    """Whether some channel of a layer with constant float weights may subtract large inputs without rounding."""
    weights, axis = layer.inputs[1], getattr(layer.op, "channel_axis", 0)
    if not weights.type.size:
        return False
    if weights.quantization and weights.quantization.scales == (1.0,):  # a hybrid model's levels
        return True
    return remembered("exact channel", axis, weights, lambda: _has_exact_channel(weights.data, axis))


def has_finite_weights(layer: Node) -> bool:
    """As far as a plan can know. Then a kernel may add or leave out a product with 0."""
    weights = layer.inputs[1]
    if not weights.constant or weights.dtype.kind != "f":
        return True
    return remembered("finite", (), weights, lambda: bool(np.isfinite(weights.data).all()))


def needs_finite_weights(layer: Node) -> str | None:
    """The refusal of a kernel that leaves out padding, or pads the input of a transposed convolution."""
    op = layer.op
    is_padded = isinstance(op, ops.Convolution) and (is_open(op.padding) or any(op.padding))
    has_zeros = is_padded or isinstance(op, ops.TransposeConv2D)
    return "its weights are not finite" if has_zeros and not has_finite_weights(layer) else None


def lower_bound(operand: Operand) -> float:
    """As far as the activation of its producer tells."""
    op = operand.producer.op if operand.producer else None
    if isinstance(op, ops.Clip) and not operand.quantization:
        return op.low
    return getattr(op, "clamp", ops.NO_CLAMP)[0]


def remembered(question: str, about: Hashable, weights: Operand, answer: Callable[[], bool]) -> bool:
    """Large weights are computed on each reading, which the plan for the next shape should be spared."""
    assert weights.constant
    key = question, about, weights.shape, weights.constant.key
    if (known := _answers.get(key)) is None:
        if len(_answers) >= _MOST_ANSWERS:
            _answers.clear()
        known = _answers[key] = answer()
    return known


def has_few_digits(values: np.ndarray, bits: int) -> np.ndarray:
    digits = np.frexp(values)[0] * 2**bits
    return digits == np.rint(digits)


def _has_exact_channel(weights: np.ndarray, axis: int) -> bool:
    channels = np.moveaxis(weights, axis, 0)
    # One weight of each channel rules out nearly all of a trained layer.
    first = channels
    while first.ndim > 1:
        first = first[:, 0]
    candidates = channels[has_few_digits(first, _EXACT_WEIGHT_BITS)]
    others = tuple(range(1, channels.ndim))
    return bool(np.any(has_few_digits(candidates, _EXACT_WEIGHT_BITS).all(others) & candidates.any(others)))
