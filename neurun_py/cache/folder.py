"""The cache's folder. Entries are written by rename and never changed, so processes can map and share them.

Paths are strings on the way to a cached result, since importing pathlib would be a tenth of our time to it.
"""

import contextlib
import functools
import math
import mmap
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from os.path import basename, dirname, join
from typing import Any, BinaryIO

import numpy as np

from neurun_py.errors import ConfigError, printable, warn
from neurun_py.executable import encoding
from neurun_py.executable.arrays import aligned_empty
from neurun_py.executable.tuples import Record

LEAST_MAPPED_BYTES = 512 << 10  # a smaller file is read
LEAST_SEALED_BYTES = 4 << 20  # a smaller file is checked whole at each load
DEFAULT_GIGABYTES = 10
# Storing stops before a disk has less room than this, or than a twentieth of its size if that is less.
_RESERVE_BYTES = 1 << 30
# A file gets this time of change once it has reached the disk. Any later write gives it another.
_SEALED_NS = 1_000_000_000 * 10**9
_DRAFT_SECONDS = 3600  # an older draft has lost its process
# The folder may hold the user's own files too, which are never touched.
_DIGEST = "[0-9a-f]{32}"
_OURS = rf"(\d+-|{_DIGEST}\.)?{_DIGEST}\.(kernel|stamp|fact|plan|weights|source)|[0-9a-f]{{16}}\.draft|0\.fact"
MODELS = "models"
GRAPH = "graph-"  # begins the name of a folder there that holds a graph from PyTorch

_drafted_bytes = [math.inf]  # since the latest trimming


def root() -> str | None:
    """None for a user without a home."""
    if folder := os.environ.get("NEURUN_CACHE_DIR"):
        return absolute(folder)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    if os.path.isabs(base):
        return join(base, "neurun-py")
    _warn_once("there is no home folder, so nothing is cached; set NEURUN_CACHE_DIR to a writable folder")
    return None


def absolute(path: str) -> str:
    """`os.path.abspath` would take a `..` behind a link for the link's own folder."""
    return path if os.path.isabs(path) else join(os.getcwd(), path)


def among_models(name: str) -> str | None:
    top = root()
    return top and join(top, MODELS, name)


def most_bytes() -> int:
    text = os.environ.get("NEURUN_CACHE_GB") or str(DEFAULT_GIGABYTES)
    if not re.fullmatch(r"\d{1,9}(\.\d*)?", text):
        raise ConfigError(f"NEURUN_CACHE_GB: it takes a number of gigabytes, not {printable(text)!r}")
    return int(float(text) * 1e9)


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[BinaryIO, os.stat_result]]:
    """An entry, which counts as used. Entries hold machine code, so one that others could write is an OSError."""
    with open(path, "rb", buffering=0, opener=_without_waiting) as file:
        status = os.fstat(file.fileno())
        is_foreign = hasattr(os, "geteuid") and (
            status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        )
        if is_foreign or not stat.S_ISREG(status.st_mode):
            raise PermissionError(f"{path} is not this user's own")
        with contextlib.suppress(OSError):
            os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))
        yield file, status


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def read(path: str) -> Any:
    """The value that `write` has stored under this name, or None. Its arrays may be views of the file."""
    label = basename(path).encode()
    try:
        with opened(path) as (file, status):
            if status.st_size < LEAST_MAPPED_BYTES:
                content = aligned_empty([status.st_size], np.uint8, lambda nbytes: np.empty(nbytes, np.uint8))
                return encoding.decode(content[: file.readinto(content.data)], label)  # type: ignore[attr-defined]
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with contextlib.suppress(OSError, AttributeError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        is_vouched_for = path.endswith(".weights") and status.st_mtime_ns == _SEALED_NS
        return encoding.decode(np.frombuffer(mapping, np.uint8), label, not is_vouched_for)
    except (OSError, ValueError, encoding.Unreadable):
        return None


def write(path: str, value: Any) -> bool:
    """Whether it could be stored."""
    pieces = encoding.encode(value, basename(path).encode())
    nbytes = sum(map(len, pieces))
    with contextlib.suppress(OSError), drafted(dirname(path), nbytes) as draft:
        draft.write(pieces)
        if nbytes >= LEAST_SEALED_BYTES:
            draft.seal()
        draft.become(basename(path))
        return True
    return False


class Draft:
    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self._path = file, path

    def write(self, pieces: Iterable[Any]) -> None:
        self._file.writelines(pieces)

    def seal(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        os.utime(self._path, ns=(time.time_ns(), _SEALED_NS))

    def become(self, name: str) -> None:
        self._file.close()
        os.replace(self._path, join(dirname(self._path), name))


@contextlib.contextmanager
def drafted(folder: str, nbytes: int) -> Iterator[Draft]:
    """A new file of about that size, which is gone unless it becomes an entry. An OSError has been warned of."""
    path = join(folder, f"{os.urandom(8).hex()}.draft")
    try:
        is_private = _make(folder)
        _check_room(folder, nbytes)
        descriptor = os.open(
            path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600 if is_private else 0o644
        )
        _drafted_bytes.append(nbytes)
        with open(descriptor, "wb") as file:
            yield Draft(file, path)
    except OSError as error:
        advice = "set NEURUN_CACHE_DIR to a writable folder"
        _warn_once(f"{printable(str(root()))}: compiled code cannot be cached here ({error.strerror}); {advice}")
        raise
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)


def _make(folder: str) -> bool:
    """Whether it is private. Only kernels, which hold nothing of a model's, are not."""
    top = root()
    assert top
    os.makedirs(top, 0o755 if os.environ.get("NEURUN_CACHE_DIR") else 0o700, exist_ok=True)
    if os.path.normpath(folder) == os.path.normpath(top):
        return False
    for each in (join(top, MODELS), folder):
        os.makedirs(each, 0o700, exist_ok=True)
    return True


def _check_room(folder: str, nbytes: int) -> None:
    import errno
    import shutil

    disk = shutil.disk_usage(folder)
    if nbytes > most_bytes():
        raise OSError(errno.EFBIG, "an entry is larger than NEURUN_CACHE_GB")
    if disk.free - nbytes < min(_RESERVE_BYTES, disk.total // 20):
        raise OSError(errno.ENOSPC, "the disk is nearly full")


@functools.cache
def _warn_once(message: str) -> None:
    warn(message, "neurun_py.compile")


class Entry(Record):
    path: str
    nbytes: int
    used: float  # the time of its latest use


def entries() -> list[Entry]:
    top = root()
    if not top:
        return []
    found, models, is_ours = [], join(top, MODELS), re.compile(_OURS).fullmatch
    homes = filter(re.compile(rf"(\d+-|{GRAPH}){_DIGEST}").fullmatch, names_in(models))
    for folder in (top, models, *[join(models, name) for name in homes]):
        for name in filter(is_ours, names_in(folder)):
            with contextlib.suppress(OSError):  # another process may be trimming too
                status = os.lstat(path := join(folder, name))
                found.append(Entry(path, status.st_size, max(status.st_atime, status.st_mtime)))
    return found


def has_model_of(nbytes: int) -> bool:
    top = root()
    return bool(top and any(name.startswith(f"{nbytes}-") for name in names_in(join(top, MODELS))))


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def trim_if_due() -> None:
    """A look at all entries is slow. After its first, a process waits until it has stored a hundredth of the limit."""
    if sum(_drafted_bytes) >= most_bytes() / 100:
        _drafted_bytes.clear()
        trim()


def trim(nbytes: int | None = None) -> None:
    """Drop what was used least recently, until the rest fits. A process keeps whatever it has open."""
    limit, total = most_bytes() if nbytes is None else nbytes, 0
    for entry in sorted(entries(), key=lambda entry: -entry.used):
        is_draft = entry.path.endswith(".draft")
        total += entry.nbytes
        if total > limit or (is_draft and entry.used < time.time() - _DRAFT_SECONDS):
            with contextlib.suppress(OSError):
                os.unlink(entry.path)
                if basename(dirname(home := dirname(entry.path))) == MODELS:
                    os.rmdir(home)  # if that was its last
