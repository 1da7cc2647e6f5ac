"""A neural-network inference runtime that runs one model across several backends."""

from typing import TYPE_CHECKING, Any

from neurun_py.errors import BackendError, ConfigError, InputError, ModelError, NeurunError, UnsupportedError
from neurun_py.version import __version__ as __version__

if TYPE_CHECKING:
    from neurun_py.config import Config
    from neurun_py.executable.specs import Quantization, TensorSpec
    from neurun_py.frontends.custom import register_operator
    from neurun_py.session import Session, load, load_compiled
    from neurun_py.shipping import compile

__all__ = [
    "BackendError",
    "Config",
    "ConfigError",
    "InputError",
    "ModelError",
    "NeurunError",
    "Quantization",
    "Session",
    "TensorSpec",
    "UnsupportedError",
    "compile",
    "load",
    "load_compiled",
    "register_operator",
]

# Imported on first use, so that `neurun --help` and a backend's child process start quickly.
_HOMES = {
    "Config": "config",
    "Quantization": "executable.specs",
    "TensorSpec": "executable.specs",
    "Session": "session",
    "load": "session",
    "load_compiled": "session",
    "compile": "shipping",
    "register_operator": "frontends.custom",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from neurun_py.interrupts import imported

    return getattr(imported(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
