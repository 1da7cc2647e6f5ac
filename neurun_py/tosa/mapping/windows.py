"""TOSA's rule for sliding windows: the last one ends exactly where the padded image does."""

from collections.abc import Sequence

from neurun_py.ir import ops
from neurun_py.tosa import operators as tosa
from neurun_py.tosa import schema
from neurun_py.tosa.graph import Tensor


def require_level(*extents: int) -> None:
    limit = schema.MAX_WINDOW
    tosa.require(max(extents) <= limit, f"TOSA takes windows, strides and paddings up to {limit}")


def fitted(
    x: Tensor, window: Sequence[int], stride: ops.Pair, dilation: ops.Pair, padding: Sequence[int]
) -> tuple[Tensor, tuple[int, ...], ops.Pair]:
    """The image and its padding, less what no window reaches, and the number of windows."""
    require_level(window[0] * dilation[0], window[1] * dilation[1], *stride, *padding)
    sides, kept, places = list(padding), list(x.shape), []
    for axis in (0, 1):
        span = (window[axis] - 1) * dilation[axis] + 1
        steps, unused = divmod(x.shape[1 + axis] + sides[2 * axis] + sides[2 * axis + 1] - span, stride[axis])
        after = sides[2 * axis + 1] - unused
        sides[2 * axis + 1] = max(after, 0)
        kept[1 + axis] += min(after, 0)
        places.append(steps + 1)
    tosa.require(min(kept) > 0, "its windows hold nothing but padding")
    return tosa.cut(x, (0, 0, 0, 0), tuple(kept)), tuple(sides), (places[0], places[1])


def padded(x: Tensor, padding: Sequence[int], value: float) -> Tensor:
    top, bottom, left, right = padding
    return tosa.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], value)
