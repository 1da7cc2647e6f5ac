"""An image in either layout as planes of rows: NHWC has a plane for each image, and NCHW one for each channel."""

from typing import NamedTuple

from neurun_py.ir import Layout, Shape, ops


class Planes(NamedTuple):
    number: int
    height: int
    width: int
    inner: int  # the elements of a pixel


def planes_of(op: ops.Spatial, shape: Shape) -> Planes:
    batch, height, width, channels = op.nhwc(shape)
    if op.layout is Layout.NHWC:
        return Planes(batch, height, width, channels)
    return Planes(batch * channels, height, width, 1)
