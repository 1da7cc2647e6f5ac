"""What the attention kernels share: the operands, the keys that each query sees, and the cache."""

from typing import Any

import numpy as np

from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Subkernel,
    Vector,
    any_lane,
    convert,
    elementary,
    iota,
    load,
    maximum,
    parameters,
    routine,
    share,
    splat,
    static,
    store,
    unrolled,
    where,
    zeros,
)
from neurun_py.simd.control import address_in
from neurun_py.simd.widening import widened

LOWEST = np.finfo(np.float32).min
MINUS_INFINITY = np.float32(-np.inf)
# A bias this low leaves a key no weight at all, beside one key with a higher bias.
HIDDEN = np.float32(-1e30)

# For each query, three positions: it sees the keys from FIRST to STOP, and those before PLAIN have a bias of 0.
FIRST, PLAIN, STOP = range(3)
VIEW_WORDS = 3


@parameters
class Cache:
    """The keys or the values: [batch * groups, positions, depth], with room for `capacity` positions in each."""

    data: Pointer
    capacity: Any  # a `Capacity`, which the kernel sees as an int
    depth: int = static()


@parameters
class Source:
    """What a cache is made of. The past may lie where the cache does, and then stays there."""

    past: Pointer
    capacity: Any  # of the past
    new: Pointer


@parameters
class Heads:
    last: Pointer | None  # for each of the batch, the position of the last key that counts
    end: int  # or else one more than that, for all
    sinks: Pointer | None
    bias: Pointer
    bias_strides: tuple[int, int, int, int]
    views: Pointer  # [batch, view_heads, view_count, VIEW_WORDS]
    view_heads: int  # 1, unless the bias differs from head to head
    view_count: int  # 1, unless queries differ in what they see
    batch: int
    heads: int
    groups: int
    count: int  # of the queries in a head
    length: int  # of the keys
    scale: float
    softcap: float | None
    fill: float | None
    nan_as_zero: bool


@parameters
class Update:
    """How the keys and the values of a cache come from a past and from new ones."""

    caches: tuple[Cache, Cache]
    sources: tuple[Source, Source]
    evicted: Pointer | None
    past: int
    new: int


@unrolled
def end_of(heads: Heads, item: Any) -> Any:
    """How many keys count, for one of the batch."""
    return heads.end if heads.last is None else convert(heads.last[item], np.int64) + 1


@unrolled
def evicted_of(update: Update, item: Any) -> Any:
    return 0 * item if update.evicted is None else convert(update.evicted[item], np.int64)


@unrolled
def kept_past(heads: Heads, update: Update, which: int, group: Any) -> Pointer:
    """The first of a group's keys or values that is not evicted."""
    source = update.sources[which]
    first = group * source.capacity + evicted_of(update, group // heads.groups)
    return source.past + first * update.caches[which].depth


@unrolled
def bias_row(heads: Heads, item: Any, head: Any, query: Any) -> Pointer:
    strides = heads.bias_strides
    return heads.bias + (item * strides[0] + head * strides[1] + query * strides[2])


@unrolled
def view_of(heads: Heads, item: Any, head: Any, query: Any) -> Pointer:
    head, query = where(heads.view_heads > 1, head, 0), where(heads.view_count > 1, query, 0)
    return heads.views + ((item * heads.view_heads + head) * heads.view_count + query) * VIEW_WORDS


@unrolled
def biased(heads: Heads, scores: Any, bias: Any) -> Any:
    return scores + bias if heads.fill is None else where(bias == heads.fill, bias, scores + bias)


@unrolled
def before_any_key(heads: Heads, head: Any, lanes: int) -> tuple[Vector, Vector]:
    """The highest score and the total of the weights."""
    if heads.sinks is None:
        return splat(LOWEST, lanes), zeros(lanes)
    sink = splat(heads.sinks[head], lanes)
    peak = maximum(sink, LOWEST)
    return peak, elementary.exp_of_negative(sink - peak)


@unrolled
def scaled(heads: Heads, products: Vector) -> Vector:
    if heads.softcap is None:
        return products * heads.scale
    return elementary.tanh(products * (heads.scale / heads.softcap)) * heads.softcap


@unrolled
def normalised(heads: Heads, weighted: Vector, reciprocal: Any) -> Vector:
    """`reciprocal` is that of the weights' total, which is 0 or NaN where the softmax gives NaN."""
    return where((heads.nan_as_zero != 0) & ~(reciprocal < np.float32(np.inf)), 0.0, weighted * reciprocal)


@unrolled
def head_at(cache: Cache, group: Any) -> Pointer:
    return cache.data + group * cache.capacity * cache.depth


def row_part(row: Pointer, start: int, depth: int) -> Vector:
    """A vector of a row, with zeros beyond its end."""
    vector = widened(load(row + start))
    return vector if start + LANES <= depth else where(iota() < depth - start, vector, 0.0)


@unrolled
def _hides_all(bias: Pointer) -> Any:
    return ~any_lane(~(load(bias) <= HIDDEN))


@unrolled
def _adds_nothing(bias: Pointer) -> Any:
    return ~any_lane(load(bias) != 0)


@unrolled
def _is_misplaced(kernel: "Survey", item: Any) -> Any:
    heads, update, end = kernel.heads, kernel.update, end_of(kernel.heads, item)
    wrong = (end < where(kernel.causal != 0, heads.count, 1)) | (end > heads.length)
    if update is None:
        return wrong
    start, evicted = end - update.new, evicted_of(update, item)
    wrong |= (start < 0) | (evicted < 0) | (start + evicted > update.past)
    for cache, source in zip(update.caches, update.sources, strict=True):
        wrong |= (address_in(source.past) == address_in(cache.data)) & (start < update.past)
    return wrong


@parameters
class Survey(Kernel):
    """Finds the keys that each query sees.

    It fails where the new keys would not lie within the cache, or would take the place of rows of the past.
    """

    heads: Heads
    update: Update | None
    causal: bool
    window: int

    def run(self, worker: int, workers: int) -> int:
        heads, step = self.heads, self.heads.bias_strides[3]
        begin, end = share(heads.batch * heads.view_heads * heads.view_count, worker, workers)
        for row in range(begin, end):
            query, head = row % heads.view_count, row // heads.view_count % heads.view_heads
            item = row // (heads.view_count * heads.view_heads)
            if _is_misplaced(self, item):
                return 1
            stop = end_of(heads, item) - (heads.count - 1 - query if self.causal else 0 * query)
            first = lowest = max(stop - self.window, 0) if self.window else 0 * stop
            bias = bias_row(heads, item, head, query)
            while first < stop and bias[first * step] <= HIDDEN:
                first += 1
            if first == stop:
                first = lowest
            else:
                while step == 1 and stop - LANES > first and _hides_all(bias + (stop - LANES)):
                    stop -= LANES
                while bias[(stop - 1) * step] <= HIDDEN:
                    stop -= 1
            plain = stop if step == 0 and bias[0] == 0 else first
            while step == 1 and plain + LANES <= stop and _adds_nothing(bias + plain):
                plain += LANES
            while plain < stop and bias[plain * step] == 0:
                plain += 1
            view = heads.views + row * VIEW_WORDS
            view[FIRST], view[PLAIN], view[STOP] = first, plain, stop
        return 0


@unrolled
def _vector_size(pointer: Pointer) -> int:
    return 4 * LANES // pointer.dtype.itemsize


@unrolled
def _copy_vector(source: Pointer, target: Pointer) -> None:
    store(target, load(source, _vector_size(source)))


@routine
def copy_exactly(source: Pointer, target: Pointer, count: int) -> None:
    """It reads nothing beyond the source, which may be the caller's own array."""
    whole = count - count % _vector_size(source)
    for index in range(0, whole, _vector_size(source)):
        _copy_vector(source + index, target + index)
    for index in range(whole, count):
        target[index] = source[index]


@routine
def _fill(fill: "Fill", cache: Cache, past: Pointer, new: Pointer, group: int, first: int, stop: int) -> None:
    depth, end, target = cache.depth, end_of(fill.heads, group // fill.heads.groups), head_at(cache, group)
    start = end - fill.update.new
    if first < start and address_in(past) != address_in(target):
        copy_exactly(past + first * depth, target + first * depth, (min(stop, start) - first) * depth)
    low, high = max(first, start), min(stop, end)
    if low < high:
        copy_exactly(new + (group * fill.update.new + low - start) * depth, target + low * depth, (high - low) * depth)
    for index in range(max(first, end) * depth, stop * depth):
        target[index] = 0


@parameters
class Fill(Subkernel):
    """Writes some positions of one group's keys and values."""

    heads: Heads
    update: Update

    def run(self, group: int, first: int, stop: int) -> None:
        heads, update = self.heads, self.update
        _fill(self, update.caches[0], kept_past(heads, update, 0, group), update.sources[0].new, group, first, stop)
        _fill(self, update.caches[1], kept_past(heads, update, 1, group), update.sources[1].new, group, first, stop)
