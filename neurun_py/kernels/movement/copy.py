"""The kernel that copies one strided box of bytes to another."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from neurun_py.ir import Operand, Shape
from neurun_py.ir.symbolic import OpenTable, is_open, least, typical
from neurun_py.kernels import budgets
from neurun_py.kernels.nest import LoopAxis, Nest, dense_strides, merged_axes, nest_of, offsets_at
from neurun_py.kernels.rule import BYTES_PER_SECOND, CYCLE, Context
from neurun_py.simd import (
    LANES,
    Buffer,
    Kernel,
    Pointer,
    Subkernel,
    aligned,
    call,
    ceil_div,
    load,
    parameters,
    routine,
    share,
    static,
    store,
    store_partial,
    unrolled,
)

WIDEST = 4 * LANES
SECONDS_PER_ROW = 1.65 * CYCLE
MOST_TOGETHER = 8
_BYTE = np.dtype(np.uint8)


class Region(NamedTuple):
    """Part of a tensor. The start and the strides count elements."""

    data: Pointer
    start: int
    strides: Sequence[int]


def box_of(operand: Operand, context: Context) -> Region:
    return Region(context.weights.address(operand), 0, dense_strides(operand.shape))


def retyped(pointer: Pointer, dtype: np.dtype) -> Pointer:
    """The same address as a pointer to another type, so that one kernel serves several."""
    if isinstance(pointer, Buffer):
        return dataclasses.replace(pointer, dtype=dtype)
    if isinstance(pointer, OpenTable):
        return pointer.view(dtype)
    # A plain view would not keep the array itself alive, and the store of weights would then forget it.
    return np.frombuffer(pointer.data, dtype)


def as_bytes(pointer: Pointer) -> Pointer:
    return retyped(pointer, _BYTE)


def width_for(nbytes: int) -> int:
    """The widest move that fits in a run of bytes. A run of open length takes the widest, and may fall short of it."""
    return WIDEST if is_open(nbytes) else min(WIDEST, 1 << (nbytes.bit_length() - 1))


@routine
def copy_run(x: Pointer, y: Pointer, nbytes: int, width: int, advance: int, may_be_short: bool) -> None:
    """Copy bytes in moves of `width`, which is static. With an `advance` of 0, the first `width` of them repeat."""
    if may_be_short and nbytes < width:
        store_partial(y, load(x, width), nbytes)
        return
    last, done = nbytes - width, 0
    while done < last:
        store(y + done, load(x + done * advance, width))
        done += width
    store(y + last, load(x + last * advance, width))


@parameters
class Copy(Subkernel):
    x: Pointer
    y: Pointer
    x_start: int
    y_start: int
    planes: Nest
    rows: int
    x_stride: int
    y_stride: int
    nbytes: int  # of a row
    advance: int
    width: int = static()
    may_be_short: bool = static()  # a row may be shorter than a move

    def run(self, piece: int, pieces: int) -> None:
        line, stop = share(self.planes.count * self.rows, piece, pieces)
        begin, end = 0, self.nbytes
        if self.planes.count * self.rows == 1:
            first, last = share(max(self.nbytes // self.width, 1), piece, pieces)
            line, stop, begin = 0, min(last - first, 1), first * self.width
            end = last * self.width if piece < pieces - 1 else end
        for plane in range(line // self.rows, ceil_div(stop, self.rows)):
            x_offset, y_offset = offsets_at(self.planes, plane)
            row = line - plane * self.rows
            x = self.x + (self.x_start + x_offset + row * self.x_stride + begin * self.advance)
            y = self.y + (self.y_start + y_offset + row * self.y_stride + begin)
            count = min(self.rows - row, stop - line)
            for _ in range(count):
                copy_run(x, y, end - begin, self.width, self.advance, self.may_be_short)
                x, y = x + self.x_stride, y + self.y_stride
            line += count


@unrolled
def _copy_piece(copies: Sequence[Copy], piece: Any, pieces: Any) -> None:
    for copy in copies:
        call(copy, piece, pieces)


@parameters
class Copies(Kernel):
    """They take turns, a piece each, so that the bytes which they have in common are still in the cache."""

    copies: tuple[Copy, ...]
    pieces: int = 1  # for each worker

    def run(self, worker: int, workers: int) -> None:
        for piece in range(worker * self.pieces, (worker + 1) * self.pieces):
            _copy_piece(self.copies, piece, workers * self.pieces)


def interleaved(kernels: Sequence[Copies], context: Context) -> list[Copies]:
    """Fewer kernels that do the same, where none reads what another writes."""
    copies, merged = [copy for kernel in kernels for copy in kernel.copies], []
    for first in range(0, len(copies), MOST_TOGETHER):
        some = tuple(copies[first : first + MOST_TOGETHER])
        parts = context.parts(sum(map(copy_seconds, some)))
        nbytes = sum(copy.planes.count * copy.rows * copy.nbytes for copy in some)
        merged.append(Copies(copies=some, pieces=ceil_div(nbytes, parts * budgets.COPY_PIECE), parts=parts))
    return merged


def copy_seconds(copy: Copy) -> float:
    return copy.planes.count * copy.rows * (SECONDS_PER_ROW + 2 * copy.nbytes / BYTES_PER_SECOND)


def copy_kernel(source: Region, target: Region, shape: Shape, context: Context) -> Copies:
    """The kernel that copies a region of `shape`, which must not be empty."""
    return _kernel(source, target, merged_axes(shape, [source.strides, target.strides]), 1, context)


def fill_kernel(value: np.ndarray, target: Region, shape: Shape, context: Context) -> Copies:
    pattern = Region(aligned(np.full(WIDEST, value)), 0, (0,) * len(shape))
    return _kernel(pattern, target, merged_axes(shape, [pattern.strides, target.strides]), 0, context)


def _kernel(source: Region, target: Region, axes: list[LoopAxis], advance: int, context: Context) -> Copies:
    size = target.data.dtype.itemsize
    nbytes = size * (axes.pop().extent if axes and axes[-1].strides == (advance, 1) else 1)
    axes = [LoopAxis(extent, (x * size, y * size)) for extent, (x, y) in axes]
    # Finding a plane is slow, so a short axis gives its place as the rows to a longer one.
    extents = typical([axis.extent for axis in axes])
    if len(axes) > 1 and extents[-1] * typical(nbytes) < 4 * WIDEST and extents[-1] < min(8, extents[-2]):
        axes[-2:] = axes[-1], axes[-2]
    rows = axes.pop() if axes else LoopAxis(1, (0, 0))
    copy = Copy(
        x=as_bytes(source.data),
        y=as_bytes(target.data),
        x_start=source.start * size,
        y_start=target.start * size,
        planes=nest_of(axes, 2),
        rows=rows.extent,
        x_stride=rows.strides[0],
        y_stride=rows.strides[1],
        nbytes=nbytes,
        advance=advance,
        width=width_for(nbytes),
        may_be_short=least(nbytes) < width_for(nbytes),
    )
    return Copies(copies=(copy,), parts=context.parts(copy_seconds(copy)))
