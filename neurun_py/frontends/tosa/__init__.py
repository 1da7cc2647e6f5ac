"""The reader of .tosa files. It needs none of Arm's tools."""

from neurun_py.frontends.model import Model
from neurun_py.frontends.tosa.file import read_file
from neurun_py.frontends.tosa.model import TosaModel


def read(data: bytes, origin: str) -> Model:
    file = read_file(data, origin)
    return TosaModel(file, file.inputs, file.outputs)
