"""The calling convention: what the runtime and compiled code agree on.

A kernel is `status = kernel(parameters, arena, worker, workers, thread)`, and its parameters are 64-bit words. It does
part number `worker` of `workers`. Calls that run at once differ in `thread`.
"""

from neurun_py.executable import limits
from neurun_py.executable.tuples import Record

ALIGNMENT = 64  # bytes: of the arena, of each block and array, and of each kernel's code
# A kernel may read this many bytes before or after any buffer, if it discards those lanes. It may write none.
SLACK = 64

# An executable's words begin with a row for each call.
FUNCTION, PARAMETERS, PARTS = range(3)
ROW_WORDS = 3
# A row of a table of copies.
SOURCE, TARGET, SIZE = range(3)
COPY_WORDS = 3

# The words that a pool's threads share, at first all 0. The runtime may put `CoreFunctions` at their place, and
# only compiled code looks into the others.
LINE_WORDS = 16
CORE_FUNCTIONS = 3 * LINE_WORDS
SEATS, SEAT_WORDS = 4 * LINE_WORDS, 3 * LINE_WORDS  # one for each thread
POOL_WORDS = SEATS + limits.THREADS * SEAT_WORDS


class CoreFunctions(Record):
    """The addresses of Linux's functions, with which a pool of at most `cores` threads moves them between cores."""

    cores: int
    gettid: int
    sched_getcpu: int
    clock_gettime: int
    sched_getaffinity: int
    sched_setaffinity: int


# The runtime itself calls three kernels. Their parameters are one unused word, and then these.


class RunParameters(Record):
    """Copy, make some calls, and copy again. The status is 0, or one more than the number of the call that failed."""

    rows: int  # the address of the first call's
    calls: int
    arena: int
    pool: int
    threads: int  # the address of a word: the most that may share a call
    yield_core: int  # the address of the system's function for that
    copies_before: int = 0
    count_before: int = 0
    copies_after: int = 0  # not made after a failure
    count_after: int = 0


class HelpParameters(Record):
    """Serve the pool as thread number `worker`, and return once no run has come for a while."""

    pool: int
    yield_core: int


class EvaluateParameters(Record):
    """Run instructions of `Formulas` on their slots. The status is 0 unless one fails."""

    code: int
    instructions: int
    slots: int
