"""Stand-ins for LiteRT's `Interpreter` and ONNX Runtime's `InferenceSession`."""

from neurun_py.compat.inference_session import InferenceSession
from neurun_py.compat.interpreter import Interpreter, OpResolverType
from neurun_py.compat.session_options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
)

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "Interpreter",
    "OpResolverType",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
]
