"""The process's one pool of helper threads."""

import contextlib
import os
import threading
from collections.abc import Callable

import numpy as np

from neurun_py.errors import warn
from neurun_py.executable.arrays import address_of, aligned
from neurun_py.executable.calling import CORE_FUNCTIONS, POOL_WORDS, HelpParameters
from neurun_py.runtime.code import LoadedCode, kept_for_ever
from neurun_py.runtime.routines import core_functions, routine, yield_core_address


class ThreadPool:
    """Helpers spin in compiled code while runs keep coming, and otherwise sleep on a lock."""

    def __init__(self) -> None:
        self._words = kept_for_ever(aligned(np.zeros(POOL_WORDS, np.int64)))
        self.address = address_of(self._words)
        self._help_code: tuple[LoadedCode, int] | None = None
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._words[:] = 0
        self._alarms: list[threading.Lock] = []
        self._asleep: set[int] = set()
        self._starting = threading.Lock()
        self._wakes = 0

    def offer_code(self, code: LoadedCode, offset: int) -> None:
        """Each executable for several threads brings the helpers' loop. The first to come serves them all."""
        self._help_code = self._help_code or (code, offset)

    def wake(self, threads: int) -> None:
        """Have `threads - 1` helpers on their way. Nobody waits for them, so call it right before the kernels."""
        self._wakes += 1
        if len(self._alarms) < threads - 1:
            self._start(threads)
        if self._asleep:
            for number in range(1, threads):
                with contextlib.suppress(KeyError):
                    self._asleep.remove(number)
                    self._alarms[number - 1].release()

    def _start(self, threads: int) -> None:
        assert self._help_code
        parameters = HelpParameters(self.address, yield_core_address())
        with self._starting:
            # The first word tells compiled code that the others are there.
            for place, word in reversed(list(enumerate(core_functions(), CORE_FUNCTIONS))):
                self._words[place] = word
            for number in range(len(self._alarms) + 1, threads):
                serve = kept_for_ever(routine(*self._help_code, parameters, number))
                alarm = threading.Lock()
                alarm.acquire()
                self._alarms.append(alarm)
                name = f"neurun-helper-{number}"
                try:
                    threading.Thread(target=self._help, args=(number, serve, alarm), name=name, daemon=True).start()
                except RuntimeError as error:
                    warn(f"{name} could not be started ({error}); the other threads do its share")

    def _help(self, number: int, serve: Callable[[], int], alarm: threading.Lock) -> None:
        while True:
            wakes = self._wakes
            serve()
            # A call may have come while this thread waited for the GIL, neither spinning nor asleep.
            if wakes == self._wakes:
                self._asleep.add(number)
                alarm.acquire()


POOL = ThreadPool()
