"""ONNX Runtime's functions and switches for a whole process, and the report of what is not honoured."""

from collections.abc import Sequence
from typing import Any

from neurun_py.compat.errors import BadCall
from neurun_py.compat.surface import ONNX_RUNTIME_VERSION

PROVIDER = "CPUExecutionProvider"
_WARNING, _FATAL = 2, 4  # among ONNX Runtime's severities

_default_severity = _WARNING


def report(origin: str, ignored: Sequence[str], severity: int = -1) -> None:
    """A warning or, where the program has asked ONNX Runtime for errors only, a note."""
    if ignored:
        import logging  # see `errors.warn`

        level = logging.INFO if (_default_severity if severity < 0 else severity) > _WARNING else logging.WARNING
        logging.getLogger("neurun_py").log(
            level, f"{origin}: these options of ONNX Runtime are not honoured: {', '.join(ignored)}"
        )


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return ONNX_RUNTIME_VERSION


def set_default_logger_severity(severity: int, /) -> None:
    global _default_severity
    if severity not in range(_FATAL + 1):
        raise BadCall(f"a logger's severity is a number from 0 to {_FATAL}, not {severity!r}")
    _default_severity = severity


def set_default_logger_verbosity(verbosity: int, /) -> None:
    report("neurun-py", [f"set_default_logger_verbosity({verbosity})"] if verbosity else [])


def disable_telemetry_events() -> None:
    """neurun-py sends nothing, so this holds from the start."""


def enable_telemetry_events() -> None:
    report("neurun-py", ["enable_telemetry_events()"])


def set_seed(seed: int, /) -> None:
    report("neurun-py", [f"set_seed({seed})"])


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: Any = None) -> None:
    report("neurun-py", ["preload_dlls() of CUDA's libraries"] if cuda or cudnn else [])
