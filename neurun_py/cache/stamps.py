"""Digests of files. A stamp remembers one, so that an unchanged file need not be read again."""

import marshal
import operator
import os
import time
from collections.abc import Callable, Sequence
from importlib.util import source_hash
from typing import Any

from neurun_py.cache import folder

# A file that changed so lately could change again without its times showing it. Some file systems count in seconds.
_TICK_NS, _COARSE_TICK_NS = 50_000_000, 3_000_000_000
_IDENTITY = operator.attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


def digest(*parts: object) -> str:
    """Of plain values, for the name of an entry."""
    return _name(ascii(parts).encode())


def sha256(content: Any = b"") -> Any:
    """For the content of files. Only then is OpenSSL loaded, which would be a tenth of our time to a cached result."""
    import hashlib

    return hashlib.sha256(content)


def _name(content: bytes) -> str:
    return (source_hash(b"0" + content) + source_hash(b"1" + content)).hex()  # SipHash, twice 64 bits


def identity(statuses: Sequence[os.stat_result]) -> str:
    """It changes with any write to the files. Nobody can set back the time of a change, as `st_ctime` has it."""
    return _name(marshal.dumps(list(map(_IDENTITY, statuses)), 2))


def recalled(statuses: Sequence[os.stat_result]) -> str | None:
    path = _path(statuses)
    return folder.read(path) if path else None


def stamped(statuses: Callable[[], Sequence[os.stat_result]], compute: Callable[[], str]) -> str:
    """`compute()`, which reads the files. It is remembered unless they are very new, or change meanwhile."""
    started, before = time.time_ns(), statuses()
    value, path = compute(), _path(before)
    is_settled = all(started - x.st_ctime_ns > (_TICK_NS if x.st_ctime_ns % 10**9 else _COARSE_TICK_NS) for x in before)
    if path and is_settled and identity(statuses()) == identity(before) and os.access(os.path.dirname(path), os.W_OK):
        folder.write(path, value)
    return value


def _path(statuses: Sequence[os.stat_result]) -> str | None:
    """None on Windows too, where `st_ctime` is the time of creation."""
    return folder.among_models(f"{identity(statuses)}.stamp") if os.name != "nt" else None
