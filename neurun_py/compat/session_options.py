"""ONNX Runtime's options, and what each of them means here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any

import numpy as np

from neurun_py.compat import native_options
from neurun_py.compat.environment import PROVIDER
from neurun_py.compat.errors import BadArgument, BadCall
from neurun_py.config import Config


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class ModelEdits:
    """What the options change in the model itself."""

    by_name: dict[str, int] = field(default_factory=dict)  # sizes for open dimensions
    by_denotation: dict[str, int] = field(default_factory=dict)
    initializers: dict[str, np.ndarray] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.by_name or self.by_denotation or self.initializers)


@dataclass(slots=True, eq=False)
class SessionOptions:
    """ONNX Runtime's own class serves as well."""

    intra_op_num_threads: int = 0
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_per_session_threads: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    execution_order: int = ExecutionOrder.DEFAULT
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _edits: ModelEdits = field(default_factory=ModelEdits, repr=False)
    _providers: list[tuple[str, Mapping[str, str]]] = field(default_factory=list, repr=False)
    _libraries: list[str] = field(default_factory=list, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        self._edits.by_name[name] = extent

    def add_free_dimension_override_by_denotation(self, denotation: str, extent: int) -> None:
        self._edits.by_denotation[denotation.lower()] = extent

    def add_initializer(self, name: str, value: Any) -> None:
        self._edits.initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        if len(names) != len(values):
            raise BadArgument(f"add_external_initializers has {len(names)} names for {len(values)} values")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        self._providers.append((name, options))

    def has_providers(self) -> bool:
        return bool(self._providers)

    def register_custom_ops_library(self, path: str) -> None:
        self._libraries.append(path)


@dataclass(slots=True, eq=False)
class RunOptions:
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


class _NoEntry(BadCall, KeyError):
    pass


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise _NoEntry(f"the options have no entry {key}")
    return entries[key]


# Honoured, or true here whatever their value: results are deterministic, and threads between operations serve only
# ORT_PARALLEL, which is reported. `optimized_model_filepath` is left to the session.
_SETTLED = frozenset(
    {"intra_op_num_threads", "inter_op_num_threads", "graph_optimization_level", "use_deterministic_compute"}
    | {"profile_file_prefix", "log_severity_level", "log_verbosity_level", "logid", "optimized_model_filepath"}
)


def with_options(config: Config, options: Any) -> Config:
    """The config, with what the session options say of threads and optimisation."""
    if options.intra_op_num_threads > 0:
        config = replace(config, threads=options.intra_op_num_threads)
    if int(options.graph_optimization_level) == GraphOptimizationLevel.ORT_DISABLE_ALL:
        config = replace(config, optimize=False)
    return config


def ignored_options(options: Any) -> Iterator[str]:
    for option in fields(SessionOptions):
        if option.name not in _SETTLED and not option.name.startswith("_"):
            value = getattr(options, option.name, option.default)
            if getattr(value, "value", value) != option.default:
                yield f"{option.name}={getattr(value, 'name', value)}"
    yield from entries(options)
    yield from ignored_providers(getattr(options, "_providers", ()), None)
    if native_options.is_native(options) and options.has_providers():
        yield "the providers of the options"
    yield from (f"the operators of {path}" for path in getattr(options, "_libraries", ()))


def entries(options: Any) -> list[str]:
    return [f"{key}={value}" for key, value in entries_by_key(options).items()]


def entries_by_key(options: Any) -> dict[str, str]:
    """Those of session or run options."""
    return native_options.entries(options) if native_options.is_native(options) else getattr(options, "_entries", {})


def ignored_providers(providers: Sequence[Any] | None, options: Sequence[Mapping[str, Any]] | None) -> Iterator[str]:
    given = list(options or ())
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name, own = (provider, {}) if isinstance(provider, str) else provider
        if name == PROVIDER:
            given.append(own)
        else:
            yield f"the provider {name}"
    yield from (f"{key}={value}" for settings in given for key, value in settings.items())
