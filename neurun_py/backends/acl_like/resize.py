"""Resize in every mode: along the rows that a band of output needs, and then down the columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.backends.acl_like.blocks import worker_pitch
from neurun_py.backends.acl_like.fusion import epilogue_of, image_epilogue_nodes
from neurun_py.backends.acl_like.geometry import row_lanes
from neurun_py.backends.acl_like.repeating import repeating_kernel, repeats_of
from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import formula, is_open, larger, smaller
from neurun_py.ir.symbolic.terms import quotient, select, truncated
from neurun_py.kernels import budgets
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.rule import Context, Rule, memory_seconds
from neurun_py.semantics.resampling import has_two_taps, least_tap_index, scale_of, tap_count, tap_index, tap_weight
from neurun_py.simd import (
    Fixed,
    Kernel,
    Pointer,
    Vector,
    any_lane,
    ceil_div,
    computed_table,
    fma,
    gather,
    load,
    parameters,
    prefetch,
    round_up,
    routine,
    scratch,
    share,
    static,
    store,
    store_partial,
    unrolled,
    where,
)
from neurun_py.simd.lookup import gather_close
from neurun_py.simd.ownership import claim


@parameters
class Resizing(Kernel):
    lanes: int = static()
    together: int = static()  # the taps of a group: 1 for nearest, which has no weights, and otherwise 2
    one_group: bool = static()
    # Whether one load holds the pixels that a tap of a vector needs. Open sizes check that for each vector.
    is_close: bool = static()
    checks_closeness: bool = static()
    kept: int  # the lanes that are stored: fewer than all where an open row is shorter than a vector
    x: Pointer
    y: Pointer
    epilogue: Epilogue
    lines: Pointer  # scratch
    lines_size: int
    planes: int
    channels: int
    input_plane: int
    input_width: int
    height: int
    width: int
    band: int
    bands: int
    # A line is an input row at the output's width. Where taps pass over rows, each tap has a line of its own instead.
    line_for_each_tap: int
    row_taps: int
    row_indices: Pointer  # [height, taps]
    row_weights: Pointer
    column_taps: int
    column_starts: Pointer  # [vectors, taps]: no index of a vector's tap is less
    column_indices: Pointer  # [vectors, taps, lanes]
    column_weights: Pointer

    def run(self, worker: int, workers: int) -> None:
        lines = self.lines + worker * self.lines_size
        first, stop = share(self.bands * self.planes, worker, workers)
        first_line = last_line = 0
        for number in range(first, stop):
            band, plane = number // self.planes, number % self.planes
            top, bottom = band * self.band, min((band + 1) * self.band, self.height)
            if number == first or plane == 0:
                first_line = last_line = _line(self, top * self.row_taps)
                for tap in range(top * self.row_taps, bottom * self.row_taps):
                    first_line, last_line = min(first_line, _line(self, tap)), max(last_line, _line(self, tap))
            origin = lines - first_line * self.width
            _resize_rows(self, self.x + plane * self.input_plane, origin, first_line, last_line + 1)
            _resize_columns(self, origin, plane, top, bottom)


@unrolled
def _line(kernel: Resizing, tap: Any) -> Any:
    return where(kernel.line_for_each_tap != 0, tap, kernel.row_indices[tap])


def _weighted(kernel: Resizing, total: Vector | None, terms: Sequence[tuple[Vector, Any]]) -> Vector:
    if kernel.together == 1:
        return terms[0][0]
    for pixels, weight in terms:
        total = pixels * weight if total is None else fma(pixels, weight, total)
    return total


@unrolled
def _column_group(kernel: Resizing, first_tap: Any) -> list[tuple[Any, ...]]:
    lanes, taps = kernel.lanes, [first_tap + number for number in range(kernel.together)]
    weights = kernel.column_weights
    return [(kernel.column_starts[tap], _picks(kernel, tap), load(weights + tap * lanes, lanes)) for tap in taps]


@unrolled
def _picks(kernel: Resizing, tap: Any) -> Vector:
    return load(kernel.column_indices + tap * kernel.lanes, kernel.lanes) - kernel.column_starts[tap]


@routine
def _is_close(kernel: Resizing, first_tap: int, taps: int) -> bool:
    far = 0
    for tap in range(first_tap, first_tap + taps):
        far += any_lane(_picks(kernel, tap) >= kernel.lanes)
    return far == 0


@unrolled
def _from_near(kernel: Resizing, total: Vector | None, row: Pointer, group: Sequence[tuple[Any, ...]]) -> Vector:
    return _weighted(kernel, total, [(gather_close(row + start, picks), weights) for start, picks, weights in group])


@unrolled
def _from_afar(kernel: Resizing, total: Vector | None, row: Pointer, group: Sequence[tuple[Any, ...]]) -> Vector:
    return _weighted(kernel, total, [(gather(row + start, picks), weights) for start, picks, weights in group])


@unrolled
def _row_group(kernel: Resizing, lines: Pointer, first_tap: Any) -> list[tuple[Any, ...]]:
    taps = [first_tap + number for number in range(kernel.together)]
    return [(lines + _line(kernel, tap) * kernel.width, kernel.row_weights[tap]) for tap in taps]


@unrolled
def _down_column(kernel: Resizing, total: Vector | None, column: Any, group: Sequence[tuple[Any, ...]]) -> Vector:
    return _weighted(kernel, total, [(load(line + column, kernel.lanes), weight) for line, weight in group])


@unrolled
def _finish(kernel: Resizing, total: Vector, image: Any, channel: Any, pixel: Any) -> None:
    size = kernel.height * kernel.width
    value = kernel.epilogue.planar(total, image, channel, pixel, size)
    target = kernel.y + ((image * kernel.channels + channel) * size + pixel)
    claim(target + size)
    store_partial(target, value, kernel.kept)


@routine
def _resize_rows(kernel: Resizing, plane: Pointer, lines: Pointer, first: int, stop: int) -> None:
    """Where a row is shorter than a vector, the rest of the vector lands on what is written next."""
    taps = kernel.together if kernel.one_group else kernel.column_taps
    for vector in range(ceil_div(kernel.width, kernel.lanes)):
        column = min(vector * kernel.lanes, kernel.width - kernel.kept)
        leading = _column_group(kernel, vector * taps)
        close = kernel.is_close or (kernel.checks_closeness and _is_close(kernel, vector * taps, taps))
        for line in range(first, stop):
            row = plane + (kernel.row_indices[line] if kernel.line_for_each_tap else line) * kernel.input_width
            prefetch(row + (kernel.input_plane + leading[0][0]))
            total = _from_near(kernel, None, row, leading) if close else _from_afar(kernel, None, row, leading)
            for tap in range(kernel.together, taps, kernel.together):
                group = _column_group(kernel, vector * taps + tap)
                total = _from_near(kernel, total, row, group) if close else _from_afar(kernel, total, row, group)
            store(lines + (line * kernel.width + column), total)


@routine
def _resize_columns(kernel: Resizing, lines: Pointer, plane: int, first: int, stop: int) -> None:
    taps = kernel.together if kernel.one_group else kernel.row_taps
    image, channel = plane // kernel.channels, plane % kernel.channels
    for row in range(first, stop):
        leading = _row_group(kernel, lines, row * taps)
        for next_column in range(0, kernel.width, kernel.lanes):
            column = min(next_column, kernel.width - kernel.kept)
            total = _down_column(kernel, None, column, leading)
            for tap in range(kernel.together, taps, kernel.together):
                total = _down_column(kernel, total, column, _row_group(kernel, lines, row * taps + tap))
            _finish(kernel, total, image, channel, row * kernel.width + column)


def _along_row(vector: Any, tap: Any, lane: Any, of_tap: Any, op: ops.Resize, input_width: int, lanes: int) -> Any:
    """The last vector moves back to end with the row. One that is longer than the row repeats its last pixel."""
    width = op.size[1]
    return of_tap(smaller(smaller(vector * lanes, larger(0, width - lanes)) + lane, width - 1), tap, op, 1, input_width)


@formula
def _bands(height: int, width: int, input_height: int, taps: int, scale: float, parts: int) -> tuple[int, int, int]:
    """The rows of a band, whether each tap has a line of its own, and the most lines that a band uses."""
    line_for_each_tap = height * taps < input_height
    bands = ceil_div(4 * width * smaller(height * taps, input_height), budgets.PLANAR_RESIZE_BAND)
    band = ceil_div(height, round_up(bands, parts))
    # No coordinates move further from one output to the next, and no float32 position is off by more than `error`.
    step = larger(quotient(1, scale), input_height / larger(height - 1, 1))
    error = (height * step + 2 * input_height) / (1 << 20)
    spanned = truncated(smaller(band * step + error + taps + 1, input_height))
    return band, line_for_each_tap, select(line_for_each_tap, band * taps, spanned)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    op: Any = nodes[0].op
    batch, channels, input_height, input_width = nodes[0].inputs[0].shape
    (height, width), planes = op.size, batch * channels
    parts = context.parts(_cost(nodes[0], context.options), planes * height)
    if is_open(nodes[0].output.shape) and (repeats := repeats_of(nodes[0])):
        return CompiledStep([repeating_kernel(nodes, repeats, parts, context)], method="repeated pixels")
    lanes = row_lanes(width)
    kept = smaller(lanes, width)
    taps = tap_count(op, 0, input_height), tap_count(op, 1, input_width)
    column_starts, column_indices, column_weights = (
        computed_table(_along_row, (ceil_div(width, lanes), taps[1], count), dtype, of_tap, op, input_width, lanes)
        for of_tap, count, dtype in (
            (least_tap_index, 1, np.int64),
            (tap_index, lanes, np.int32),
            (tap_weight, lanes, np.float32),
        )
    )
    is_fixed = not is_open(column_indices)
    band, line_for_each_tap, lines = _bands(height, width, input_height, taps[0], scale_of(op, 0, input_height), parts)
    lines_size = worker_pitch(lines * width + lanes - kept, parts)
    epilogue, result = epilogue_of(nodes, context)
    kernel = Resizing(
        lanes=lanes,
        together=1 if op.mode == "nearest" else 2,
        one_group=has_two_taps(op) or (not is_open(taps) and max(taps) <= 2),
        is_close=is_fixed and bool((column_indices - column_starts).max() < lanes),
        checks_closeness=not is_fixed,
        kept=Fixed(kept),
        x=context.weights.address(nodes[0].inputs[0]),
        y=buffer(result),
        epilogue=epilogue,
        lines=scratch(parts * lines_size, np.float32),
        lines_size=lines_size,
        planes=planes,
        channels=channels,
        input_plane=input_height * input_width,
        input_width=input_width,
        height=height,
        width=width,
        band=band,
        bands=ceil_div(height, band),
        line_for_each_tap=line_for_each_tap,
        row_taps=taps[0],
        row_indices=computed_table(tap_index, (height, taps[0]), np.int64, op, 0, input_height),
        row_weights=computed_table(tap_weight, (height, taps[0]), np.float32, op, 0, input_height),
        column_taps=taps[1],
        column_starts=column_starts,
        column_indices=column_indices,
        column_weights=column_weights,
        parts=parts,
    )
    return CompiledStep([kernel])


def _cost(node: Node, options: Options) -> float:
    op: Any = node.op
    return memory_seconds(node) * {"nearest": 1, "linear": 1.3, "cubic": 3}[op.mode]


RULE = Rule(operations=(ops.Resize,), build=_build, cost=_cost, extend=image_epilogue_nodes, priority=1)
