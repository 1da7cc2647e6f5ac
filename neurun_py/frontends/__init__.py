"""Readers: a file becomes a `Model`, from which graphs are built."""

import os
import stat
from pathlib import Path
from typing import cast

from neurun_py.errors import ModelError, printable
from neurun_py.frontends.formats import check_size, may_be_mapped, read_bytes
from neurun_py.frontends.model import Binding, Model, ValueNeeded
from neurun_py.ir.mapped import mapped

__all__ = ["Binding", "Model", "ValueNeeded", "read", "read_bytes"]

FROM_BYTES = "model bytes"
ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")


def read(source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> Model:
    """Read a model from a path or from bytes. The content, not the name, tells the format."""
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        if data.startswith(ZIP_MAGIC):
            raise ModelError(f"{FROM_BYTES}: it is a zip; load an nnpackage by its path")
        return read_bytes(data, FROM_BYTES)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model is a path or bytes, not {type(source).__name__}")
    path = Path(source)
    origin = printable(str(path))
    contents = _package_or_contents(path, origin)
    if contents is None:
        from neurun_py.frontends import nnpackage  # zipfile is slow to import

        return nnpackage.read(path)
    return read_bytes(contents, origin, path.parent, path.resolve().parent)


def _package_or_contents(path: Path, origin: str) -> bytes | None:
    """The file's bytes, or None for a folder or a zip."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{origin}: it is neither a regular file nor a folder")
        check_size(status.st_size, origin)
        with path.open("rb", buffering=0) as file:
            if (head := file.read(8)).startswith(ZIP_MAGIC):
                return None
            if may_be_mapped(head) and (mapping := mapped(file, path)):
                return cast(bytes, mapping)  # the reader only slices it
            file.seek(0)
            return file.read()
    except (OSError, ValueError) as error:
        raise ModelError(f"{origin}: cannot read it: {getattr(error, 'strerror', None) or error}") from None
    except MemoryError:
        raise ModelError(f"{origin}: there is not enough memory to read it") from None
