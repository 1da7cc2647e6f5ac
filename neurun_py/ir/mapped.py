"""Large files are mapped, not read, so that a weight takes no memory beside its packed form."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from neurun_py.errors import ModelError, printable
from neurun_py.ir.constant import SMALL_BYTES, Constant

# A smaller file is read. It costs little, and may then be overwritten while its session lives.
LEAST_MAPPED_BYTES = 16 << 20
_PIECE_BYTES, _BYTES_BETWEEN_RELEASES = 128 << 10, 4 << 20

_live: "weakref.WeakSet[MappedFile]" = weakref.WeakSet()


class MappedFile(mmap.mmap):
    """It pickles as its bytes."""

    path: Path
    status: os.stat_result

    def check(self) -> None:
        """A file may be deleted or replaced. One that was written to gives other weights, or faults on being read."""
        try:
            now = self.path.stat()
        except OSError:
            now = self.status
        is_rewritten = os.path.samestat(now, self.status) and now.st_mtime_ns != self.status.st_mtime_ns
        if is_rewritten or self.size() != len(self):
            raise ModelError(f"{printable(str(self.path))}: the file has changed since it was loaded; load it again")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        self.check()
        return bytes, (self[:],)


class MappedConstant(Constant):
    """Its array is a view of a mapped file."""

    __slots__ = ()


def mapped(file: BinaryIO, path: Path) -> MappedFile | None:
    """None for a small file, for one that cannot be mapped, and on Windows, where a mapping locks its file."""
    status = os.fstat(file.fileno())
    if status.st_size < LEAST_MAPPED_BYTES or os.name == "nt":
        return None
    for mapping in list(_live):  # each tensor of an external data file asks
        if os.path.samestat(status, mapping.status) and (status.st_mtime_ns, status.st_size) == (
            mapping.status.st_mtime_ns,
            len(mapping),
        ):
            return mapping
    try:
        mapping = MappedFile(file.fileno(), status.st_size, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return None
    mapping.path, mapping.status = path.absolute(), status
    _live.add(mapping)
    return mapping


def constant_of(array: np.ndarray, data: Any) -> Constant:
    """For an array that was read from `data`, which may be a mapped file or a view of one."""
    mapping = getattr(data, "obj", data)
    if not isinstance(mapping, MappedFile):
        return Constant.of(array)
    if array.nbytes <= SMALL_BYTES:
        mapping.check()
        return Constant.of(array.copy())

    def checked() -> np.ndarray:
        mapping.check()
        return array

    return MappedConstant(os.urandom(16), checked)


def release_pages() -> None:
    """Give back the memory of all mapped files. What is read again comes from the system's cache, or from the disk."""
    for mapping in list(_live):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED)


def pieces(array: np.ndarray, unit: int = 1) -> Iterator[slice]:
    """Runs of rows, in multiples of `unit`, that stay in the cache. A mapped file's pages are given back on the way."""
    row_bytes = max(1, array.nbytes // max(1, len(array)))
    step = max(1, _PIECE_BYTES // (row_bytes * unit)) * unit
    between_releases = max(1, _BYTES_BETWEEN_RELEASES // (step * row_bytes))
    for number, start in enumerate(range(0, len(array), step), 1):
        yield slice(start, start + step)
        if number % between_releases == 0:
            release_pages()
