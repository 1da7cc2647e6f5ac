"""The reader of .tflite and .circle files."""

from neurun_py.frontends.tflite.file import File
from neurun_py.frontends.tflite.model import TfliteModel

__all__ = ["TfliteModel", "read"]


def read(data: bytes, origin: str) -> TfliteModel:
    return TfliteModel(File(data, origin))
