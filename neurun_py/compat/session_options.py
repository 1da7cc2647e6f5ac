"""ONNX Runtime's options, and what each of them means here."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any

from neurun_py.config import Config

logger = logging.getLogger("neurun_py")

PROVIDER = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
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
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        """It changes nothing: every run is planned for its exact shapes."""


@dataclass(slots=True)
class RunOptions:
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


# Honoured, or true here whatever their value: results are deterministic, and ONNX Runtime's log does not exist.
_SETTLED = frozenset(
    {"intra_op_num_threads", "graph_optimization_level", "use_deterministic_compute", "profile_file_prefix"}
    | {"log_severity_level", "log_verbosity_level", "logid", "_entries"}
)


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def with_options(config: Config, options: Any) -> Config:
    """The config, with what the session options say of threads and optimisation."""
    if options.intra_op_num_threads:
        config = replace(config, threads=options.intra_op_num_threads)
    if int(options.graph_optimization_level) == GraphOptimizationLevel.ORT_DISABLE_ALL:
        config = replace(config, optimize=False)
    return config


def ignored_options(options: Any) -> Iterator[str]:
    for option in fields(SessionOptions):
        value = getattr(options, option.name, option.default)
        # Operations always run one after another, as with one thread between them.
        honoured = (0, 1) if option.name == "inter_op_num_threads" else (option.default,)
        if option.name not in _SETTLED and getattr(value, "value", value) not in honoured:
            yield f"{option.name}={getattr(value, 'name', value)}"
    yield from (f"{key}={value}" for key, value in getattr(options, "_entries", {}).items())


def ignored_providers(providers: Sequence[Any] | None, options: Sequence[Mapping[str, Any]] | None) -> Iterator[str]:
    given = list(options or ())
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name, own = (provider, {}) if isinstance(provider, str) else provider
        if name == PROVIDER:
            given.append(own)
        else:
            yield f"the provider {name}"
    yield from (f"{key}={value}" for settings in given for key, value in settings.items())


def report(origin: str, ignored: Sequence[str]) -> None:
    if ignored:
        logger.warning(f"{origin}: these options of ONNX Runtime are not honoured: {', '.join(ignored)}")
