"""Offsets for blocks of bytes, so that those which are live at once lie apart."""

import bisect
import heapq
import itertools
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from neurun_py.executable.calling import ALIGNMENT, SLACK
from neurun_py.ir import Operand
from neurun_py.ir.arithmetic import round_up

# The search below looks at each pair of blocks that are live at once, in each step. Beyond this many, it is too slow.
MOST_PAIRS = 1_000_000
MOST_LIVE_TO_SEARCH = 48


@dataclass(eq=False, slots=True)
class Allocation:
    """Bytes of the arena, live from step `first` to step `last`. Inputs are live before 0, outputs after the end."""

    operand: Operand | None  # the one that owns the bytes; None for scratch
    nbytes: int
    first: int
    last: int
    offset: int = 0

    @property
    def padded_bytes(self) -> int:
        return round_up(self.nbytes, ALIGNMENT)


def live_in_each_step(blocks: Sequence[Allocation], weight: Callable[[Allocation], int]) -> list[int]:
    changes = [0] * (max((block.last for block in blocks), default=0) + 3)
    for block in blocks:
        changes[block.first + 1] += weight(block)
        changes[block.last + 2] -= weight(block)
    return list(itertools.accumulate(changes))


def most_live_bytes(blocks: Sequence[Allocation]) -> int:
    return max(live_in_each_step(blocks, lambda block: block.padded_bytes))


_ORDERS: tuple[Callable[[Allocation], Any], ...] = (
    lambda block: (-block.nbytes, block.first),
    lambda block: -block.nbytes * (block.last - block.first + 1),
    lambda block: (block.first, -block.nbytes),
    lambda block: (-block.last, -block.nbytes),
)
_ATTEMPTS = 24


def pack(blocks: list[Allocation]) -> int:
    """Place blocks greedily in several orders, until one comes close to the least possible size. Returns the end."""
    counts, least = live_in_each_step(blocks, lambda _: 1), most_live_bytes(blocks)
    if sum(count * count for count in counts if count > MOST_LIVE_TO_SEARCH) > MOST_PAIRS:
        return _in_running_order(blocks)
    best: tuple[int, list[int]] | None = None
    for order in _orders(blocks):
        end = _place(order, len(counts), least)
        if best is None or end < best[0]:
            best = end, [block.offset for block in blocks]
        if best[0] <= 1.08 * least:
            break
    assert best
    for block, offset in zip(blocks, best[1], strict=True):
        block.offset = SLACK + offset
    return SLACK + best[0]


def _orders(blocks: list[Allocation]) -> Iterator[list[Allocation]]:
    for key in _ORDERS:
        yield sorted(blocks, key=key)
    order = sorted(blocks, key=_ORDERS[0])
    for _ in range(_ATTEMPTS if len(blocks) < 2000 else 0):
        yield order
        highest = max(order, key=lambda block: block.offset + block.nbytes)
        order = [highest, *[block for block in order if block is not highest]]


def _place(order: list[Allocation], steps: int, goal: int) -> int:
    """Put each block at the bottom if it fits there, else against the goal's ceiling, else in the lowest gap."""
    placed: list[list[tuple[int, int]]] = [[] for _ in range(steps + 2)]
    end = 0
    for block in order:
        life, size = placed[block.first + 1 : block.last + 2], block.padded_bytes
        taken = sorted({span for step in life for span in step})
        offset = 0
        for start, stop in taken:
            if start - offset >= size:
                break
            offset = max(offset, stop)
        if offset and max(stop for _, stop in taken) + size <= goal:
            offset = goal - size
        block.offset = offset
        span = offset, offset + size
        for step in life:
            step.append(span)
        end = max(end, offset + size)
    return end


def _in_running_order(blocks: list[Allocation]) -> int:
    """Give each block the lowest gap that is free when its life begins."""
    gaps: list[tuple[int, int]] = [(SLACK, 1 << 62)]
    live: list[tuple[int, int, int]] = []
    for block in sorted(blocks, key=lambda block: block.first):
        while live and live[0][0] < block.first:
            _, start, stop = heapq.heappop(live)
            low = high = bisect.bisect(gaps, (start, stop))
            if gaps[high][0] == stop:
                stop, high = gaps[high][1], high + 1
            if low and gaps[low - 1][1] == start:
                start, low = gaps[low - 1][0], low - 1
            gaps[low:high] = [(start, stop)]
        size = block.padded_bytes
        index, (start, stop) = next(item for item in enumerate(gaps) if item[1][1] - item[1][0] >= size)
        block.offset = start
        if size:
            gaps[index : index + 1] = [(start + size, stop)] * (start + size < stop)
            heapq.heappush(live, (block.last, start, start + size))
    return max(block.offset + block.padded_bytes for block in blocks)


class Stacking:
    """Which block lies on which, in one packing. For other sizes the blocks keep that order and close up."""

    def __init__(self, blocks: Sequence[Allocation]) -> None:
        ground = len(blocks)
        top = [ground] * (max((block.last for block in blocks), default=0) + 2)
        self._order: list[tuple[int, tuple[int, ...]]] = []
        for number in sorted(range(ground), key=lambda number: blocks[number].offset):
            life = slice(blocks[number].first + 1, blocks[number].last + 2)
            self._order.append((number, tuple(set(top[life]))))
            top[life] = [number] * len(top[life])
        self._top = set(top)

    def offsets(self, sizes: Sequence[Any], largest: Callable[[Iterable[Any]], Any]) -> tuple[list[Any], Any]:
        """Where each block starts, and where the last one ends."""
        starts, ends = [0] * len(sizes), [SLACK] * (len(sizes) + 1)
        for number, below in self._order:
            starts[number] = largest(map(ends.__getitem__, below))
            ends[number] = starts[number] + round_up(sizes[number], ALIGNMENT)
        return starts, largest(map(ends.__getitem__, self._top))


def spread(sizes: Sequence[Any]) -> tuple[list[Any], Any]:
    """Give each block pages of its own between unused ones, its slack touching those above or below in turn."""
    page = end = mmap.PAGESIZE
    starts = []
    for number, size in enumerate(sizes):
        padded = round_up(size, ALIGNMENT)
        pages = round_up(padded + 2 * SLACK, page)
        starts.append(end + (SLACK if number % 2 else pages - SLACK - padded))
        end = end + pages + page
    return starts, end - SLACK
