"""Lending a core to a thread that holds a part, but has lost its own core to another process.

The system would let that thread wait for milliseconds, and all others with it. So a thread that is waiting anyway
moves it to its own core. Afterwards one of the two, never the caller, goes to a core that the pool does not use, and
both are as free to move as they were. See `CoreFunctions`.
"""

from typing import Any

import numpy as np

from neurun_py.executable.calling import CORE_FUNCTIONS, LINE_WORDS, SEAT_WORDS, SEATS, CoreFunctions
from neurun_py.simd import Pointer, local, routine, unrolled
from neurun_py.simd.control import acquire, address_in, call_system, release, replace_if

CORES, THREAD_ID, CURRENT_CORE, READ_CLOCK, GET_CORES, SET_CORES = range(
    CORE_FUNCTIONS, CORE_FUNCTIONS + len(CoreFunctions._fields)
)
# A seat's words. Its first line is the loop's.
STATE, ID, CORE = range(LINE_WORDS, LINE_WORDS + 3)
ALLOWED = 2 * LINE_WORDS  # while it is moved, the cores that it was allowed
IDLE, AT_WORK, MOVING, MOVED = range(4)

_SET_WORDS = LINE_WORDS  # a set of cores has a bit for each
_SET_BYTES = 8 * _SET_WORDS
_MOST_CORES = 64 * _SET_WORDS


@unrolled
def seat_of(pool: Pointer, thread: Any) -> Pointer:
    return pool + SEATS + thread * SEAT_WORDS


@unrolled
def _room() -> Pointer:
    return local(_SET_WORDS, np.int64)


@routine
def introduce(pool: Pointer, thread: int) -> None:
    if pool[CORES]:
        seat_of(pool, thread)[ID] = call_system(pool[THREAD_ID])


@routine
def begin_work(pool: Pointer, thread: int) -> None:
    seat = seat_of(pool, thread)
    if pool[CORES]:
        seat[CORE] = call_system(pool[CURRENT_CORE])
    release(seat + STATE, AT_WORK)


@routine
def end_work(pool: Pointer, thread: int, threads: int, yield_core: int) -> None:
    """From here on, nobody else touches this thread's set of cores, and it is what it was."""
    seat = seat_of(pool, thread)
    while not replace_if(seat + STATE, AT_WORK, IDLE):
        if replace_if(seat + STATE, MOVED, IDLE):
            call_system(pool[SET_CORES], 0, _SET_BYTES, address_in(seat + ALLOWED))
            _make_room(pool, thread, threads)
            break
        call_system(yield_core)


@routine
def lend_core(pool: Pointer, thread: int, threads: int, yield_core: int) -> None:
    """To the first thread that is at work but not running."""
    core = call_system(pool[CURRENT_CORE])
    for other in range(threads):
        seat = seat_of(pool, other)
        is_stalled = other != thread and acquire(seat + STATE) == AT_WORK and _stands_still(pool, seat[ID])
        if is_stalled and 0 <= core < _MOST_CORES and _fetch(pool, seat, core):
            if other < thread:
                _make_room(pool, thread, threads)
            while other > thread and acquire(seat + STATE) == MOVED:
                call_system(yield_core)
            break


@routine
def _stands_still(pool: Pointer, thread_id: int) -> bool:
    times, clock = _room(), (-1 - thread_id) * 8 + 6  # Linux's name for the clock of that thread's processor time
    failed = call_system(pool[READ_CLOCK], clock, address_in(times))
    failed |= call_system(pool[READ_CLOCK], clock, address_in(times + 2))
    return failed == 0 and times[1] == times[3]


@routine
def _fetch(pool: Pointer, seat: Pointer, core: int) -> bool:
    if not replace_if(seat + STATE, AT_WORK, MOVING):
        return False
    only, state = _room(), AT_WORK
    if call_system(pool[GET_CORES], seat[ID], _SET_BYTES, address_in(seat + ALLOWED)) == 0:
        for word in range(_SET_WORDS):
            only[word] = seat[ALLOWED + word] & ((word == core // 64) << core % 64)
        # The system refuses an empty set, so a thread stays within the cores that it was given.
        if call_system(pool[SET_CORES], seat[ID], _SET_BYTES, address_in(only)) == 0:
            seat[CORE], state = core, MOVED
    release(seat + STATE, state)
    return state == MOVED


@routine
def _make_room(pool: Pointer, thread: int, threads: int) -> None:
    """A helper that holds no part leaves the others' cores. It may wait long for its turn on the new one."""
    allowed, vacant = _room(), _room()
    if thread and call_system(pool[GET_CORES], 0, _SET_BYTES, address_in(allowed)) == 0:
        call_system(pool[GET_CORES], 0, _SET_BYTES, address_in(vacant))
        for other in range(threads):
            core = seat_of(pool, other)[CORE] % _MOST_CORES
            if other != thread:
                vacant[core // 64] &= -1 - (1 << core % 64)
        call_system(pool[SET_CORES], 0, _SET_BYTES, address_in(vacant))
        call_system(pool[SET_CORES], 0, _SET_BYTES, address_in(allowed))
