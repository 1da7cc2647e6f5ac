"""Digests of files. A stamp remembers one, so that an unchanged file need not be read again."""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from neurun_py.cache import folder

# A file that changed so lately could change again without its times showing it. Some file systems count in seconds.
_TICK_NS, _COARSE_TICK_NS = 50_000_000, 3_000_000_000


def digest(*parts: object) -> str:
    """Of plain values, for the name of an entry."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def identity(statuses: Sequence[os.stat_result]) -> str:
    """It changes with any write to the files. Nobody can set back the time of a change, as `st_ctime` has it."""
    return digest([(x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in statuses])


def recalled(statuses: Sequence[os.stat_result]) -> str | None:
    path = _path(statuses)
    return folder.read(path) if path else None


def stamped(statuses: Callable[[], Sequence[os.stat_result]], compute: Callable[[], str]) -> str:
    """`compute()`, which reads the files. It is remembered unless they are very new, or change meanwhile."""
    started, before = time.time_ns(), statuses()
    value, path = compute(), _path(before)
    is_settled = all(started - x.st_ctime_ns > (_TICK_NS if x.st_ctime_ns % 10**9 else _COARSE_TICK_NS) for x in before)
    if path and is_settled and identity(statuses()) == identity(before) and os.access(path.parent, os.W_OK):
        folder.write(path, value)
    return value


def _path(statuses: Sequence[os.stat_result]) -> Path | None:
    """None on Windows too, where `st_ctime` is the time of creation."""
    top = folder.root()
    return top / folder.MODELS / f"{identity(statuses)}.stamp" if top and os.name != "nt" else None
