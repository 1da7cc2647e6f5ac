"""The sizes of a window that slides over planes, in the form that the kernels' planners take."""

from typing import Any, NamedTuple

import numpy as np

from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import is_open, settled, typical
from neurun_py.kernels.geometry import lanes_within
from neurun_py.semantics.digits import has_finite_weights
from neurun_py.simd import LANES, ceil_div


class WindowAxis(NamedTuple):
    """Tap `k` of output `i` meets input `i * stride + k * dilation - before`."""

    extent: int  # of the input
    size: int  # of the output
    picks: range = range(1)  # for each tap, its index in the weights as written
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def taps(self) -> int:
        return len(self.picks)

    @property
    def is_identity(self) -> bool:
        return (self.taps, self.stride) == (1, 1) and is_always(self.before, 0) and is_always(self.extent, self.size)

    def trimmed(self) -> "WindowAxis":
        """Without the outer taps that meet only padding, and with a stride or dilation of 1 where it has no effect."""
        if is_open(self):
            return self._replace(dilation=self.dilation if self.taps > 1 else 1)
        first = max(0, ceil_div(self.before - (self.size - 1) * self.stride, self.dilation))
        picks = self.picks[first : max(first, (self.extent - 1 + self.before) // self.dilation + 1)]
        before = self.before - first * self.dilation
        if not picks:
            return WindowAxis(self.extent, self.size, self.picks[:1], before=self.size)
        stride, dilation = self.stride if self.size > 1 else 1, self.dilation if len(picks) > 1 else 1
        return WindowAxis(self.extent, self.size, picks, stride, dilation, before)


class Geometry(NamedTuple):
    batch: int
    depth: int  # input channels
    channels: int  # output channels
    groups: int
    rows: WindowAxis
    columns: WindowAxis

    @property
    def plane(self) -> int:
        return self.rows.size * self.columns.size

    @property
    def has_open_plane(self) -> bool:
        """Also where a model fixes the area alone, as a table of positions does: the `usual` sides give another."""
        return is_open((self.rows.size, self.columns.size))

    @property
    def input_plane(self) -> int:
        return self.rows.extent * self.columns.extent

    @property
    def taps(self) -> int:
        return self.rows.taps * self.columns.taps

    @property
    def terms(self) -> int:
        """The products that one output sums."""
        return self.depth // self.groups * self.taps

    @property
    def is_pointwise(self) -> bool:
        return self.rows.is_identity and self.columns.is_identity

    @property
    def covers_plane(self) -> bool:
        """Whether there is one window, and it is the whole input."""
        axes = self.rows, self.columns
        return not is_open(axes) and all((x.size, x.taps, x.dilation, x.before) == (1, x.extent, 1, 0) for x in axes)

    @property
    def usual(self) -> "Geometry":
        """With typical sizes for the open ones. Tiles and methods are chosen for it."""
        return typical(self)

    def scaled(self, seconds: float) -> float:
        """A cost of the `usual` geometry, in proportion to the pixels that there really are."""
        if (usual := self.usual) is self:
            return seconds
        return seconds / (usual.batch * usual.plane) * (self.batch * self.plane)

    def flattened(self) -> "Geometry":
        """The same work on planes seen as one long row, where that is possible and fills vectors better."""
        rows, width = self.rows, self.columns.size
        narrow = not is_open(width) and (width == 1 or (width < LANES and rows.stride == 1))
        if not (self.is_pointwise or (self.columns.is_identity and narrow)):
            return self
        line = WindowAxis(rows.extent * width, rows.size * width, rows.picks, rows.stride)
        line = line._replace(dilation=rows.dilation * width, before=rows.before * width)
        return self._replace(rows=WindowAxis(1, 1), columns=line)

    def used_taps(self, filters: np.ndarray) -> np.ndarray:
        """Of weights as [channels, height, width, depth], the part that this geometry's taps stand for."""
        for axis, picks in enumerate((self.rows.picks, self.columns.picks), 1):
            if picks != range(filters.shape[axis]):
                filters = filters.take(picks, axis)
        return filters


def geometry_of(node: Node) -> Geometry:
    """The geometry of a convolution or a pooling."""
    op: Any = settled(node.op)
    batch, *image, depth = op.nhwc(settled(node.inputs[0].shape))
    _, *size, channels = op.nhwc(settled(node.output.shape))
    window = op.window if isinstance(op, ops.Pooling) else node.inputs[1].shape[1:3]
    whole = [
        WindowAxis(image[i], size[i], range(window[i]), op.stride[i], op.dilation[i], op.padding[2 * i]) for i in (0, 1)
    ]
    rows, columns = (axis.trimmed() for axis in whole)
    if isinstance(op, ops.Convolution) and (rows.taps, columns.taps) != window and not has_finite_weights(node):
        rows, columns = whole
    return Geometry(batch, depth, channels, getattr(op, "groups", depth), rows, columns)


def is_always(a: int, b: int) -> bool:
    """Whether two numbers are equal for all shapes. Unlike `==`, it leaves no guard where one is 0 or 1."""
    return not is_open(a - b) and a == b


def lanes_over(count: int) -> int:
    """The narrowest vector that holds `count` elements, or the widest there is."""
    return LANES if is_open(count) else min(LANES, 1 << (count - 1).bit_length())


def row_lanes(count: int) -> int:
    """The widest vector that a row fills. An open row may be shorter than its vector."""
    return LANES if is_open(count) else lanes_within(count)
