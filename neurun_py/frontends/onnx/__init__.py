"""The ONNX reader."""

from pathlib import Path

from neurun_py.frontends.model import Model
from neurun_py.frontends.onnx.model import OnnxModel
from neurun_py.frontends.onnx.parser import parse


def read(data: bytes, origin: str, folder: Path | None = None) -> Model:
    """Parse a model. `folder` holds its external data, and is None for a model that is no file."""
    return OnnxModel(parse(data, origin, folder))
