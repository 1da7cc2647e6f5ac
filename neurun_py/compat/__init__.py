"""Stand-ins for LiteRT's `Interpreter` and ONNX Runtime's `InferenceSession`, and `install` to put them in place."""

# ruff: noqa: F401 (`__all__` comes from the table of names)

from typing import TYPE_CHECKING, Any

from neurun_py.compat.installation import install
from neurun_py.compat.surface import LITERT, ONNX_RUNTIME, ONNX_RUNTIME_VERSION

if TYPE_CHECKING:
    from neurun_py.compat.environment import (
        disable_telemetry_events,
        enable_telemetry_events,
        get_all_providers,
        get_available_providers,
        get_device,
        get_version_string,
        preload_dlls,
        set_default_logger_severity,
        set_default_logger_verbosity,
        set_seed,
    )
    from neurun_py.compat.inference_session import InferenceSession, ModelMetadata, NodeArg
    from neurun_py.compat.interpreter import (
        Delegate,
        Interpreter,
        InterpreterWithCustomOps,
        OpResolverType,
        SignatureRunner,
        load_delegate,
    )
    from neurun_py.compat.session_options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
    )
    from neurun_py.compat.values import IOBinding, OrtValue

__version__ = ONNX_RUNTIME_VERSION  # for `import neurun_py.compat as ort`

# Imported on first use: a program under the launcher may set variables that numpy reads as it is imported.
_HOMES = ONNX_RUNTIME | LITERT
__all__ = ["install"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from neurun_py.interrupts import imported

    return getattr(imported(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
