"""ONNX's protobuf classes, without the rest of its package.

`import onnx` takes over a second, nearly all of it to register 8-bit and 4-bit float types with numpy: longer than
loading most models. The module that protoc generated needs only protobuf, so it is run on its own.
"""

import importlib
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING


def _generated_module() -> ModuleType:
    package = importlib.util.find_spec("onnx")
    path = Path(package.origin).with_name("onnx_ml_pb2.py") if package and package.origin else None
    spec = importlib.util.spec_from_file_location(f"{__name__}.generated", path) if path and path.is_file() else None
    if not spec or not spec.loader:
        return importlib.import_module("onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import onnx as pb
else:
    pb = _generated_module()

__all__ = ["pb"]
