"""The catalog of `load`: it looks in the cache, and otherwise asks the compiler, which it imports only then."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from neurun_py.cache import folder, release, stamps
from neurun_py.cache.store import MOST_RANGES, Store, Weights
from neurun_py.config import Config, ConfigLike, operators, schema
from neurun_py.executable.ranges import Feed
from neurun_py.executable.records import Executable, Lazy, Range
from neurun_py.files import ModelFiles, Source, open_model
from neurun_py.interrupts import imported
from neurun_py.runtime import processor
from neurun_py.runtime.cores import default_threads
from neurun_py.session.catalog import Catalog

if TYPE_CHECKING:
    from neurun_py.compiler.stages import CompiledStage, StageCompiler
    from neurun_py.session.compiling import ModelCompiler

# Plans of any other backend depend on code, or on a device, that no key covers.
_CACHED_BACKENDS = {"cpu", "acl_like", "reference"}
_VARIABLES = ("NEURUN_GUARD_ARENA", "NEURUN_TILES")
_ABOUT = "0.fact"  # in a model's folder: its path, for `neurun cache`, and the locations of its external data


class CachedCatalog(Catalog):
    def __init__(self, files: ModelFiles, config: Config) -> None:
        super().__init__()
        self.files, self.config = files, config
        self.origin, self.threads = files.origin, config.threads or default_threads()
        self._compiler: ModelCompiler | None = None
        self._holds_a_value = False  # of an input, in a later stage or a body
        self._unstored: set[str] = set()
        home = self._home()
        self._weights = Weights(home) if home else None
        self._store = self._open_store(home) if home else None

    @property
    def compiler(self) -> "ModelCompiler":
        if not self._compiler:
            with imported("neurun_py.building").collection_paused():
                make = imported("neurun_py.session.compiling").ModelCompiler
                self._compiler = self._compiler or make(self.files, self.config, self.threads, self._weights)
        return self._compiler

    def for_config(self, config: Config) -> "CachedCatalog":
        """One for a trial, which shares the parsed model and the weights, and stores nothing."""
        other = CachedCatalog(self.files, replace(config, cache=False, tuned_for=None, threads=self.threads))
        other._compiler = self.compiler.for_config(other.config)
        return other

    def _recall(self, key: str, compute: Callable[[], Any]) -> Any:
        value = self._store.recall(key) if self._store else None
        if value is None:
            value = compute()
            if self._store and self._may_write():
                self._store.remember(key, value)
        return value

    def _find(self, key: str, serves: Callable[[Range], bool]) -> Executable | None:
        return self._store.find(key, serves) if self._store else None

    def _compile(
        self, key: str, stage: Lazy["StageCompiler"], feed: Feed, has_values: bool
    ) -> "tuple[Executable, CompiledStage] | None":
        made = self.compiler.compile(stage, feed, has_values)
        if not made:
            return None
        if made[1].range.trace.pinned_values or self._holds_a_value:
            self._holds_a_value |= bool(made[0].inner)  # they may get it as a constant
            self._unstored.add("a plan holds the value of an input")
        elif made[0].callbacks:
            self._unstored.add("a plan has a step in Python")
        elif self._store and self._may_write():
            return self._store.keeping(key, made[0]), made[1]
        else:
            self._unstored.add("the cache is off, or is not for a plug-in, a device or a custom operator")
        return made

    def why_unstored(self) -> list[str]:
        """Of the plans that have been compiled."""
        is_overfull = bool(self._store and self._store.is_overfull)
        return sorted(self._unstored) + [f"a stage has more than {MOST_RANGES} plans"] * is_overfull

    def _may_write(self) -> bool:
        return self.files.may_cache and not (self._compiler and self._compiler.has_custom_operators)

    def _home(self) -> str | None:
        """The model's folder, unless the cache is not for it."""
        config, files = self.config, self.files
        named = {*(config.backends or ()), *config.ops.values(), *config.nodes.values(), *config.options}
        if not (config.cache and named <= _CACHED_BACKENDS and folder.root()):
            return None
        # Bytes are never stored, but may equal a file that is. Only then are they worth hashing.
        if not (files.may_cache or folder.has_model_of(files.main.nbytes)):
            return None
        return folder.among_models(files.main.name) if release.digest() else None

    def _open_store(self, home: str) -> Store:
        config, files = self.config, self.files
        data = [(location, files.data_files[location].name) for location in self._data_locations(home)]
        keys = {key: getattr(config, key) for key in schema.KEYS} | {"threads": self.threads, "tuned_for": None}
        variables = [os.environ.get(name) or "" for name in _VARIABLES]
        compiler = release.digest(), processor.target().name, variables, sorted(operators.REGISTERED)
        assert self._weights
        return Store(home, stamps.digest(compiler, keys, data), self._weights)

    def _data_locations(self, home: str) -> list[str]:
        """They are opened now, since the user may overwrite them before the compiler needs them."""
        if about := folder.read(os.path.join(home, _ABOUT)):
            try:
                return [location for location in about[1] if self.files.data_file(location)]
            except (OSError, ValueError):
                pass  # the reader has the better words for it
        self.compiler  # noqa: B018 (reading the model opens its data)
        locations = sorted(self.files.data_files)
        if self._may_write():
            folder.write(os.path.join(home, _ABOUT), (self.origin, locations))
        return locations


def open_catalog(model: Source, given: ConfigLike, threads: int | None = None) -> CachedCatalog:
    config = Config.of(given)
    files = open_model(model, config.cache)
    config = files.configured(config)
    return CachedCatalog(files, config if threads is None else replace(config, threads=threads))


def origin_of(home: str) -> str | None:
    """The path from which the model of this folder was first loaded."""
    if os.path.basename(home).startswith(folder.GRAPH):
        return "(a graph from PyTorch, without its weights)"
    about = folder.read(os.path.join(home, _ABOUT))
    return about and about[0]
