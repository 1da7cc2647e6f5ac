"""The catalog of `load_compiled`: a file that holds all it will ever have."""

import mmap
import os
import stat
from collections.abc import Callable
from typing import Any, BinaryIO, NoReturn

import numpy as np

from neurun_py.errors import InputError, ModelError, UnsupportedError, printable
from neurun_py.executable import encoding
from neurun_py.executable.arrays import address_of, aligned_empty
from neurun_py.executable.ranges import Feed
from neurun_py.executable.records import Executable, Lazy, Range
from neurun_py.executable.shipped import Build, Contents, Listed
from neurun_py.executable.targets import Processor, best_for, can_run
from neurun_py.runtime import processor
from neurun_py.runtime.cores import default_threads
from neurun_py.runtime.plans import Chosen
from neurun_py.session.catalog import Catalog
from neurun_py.session.report import report_of

_HUGE_PAGE = 2 << 20


class ShippedCatalog(Catalog):
    def __init__(self, content: np.ndarray, needs: Processor, origin: str, threads: int | None) -> None:
        """`content` is the bytes of one build."""
        super().__init__()
        self.content, self.needs, self.origin = content, needs, origin
        _choose([Listed("", needs, 0)], origin)
        self.build: Build = _decoded(content, origin)
        self.threads = threads or self.build.default_threads or default_threads()
        counts = sorted(self.build.executables)
        self._executables = self.build.executables[next((n for n in counts if n >= self.threads), counts[-1])]

    @property
    def compiler(self) -> NoReturn:
        raise UnsupportedError(f"{self.origin}: a compiled model cannot do this; use the model that it was made from")

    def explained(self, chosen: Chosen, with_passes: bool = True) -> str:
        return report_of(chosen).explained

    def _recall(self, key: str, compute: Callable[[], Any]) -> Any:
        return self.build.facts[key] if key in self.build.facts else compute()

    def _find(self, key: str, serves: Callable[[Range], bool]) -> Executable | None:
        return next((executable.get() for served, executable in self._executables.get(key, ()) if serves(served)), None)

    def _compile(self, key: str, stage: Lazy[Any], feed: Feed, has_values: bool) -> None:
        if has_values:
            kinds = {(x.shape, x.item() if x.size == 1 else None): name for name, x in reversed(list(feed.items()))}
            given = [
                f'"{printable(name)}" ' + (f"of shape {list(shape)}" if value is None else f"= {value}")
                for (shape, value), name in reversed(kinds.items())
            ]
            advice = "if the model takes that, compile it again with ranges (--shape) or values (--input) that hold it"
            raise InputError(f"{self.origin}: it has no plan for {', '.join(given)}; {advice}")


def open_compiled(path: str | os.PathLike[str], threads: int | None, maps: bool) -> ShippedCatalog:
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"a compiled model is loaded by its path, not from {type(path).__name__}")
    origin = printable(os.fspath(path))
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ModelError(f"{origin}: it is not a regular file")
        with open(path, "rb") as file:
            build, content = _best_build(file, origin, maps)
    except encoding.Unreadable as error:
        raise _refusal(error, origin) from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{origin}: cannot read it: {getattr(error, 'strerror', None) or error}") from None
    except MemoryError:
        raise ModelError(f"{origin}: there is not enough memory to read it") from None
    return ShippedCatalog(content, build.needs, origin, threads)


def _best_build(file: BinaryIO, origin: str, maps: bool) -> tuple[Listed, np.ndarray]:
    size = os.fstat(file.fileno()).st_size
    start = encoding.stated_length(file.read(encoding.HEADER_BYTES))
    contents: Contents = _decoded(_read(file, 0, min(start, size)), origin)
    if not isinstance(contents, Contents):
        raise encoding.Unreadable("it is an entry of the cache, not a compiled model")
    encoding.check_length(size, start + sum(build.nbytes for build in contents.builds))
    number = _choose(contents.builds, origin)
    start += sum(build.nbytes for build in contents.builds[:number])
    build = contents.builds[number]
    if not maps:
        return build, _read(file, start, build.nbytes)
    return build, np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8, build.nbytes, start)


def _choose(builds: Any, origin: str) -> int:
    host = processor.host()
    number = best_for(host, enumerate(build.needs for build in builds))
    if number is None:
        lacking = [
            f"{printable(build.target) or 'its code'} needs "
            + (
                ", ".join(sorted(build.needs.features - host.features))
                if can_run(host, build.needs._replace(features=frozenset()))
                else build.needs.architecture
            )
            for build in builds
        ]
        advice = f"compile it with --target {processor.native().name}"
        raise UnsupportedError(f"{origin}: this processor can run none of its targets: {'; '.join(lacking)}; {advice}")
    return number


def _read(file: BinaryIO, start: int, nbytes: int) -> np.ndarray:
    content = aligned_empty([nbytes], np.uint8, _memory)
    file.seek(start)
    return content[: file.readinto(content.data)]  # type: ignore[attr-defined]


def _memory(nbytes: int) -> np.ndarray:
    """numpy asks for huge pages from 4 MiB on. Filling small ones would take longer than a small model's run."""
    if nbytes < _HUGE_PAGE // 2:
        return np.empty(nbytes, np.uint8)
    memory = np.empty(nbytes + 2 * _HUGE_PAGE, np.uint8)
    return memory[-address_of(memory) % _HUGE_PAGE :]


def _decoded(content: np.ndarray, origin: str) -> Any:
    try:
        return encoding.decode(content)
    except encoding.Unreadable as error:
        raise _refusal(error, origin) from None


def _refusal(error: encoding.Unreadable, origin: str) -> Exception:
    if isinstance(error, encoding.OtherVersion):
        return UnsupportedError(f"{origin}: {error}; upgrade neurun-py, or compile the model again")
    return ModelError(f"{origin}: {error}")
