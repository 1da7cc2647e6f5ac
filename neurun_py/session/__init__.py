"""What `load` returns."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from neurun_py.errors import UnsupportedError
from neurun_py.executable import limits
from neurun_py.executable.arrays import aligned
from neurun_py.executable.specs import TensorSpec
from neurun_py.executable.targets import Processor
from neurun_py.interrupts import imported
from neurun_py.runtime import chain
from neurun_py.session import report
from neurun_py.session.catalog import Catalog
from neurun_py.session.loaded import LoadedModel

# Each way to load imports only its own catalog.
if TYPE_CHECKING:
    from neurun_py.config import Config, ConfigLike
    from neurun_py.files import Source
    from neurun_py.session.cached import CachedCatalog
    from neurun_py.session.shipped import ShippedCatalog
    from neurun_py.session.stream import Stream

PICKLE_VERSION = 1


def load(
    model: "Source",
    config: "ConfigLike" = None,
    *,
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
) -> "Session":
    """Load a .tflite, .circle, .onnx or .tosa model, from a path or from bytes, an nnpackage, or an `ExportedProgram`.

    `config` is the path of a YAML file, a dict of the same keys, or a `Config`; `threads` overrides its key.
    `shapes` binds open dimensions now, or resizes the inputs of a .tflite or .circle model.
    `outputs` names the tensors to return instead of the model's own; what they do not need is dropped.
    """
    return Session(imported(f"{__name__}.cached").open_catalog(model, config, threads), shapes, outputs)


def load_compiled(path: str | os.PathLike[str], *, threads: int | None = None, mmap: bool = False) -> "Session":
    """Load what `neurun_py.compile` wrote. The file holds machine code, so it must be as trusted as a program.

    With `mmap` the file is not read but mapped, so processes share it, and nobody may write to it meanwhile.
    """
    if not (threads is None or (type(threads) is int and 1 <= threads <= limits.THREADS)):
        threads = imported("neurun_py.config").Config(threads=threads, origin="load_compiled").threads
    return _shipped_session(imported(f"{__name__}.shipped").open_compiled(path, threads, mmap))


def _shipped_session(catalog: "ShippedCatalog") -> "Session":
    return Session(catalog, catalog.build.shapes, catalog.build.outputs)


class Session:
    """What `load` returns. It may be called from many threads at once, survives a fork, and pickles."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: Mapping[str, str]
    labels: tuple[str, ...]  # from a label file packed into the model

    def __init__(
        self, catalog: Catalog, shapes: Mapping[str, Sequence[int]] | None = None, outputs: Sequence[str] | None = None
    ) -> None:
        self._loaded = loaded = LoadedModel(catalog, shapes, outputs)
        self._plans = loaded.plans
        self.inputs, self.outputs = loaded.inputs, loaded.outputs
        self.metadata, self.labels = dict(loaded.interface.metadata), loaded.interface.labels

    def run(self, inputs: Mapping[str, Any] | Any) -> dict[str, np.ndarray]:
        """Run on a dict of arrays by input name, or on one array. The results are new arrays, in the model's order."""
        latest = self._plans.latest
        # Inputs like the latest need no second check.
        if latest is None or (results := latest.plan.repeat(inputs)) is None:
            return self._loaded.run(inputs)
        if latest.plan.is_whole:
            return results
        return chain.finish(
            self._plans, latest.plan, inputs if type(inputs) is dict else {self.inputs[0].name: inputs}, results
        )

    def stream(self, feedback: Mapping[str, str] | None = None, *, last_logits: bool = False) -> "Stream":
        """The model with a state that carries over from run to run: its variables and key-value caches.

        `feedback` maps further outputs to the inputs that they become in the next run. With `last_logits`, the output
        `logits` has only the last position, and the others are not computed.
        """
        from neurun_py.session.feedback import pairs_of
        from neurun_py.session.stream import Stream

        return Stream(self._loaded, pairs_of(self._loaded, feedback), last_logits)

    def lir(self, verbose: bool = False) -> str:
        """The plan as text: that of the latest shapes, where there are open dimensions."""
        return report.lir(self._loaded.sections(), self._loaded.catalog.explained if verbose else None)

    def describe(self) -> dict[str, Any]:
        """The plan as data: what `neurun dump --format json` prints."""
        return report.describe(self._loaded.sections())

    def __repr__(self) -> str:
        return f"<neurun_py.Session of {self._loaded.origin}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from neurun_py.session.cached import CachedCatalog

        loaded, catalog = self._loaded, self._loaded.catalog
        if not isinstance(catalog, CachedCatalog):
            shipped = cast("ShippedCatalog", catalog)
            return _unpickle_compiled, (
                shipped.content.tobytes(),
                tuple(shipped.needs),
                shipped.origin,
                shipped.threads,
            )
        files = catalog.files
        source = bytes(files.main.content()), files.origin, files.folder, files.resolved
        fields = PICKLE_VERSION, source, catalog.config, loaded.shapes, loaded.variant.outputs
        if files.folder or not files.data_files:
            return _unpickle, fields
        return _unpickle, (*fields, {name: bytes(data.content()) for name, data in files.data_files.items()})


def inside(session: Session) -> LoadedModel:
    """For the command, the adapters and the benchmarks. It is not part of the public surface."""
    return session._loaded


def config_of(session: Session) -> "Config":
    return inside(session).catalog.compiler.config


def reconfigured(session: Session, config: "Config") -> Session:
    """The same model, shapes and outputs under another config."""
    loaded = inside(session)
    return Session(cast("CachedCatalog", loaded.catalog).for_config(config), loaded.shapes, loaded.variant.outputs)


def _unpickle(version: int, *fields: Any) -> Session:
    if version != PICKLE_VERSION:
        raise UnsupportedError(f"the pickled session has version {version}, but this release reads {PICKLE_VERSION}")
    return _restore(*fields)


def _unpickle_compiled(content: bytes, needs: tuple[Any, ...], origin: str, threads: int) -> Session:
    """The content states its own version."""
    from neurun_py.session.shipped import ShippedCatalog

    return _shipped_session(
        ShippedCatalog(aligned(np.frombuffer(content, np.uint8)), Processor(*needs), origin, threads)
    )


def _restore(
    source: tuple[Any, ...],
    config: "Config",
    shapes: Any = None,
    outputs: Any = None,
    data: Mapping[str, bytes] | None = None,
) -> Session:
    """Pickles from before there was a version name this function. `data` has the weights that are in no file."""
    from neurun_py.cache.snapshots import Snapshot
    from neurun_py.files import ModelFiles
    from neurun_py.session.cached import CachedCatalog

    content, origin, *folders = source
    files = ModelFiles(Snapshot(content), origin, *[each and os.fspath(each) for each in folders])
    files.data_files = {name: Snapshot(each) for name, each in (data or {}).items()}
    return Session(CachedCatalog(files, config), shapes, outputs)
