"""Operators that read or write at indices."""

import numpy as np

from neurun_py.frontends.indexing import reversed_sequences
from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.blocks import block_rows, block_weights
from neurun_py.frontends.tflite.operators.table import as_output, as_stored, converts, resolve_axis
from neurun_py.ir import Operand, TensorType, ops
from neurun_py.ir.ops import require, require_axes
from neurun_py.ir.symbolic import larger, smaller
from neurun_py.ir.tensor import FLOAT16, FLOAT32, UINT8


def _indices(site: Site, position: int) -> Operand:
    indices = site.input(position)
    narrow = indices.dtype.kind == "i" and indices.dtype.itemsize < 4
    return site.add(ops.Cast(dtype=np.dtype(np.int32)), indices, implied=True) if narrow else indices


@converts("GATHER")
def gather(site: Site) -> Operand:
    x, indices, batch_dims = site.input(), _indices(site, 1), site.option("batchDims")
    batch_dims += indices.type.rank if batch_dims < 0 else 0
    return site.result(
        ops.Gather(axis=resolve_axis(site.option("axis"), x.type.rank), batch_dims=batch_dims, from_end=False),
        x,
        indices,
    )


@converts("GATHER_ND")
def gather_nd(site: Site) -> Operand:
    return site.result(ops.GatherNd(from_end=False), site.input(), _indices(site, 1))


@converts("EMBEDDING_LOOKUP")
def embedding_lookup(site: Site) -> Operand:
    """A quantised table with a float result stays quantised: only the rows that are picked are scaled."""
    if blocks := block_weights(site, (FLOAT32, FLOAT16)):
        return _as_declared(site, block_rows(site, blocks, _indices(site, 0)))
    indices, table = _indices(site, 0), site.input(1)
    quantization = table.quantization
    if not quantization or site.output_tensor().dtype.kind != "f":
        return site.result(ops.Gather(from_end=False), table, indices)
    require(quantization.axis in (None, 0) and not any(quantization.zero_points), "its table is not symmetric by row")
    stored = np.dtype(np.int8) if table.dtype == UINT8 else table.dtype
    plain = site.add(ops.Cast(dtype=stored), table, like=TensorType(table.shape, stored))
    rows = site.add(ops.Cast(dtype=FLOAT32), site.add(ops.Gather(from_end=False), plain, indices))
    scales = site.constant(np.reshape(quantization.scales, (-1, *[1] * (table.type.rank - 1))), FLOAT32)
    scales = scales if quantization.axis is None else site.add(ops.Gather(), scales, indices)
    return _as_declared(site, site.add(ops.Mul(), rows, scales))


def _as_declared(site: Site, rows: Operand) -> Operand:
    return site.result(ops.Cast(dtype=FLOAT16), rows) if site.output_tensor().dtype == FLOAT16 else rows


@converts("SCATTER_ND")
def scatter_nd(site: Site) -> Operand:
    updates, shape = site.input(1), site.sizes(2)
    require(updates.dtype.kind != "b", "it adds up bools")
    zeros = site.add(ops.Expand(shape=shape), site.reshape(site.constant(0, updates.dtype), (1,) * len(shape)))
    plain = site.add(ops.Cast(dtype=updates.dtype), updates, implied=True) if updates.quantization else updates
    result = site.add(ops.ScatterNd(reduction="add", from_end=False), zeros, _indices(site, 0), plain)
    return site.result(ops.Cast(dtype=updates.dtype), result) if updates.quantization else result


@converts("DYNAMIC_UPDATE_SLICE")
def update_slice(site: Site) -> Operand:
    """A start that would put the update outside is moved in. The update is padded, and then chosen by a mask."""
    x, update = site.input(0), site.input(1)
    require(update.type.rank == x.type.rank, "its update differs in rank from its input")
    room = [extent - size for extent, size in zip(x.shape, update.shape, strict=True)]
    starts = [smaller(larger(start, 0), most) for start, most in zip(site.sizes(2, x.type.rank), room, strict=True)]
    pad = ops.Pad(pads=tuple((start, most - start) for start, most in zip(starts, room, strict=True)))
    shape = tuple(n if most else 1 for n, most in zip(update.shape, room, strict=True))
    inside = site.add(ops.Expand(shape=shape), site.constant(np.ones((1,) * len(shape), bool)))
    return site.result(ops.Where(), site.add(pad, inside), site.add(pad, update), x)


@converts("REVERSE_SEQUENCE")
def reverse_sequence(site: Site) -> Operand:
    x, time, batch = as_stored(site), site.option("seqDim"), site.option("batchDim")
    require_axes([time, batch], x.type)
    return as_output(site, reversed_sequences(site.emitter, x, _indices(site, 1), time, batch))
