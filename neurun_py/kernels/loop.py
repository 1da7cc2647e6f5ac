"""The compiled loop over a plan's calls, and the loop of the threads that help it.

A call is cut into parts. Each thread has some as its own, so that it keeps its rows from layer to layer. When it has
done those, it claims what the others have not begun, from the far end. Whoever finishes a call's last part goes on to
the next call. So nobody waits for a thread that is asleep or off its core, the caller included, unless it holds a part.
"""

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
from neurun_py.kernels.seats import CORES, begin_work, end_work, introduce, lend_core, seat_of
from neurun_py.simd import Kernel, Pointer, load, parameters, reinterpret, routine, store
from neurun_py.simd.control import acquire, call_step, call_system, count_down, pause, raise_to, release, words_at

# The pool's shared words. Those that different threads write lie two cache lines apart.
BUSY = 0
TICKET, ROW, END, ARENA, THREADS = range(LINE_WORDS, LINE_WORDS + 5)
UNFINISHED, STATUS = range(2 * LINE_WORDS, 2 * LINE_WORDS + 2)
# A thread's seat begins with the latest ticket under which each of its parts was claimed.

MOST_PARTS_OF_A_THREAD = 8
# A ticket is one word, so that its digits are read together: a serial number, the threads that share the call, and the
# parts of each. With no threads, it says that the run is over.
_THREAD_UNIT = 2 * MOST_PARTS_OF_A_THREAD
_SERIAL_UNIT = 2 * limits.THREADS * _THREAD_UNIT

_ROW_BYTES = 8 * ROW_WORDS
_COPY_WIDTH = 32  # bytes
SPINS_BEFORE_YIELD = 256
# With a core for each thread. To yield is to give up the rest of a turn to any other process, so it is rare then.
SPINS_BEFORE_LENDING, SPINS_BEFORE_RARE_YIELD = 1024, 8192
SPINS_BEFORE_SLEEP = 49152


@routine
def _run_alone(row: int, end: int, arena: int, most_parts: int) -> tuple[int, int]:
    """Make calls, up to one of more parts or one that fails. Gives the address of that one's row, and the status."""
    while row < end and words_at(row)[PARTS] <= most_parts:
        status = call_step(words_at(row)[FUNCTION], words_at(row)[PARAMETERS], arena, 0, 1, 0)
        if status:
            return row, status
        row += _ROW_BYTES
    return row, 0


@routine
def _lead(pool: Pointer, row: int, status: int) -> None:
    """Go on to the next call that threads share, and offer it. With a `status`, the call of this row has failed."""
    if not status:
        row, status = _run_alone(row, pool[END], pool[ARENA], 1)
    ticket = (pool[TICKET] // _SERIAL_UNIT + 1) * _SERIAL_UNIT
    if row < pool[END] and not status:
        threads = min(words_at(row)[PARTS], pool[THREADS])
        each = min(words_at(row)[PARTS] // threads, MOST_PARTS_OF_A_THREAD)
        pool[UNFINISHED], pool[STATUS] = threads * each, 0
        ticket += threads * _THREAD_UNIT + each
    pool[ROW] = row
    release(pool + TICKET, ticket)


@routine
def _serve(pool: Pointer, ticket: int, thread: int) -> None:
    """Until a claim succeeds, the run may be over and its memory gone."""
    threads, each = ticket % _SERIAL_UNIT // _THREAD_UNIT, ticket % _THREAD_UNIT
    owner = thread
    for _ in range(threads):
        for turn in range(each):
            number = turn if owner == thread else each - 1 - turn
            claim = seat_of(pool, owner) + number
            if acquire(claim) < ticket and raise_to(claim, ticket):
                row, part = words_at(pool[ROW]), owner * each + number
                if call_step(row[FUNCTION], row[PARAMETERS], pool[ARENA], part, threads * each, thread):
                    release(pool + STATUS, 1)
                if count_down(pool + UNFINISHED):
                    _lead(pool, pool[ROW] + (0 if pool[STATUS] else _ROW_BYTES), pool[STATUS])
                    return
        owner = owner + 1 if owner + 1 < threads else 0


@routine
def _spin(pool: Pointer, thread: int, spins: int, yield_core: int) -> int:
    pause()
    spins += 1
    if spins % SPINS_BEFORE_YIELD == 0:
        threads = pool[THREADS]
        if not thread < threads <= pool[CORES] or spins % SPINS_BEFORE_RARE_YIELD == 0:
            call_system(yield_core)
        elif spins % SPINS_BEFORE_LENDING == 0:
            lend_core(pool, thread, threads, yield_core)
    return spins


@routine
def _run_shared(pool: Pointer, row: int, yield_core: int) -> None:
    """The caller counts as at work while it waits too, since the run ends only when it returns."""
    introduce(pool, 0)
    begin_work(pool, 0)
    _lead(pool, row, 0)
    ticket = acquire(pool + TICKET)
    while ticket % _SERIAL_UNIT:
        _serve(pool, ticket, 0)
        spins = 0
        while acquire(pool + TICKET) == ticket:
            spins = _spin(pool, 0, spins, yield_core)
        ticket = acquire(pool + TICKET)
        end_work(pool, 0, pool[THREADS], yield_core)
        begin_work(pool, 0)
    end_work(pool, 0, pool[THREADS], yield_core)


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
        row, end = self.rows, self.rows + self.calls * _ROW_BYTES
        # While another run has the pool, this one works alone.
        if threads > 1 and raise_to(pool + BUSY, 1):
            pool[END], pool[ARENA], pool[THREADS] = end, self.arena, threads
            _run_shared(pool, row, self.yield_core)
            row = pool[ROW]
            release(pool + BUSY, 0)
        else:
            row, _ = _run_alone(row, end, self.arena, 1 << 62)
        if row < end:
            return (row - self.rows) // _ROW_BYTES + 1
        _copy_all(self.copies_after, self.count_after)
        return 0


@parameters
class Help(Kernel):
    """See `HelpParameters`."""

    pool: int = 0
    yield_core: int = 0

    def run(self, worker: int, workers: int) -> None:
        pool = words_at(self.pool)
        introduce(pool, worker)
        served, spins = 0, 0
        while spins < SPINS_BEFORE_SLEEP or acquire(pool + BUSY):
            ticket = acquire(pool + TICKET)
            if ticket == served or worker >= ticket % _SERIAL_UNIT // _THREAD_UNIT:
                spins = _spin(pool, worker, spins, self.yield_core)
            else:
                begin_work(pool, worker)
                _serve(pool, ticket, worker)
                end_work(pool, worker, pool[THREADS], self.yield_core)
                served, spins = ticket, 0
