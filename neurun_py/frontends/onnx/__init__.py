"""The ONNX reader."""

from neurun_py.frontends.model import Model
from neurun_py.frontends.onnx.model import OnnxModel
from neurun_py.frontends.onnx.parser import parse
from neurun_py.frontends.onnx.tensors import DataFiles


def read(data: bytes, origin: str, data_files: DataFiles) -> Model:
    return OnnxModel(parse(data, origin, data_files))
