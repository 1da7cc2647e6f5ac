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
    parameters,
    routine,
    share,
    static,
    store,
    unrolled,
    where,
)
from neurun_py.simd.control import address_in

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
    queries: Pointer
    keys: Cache
    values: Cache
    last: Pointer | None  # for each of the batch, the position of the last new key
    past: int
    new: int
    bias: Pointer
    bias_strides: tuple[int, int, int, int]
    views: Pointer  # [batch, view_heads, count, VIEW_WORDS]
    view_heads: int  # 1, unless the bias differs from head to head
    y: Pointer
    batch: int
    heads: int
    groups: int
    count: int  # of the queries in a head
    length: int  # of the keys
    scale: float
    softcap: float | None
    nan_as_zero: bool


@unrolled
def start_of(heads: Heads, item: Any) -> Any:
    """Where the new keys begin, for one of the batch."""
    return heads.past if heads.last is None else convert(heads.last[item], np.int64) + 1 - heads.new


@unrolled
def bias_row(heads: Heads, item: Any, head: Any, query: Any) -> Pointer:
    strides = heads.bias_strides
    return heads.bias + (item * strides[0] + head * strides[1] + query * strides[2])


@unrolled
def view_of(heads: Heads, item: Any, head: Any, query: Any) -> Pointer:
    own = where(heads.view_heads > 1, head, 0)
    return heads.views + ((item * heads.view_heads + own) * heads.count + query) * VIEW_WORDS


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
    vector = load(row + start)
    return vector if start + LANES <= depth else where(iota() < depth - start, vector, 0.0)


@unrolled
def _hides_all(bias: Pointer) -> Any:
    return ~any_lane(~(load(bias) <= HIDDEN))


@unrolled
def _adds_nothing(bias: Pointer) -> Any:
    return ~any_lane(load(bias) != 0)


@unrolled
def _is_in_place(kernel: "Survey") -> Any:
    if kernel.pasts is None:
        return kernel.heads.past < 0  # never
    keys, values = (address_in(cache.data) for cache in (kernel.heads.keys, kernel.heads.values))
    return (address_in(kernel.pasts[0]) == keys) | (address_in(kernel.pasts[1]) == values)


@parameters
class Survey(Kernel):
    """Finds the keys that each query sees.

    It fails where the new keys would not lie within the cache, or would take the place of rows of the past.
    """

    heads: Heads
    pasts: tuple[Pointer, Pointer] | None
    causal: bool
    window: int

    def run(self, worker: int, workers: int) -> int:
        heads, step = self.heads, self.heads.bias_strides[3]
        begin, end = share(heads.batch * heads.view_heads * heads.count, worker, workers)
        for row in range(begin, end):
            query, head = row % heads.count, row // heads.count % heads.view_heads
            item = row // (heads.count * heads.view_heads)
            start = start_of(heads, item)
            if start < 0 or start > heads.past or start + heads.new > heads.length:
                return 1
            if start < heads.past and _is_in_place(self):
                return 1
            stop = start + query + 1 if self.causal else heads.length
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


@routine
def _copy(source: Pointer, target: Pointer, count: int) -> None:
    """It reads nothing beyond the source, which may be the caller's own array."""
    whole = count - count % LANES
    for index in range(0, whole, LANES):
        store(target + index, load(source + index))
    for index in range(whole, count):
        target[index] = source[index]


@routine
def _fill(heads: Heads, cache: Cache, source: Source, group: int, first: int, stop: int) -> None:
    depth, start, target = cache.depth, start_of(heads, group // heads.groups), head_at(cache, group)
    past, end = source.past + group * source.capacity * depth, start + heads.new
    if first < start and address_in(past) != address_in(target):
        _copy(past + first * depth, target + first * depth, (min(stop, start) - first) * depth)
    low, high = max(first, start), min(stop, end)
    if low < high:
        _copy(source.new + (group * heads.new + low - start) * depth, target + low * depth, (high - low) * depth)
    for index in range(max(first, end) * depth, stop * depth):
        target[index] = 0.0


@parameters
class Fill(Subkernel):
    """Writes some positions of one group's keys and values."""

    heads: Heads
    sources: tuple[Source, Source]

    def run(self, group: int, first: int, stop: int) -> None:
        _fill(self.heads, self.heads.keys, self.sources[0], group, first, stop)
        _fill(self.heads, self.heads.values, self.sources[1], group, first, stop)
