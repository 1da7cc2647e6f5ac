"""The geometry of a sliding window, as the file's options give it."""

import numpy as np

from neurun_py.frontends.tflite.importer import Site
from neurun_py.ir import Operand, Shape, ops
from neurun_py.ir.ops import InvalidOperation, require, require_extents
from neurun_py.ir.symbolic import larger


def require_image(x: Operand) -> None:
    if x.type.rank != 4:
        raise InvalidOperation(f"it needs a 4-D input, but has {x.type}")


def stride_of(site: Site) -> ops.Pair:
    return site.option("strideH"), site.option("strideW")


def is_same_padded(site: Site) -> bool:
    require(site.option("padding") in (0, 1), "its padding is neither SAME nor VALID")
    return bool(site.option("padding") == 0)


def same_padding(extent: int, window: int, stride: int, dilation: int) -> tuple[int, int]:
    """SAME gives `ceil(extent / stride)` places, and puts an odd row or column at the end."""
    total = larger(0, (window - 1) * dilation - (extent - 1) % stride)
    return total // 2, total - total // 2


def padding(same: bool, image: Shape, window: Shape, stride: ops.Pair, dilation: ops.Pair = (1, 1)) -> ops.Padding:
    require_extents("stride", stride, 1)
    if not same:
        return ops.NO_PADDING
    rows, columns = map(same_padding, image, window, stride, dilation)
    return *rows, *columns


def without_places(
    site: Site, x: Operand, channels: int, window: Shape, stride: ops.Pair, dilation: ops.Pair = (1, 1)
) -> Operand | None:
    """The empty result, if a window that has no padding exceeds the image."""
    require_extents("window, stride and dilation", (*window, *stride, *dilation), 1)
    rooms = [x.shape[1 + axis] - (window[axis] - 1) * dilation[axis] - 1 for axis in (0, 1)]
    if is_same_padded(site) or all(room >= 0 for room in rooms):
        return None
    sizes = [0 if room < 0 else 1 + room // step for room, step in zip(rooms, stride, strict=True)]
    one = site.constant(np.zeros((1, 1, 1, 1), site.output_tensor().dtype))
    return site.result(ops.Expand(shape=(x.shape[0], *sizes, channels)), one)
