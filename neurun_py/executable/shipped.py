"""A compiled model: a `Contents`, and after it the bytes of each of its builds."""

from collections.abc import Mapping
from typing import Any

from neurun_py.executable.records import Executable, Lazy, Range
from neurun_py.executable.targets import Processor
from neurun_py.executable.tuples import Record


class Listed(Record):
    """A build, as the contents list it."""

    target: str
    needs: Processor
    nbytes: int


class Contents(Record):
    release: str  # that wrote it
    builds: tuple[Listed, ...]


class Build(Record):
    """All that a session needs of a model on one target. The keys are those of `session.catalog`."""

    shapes: Mapping[str, tuple[int, ...]]  # as `load` takes them, where they are fixed
    outputs: tuple[str, ...] | None
    default_threads: int | None
    facts: Mapping[str, Any]
    # By the most threads that they are cut for, and then by key.
    executables: Mapping[int, Mapping[str, tuple[tuple[Range, Lazy[Executable]], ...]]]
