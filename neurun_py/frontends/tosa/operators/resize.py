"""RESIZE: one of our Resizes where that samples the same places, or else gathers."""

from collections.abc import Sequence
from typing import get_args

import numpy as np

from neurun_py.frontends.tosa.importer import Importer, converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import INT32
from neurun_py.tosa.graph import Tensor
from neurun_py.tosa.sampling import Sampling


def _equivalent(x: Operand, size: ops.Pair, samplings: Sequence[Sampling], nearest: bool) -> ops.Resize | None:
    for coordinates in get_args(ops.Coordinates):
        for rounding in get_args(ops.NearestRounding) if nearest else ["floor"]:
            mode = "nearest" if nearest else "linear"
            op = ops.Resize(size=size, mode=mode, coordinates=coordinates, nearest_rounding=rounding)  # type: ignore[arg-type]
            if all(sampling.agrees_with(op, axis, x.shape[1 + axis]) for axis, sampling in enumerate(samplings)):
                return op
    return None


def _interpolated(importer: Importer, x: Operand, axis: int, size: int, sampling: Sampling) -> Operand:
    """Integers stay multiplied by the sampling's unit."""
    before, after, parts = sampling.neighbours(x.shape[axis], size)
    unit = sampling.unit if x.dtype.kind == "f" else 1
    terms = [
        importer.add(
            ops.Mul(),
            importer.add(ops.Gather(axis=axis), x, importer.constant(pixels)),
            importer.constant(np.reshape(weights / unit, (size, *[1] * (3 - axis))).astype(x.dtype)),
        )
        for pixels, weights in ((before, sampling.unit - parts), (after, parts))
    ]
    return importer.add(ops.Add(), *terms)


@converts("RESIZE")
def resize(importer: Importer, tensor: Tensor) -> Operand:
    (x,) = importer.values(tensor, 1)
    mode = tensor.attributes["mode"]
    require(x.type.rank == 4 and mode in ("NEAREST", "BILINEAR"), "it needs a 4-D input and a known mode")
    scales = importer.extents(tensor.inputs[1], "scale", 4)
    offsets = importer.extents(tensor.inputs[2], "offset", 2)
    borders = importer.extents(tensor.inputs[3], "border", 2)
    samplings = [Sampling(scales[2 * axis], scales[2 * axis + 1], offsets[axis]) for axis in (0, 1)]
    sizes = []
    for sampling, border, extent in zip(samplings, borders, x.shape[1:3], strict=True):
        steps, rest = divmod((extent - 1) * sampling.unit - sampling.offset + border, max(sampling.step, 1))
        require(steps >= 0 and not rest and sampling.is_valid(extent, steps + 1), "its scale does not fit its input")
        sizes.append(steps + 1)
    nearest = mode == "NEAREST"
    if (nearest or x.dtype.kind == "f") and (op := _equivalent(x, (sizes[0], sizes[1]), samplings, nearest)):
        return importer.add(op, x)
    x = x if nearest or x.dtype.kind == "f" else importer.cast(x, INT32)
    for axis, size, sampling in zip((1, 2), sizes, samplings, strict=True):
        if nearest:
            x = importer.add(ops.Gather(axis=axis), x, importer.constant(sampling.nearest(x.shape[axis], size)))
        else:
            x = _interpolated(importer, x, axis, size, sampling)
    return x
