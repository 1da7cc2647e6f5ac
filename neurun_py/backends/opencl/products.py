"""Convolutions and matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.backends.opencl import quantization
from neurun_py.backends.opencl.epilogue import epilogue
from neurun_py.backends.opencl.images import too_far, window
from neurun_py.backends.opencl.movement import transposed
from neurun_py.backends.opencl.programs import IMAGES, PRODUCT
from neurun_py.backends.opencl.rules import builds, is_float, wrong_type
from neurun_py.backends.opencl.steps import Buffer, Builder
from neurun_py.backends.opencl.tiles import Tiles
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.arithmetic import ceil_div
from neurun_py.ir.graph import is_bytes
from neurun_py.semantics.digits import needs_finite_weights

BAND = 8  # as in product.cl
# What a panel costs beside its own vectors, in vectors: it loads the inputs once more.
PANEL_OVERHEAD = 0.6
IDLE_FILL = 1 / 8  # where the tiles fill no more of the device, a group shares the depth of each
LEAST_SHARE = 8  # steps along the depth, for each work-item of such a group


def _objection(node: Node) -> str | None:
    x, weights = node.inputs[:2]
    is_batched = isinstance(node.op, ops.BatchMatMul)
    if not is_batched and not all(operand.constant for operand in node.inputs[1:]):
        return "it takes only constant weights"
    if is_float(x):
        return needs_finite_weights(node) if is_float(weights) or not is_batched else wrong_type(node)
    keeps_totals = not getattr(node.op, "rescale", None) and getattr(node.op, "clamp", ops.NO_CLAMP) == ops.NO_CLAMP
    if not (is_bytes(x) and is_bytes(weights) and (is_bytes(node.output) or keeps_totals)):
        return wrong_type(node)
    scaled = (weights, node.output) if is_batched else (node.output,)
    if any(operand.quantization and operand.quantization.axis is not None for operand in scaled):
        return "it takes one scale for that tensor"
    return quantization.odd_rescale(node)


def _weights(b: Builder, node: Node, recipe: tuple[Any, ...], arrange: Any) -> Buffer:
    """A hybrid model's weights become floats at load."""
    x, weights = node.inputs[:2]
    scales = weights.quantization if is_float(x) else None

    def pack(array: np.ndarray) -> np.ndarray:
        if scales:
            along = [-1 if axis == scales.axis else 1 for axis in range(array.ndim)]
            centred = (array.astype(np.int64) - np.reshape(scales.zero_points, along)).astype(np.float32)
            array = centred * np.array(scales.scales, np.float32).reshape(along)
        return np.asarray(arrange(array))

    return b.packed((*recipe, scales), pack, weights)


def _bias(b: Builder, node: Node) -> Buffer:
    """Totals wrap in 32 bits, so a wider bias may too."""
    bias = node.inputs[2]
    return b.read(bias) if bias.dtype.itemsize == 4 else b.packed("int32", lambda x: x.astype(np.int32), bias)


def _vectors(tiles: Tiles, channels: int) -> int:
    """Of a panel: the count that wastes least."""
    needed = ceil_div(channels, tiles.width)
    return min(range(tiles.vectors, 0, -1), key=lambda count: ceil_div(needed, count) * (count + PANEL_OVERHEAD))


def packed_bytes(node: Node, tiles: Tiles) -> int:
    """Of a node's weights on the device: each group's channels fill whole panels, and a hybrid model's are floats."""
    if not isinstance(node.op, ops.Convolution | ops.FullyConnected):
        return 0
    (x, weights, _), channels = node.inputs, node.output.shape[-1]
    groups = getattr(node.op, "groups", 1)
    if isinstance(node.op, ops.DepthwiseConv2D):
        groups = 1 if channels == x.shape[-1] else x.shape[-1]
    panel = _vectors(tiles, channels // groups) * tiles.width
    return groups * ceil_div(channels // groups, panel) * panel * (weights.type.size // channels) * x.dtype.itemsize


def _launch(
    b: Builder, node: Node, tail: Sequence[Node], fields: dict[str, Any], buffers: Sequence[Buffer], parts: np.ndarray
) -> None:
    """`buffers` are the input, the weights and the bias. Each row of `parts` is a `Part`."""
    x, (x_buffer, weights, bias) = node.inputs[0], buffers
    vectors = _vectors(b.tiles, fields["channels"])
    panels = ceil_div(b.vectors(fields["channels"]), vectors)
    rows = 1 if fields["rows"] == 1 else b.tiles.rows
    is_windowed, group, row_tiles = "window" in fields, b.tiles.work_group, ceil_div(fields["rows"], rows)
    is_idle = row_tiles * panels * len(parts) <= IDLE_FILL * b.tiles.busy_groups * group
    shares_depth = group > 1 and is_idle and not is_windowed and fields["depth"] >= LEAST_SHARE * group
    band = BAND if rows > 1 else 1
    items = row_tiles * panels * group if shares_depth else ceil_div(row_tiles, band) * band * panels
    end = epilogue(b, node, tail, bias)
    fields |= {"panels": panels, "epilogue": end.fields, "x": quantization.encoding(x)}
    fields["w"] = {"flip": quantization.flip_of(node.inputs[1])} if is_bytes(x) else {}
    padding = None
    if is_windowed:
        longest = fields["depth"] * (fields["window"]["columns"] if fields.get("joins_columns") else 1)
        padding = b.table(np.full(longest, quantization.stored_zero(x), x.dtype))
    b.launch(
        PRODUCT[is_bytes(x)],
        "product",
        fields,
        [x_buffer, weights, end.y, b.table(parts.astype(np.int32)), padding, *end.buffers],
        items=items,
        parts=len(parts),
        GROUP=group,
        ROWS=rows,
        VECTORS=vectors,
        WINDOWED=is_windowed,
        SHARES_DEPTH=shares_depth,
        PACKED=not isinstance(node.op, ops.BatchMatMul),
    )


def _with_packed_weights(
    b: Builder, node: Node, tail: Sequence[Node], groups: int, geometry: dict[str, Any], phases: ops.Pair = (1, 1)
) -> None:
    """The weights become [group, panel, tap and depth, channel of the panel]."""
    x, y, is_depthwise = node.inputs[0], node.output, isinstance(node.op, ops.DepthwiseConv2D)
    channels, depth = y.shape[-1] // groups, x.shape[-1] // groups
    panel = _vectors(b.tiles, channels) * b.tiles.width
    panels, length = ceil_div(channels, panel), node.inputs[1].type.size // y.shape[-1]

    def arrange(weights: np.ndarray) -> np.ndarray:
        matrices = (weights.reshape(length, -1).T if is_depthwise else weights).reshape(groups, channels, length)
        padded = np.pad(matrices, ((0, 0), (0, panels * panel - channels), (0, 0)))
        return padded.reshape(groups, panels, panel, length).swapaxes(2, 3)

    fields = {"rows": math.prod(y.shape[:-1]), "depth": depth, "channels": channels, **geometry}
    fields |= {"x_stride": x.shape[-1], "y_stride": y.shape[-1], "w_panel": length * panel, "w_step": panel}
    weights = _weights(b, node, ("panels", groups, panel, is_depthwise), arrange)
    group, *phase = np.indices((groups, *phases)).reshape(3, -1)
    parts = np.column_stack([np.outer(group, (depth, panels * length * panel, channels, channels)), *phase])
    _launch(b, node, tail, fields, (b.read(x), weights, _bias(b, node)), parts)


@builds(ops.FullyConnected, unless=_objection, epilogue=True)
def fully_connected(b: Builder, op: ops.FullyConnected, node: Node, tail: Sequence[Node]) -> None:
    _with_packed_weights(b, node, tail, 1, {})


@builds(ops.Conv2D, unless=lambda node: _objection(node) or too_far(node), epilogue=True)
def convolution(b: Builder, op: ops.Conv2D, node: Node, tail: Sequence[Node]) -> None:
    taps = node.inputs[1].shape[1:3]
    is_matrix = taps == op.stride == (1, 1) and op.padding == ops.NO_PADDING
    geometry = {"window": window(node, taps), "joins_columns": op.groups == op.dilation[1] == 1}
    _with_packed_weights(b, node, tail, op.groups, {} if is_matrix else geometry)


@builds(ops.TransposeConv2D, unless=lambda node: _objection(node) or too_far(node), epilogue=True)
def transposed_convolution(b: Builder, op: ops.TransposeConv2D, node: Node, tail: Sequence[Node]) -> None:
    """Each output gathers. Those that lie a stride apart meet the input with the same taps, and form a phase."""
    batch, height, width, _ = node.output.shape
    down, across = op.stride
    grid = {"out_height": ceil_div(height, down), "out_width": ceil_div(width, across), "stride_y": 1, "stride_x": 1}
    geometry = {"spread_y": down, "spread_x": across, "whole_height": height, "whole_width": width}
    geometry["rows"] = batch * grid["out_height"] * grid["out_width"]
    phases = (min(down, height), min(across, width))
    _with_packed_weights(
        b, node, tail, op.groups, {**geometry, "window": window(node, node.inputs[1].shape[1:3]) | grid}, phases
    )


@builds(ops.DepthwiseConv2D, unless=lambda node: _objection(node) or too_far(node), epilogue=True)
def depthwise(b: Builder, op: ops.DepthwiseConv2D, node: Node, tail: Sequence[Node]) -> None:
    x, weights, _ = node.inputs
    batch, height, width, channels = node.output.shape
    geometry = {"window": window(node, weights.shape[1:3])}
    if channels != x.shape[3]:
        _with_packed_weights(b, node, tail, x.shape[3], geometry)
        return
    end, spans = epilogue(b, node, tail, _bias(b, node)), ceil_div(width, b.tiles.rows)
    fields = {"channels": channels, "vectors": b.vectors(channels), "spans": spans, "epilogue": end.fields, **geometry}
    fields |= {"items": batch * height * spans * b.vectors(channels), "x": quantization.encoding(x)}
    fields["w"] = {"flip": quantization.flip_of(weights)} if is_bytes(x) else {}
    buffers = [b.read(x), _weights(b, node, ("taps",), np.asarray), end.y, *end.buffers]
    b.launch(IMAGES[is_bytes(x)], "depthwise", fields, buffers, ROWS=b.tiles.rows)


@builds(ops.BatchMatMul, unless=_objection, epilogue=True)
def batch_matmul(b: Builder, op: ops.BatchMatMul, node: Node, tail: Sequence[Node]) -> None:
    """The right side is read where it lies, as one panel beside another."""
    (lhs, rhs), (*batch, rows, columns) = node.inputs, node.output.shape
    depth = lhs.shape[-2 if op.transpose_lhs else -1]

    def side(x: Operand, is_transposed: bool) -> Buffer:
        shape = (math.prod(x.shape[:-2]), *x.shape[-2:])
        return transposed(b, b.read(x), shape, (0, 2, 1), x.dtype) if is_transposed else b.read(x)

    def starts(x: Operand) -> np.ndarray:
        numbers = np.arange(math.prod(x.shape[:-2])).reshape(x.shape[:-2])
        return np.broadcast_to(numbers, batch).ravel() * math.prod(x.shape[-2:])

    fields = {"rows": rows, "depth": depth, "channels": columns, "x_stride": depth, "y_stride": columns}
    fields |= {"w_panel": _vectors(b.tiles, columns) * b.tiles.width, "w_step": columns}
    parts = np.stack([starts(lhs), starts(rhs), starts(node.output), *np.zeros((3, math.prod(batch)), int)], 1)
    buffers = side(lhs, op.transpose_lhs), side(rhs, op.transpose_rhs), b.table(np.zeros(columns, np.int32))
    _launch(b, node, tail, fields, buffers, parts)
