"""Hands a model to the reader of its format, and imports no other."""

from typing import cast

from neurun_py.errors import ModelError, UnsupportedError
from neurun_py.executable.encoding import MAGIC
from neurun_py.files.model_files import ModelFiles, format_of
from neurun_py.frontends.model import Model
from neurun_py.interrupts import imported


def parse(files: ModelFiles) -> Model:
    data, origin = cast(bytes, files.main.content()), files.origin  # a mapping serves as well
    head = data[:32]
    if head[4:8] == b"ORTM":
        raise UnsupportedError(
            f"{origin}: ONNX Runtime's .ort format is not supported; load the .onnx that it was made from"
        )
    if kind := format_of(head):
        reader = imported(f"{__package__}.{kind}")
        return reader.read(data, origin, files.data_file) if kind == "onnx" else reader.read(data, origin)
    if not data:
        raise ModelError(f"{origin}: the file is empty")
    if head.startswith(MAGIC):
        raise ModelError(
            f"{origin}: it is a compiled model, which holds machine code; "
            "if you trust it as you would a program, open it with load_compiled (--compiled)"
        )
    if head.startswith(b"version https://git-lfs"):
        raise ModelError(f"{origin}: it is a Git LFS pointer, not the model; fetch that with `git lfs pull`")
    raise ModelError(f"{origin}: it is not a .tflite, .circle, .onnx or .tosa model, nor an nnpackage")
