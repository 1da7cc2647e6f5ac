"""Operators that change a shape, report one, or make a tensor from one."""

import math

import numpy as np

from neurun_py.executable import limits
from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.table import converts, resolve_axis
from neurun_py.ir import Operand, Shape, ops
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import formula, is_open
from neurun_py.ir.symbolic.terms import ceil, float32, quotient, select, to_float, truncated

_LONGEST_RANGE = 1 << 26
_LARGEST_EXACT = 1 << 23  # whole float32s this far from 0 add up exactly


@converts("RESHAPE")
def reshape(site: Site) -> Operand:
    x = site.input()
    if site.has_input(1) and site.input(1).type.rank == 1 and site.input(1).dtype.kind == "i":
        shape = site.sizes(1)
    else:
        shape = site.option("newShape", ())
        shape = () if shape == (0,) else shape  # how early converters wrote a scalar
    require(len(shape) <= limits.RANK, f"its rank is above the limit of {limits.RANK}")
    if shape.count(-1) == 1:
        # In an empty tensor, the dimensions that are not zero settle the open one.
        rest = math.prod(extent for extent in shape if extent not in (0, -1))
        size = math.prod(extent for extent in x.shape if extent or 0 not in shape)
        if rest > 0 and size % rest == 0:
            shape = tuple(size // rest if extent == -1 else extent for extent in shape)
    return site.result(ops.Reshape(shape=shape), x)


@converts("SQUEEZE")
def squeeze(site: Site) -> Operand:
    x = site.input()
    axes = {resolve_axis(axis, x.type.rank) for axis in site.option("squeezeDims", ())}
    require(all(x.shape[axis] == 1 for axis in axes), "it squeezes a dimension that is not 1")
    shape = tuple(n for axis, n in enumerate(x.shape) if (axis not in axes if axes else n != 1))
    return site.result(ops.Reshape(shape=shape), x)


@converts("EXPAND_DIMS")
def expand_dims(site: Site) -> Operand:
    x = site.input()
    axis = resolve_axis(site.integers(1, 1)[0], x.type.rank + 1)
    return site.result(ops.Reshape(shape=(*x.shape[:axis], 1, *x.shape[axis:])), x)


@converts("TRANSPOSE")
def transpose(site: Site) -> Operand:
    rank = site.input().type.rank
    permutation = tuple(resolve_axis(axis, rank) for axis in site.integers(1, rank))
    return site.result(ops.Transpose(permutation=permutation), site.input())


@converts("TILE")
def tile(site: Site) -> Operand:
    return site.result(ops.Tile(repeats=site.sizes(1)), site.input())


def _expanded(site: Site, x: Operand, shape: Shape) -> Operand:
    require(len(shape) <= limits.RANK, f"its rank is above the limit of {limits.RANK}")
    return site.result(ops.Expand(shape=shape), site.reshape(x, (1,) * (len(shape) - x.type.rank) + x.shape))


@converts("BROADCAST_TO")
def broadcast_to(site: Site) -> Operand:
    return _expanded(site, site.input(), site.sizes(1))


@converts("FILL")
def fill(site: Site) -> Operand:
    return _expanded(site, site.reshape(site.input(1), ()), site.sizes(0))


@converts("ZEROS_LIKE")
def zeros_like(site: Site) -> Operand:
    return _expanded(site, site.constant(0, site.input().dtype), site.input().shape)


def _shape_constant(site: Site, value: Shape | int) -> Operand:
    dtype = site.output_tensor().dtype
    require(dtype.kind == "i" and dtype.itemsize >= 4, "its output is neither int32 nor int64")
    return site.constant(value if is_open(value) else np.array(value, np.int64).astype(dtype), dtype)


@converts("SHAPE")
def shape_of(site: Site) -> Operand:
    return _shape_constant(site, site.input().shape)


@converts("RANK")
def rank_of(site: Site) -> Operand:
    return _shape_constant(site, site.input().type.rank)


@converts("BROADCAST_ARGS")
def broadcast_args(site: Site) -> Operand:
    return _shape_constant(site, ops.broadcast(site.sizes(0), site.sizes(1)))


@converts("RANGE")
def arithmetic_range(site: Site) -> Operand:
    bounds = [site.input(position) for position in range(3)]
    dtype = bounds[0].dtype
    require(all(x.type.size == 1 and x.dtype == dtype for x in bounds), "its inputs are not scalars of one type")
    require(dtype.kind in "fi" and dtype.itemsize >= 4, f"it does not take {dtype}")
    start, limit = (site.importer.known.of(operand).item() for operand in bounds[:2])
    step, is_real = site.known(bounds[2]).item(), dtype.kind == "f"
    if is_real:
        start, count = float(start), _length(float(start), limit, step, dtype.itemsize == 4)
    else:
        count = -((start - limit) // step) if step and (limit - start) * step >= 0 else -1
    require(0 <= count <= _LONGEST_RANGE, "its step never reaches its limit, or takes too long to")
    if not is_real or (start % 1 == step % 1 == 0 and count <= (_LARGEST_EXACT - abs(start)) / abs(step)):
        return site.add(ops.Range(start=start, step=step, count=count, dtype=dtype))
    # TFLite adds the step again and again, and floats show that.
    increments = np.full(int(count), step, dtype)
    increments[:1] = start
    return site.constant(np.cumsum(increments, dtype=dtype))


@formula
def _length(start: float, limit: float, step: float, in_float32: bool) -> int:
    """Of a range of floats, or -1 if it has no end or is too long."""
    rounded = float32 if in_float32 else to_float
    steps = rounded(quotient(rounded(limit - start), step))
    return truncated(select((steps >= 0) & (steps <= _LONGEST_RANGE), ceil(steps), -1))
