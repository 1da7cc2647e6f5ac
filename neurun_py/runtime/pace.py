"""Whether the runs of a small plan are shared among threads. Their results are the same either way.

Threads that share no cache, or no longer have a core each, can make such a plan slower than one thread. Which cores
they get changes whenever they sleep, so no estimate can know. Runs that follow each other closely show it.
"""

import ctypes
import math
from collections.abc import Callable
from time import perf_counter

LONGEST_SECONDS = 5e-3  # a longer run has work enough between its exchanges, and would be costly to try alone
PAUSE_SECONDS = 1e-3  # after about so long, the helpers sleep
SECONDS_WORTH_WAKING = 2e-4  # a shorter run is over before they are up, and they would spin in vain
LEAST_PATIENCE, MOST_PATIENCE = 16, 1024  # runs alone, before threads are tried again
_FADING = 0.999  # of the time alone, with each shared run, so that it is measured again some day


class Pace:
    def __init__(self, threads: int, clock: Callable[[], float] = perf_counter) -> None:
        self.word = ctypes.c_int64(threads)  # how many may share this run, for the compiled loop
        self._threads = threads
        self.shares = True
        self._clock = clock
        self._started = self._ended = self._alone = self._shared = 0.0
        self._runs, self._patience, self._latest = 0, LEAST_PATIENCE, math.inf

    def forget(self) -> None:
        """The work has changed."""
        self._alone, self._ended, self._latest = 0.0, 0.0, math.inf

    def start(self) -> bool:
        """Whether this run is to be shared."""
        self._started = self._clock()
        if self._started - self._ended > PAUSE_SECONDS:
            self._patience = LEAST_PATIENCE
            self._change(self._latest > SECONDS_WORTH_WAKING)
        return self.shares

    def stop(self) -> None:
        self._ended = self._clock()
        seconds = self._latest = self._ended - self._started
        self._runs += 1
        # The first run of either kind moves the data between the caches, and any single one may be interrupted.
        if self._runs == 1:
            return
        if self.shares:
            if self._runs > 2 and self._alone < min(seconds, self._shared) < LONGEST_SECONDS:
                self._change(False)
            self._shared = seconds if self.shares else min(seconds, self._shared)
            self._alone *= _FADING
            return
        self._alone = seconds if self._runs == 2 else min(seconds, 1.05 * self._alone)
        if self._alone > self._shared:
            self._change(True)
        elif self._runs >= self._patience:
            self._patience = min(2 * self._patience, MOST_PATIENCE)
            self._change(True)

    def _change(self, shares: bool) -> None:
        self._runs = 0
        if shares != self.shares:
            self.word.value, self.shares = self._threads if shares else 1, shares
