"""An executable in this process: its code mapped, and its words holding the addresses of that and of the weights."""

import bisect
import itertools

import numpy as np

from neurun_py.errors import ConfigError, InputError
from neurun_py.executable.arrays import address_of
from neurun_py.executable.formulas import spelled
from neurun_py.executable.records import Executable
from neurun_py.executable.targets import can_run
from neurun_py.runtime import processor
from neurun_py.runtime.code import LoadedCode
from neurun_py.runtime.threads import POOL
from neurun_py.runtime.tickets import TICKETS


class Loaded:
    """What all workspaces of an executable share. It never changes."""

    def __init__(self, executable: Executable, origin: str, threads: int) -> None:
        self.executable, self.origin = executable, origin
        self.threads = min(threads, executable.threads)
        self.entries = code = executable.code.get()
        if not can_run(processor.host(), code.needs):
            lacking = sorted(code.needs.features - processor.host().features) or [code.needs.architecture]
            raise ConfigError(f"{origin}: its code is for another processor: this one lacks {', '.join(lacking)}")
        self.code = LoadedCode(code.content.tobytes())
        if self.threads > 1:
            assert code.help is not None
            POOL.offer_code(self.code, code.help)
        kernels = np.array(code.kernels, np.int64) + self.code.address
        arrays = np.array(list(map(address_of, (*executable.arrays, TICKETS))), np.int64)
        self.words = executable.words.template.copy()
        for (places, numbers), addresses in ((executable.words.kernels, kernels), (executable.words.arrays, arrays)):
            self.words[places] += addresses[numbers]
        self.first_calls = list(itertools.accumulate([step.calls for step in executable.steps], initial=0))
        self.stretches = self._stretches()

    def _stretches(self) -> list[range]:
        """The steps that run without a return to the executor: consecutive compiled ones, or one callback."""
        steps, found = self.executable.steps, []
        callbacks = [number for number, step in enumerate(steps) if step.is_callback]
        for before, number in itertools.pairwise([-1, *callbacks, len(steps)]):
            if self.first_calls[number] > self.first_calls[before + 1]:
                found.append(range(before + 1, number))
            if number < len(steps):
                found.append(range(number, number + 1))
        return found or [range(len(steps))]

    def failure(self, steps: range, status: int, slots: np.ndarray) -> InputError:
        call = self.first_calls[steps.start] + status - 1
        text = self.executable.steps[bisect.bisect(self.first_calls, call) - 1].failure
        return InputError(f"{self.origin}: {spelled(text, slots)}")
