"""What tells one compiler from another: this package's own files, and the versions of the libraries that it uses."""

import functools
import importlib.util
import os
import time

from neurun_py.cache import stamps
from neurun_py.version import IMPORTED_NS

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_SHAPING_NO_PLAN = {"__pycache__", "cli", "conformance", "data", "opencl", "shipping", "tosa_ref", "tuning"}
# Read as files, since importing the libraries is what a cached executable spares.
_VERSION_FILES = {"llvmlite": "_version.py", "numba": "_version.py", "numpy": "version.py", "onnx": "version.py"}


@functools.cache
def _at_first() -> tuple[str, str]:
    paths = _paths()
    statuses = list(map(os.stat, paths))

    def compute() -> str:
        content = stamps.sha256()
        for path in paths:
            with open(path, "rb") as file:
                content.update(stamps.sha256(file.read()).digest())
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
        statuses, now = list(map(os.stat, _paths())), time.time_ns()
        is_newer = any(IMPORTED_NS < changed <= now for x in statuses for changed in (x.st_ctime_ns, x.st_mtime_ns))
        return not is_newer and stamps.identity(statuses) == _at_first()[1]
    except OSError:
        return False


def _paths() -> list[str]:
    specs = [(importlib.util.find_spec(library), name) for library, name in _VERSION_FILES.items()]
    versions = [os.path.join(os.path.dirname(spec.origin), name) for spec, name in specs if spec and spec.origin]
    files, folders = [], [_PACKAGE]
    for folder in folders:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir():
                    files.append(entry.path)
                elif entry.name not in _SHAPING_NO_PLAN:
                    folders.append(entry.path)
    return [*sorted(files), *filter(os.path.exists, versions)]
