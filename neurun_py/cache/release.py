"""What tells one compiler from another: this package's own files, and the versions of the libraries that it uses."""

import functools
import hashlib
import importlib.util
import os
from collections.abc import Iterator

from neurun_py.cache import stamps

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# Read as files, since importing the libraries is what a cached executable spares.
_VERSION_FILES = {"llvmlite": "_version.py", "numba": "_version.py", "numpy": "version.py", "onnx": "version.py"}


@functools.cache
def _at_first() -> tuple[str, str]:
    paths = _paths()
    statuses = list(map(os.stat, paths))

    def compute() -> str:
        content = hashlib.sha256()
        for path in paths:
            with open(path, "rb") as file:
                content.update(hashlib.file_digest(file, "sha256").digest())
        return content.hexdigest()

    found = stamps.recalled(statuses) or stamps.stamped(lambda: list(map(os.stat, paths)), compute)
    return found, stamps.identity(statuses)


def digest() -> str | None:
    """None where the package is no folder of files."""
    try:
        return _at_first()[0]
    except OSError:
        return None


def is_unchanged() -> bool:
    """After an upgrade under this process, the compiler that it imports is not the one of `digest`."""
    try:
        return stamps.identity(list(map(os.stat, _paths()))) == _at_first()[1]
    except OSError:
        return False


def _paths() -> list[str]:
    specs = [(importlib.util.find_spec(library), name) for library, name in _VERSION_FILES.items()]
    versions = [os.path.join(os.path.dirname(spec.origin), name) for spec, name in specs if spec and spec.origin]
    return [*sorted(_files(_PACKAGE)), *filter(os.path.exists, versions)]


def _files(folder: str) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                yield entry.path
            elif entry.name != "__pycache__":
                yield from _files(entry.path)
