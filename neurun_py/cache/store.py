"""What the cache holds of one model: facts, executables, and the packed weights that those share."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from os.path import basename, join
from typing import Any

import numpy as np

from neurun_py.cache import folder, release, stamps
from neurun_py.executable.arrays import aligned_view, as_bytes
from neurun_py.executable.records import Executable, Lazy, Range

# A smaller array is stored with each executable that uses it.
LEAST_SHARED_BYTES = 4096
# Of one stage and one signature. Some models need a plan for each shape, and a search opens them all.
MOST_RANGES = 64

# The name of a file of weights, and a number among its arrays.
_Location = tuple[str, int]


class Weights:
    """Files of arrays, in which an array is found by its content. So plans share it, whichever process made them."""

    def __init__(self, home: str) -> None:
        self._home = home
        self._files: dict[str, Any] = {}  # each a digest and an array in turn, or None if it is unusable
        self._by_content: dict[int, dict[str, _Location]] = {}  # by size, and then by digest
        self._by_identity: dict[int, tuple[weakref.ref[np.ndarray], _Location]] = {}

    def array(self, location: _Location) -> np.ndarray | None:
        content = self._file(location[0])
        return content and content[location[1]][1]

    def shared(self, packed: np.ndarray) -> np.ndarray | None:
        """The stored array that equals a newly packed one."""
        if packed.nbytes < LEAST_SHARED_BYTES or not self._stored_sizes().get(packed.nbytes):
            return None
        location = self._by_content[packed.nbytes].get(_digest(packed))
        if location is None or (stored := self.array(location)) is None:
            return None
        return self._located(aligned_view(stored, packed.shape, packed.dtype), location)

    def store(self, arrays: list[np.ndarray]) -> list[_Location] | None:
        """Where each of them now lies. None if they could not be stored."""
        present = set(folder.names_in(self._home))
        unplaced = [array for array in arrays if not (at := self._location(array)) or at[0] not in present]
        digests, stored = list(map(_digest, unplaced)), self._stored_sizes()
        new = {}
        for array, digest in zip(unplaced, digests, strict=True):
            if (location := stored.get(array.nbytes, {}).get(digest)) and location[0] in present:
                self._located(array, location)
            else:
                new[digest] = array
        name = f"{stamps.digest(*new)}.weights"
        if new and not folder.write(join(self._home, name), [(digest, as_bytes(x)) for digest, x in new.items()]):
            return None
        numbers = {digest: number for number, digest in enumerate(new)}
        for array, digest in zip(unplaced, digests, strict=True):
            if digest in numbers:
                self._located(array, (name, numbers[digest]))
        if new:
            self._files.pop(name, None)  # it may have been found damaged
        return [self._by_identity[id(array)][1] for array in arrays]

    def _location(self, array: np.ndarray) -> _Location | None:
        reference, location = self._by_identity.get(id(array), (None, None))
        return location if reference and reference() is array else None

    def _located(self, array: np.ndarray, location: _Location) -> np.ndarray:
        self._by_identity[id(array)] = weakref.ref(array), location
        return array

    def _stored_sizes(self) -> dict[int, dict[str, _Location]]:
        for name in folder.names_in(self._home):
            if name.endswith(".weights"):
                self._file(name)
        return self._by_content

    def _file(self, name: str) -> Any:
        if name not in self._files:
            content = self._files[name] = folder.read(join(self._home, name))
            for number, (digest, array) in enumerate(content or ()):
                self._by_content.setdefault(array.nbytes, {})[digest] = name, number
        return self._files[name]


def _digest(array: np.ndarray) -> str:
    return stamps.sha256(as_bytes(array).data).hexdigest()[:32]


class Store:
    """`settings` is a digest of all that decides a plan, beside the model's main file and the keys given here."""

    def __init__(self, home: str, settings: str, weights: Weights) -> None:
        self._home, self._settings, self._weights = home, settings, weights
        self.is_overfull = False  # whether a plan has found no room among `MOST_RANGES`

    def recall(self, key: str) -> Any:
        return folder.read(join(self._home, f"{stamps.digest(self._settings, key)}.fact"))

    def remember(self, key: str, value: Any) -> None:
        if release.is_unchanged():
            folder.write(join(self._home, f"{stamps.digest(self._settings, key)}.fact"), value)

    def find(self, key: str, serves: Callable[[Range], bool]) -> Executable | None:
        for name in self._ranges(key):
            entry = folder.read(join(self._home, name))
            if entry and serves(entry[0].range):
                executable, locations = entry
                pairs = zip(executable.arrays, locations, strict=True)
                arrays = [own if location is None else self._weights.array(location) for own, location in pairs]
                if all(array is not None for array in arrays):
                    return executable._replace(arrays=tuple(arrays))
        return None

    def keeping(self, key: str, executable: Executable) -> Executable:
        """The same executable, which is stored once its code has been compiled."""
        path = join(self._home, f"{stamps.digest(self._settings, key)}.{executable.name}.plan")

        def compile_and_store() -> Any:
            is_full = sum(name != basename(path) for name in self._ranges(key)) >= MOST_RANGES
            self.is_overfull |= is_full
            if is_full or not release.is_unchanged():
                return executable.code.get()
            large = [array for array in executable.arrays if array.nbytes >= LEAST_SHARED_BYTES]
            locations = _beside(executable.code.get, lambda: self._weights.store(large))
            if locations is not None:
                remaining = iter(locations)
                places = [next(remaining) if x.nbytes >= LEAST_SHARED_BYTES else None for x in executable.arrays]
                own: Any = tuple(
                    x if place is None else None for x, place in zip(executable.arrays, places, strict=True)
                )
                folder.write(path, (executable._replace(arrays=own), places))
                folder.trim_if_due()
            return executable.code.get()

        return executable._replace(code=Lazy(lambda: _while_building(compile_and_store)))

    def _ranges(self, key: str) -> Iterator[str]:
        start = f"{stamps.digest(self._settings, key)}."
        return (name for name in folder.names_in(self._home) if name.startswith(start) and name.endswith(".plan"))


def _while_building(work: Callable[[], Any]) -> Any:
    from neurun_py.building import BUILDING  # it imports `logging`

    with BUILDING:
        return work()


def _beside(compute: Callable[[], object], write: Callable[[], Any]) -> Any:
    """The result of `write`, which mostly waits for the disk, and so runs in a thread while this one computes."""
    with contextlib.ExitStack() as stack:
        try:
            from concurrent.futures import ThreadPoolExecutor

            written = stack.enter_context(ThreadPoolExecutor(1, "neurun-store")).submit(write)
        except RuntimeError:  # no thread can be started, as once the main one has ended
            return write()
        compute()
        return written.result()
