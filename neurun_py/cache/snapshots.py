"""A user's file as it was when it was loaded. The user may overwrite it at any time, so it is never left mapped.

A small file is read. A large one is copied into the cache once, and that copy is mapped.
"""

import contextlib
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from typing import BinaryIO

from neurun_py.cache import folder, stamps
from neurun_py.errors import ModelError, printable

_BLOCK_BYTES = 2 << 20

_mappings: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


class Snapshot:
    def __init__(self, content: bytes | mmap.mmap, digest: str = "", path: str | None = None) -> None:
        """With a `path`, the content is a copy of that file which some other process has made."""
        self.nbytes = len(content)
        self._content, self._digest, self._unchecked_copy_of = content, digest, path

    @property
    def digest(self) -> str:
        self._digest = self._digest or _sha256(self._content)
        return self._digest

    @property
    def name(self) -> str:
        return _name(self.nbytes, self.digest)

    def content(self) -> bytes | mmap.mmap:
        if path := self._unchecked_copy_of:
            if _sha256(self._content) != self._digest:
                self._content = self._read_again(path)
            self._unchecked_copy_of = None
        return self._content

    def _read_again(self, path: str) -> bytes:
        with contextlib.suppress(OSError):
            if copy := folder.among_models(f"{self.name}.source"):
                os.unlink(copy)
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if _sha256(content := file.read()) == self._digest:
                return content
        raise ModelError(f"{printable(path)}: it has changed, and its copy in the cache is damaged; load it again")


def snapshot(file: BinaryIO, path: str, may_copy: bool) -> Snapshot:
    """Of an open, regular file."""
    status = os.fstat(file.fileno())
    if may_copy and status.st_size >= folder.LEAST_MAPPED_BYTES and (top := folder.root()):
        copies = os.path.join(top, folder.MODELS)
        if found := _copied_before(file, path, status, copies):
            return found
        with contextlib.suppress(OSError, ValueError):
            return _copied_now(file, status, copies)
    file.seek(0)
    return Snapshot(file.read())


def release_pages() -> None:
    """Give back the memory of all copies. What is read again comes from the system's cache, or from the disk."""
    for mapping in list(_mappings):
        with contextlib.suppress(OSError, AttributeError):
            mapping.madvise(mmap.MADV_DONTNEED)


def _copied_before(file: BinaryIO, path: str, status: os.stat_result, copies: str) -> Snapshot | None:
    digest = stamps.recalled([status])
    if not digest:
        if not folder.has_model_of(status.st_size):
            return None
        digest = _digest_of(file, lambda block: None)
    try:
        return Snapshot(_mapped(os.path.join(copies, f"{_name(status.st_size, digest)}.source"), status), digest, path)
    except (OSError, ValueError):
        return None


def _copied_now(file: BinaryIO, status: os.stat_result, copies: str) -> Snapshot:
    with folder.drafted(copies, status.st_size) as draft:
        digest = _digest_of(file, lambda block: draft.write([block]))
        draft.become(name := f"{_name(status.st_size, digest)}.source")
    copy = Snapshot(_mapped(os.path.join(copies, name), status), digest)
    folder.trim_if_due()
    return copy


def _digest_of(file: BinaryIO, use: Callable[[bytes], None]) -> str:
    def compute() -> str:
        # A program that has the file mapped can write to a dirty page without changing the file's times.
        with contextlib.suppress(OSError):
            os.fsync(file.fileno())
        content = stamps.sha256()
        for block in _blocks(file):
            content.update(block)
            use(block)
        return content.hexdigest()

    return stamps.stamped(lambda: [os.fstat(file.fileno())], compute)


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(_BLOCK_BYTES), b"")


def _mapped(copy: str, original: os.stat_result) -> mmap.mmap:
    with folder.opened(copy) as (file, status):
        if status.st_size != original.st_size:
            raise ValueError("the copy is cut short, or its original was being written")
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _mappings.add(mapping)
    return mapping


def _sha256(content: bytes | mmap.mmap) -> str:
    digest, view = stamps.sha256(), memoryview(content)
    for start in range(0, len(view), 8 * _BLOCK_BYTES):
        digest.update(view[start : start + 8 * _BLOCK_BYTES])
        if isinstance(content, mmap.mmap):
            release_pages()
    return digest.hexdigest()


def _name(nbytes: int, digest: str) -> str:
    """The size comes first, so that a file which the cache has never seen need not be hashed to know that."""
    return f"{nbytes}-{digest[:32]}"
