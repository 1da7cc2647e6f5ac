"""What convolutions and pools share: images in the IR's order, and ONNX's ways to describe a sliding window."""

from collections.abc import Sequence

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.frontends.windows import Axis
from neurun_py.ir import Operand, Shape
from neurun_py.ir.layout import NCHW_TO_NHWC, NHWC_TO_NCHW
from neurun_py.ir.ops import InvalidOperation, require, require_extents
from neurun_py.ir.symbolic import larger


def to_image(node: Builder, x: Operand) -> Operand:
    """NCHW as NHWC. A 1-D signal becomes an image of height 1."""
    require(len(x.shape) >= 3, f"it needs an input of rank 3 or above, but has {x.type}")
    if len(x.shape) > 4:
        raise Unsupported("it takes at most three spatial dimensions, and on integers two")
    return node.transpose(node.reshape(x, (*x.shape[:2], *(1, *x.shape[2:])[-2:])), NCHW_TO_NHWC)


def from_image(node: Builder, image: Operand, rank: int) -> Operand:
    planes = node.transpose(image, NHWC_TO_NCHW)
    return node.reshape(planes, planes.shape[:2] + planes.shape[2 - rank :])


def channels_last(node: Builder, x: Operand) -> Operand:
    return node.transpose(x, (0, *range(2, len(x.shape)), 1))


def channels_first(node: Builder, x: Operand) -> Operand:
    last = len(x.shape) - 1
    return node.transpose(x, (0, last, *range(1, last)))


def axis_values(node: Builder, attribute: str, count: int, default: int) -> Sequence[int]:
    values = node.get(attribute) or (default,) * count
    if len(values) != count:
        raise InvalidOperation(f"it has {len(values)} {attribute}, but needs {count}")
    return values


def declared_axes(node: Builder, window: Shape) -> list[Axis]:
    """The axes as the attributes give them, before `auto_pad`."""
    count = len(window)
    strides, dilations = axis_values(node, "strides", count, 1), axis_values(node, "dilations", count, 1)
    require_extents("window, strides and dilations", (*window, *strides, *dilations), 1)
    explicit = node.get("auto_pad", "NOTSET") in ("NOTSET", "")
    pads = axis_values(node, "pads", 2 * count, 0) if explicit else (0,) * 2 * count
    return [Axis(*values) for values in zip(window, strides, dilations, pads[:count], pads[count:], strict=True)]


def pads_to_same(node: Builder) -> bool:
    return node.choose("auto_pad", {"": 0, "NOTSET": 0, "VALID": 0, "SAME_UPPER": 1, "SAME_LOWER": 1}, "NOTSET")


def shared_out(axis: Axis, padding: int, odd_at_end: bool) -> Axis:
    before = padding // 2 if odd_at_end else padding - padding // 2
    return Axis(axis.size, axis.stride, axis.dilation, before, padding - before)


def sliding_axes(node: Builder, image: Shape, window: Shape) -> list[Axis]:
    require(len(image) == len(window), f"its window {list(window)} does not fit an image of {list(image)}")
    axes = declared_axes(node, window)
    if not pads_to_same(node):
        return axes
    return [
        shared_out(
            axis, larger((n - 1) // axis.stride * axis.stride + axis.span - n, 0), node["auto_pad"] == "SAME_UPPER"
        )
        for axis, n in zip(axes, image, strict=True)
    ]
