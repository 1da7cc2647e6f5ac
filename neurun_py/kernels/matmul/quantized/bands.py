"""Run an interleaved product band by band: stage some input rows, multiply them, and apply the epilogue."""

from typing import NamedTuple

import numpy as np

from neurun_py.ir.symbolic import formula, is_open
from neurun_py.ir.symbolic.terms import select
from neurun_py.kernels.matmul.quantized.product import QuantizedProduct
from neurun_py.kernels.quantized.bytewise import Bytewise
from neurun_py.kernels.rule import Context
from neurun_py.simd import Kernel, Pointer, Subkernel, call, parameters, scratch, share


@parameters
class BandedProduct(Kernel):
    stage: Subkernel  # takes a thread's room, an image, and a band's first row and count of rows
    tiles: Subkernel  # takes the room, the band's output, its image and pixels, and the first and last panel
    panels: int
    epilogue: Subkernel  # called only where `has_epilogue`
    has_epilogue: int
    y: Pointer
    image_pitch: int  # in bytes
    row_pitch: int
    batch: int
    height: int
    width: int
    band: int  # the rows of a band
    room: Pointer
    room_size: int  # for each thread
    splits_panels: int  # whether workers share out the panels, or else the rows

    def run(self, worker: int, workers: int, thread: int) -> None:
        row, stop, first_panel, last_panel = 0, self.batch * self.height, 0, self.panels
        if self.splits_panels:
            first_panel, last_panel = share(self.panels, worker, workers)
        else:
            row, stop = share(stop, worker, workers)
        room = self.room + thread * self.room_size
        while row < stop:
            image, first = row // self.height, row % self.height
            count = min(min(self.band, stop - row), self.height - first)
            place = image * self.image_pitch + first * self.row_pitch
            call(self.stage, room, image, first, count)
            call(self.tiles, room, self.y + place, image, count * self.width, first_panel, last_panel)
            if self.has_epilogue:
                call(self.epilogue, self.y, self.y, place, place + count * self.row_pitch)
            row += count


class Cut(NamedTuple):
    parts: int
    seconds: float  # on one thread
    splits_panels: int  # 1 or 0
    panels: int
    band: int  # rows
    width: int  # the pixels of a row, as the tiles count them
    room_size: int  # bytes for each thread


@formula
def _efficient_parts(splits_panels: int, panels: int, rows: int, band: int) -> int:
    """Each part stages its rows for itself, and may end in a short band."""
    return select(splits_panels, panels // 4, rows // (3 * band))


def banded_kernels(
    product: QuantizedProduct, stage: Subkernel, tiles: Subkernel, cut: Cut, context: Context
) -> list[Kernel]:
    y, epilogue = product.result_bytes(context), product.epilogue
    row_step = product.steps[0] if product.steps else product.size[1]
    pieces = _efficient_parts(cut.splits_panels, cut.panels, product.batch * product.size[0], cut.band)
    kernel = BandedProduct(
        stage=stage,
        tiles=tiles,
        panels=cut.panels,
        epilogue=epilogue or tiles,
        has_epilogue=1 - cut.splits_panels if epilogue else 0,
        y=y,
        image_pitch=product.y.type.nbytes // product.batch,
        row_pitch=row_step * product.channels * product.y.dtype.itemsize,
        batch=product.batch,
        height=product.size[0],
        width=cut.width,
        band=cut.band,
        room=scratch(cut.parts * cut.room_size, np.uint8),
        room_size=cut.room_size,
        splits_panels=cut.splits_panels,
        parts=context.finer(cut.parts, cut.seconds, pieces),
    )
    if epilogue and (is_open(cut.splits_panels) or cut.splits_panels):
        return [kernel, Bytewise(function=epilogue, x=y, y=y, size=product.y.type.nbytes * cut.splits_panels)]
    return [kernel]
