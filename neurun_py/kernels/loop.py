"""The compiled loop over a plan's calls, and the loop of the threads that help it.

A call is cut into parts, and each thread first claims the part of its own number, so that it keeps its rows from
layer to layer. The caller then claims what is left. So it waits only for parts that are really under way, never for
a thread that is asleep or off its core.
"""

from typing import Any

import numpy as np

from neurun_py.executable import limits
from neurun_py.executable.calling import (
    COPY_WORDS,
    FUNCTION,
    LINE_WORDS,
    PARAMETERS,
    PARTS,
    ROW_WORDS,
    SIZE,
    SOURCE,
    TARGET,
)
from neurun_py.simd import Kernel, Pointer, load, parameters, reinterpret, routine, store, unrolled
from neurun_py.simd.control import acquire, call_procedure, call_step, pause, raise_to, release, words_at

# The pool's shared words. Those that different threads write lie two cache lines apart.
BUSY = 0
TICKET, JOB_FUNCTION, JOB_PARAMETERS, JOB_ARENA = range(LINE_WORDS, LINE_WORDS + 4)
CLAIMED, FINISHED, STATUS = range(2 * LINE_WORDS, 2 * LINE_WORDS + 3)  # of part 0; each further part's are a line on
# A ticket is a serial number times this, plus the count of parts: one word, so that the two are read together.
TICKET_UNIT = 2 * limits.THREADS

_COPY_WIDTH = 32  # bytes
SPINS_BEFORE_YIELD = 256
SPINS_BEFORE_SLEEP = 49152


@unrolled
def _offer(pool: Pointer, row: Pointer, arena: Any, parts: Any) -> Any:
    pool[JOB_FUNCTION], pool[JOB_PARAMETERS], pool[JOB_ARENA] = row[FUNCTION], row[PARAMETERS], arena
    ticket = (pool[TICKET] // TICKET_UNIT + 1) * TICKET_UNIT + parts
    release(pool + TICKET, ticket)
    return ticket


@routine
def _try_part(pool: Pointer, ticket: int, part: int) -> None:
    own = pool + part * LINE_WORDS
    if acquire(own + CLAIMED) < ticket and raise_to(own + CLAIMED, ticket):
        own[STATUS] = call_step(pool[JOB_FUNCTION], pool[JOB_PARAMETERS], pool[JOB_ARENA], part, ticket % TICKET_UNIT)
        release(own + FINISHED, ticket)


@routine
def _spin(spins: int, yield_core: int) -> int:
    pause()
    if spins % SPINS_BEFORE_YIELD == SPINS_BEFORE_YIELD - 1:
        call_procedure(yield_core)
    return spins + 1


@routine
def _copy_all(table: int, count: int) -> None:
    """The caller's arrays have no slack, so nothing is read beyond them."""
    for number in range(count):
        row = words_at(table) + number * COPY_WORDS
        source, target = reinterpret(words_at(row[SOURCE]), np.uint8), reinterpret(words_at(row[TARGET]), np.uint8)
        size = row[SIZE]
        if size < _COPY_WIDTH:
            for index in range(size):
                target[index] = source[index]
        else:
            for index in range(0, size - _COPY_WIDTH, _COPY_WIDTH):
                store(target + index, load(source + index, _COPY_WIDTH))
            store(target + (size - _COPY_WIDTH), load(source + (size - _COPY_WIDTH), _COPY_WIDTH))


@parameters
class RunCalls(Kernel):
    """See `RunParameters`."""

    rows: int = 0
    calls: int = 0
    arena: int = 0
    pool: int = 0
    threads: int = 0
    yield_core: int = 0
    copies_before: int = 0
    count_before: int = 0
    copies_after: int = 0
    count_after: int = 0

    def run(self, worker: int, workers: int) -> int:
        _copy_all(self.copies_before, self.count_before)
        pool, threads = words_at(self.pool), words_at(self.threads)[0]
        # While another run has the pool, this one works alone.
        has_pool = threads > 1 and raise_to(pool + BUSY, 1)
        failed = 0
        for number in range(self.calls):
            row = words_at(self.rows) + number * ROW_WORDS
            parts = min(row[PARTS], threads) if has_pool else 1
            ticket = _offer(pool, row, self.arena, parts) if parts > 1 else 0
            status = call_step(row[FUNCTION], row[PARAMETERS], self.arena, 0, parts)
            for part in range(1, parts):
                _try_part(pool, ticket, part)
            for part in range(1, parts):
                spins = 0
                while acquire(pool + part * LINE_WORDS + FINISHED) != ticket:
                    spins = _spin(spins, self.yield_core)
                status |= pool[part * LINE_WORDS + STATUS]
            if status:
                failed = number + 1
                break
        if has_pool:
            release(pool + BUSY, 0)
        if not failed:
            _copy_all(self.copies_after, self.count_after)
        return failed


@parameters
class Help(Kernel):
    """See `HelpParameters`."""

    pool: int = 0
    yield_core: int = 0

    def run(self, worker: int, workers: int) -> None:
        pool = words_at(self.pool)
        served, spins = 0, 0
        while spins < SPINS_BEFORE_SLEEP or acquire(pool + BUSY):
            ticket = acquire(pool + TICKET)
            parts = ticket % TICKET_UNIT
            if ticket == served or worker >= parts:
                spins = _spin(spins, self.yield_core)
                continue
            for part in range(worker, parts):
                _try_part(pool, ticket, part)
            served, spins = ticket, 0
