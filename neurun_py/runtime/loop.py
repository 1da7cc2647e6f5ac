"""The compiled loop over a plan's calls, and the loop of the threads that help it.

A call is cut into parts, and each thread first claims the part of its own number, so that it keeps its rows from
layer to layer. The caller then claims what is left. So it waits only for parts that are really under way, never for
a thread that is asleep or off its core.
"""

from typing import Any

import numpy as np

from neurun_py.executable import limits
from neurun_py.simd import Kernel, Pointer, parameters, routine, unrolled
from neurun_py.simd.block import Form, flatten
from neurun_py.simd.control import acquire, call_procedure, call_step, pause, raise_to, release, words_at

# A row of the table of calls.
FUNCTION, PARAMETERS, PARTS = range(3)
ROW_WORDS = 3

# The pool's shared words. Those that different threads write lie two cache lines apart.
LINE = 16
BUSY = 0
TICKET, JOB_FUNCTION, JOB_PARAMETERS, JOB_ARENA = range(LINE, LINE + 4)
CLAIMED, FINISHED, STATUS = range(2 * LINE, 2 * LINE + 3)  # of part 0; each further part's are a LINE on
POOL_WORDS = (2 + limits.THREADS) * LINE
# A ticket is a serial number times this, plus the count of parts: one word, so that the two are read together.
TICKET_UNIT = 2 * limits.THREADS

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
    own = pool + part * LINE
    if acquire(own + CLAIMED) < ticket and raise_to(own + CLAIMED, ticket):
        own[STATUS] = call_step(pool[JOB_FUNCTION], pool[JOB_PARAMETERS], pool[JOB_ARENA], part, ticket % TICKET_UNIT)
        release(own + FINISHED, ticket)


@routine
def _spin(spins: int, yield_core: int) -> int:
    pause()
    if spins % SPINS_BEFORE_YIELD == SPINS_BEFORE_YIELD - 1:
        call_procedure(yield_core)
    return spins + 1


@parameters
class RunCalls(Kernel):
    """Returns 0, or one more than the number of the call that failed."""

    table: int  # the address of the first row
    count: int
    arena: int  # the address of the arena
    pool: Pointer
    shares_work: Pointer  # one word
    yield_core: int  # the address of the system's function for that

    def run(self, worker: int, workers: int) -> int:
        pool = self.pool
        # While another run has the pool, this one works alone.
        has_pool = self.shares_work[0] != 0 and raise_to(pool + BUSY, 1)
        failed = 0
        for number in range(self.count):
            row = words_at(self.table) + number * ROW_WORDS
            parts = row[PARTS] if has_pool else 1
            ticket = _offer(pool, row, self.arena, parts) if parts > 1 else 0
            status = call_step(row[FUNCTION], row[PARAMETERS], self.arena, 0, parts)
            for part in range(1, parts):
                _try_part(pool, ticket, part)
            for part in range(1, parts):
                spins = 0
                while acquire(pool + part * LINE + FINISHED) != ticket:
                    spins = _spin(spins, self.yield_core)
                status |= pool[part * LINE + STATUS]
            if status:
                failed = number + 1
                break
        if has_pool:
            release(pool + BUSY, 0)
        return failed


@parameters
class Help(Kernel):
    """Serve as thread number `worker`, and return once no run has come for a while."""

    pool: Pointer
    yield_core: int

    def run(self, worker: int, workers: int) -> None:
        pool = self.pool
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


def loop_forms() -> list[Form]:
    pool = np.zeros(0, np.int64)
    loops = (
        RunCalls(table=0, count=0, arena=0, pool=pool, shares_work=pool, yield_core=0),
        Help(pool=pool, yield_core=0),
    )
    return [flatten(loop, []) for loop in loops]
