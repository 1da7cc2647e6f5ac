"""An arena for tests (NEURUN_GUARD_ARENA=1): a stray access faults, and a stray write into the slack is reported."""

import mmap
from collections.abc import Iterable

import numpy as np

from neurun_py.executable.arrays import address_of
from neurun_py.executable.calling import ALIGNMENT, SLACK
from neurun_py.runtime.code import protect

# As float32 this is a NaN, so a kernel that lets unwritten bytes into its results is found out too.
POISON = 0xFF
_NO_ACCESS = 0


class Guard:
    def __init__(self, nbytes: int, blocks: Iterable[tuple[str, int, int]]) -> None:
        """Each block is a name, an offset and a size."""
        page = mmap.PAGESIZE
        self.memory = np.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), np.uint8)
        self._margins = []
        for name, offset, size in blocks:
            last = offset + size + -size % ALIGNMENT + SLACK
            start, stop = (offset - SLACK) // page * page, last + -last % page
            self.memory[start:stop] = POISON
            self._margins += [(name, start, offset), (name, offset + size, stop)]
            for fence in (start - page, stop):
                protect(address_of(self.memory) + fence, page, _NO_ACCESS)

    def check(self) -> None:
        for name, start, stop in self._margins:
            if (self.memory[start:stop] != POISON).any():
                raise AssertionError(f"a kernel wrote outside {name}")
