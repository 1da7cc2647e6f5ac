"""Puts the adapters where programs import ONNX Runtime and LiteRT from. It imports neither, nor numpy."""

import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from neurun_py.compat.surface import LITERT, ONNX_RUNTIME, ONNX_RUNTIME_ERRORS, ONNX_RUNTIME_VERSION
from neurun_py.interrupts import imported

if TYPE_CHECKING:
    from neurun_py.config import ConfigLike

_INTERPRETERS = ("ai_edge_litert.interpreter", "tflite_runtime.interpreter")
_REPLACED = {"onnxruntime": ONNX_RUNTIME, **dict.fromkeys(_INTERPRETERS, LITERT)}
# All that is made up where the real package is not installed.
_STAND_INS: dict[str, Mapping[str, str]] = {
    **_REPLACED,
    "onnxruntime.capi": {},
    "onnxruntime.capi._pybind_state": ONNX_RUNTIME | ONNX_RUNTIME_ERRORS,
    "onnxruntime.capi.onnxruntime_pybind11_state": ONNX_RUNTIME | ONNX_RUNTIME_ERRORS,
    "onnxruntime.capi.onnxruntime_inference_collection": ONNX_RUNTIME,
    "ai_edge_litert": {},
    "tflite_runtime": {},
}
# The classes that run a model. A program may already hold them anywhere, and may have derived its own from them.
_RUNNERS = ("InferenceSession", "IOBinding", "Interpreter")
# Where ONNX Runtime is installed these remain its own, since they are about that library.
_KEPT = ("disable_telemetry_events", "enable_telemetry_events", "get_all_providers", "get_version_string")

_config: "ConfigLike" = None
_fallback = False
_displaced: dict[str, dict[str, Any]] = {}
_postponed: list[Callable[[], None]] = []
_finishing = threading.RLock()


def install(config: "ConfigLike" = None, fallback: bool | None = None) -> None:
    """From now on, `onnxruntime` and the `interpreter` of `ai_edge_litert` and `tflite_runtime` run on neurun-py.

    They need not be installed, and may have been imported already. `config` is as for `neurun_py.load`, and applies to
    each model that is loaded from now on. With `fallback`, a model that neurun-py refuses runs on the real runtime,
    with a warning. A later call keeps the earlier value of an argument that it leaves out.
    """
    global _config, _fallback
    if config is not None:
        from neurun_py.config import Config

        _config = Config.of(config)
    if fallback is not None:
        _fallback = bool(fallback)
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    for name, prepare in _WORKER_HOOKS.items():
        if module := sys.modules.get(name):
            prepare(module)
    for name in _REPLACED:
        if module := sys.modules.get(name):
            _take_over(module)
            _rebind_imported_names(module)


def config_or(given: "ConfigLike") -> "ConfigLike":
    return _config if given is None else given


def falls_back() -> bool:
    return _fallback


@functools.cache
def real_interpreter_module() -> Any:
    """A copy of LiteRT's own that nobody else sees, or None if it is not installed."""
    import importlib.util

    for name in _INTERPRETERS:
        package = importlib.import_module(name.partition(".")[0])
        for spec in _real_specs(name, package.__path__):
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)  # type: ignore[union-attr]
            return module
    return None


def displaced(module: str) -> Mapping[str, Any]:
    """What a real module had under the names that are now ours. Empty where that module is not there."""
    finish_import()
    return _displaced.get(module, {})


def finish_import() -> bool:
    """Run ONNX Runtime's own `__init__`, if that has been postponed. Returns whether it was."""
    with _finishing:
        if not _postponed:
            return False
        _postponed.pop()()
        return True


def _ours(names: Mapping[str, str]) -> dict[str, Any]:
    return {name: getattr(imported(f"{__package__}.{home}"), name) for name, home in names.items()}


def _replacements(module: ModuleType) -> dict[str, Any]:
    return {name: value for name, value in _ours(_REPLACED[module.__name__]).items() if name not in _KEPT}


def _take_over(module: ModuleType) -> None:
    ours = _replacements(module)
    theirs = _displaced[module.__name__] = {name: vars(module)[name] for name in ours if name in vars(module)}
    for name in theirs.keys() & _RUNNERS:
        ours[name] = _redirect(theirs[name], ours[name])
    vars(module).update(ours)


def _redirect(real: Any, ours: type) -> type:
    """Make every new instance of `real`, and of its subclasses, one with our methods in front of the real ones."""
    twin = type(ours.__name__, (ours, real), {"__module__": real.__module__.partition(".capi")[0]})

    @functools.cache
    def with_twin(cls: type) -> type:
        if cls is real or issubclass(cls, twin):
            return twin if cls is real else cls
        return type(cls.__name__, (cls, twin), {"__module__": cls.__module__, "__reduce_ex__": _reduce_as(cls)})

    real.__new__ = staticmethod(lambda cls, *_, **__: object.__new__(with_twin(cls)))
    return twin


def _reduce_as(cls: Any) -> Any:
    """Pickle finds a class by its name, which leads to the one that the program defined."""

    def reduce(instance: Any, protocol: int) -> Any:
        function, arguments, *rest = cls.__reduce_ex__(instance, protocol)
        if arguments[:1] == (type(instance),):
            return (_new, (cls,), *rest)
        return (function, arguments, *rest)

    return reduce


def _new(cls: Any) -> Any:
    return cls.__new__(cls)


def _rebind_imported_names(module: ModuleType) -> None:
    """Catch up with each `from onnxruntime import ...` that has already run."""
    replacements = {id(value): vars(module)[name] for name, value in _displaced[module.__name__].items()}
    for name, other in list(sys.modules.items()):
        if issubclass(type(other), ModuleType) and other is not module and not name.startswith("onnxruntime.capi"):
            names = object.__getattribute__(other, "__dict__")  # which does not wake a lazy module
            names.update({key: replacements[id(x)] for key, x in list(names.items()) if id(x) in replacements})


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name in _WORKER_HOOKS and (spawner := next(_real_specs(name, path), None)):
            spawner.loader = _AfterLoading(spawner.loader, _WORKER_HOOKS[name])  # type: ignore[assignment]
            return spawner
        if name.startswith("onnxruntime.") and finish_import() and name in sys.modules:
            return ModuleSpec(name, _Imported(sys.modules.pop(name)))  # type: ignore[arg-type]
        if name not in _STAND_INS:
            return None
        # An interpreter's module holds nothing else, and old builds of it cannot be loaded beside numpy 2.
        real = None if name in _INTERPRETERS else next(_real_specs(name, path), None)
        if real is None or (real.origin is None and name in _REPLACED):  # a mere folder of that name
            is_package = any(other.startswith(f"{name}.") for other in _STAND_INS)
            return ModuleSpec(name, _StandIn(), origin="neurun-py", is_package=is_package)  # type: ignore[arg-type]
        if name in _REPLACED:
            real.loader = _Postponed(real.loader)  # type: ignore[assignment]
        return real

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Clients ask `importlib.metadata` whether ONNX Runtime is there, and in which version."""
        if getattr(context, "name", None) == "onnxruntime" and not any(_real_specs("onnxruntime", None)):
            yield _distribution()


def _real_specs(name: str, path: Sequence[str] | None) -> Iterator[ModuleSpec]:
    finders = (x for x in sys.meta_path if not isinstance(x, _Finder) and hasattr(x, "find_spec"))
    return filter(None, (finder.find_spec(name, path) for finder in finders))


class _StandIn:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_ours(_STAND_INS[module.__name__]))
        if module.__name__ == "onnxruntime":
            vars(module)["__version__"] = ONNX_RUNTIME_VERSION
            for name in _STAND_INS:
                if name.startswith("onnxruntime."):
                    importlib.import_module(name)


class _AfterLoading:
    """The real module's loader, with one more step."""

    def __init__(self, loader: Any, step: Callable[[ModuleType], None]) -> None:
        self._loader, self._step = loader, step

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._step(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _Postponed(_AfterLoading):
    """The loader of an installed ONNX Runtime. Importing that takes longer than we need for a first result.

    So it waits until the program asks for a name or a submodule that is not ours.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader, _take_over)

    def exec_module(self, module: ModuleType) -> None:
        ours, telemetry_is_off = _replacements(module), threading.Event()

        def finish() -> None:
            for name in stand_ins:
                del vars(module)[name]
            _AfterLoading.exec_module(self, module)
            vars(module).update(ours)  # the classes that the program has already seen
            if telemetry_is_off.is_set():
                module.disable_telemetry_events()

        def attribute(name: str) -> Any:
            if name.startswith("__") and name not in ("__all__", "__author__", "__version__"):
                raise AttributeError(name)
            finish_import()
            return getattr(module, name)

        def names() -> list[str]:
            finish_import()
            return dir(module)

        stand_ins = {
            "__getattr__": attribute,
            "__dir__": names,
            "disable_telemetry_events": telemetry_is_off.set,
        }
        vars(module).update(ours | stand_ins)
        _postponed[:] = [finish]


class _Imported:
    """The loader of a submodule that `finish_import` has imported meanwhile."""

    def __init__(self, module: ModuleType) -> None:
        self._module, self._spec = module, module.__spec__

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec


def _distribution() -> Any:
    from importlib.metadata import Distribution
    from pathlib import Path

    class StandIn(Distribution):
        def read_text(self, filename: str) -> str | None:
            fields = f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {ONNX_RUNTIME_VERSION}\n"
            return fields if filename == "METADATA" else None

        def locate_file(self, path: Any) -> Any:
            return Path(path)

    return StandIn()


def _follow_into_workers(spawner: Any) -> None:
    """A worker that is spawned is a new Python. It unpickles its settings before it imports anything."""
    prepared = spawner.get_preparation_data
    spawner.get_preparation_data = lambda *given, **named: {**prepared(*given, **named), "neurun_py": _Installs()}


class _Installs:
    def __reduce__(self) -> tuple[Any, ...]:
        return install, (_config, _fallback)


_WORKER_HOOKS: dict[str, Callable[[Any], None]] = {
    # The modules that prepare a worker process: Python's, and that of joblib's default backend.
    **dict.fromkeys(
        ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn", "loky.backend.spawn"), _follow_into_workers
    ),
    # The server would import the program before it is told of us.
    "multiprocessing.forkserver": lambda server: server.set_forkserver_preload([]),
}
