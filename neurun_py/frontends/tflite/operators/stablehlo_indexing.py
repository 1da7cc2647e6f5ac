"""StableHLO's gather and scatter, which read or write a window of the operand at each of a batch of starts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from neurun_py.frontends.emitter import Emitter
from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.stablehlo import combination_in
from neurun_py.frontends.tflite.operators.table import as_output, as_stored, converts
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, Permutation, Shape, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.layout import inverse, permute
from neurun_py.ir.ops import require, require_axes
from neurun_py.ir.symbolic import equal
from neurun_py.ir.tensor import INT64


class _Windows(NamedTuple):
    """A tensor of windows: the result of a gather, or the updates of a scatter."""

    batch: Shape
    starts: Mapping[int, Operand]  # by the operand's axis, each of the batch's shape
    places: Mapping[int, int]  # of the operand's axes in this tensor, but for those that it lacks

    @property
    def rank(self) -> int:
        return len(self.batch) + len(self.places)

    def order(self, axes: Sequence[int]) -> Permutation:
        """This tensor's axes: those of the batch, and then those that these axes of the operand have."""
        batch_places = [place for place in range(self.rank) if place not in self.places.values()]
        return (*batch_places, *[self.places[axis] for axis in axes if axis in self.places])


def _windows(site: Site, *options: str) -> _Windows:
    """The options name the windows' axes, the operand's axes that the windows lack, and the axis of each index."""
    places, lacking, indexed = (site.option(name, ()) for name in options)
    x, indices, along, node = site.input(), site.input(1), site.option("indexVectorDim"), site.emitter
    require(indices.dtype.kind == "i" and 0 <= along <= indices.type.rank, "its indices do not fit its options")
    indices = node.reshape(indices, (*indices.shape, 1)) if along == indices.type.rank else indices
    require_axes(lacking, x.type)
    require_axes(indexed, x.type)
    kept = [axis for axis in range(x.type.rank) if axis not in lacking]
    batch = (*indices.shape[:along], *indices.shape[along + 1 :])
    fits = len(set(places)) == len(places) == len(kept) and all(0 <= place < len(batch) + len(kept) for place in places)
    require(fits and equal(indices.shape[along], len(indexed)), "its axes do not fit its inputs")
    starts = {axis: node.pick(node.cast(indices, INT64), along, column) for column, axis in enumerate(indexed)}
    return _Windows(batch, starts, dict(zip(kept, places, strict=True)))


def _indices(node: Emitter, batch: Shape, starts: Mapping[int, Operand], sizes: Shape) -> Operand:
    """For GatherNd and ScatterNd: [batch, the window along the axes of `starts`, one index for each of those]."""
    shape, columns = (*batch, *[sizes[axis] for axis in starts]), []
    for place, start in enumerate(starts.values(), len(batch)):
        start = node.reshape(start, (*batch, *[1] * len(starts)))
        columns.append(node.expand(node.emit(ops.Add(), start, node.positions(shape, place)), shape))
    return node.stack(columns, len(shape))


def _first(starts: Mapping[int, Operand], rank: int) -> Permutation:
    return (*starts, *[axis for axis in range(rank) if axis not in starts])


@converts("STABLEHLO_GATHER")
def gather(site: Site) -> Operand:
    """A start that would put its window outside is moved in."""
    x, node, sizes = as_stored(site), site.emitter, site.option("sliceSizes", ())
    windows = _windows(site, "offsetDims", "collapsedSliceDims", "startIndexMap")
    require(len(sizes) == x.type.rank, "it does not have a size for each axis")
    for axis, size in enumerate(sizes):
        require(0 <= size <= x.shape[axis] and (axis in windows.places or size == 1), f"its size {size} does not fit")
    starts = {
        axis: node.emit(ops.Minimum(), node.emit(ops.Maximum(), start, 0), x.shape[axis] - sizes[axis])
        for axis, start in sorted(windows.starts.items())
        if x.shape[axis] != sizes[axis]
    }
    axes = _first(starts, x.type.rank)
    x = node.transpose(node.slice(x, {axis: Span(0, sizes[axis]) for axis in axes[len(starts) :]}), axes)
    if starts:
        gathered = node.emit(ops.GatherNd(), x, _indices(node, windows.batch, starts, sizes))
    else:
        gathered = node.expand(x, (*windows.batch, *x.shape))
    gathered = node.reshape(gathered, (*windows.batch, *[sizes[axis] for axis in axes if axis in windows.places]))
    return as_output(site, node.transpose(gathered, inverse(windows.order(axes))))


@converts("STABLEHLO_SCATTER")
def scatter(site: Site) -> Operand:
    """Each value that would land outside is dropped."""
    if len(site.operator.inputs) != 3:
        raise Unsupported("STABLEHLO_SCATTER of several tensors")
    x, updates, node = as_stored(site), as_stored(site, 2), site.emitter
    windows = _windows(site, "updateWindowDims", "insertedWindowDims", "scatterDimsToOperandDims")
    require(updates.type.rank == windows.rank, "its updates do not fit its options")
    sizes = tuple(updates.shape[windows.places[axis]] if axis in windows.places else 1 for axis in range(x.type.rank))
    starts = {
        axis: windows.starts.get(axis) or node.full(windows.batch, 0, INT64)
        for axis, extent in enumerate(x.shape)
        if axis in windows.starts or extent != sizes[axis]
    }
    require(starts, "its indices address no axis")
    axes, combination = _first(starts, x.type.rank), combination_in(site, "updateComputationSubgraphIndex")
    updates = node.reshape(node.transpose(updates, windows.order(axes)), (*windows.batch, *permute(sizes, axes)))
    op = ops.ScatterNd(reduction=combination.scattered if combination else "none", from_end=False, skips_outside=True)
    result = node.emit(op, node.transpose(x, axes), _indices(node, windows.batch, starts, sizes), updates)
    return as_output(site, node.transpose(result, inverse(axes)))
