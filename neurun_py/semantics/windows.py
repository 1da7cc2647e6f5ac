"""A window that slides over an NHWC image, taken one tap at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

from neurun_py.ir import ops


@dataclass(frozen=True)
class Tap:
    """One element of a window, at all the places where it falls inside the image."""

    row: int
    column: int
    places: tuple[slice, slice, slice]  # of the window, as an index into batch, height and width
    pixels: tuple[slice, slice, slice]  # of the image, which the tap meets at those places


def taps(
    image: tuple[int, ...],
    places: tuple[int, ...],
    window: tuple[int, ...],
    stride: ops.Pair,
    dilation: ops.Pair,
    padding: ops.Padding,
) -> Iterator[Tap]:
    """At place `p`, tap `k` meets pixel `p * stride + k * dilation - padding`. Sizes are (height, width)."""
    rows, columns = (
        list(_along_axis(image[axis], places[axis], window[axis], stride[axis], dilation[axis], padding[2 * axis]))
        for axis in (0, 1)
    )
    batch = slice(None)
    for row, row_places, row_pixels in rows:
        for column, column_places, column_pixels in columns:
            yield Tap(row, column, (batch, row_places, column_places), (batch, row_pixels, column_pixels))


def _along_axis(
    extent: int, places: int, window: int, stride: int, dilation: int, before: int
) -> Iterator[tuple[int, slice, slice]]:
    first_useful = max(0, (before - (places - 1) * stride) // dilation)
    for tap in range(first_useful, min(window, (extent + before) // dilation + 1)):
        offset = tap * dilation - before
        first = max(0, -(offset // stride))
        last = min(places - 1, (extent - 1 - offset) // stride)
        if first <= last:
            yield tap, slice(first, last + 1), slice(first * stride + offset, last * stride + offset + 1, stride)
