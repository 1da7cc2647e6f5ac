"""Tells a model's format from its bytes. Only that format's reader is imported, which keeps start-up short."""

from pathlib import Path

from neurun_py.errors import ModelError, UnsupportedError
from neurun_py.executable import limits
from neurun_py.frontends.model import Model
from neurun_py.interrupts import imported

FLATBUFFER_READERS = {b"TFL3": "tflite", b"CIR0": "tflite", b"TOSA": "tosa"}
ORT_MAGIC = b"ORTM"
# ONNX has no magic. A ModelProto opens with the tag of one of its fields, nearly always that of `ir_version`.
ONNX_FIRST_BYTES = b"\x08\x12\x1a\x3a\x42"


def read_bytes(data: bytes, origin: str, folder: Path | None = None, resolved: Path | None = None) -> Model:
    """Read one model file. `origin` names it in errors, and `folder` is where its external data may lie.

    Where the file is a link, as in Hugging Face's cache, its data may also lie in its target's folder, `resolved`.
    """
    check_size(len(data), origin)
    folder = folder and folder.absolute()
    model = _parse(data, origin, tuple(filter(None, (folder, resolved))))
    model.source = (data, origin, folder, resolved)
    return model


def _parse(data: bytes, origin: str, folders: tuple[Path, ...]) -> Model:
    if reader := FLATBUFFER_READERS.get(data[4:8]):
        return imported(f"{__package__}.{reader}").read(data, origin)
    if data[4:8] == ORT_MAGIC:
        raise UnsupportedError(
            f"{origin}: ONNX Runtime's .ort format is not supported; load the .onnx that it was made from"
        )
    if not data:
        raise ModelError(f"{origin}: the file is empty")
    if is_onnx(data[:8]):
        return imported(f"{__package__}.onnx").read(data, origin, folders)
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{origin}: it is a Git LFS pointer, not the model; fetch that with `git lfs pull`")
    raise ModelError(f"{origin}: it is not a .tflite, .circle, .onnx or .tosa model, nor an nnpackage")


def is_onnx(head: bytes) -> bool:
    return bool(head) and head[4:8] not in FLATBUFFER_READERS and head[0] in ONNX_FIRST_BYTES


def may_be_mapped(head: bytes) -> bool:
    """Whether the format's reader checks the file before each later look at a weight."""
    return is_onnx(head) or FLATBUFFER_READERS.get(head[4:8]) == "tflite"


def check_size(nbytes: int, origin: str) -> None:
    if nbytes > limits.MODEL_FILE_BYTES:
        raise ModelError(f"{origin}: its {nbytes} bytes are more than the limit of {limits.MODEL_FILE_BYTES}")
