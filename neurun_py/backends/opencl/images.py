"""Pooling and resizing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.backends.opencl import quantization
from neurun_py.backends.opencl.programs import IMAGES
from neurun_py.backends.opencl.rules import builds, is_float, wrong_type
from neurun_py.backends.opencl.steps import Builder
from neurun_py.ir import Node, ops
from neurun_py.ir.graph import is_bytes
from neurun_py.semantics.pooling import axis_count
from neurun_py.semantics.quantized.resampling import FRACTION_BITS, bilinear_taps
from neurun_py.semantics.resampling import resize_taps

_POOLINGS = {ops.MaxPool2D: "LARGEST", ops.AveragePool2D: "MEAN", ops.L2Pool2D: "ROOT_MEAN_SQUARE"}
_MOST_REACH = 1 << 26


def window(node: Node, taps: Sequence[int]) -> dict[str, int]:
    """The fields of a `Window`."""
    op: Any = node.op
    names = ("height", "width", "out_height", "out_width", "rows", "columns")
    fields = dict(zip(names, (*node.inputs[0].shape[1:3], *node.output.shape[1:3], *taps), strict=True))
    if not isinstance(op, ops.Resize):
        fields |= zip(("stride_y", "stride_x", "dilation_y", "dilation_x"), (*op.stride, *op.dilation), strict=True)
        fields |= {"top": op.padding[0], "left": op.padding[2]}
    return fields


def too_far(node: Node) -> str | None:
    """Kernels hold positions, and a window's sum of bytes, in 32 bits."""
    op: Any = node.op
    taps = op.window if isinstance(op, ops.Pooling) else node.inputs[1].shape[1:3]
    reach = max(taps) * max(op.dilation) + max(*op.stride) * max(*op.nhwc(node.output.shape)[1:3], 16)
    return "its window is too large" if reach > _MOST_REACH or 256 * math.prod(taps) > 16 * _MOST_REACH else None


def _not_an_image(node: Node) -> str | None:
    x = node.inputs[0]
    is_quantized = is_bytes(x) and x.quantization and x.quantization.axis is None
    return None if is_float(x) or is_quantized else wrong_type(node)


def _sizes(b: Builder, node: Node) -> dict[str, int]:
    *pixels, channels = node.output.shape
    return {"items": math.prod(pixels) * b.vectors(channels), "channels": channels, "vectors": b.vectors(channels)}


@builds(*_POOLINGS, unless=lambda node: _not_an_image(node) or too_far(node))
def pool(b: Builder, op: ops.Pooling, node: Node, _: Sequence[Node]) -> None:
    (x,), y = node.inputs, node.output
    fields = {"function": _POOLINGS[type(op)], "window": window(node, op.window), "x": quantization.encoding(x)}
    bounds = quantization.bounds(y, op.clamp) if is_bytes(x) else dict(zip(("low", "high"), op.clamp, strict=True))
    along = [axis_count(np.arange(node.output.shape[1 + axis]), op, axis, x.shape[1 + axis]) for axis in (0, 1)]
    counts = np.concatenate(along).astype(np.int32)
    buffers = [b.read(x), b.write(y), b.table(counts)]
    b.launch(IMAGES[is_bytes(x)], "pool", {**fields, **bounds, **_sizes(b, node)}, buffers, ROWS=b.tiles.rows)


@builds(ops.Resize, unless=_not_an_image)
def resize(b: Builder, op: ops.Resize, node: Node, _: Sequence[Node]) -> None:
    (x,), source, tables = node.inputs, IMAGES[is_bytes(node.output)], []
    for axis, extent in enumerate(x.shape[1:3]):
        if is_bytes(x) and op.mode == "linear":
            indices, weights = bilinear_taps(op, axis, extent, x.dtype)
        else:
            indices, weights = resize_taps(op, axis, extent)
            weights = weights * (1 << FRACTION_BITS if x.dtype == np.int8 else 1)
        tables.append(np.zeros(indices.shape, source.structs["Tap"]))
        tables[-1]["index"], tables[-1]["weight"] = indices, weights
    stored = dict.fromkeys(("flip", "zero"), quantization.flip_of(x)) if is_bytes(x) else {}
    fields = {"window": window(node, [table.shape[1] for table in tables]), "x": stored, **_sizes(b, node)}
    b.launch(source, "resize", fields, [b.read(x), b.write(node.output), *map(b.table, tables)], ROWS=b.tiles.rows)
