"""A model's files, as they were when it was loaded. Nothing here parses a model."""

import os
import stat
import sys
from typing import TYPE_CHECKING, TypeAlias

from neurun_py.cache.folder import absolute
from neurun_py.cache.snapshots import Snapshot, snapshot
from neurun_py.errors import ModelError, printable
from neurun_py.files.model_files import ModelFiles, check_size, format_of

if TYPE_CHECKING:
    from torch.export import ExportedProgram

__all__ = ["ModelFiles", "open_model"]

FROM_BYTES = "model bytes"
ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ExportedProgram"


def open_model(source: Source, may_cache: bool = False) -> ModelFiles:
    """From a path or from bytes. Only with `may_cache`, and only from a path, does any of it reach the cache."""
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        if data.startswith(ZIP_MAGIC):
            raise ModelError(f"{FROM_BYTES}: it is a zip; load an nnpackage by its path")
        return ModelFiles(Snapshot(data), FROM_BYTES)
    if not isinstance(source, str | os.PathLike):
        return _from_pytorch(source, may_cache)
    path = os.fsdecode(source)
    origin = printable(path)
    main = _unless_package(path, origin, may_cache)
    if main is None:
        from neurun_py.files import nnpackage  # zipfile is slow to import

        return nnpackage.read(path, may_cache)
    return ModelFiles(main, origin, *folders_of(path), may_cache)


def folders_of(path: str) -> tuple[str, str]:
    """Those of a file and, if it is a link, of its target."""
    return os.path.dirname(absolute(path)), os.path.dirname(os.path.realpath(path))


def _from_pytorch(source: object, may_cache: bool) -> ModelFiles:
    export, nn = sys.modules.get("torch.export"), sys.modules.get("torch.nn")
    if export and isinstance(source, export.ExportedProgram):
        from neurun_py.files import exported

        return exported.read(source, may_cache)
    advice = "; pass it through torch.export.export first" if nn and isinstance(source, nn.Module) else ""
    raise ModelError(f"a model is a path or bytes, not {type(source).__name__}{advice}")


def _unless_package(path: str, origin: str, may_cache: bool) -> Snapshot | None:
    """None for a folder or a zip."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{origin}: it is neither a regular file nor a folder")
        check_size(status.st_size, origin)
        with open(path, "rb", buffering=0) as file:
            if (head := file.read(8)).startswith(ZIP_MAGIC):
                return None
            return snapshot(file, absolute(path), may_cache and format_of(head) is not None)
    except (OSError, ValueError) as error:
        raise ModelError(f"{origin}: cannot read it: {getattr(error, 'strerror', None) or error}") from None
    except MemoryError:
        raise ModelError(f"{origin}: there is not enough memory to read it") from None
