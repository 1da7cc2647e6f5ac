"""Files that appear whole or not at all."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from neurun_py.errors import ConfigError, printable


def check_target(path: Path, *sources: Path | None) -> None:
    """Refuse, before any work is done, a file that cannot be written or that is one of the command's own inputs."""
    if os.path.isdir(path):
        raise ConfigError(f"{printable(str(path))}: cannot write it: it is a folder")
    if not os.path.isdir(path.parent):
        raise ConfigError(f"{printable(str(path))}: cannot write it: its folder does not exist")
    if os.path.isfile(path) and any(source and os.path.exists(source) and path.samefile(source) for source in sources):
        raise ConfigError(f"{printable(str(path))}: it is also an input, and would be overwritten")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` once it is complete."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".neurun-{os.urandom(6).hex()}.partial")
    try:
        # A device or a pipe, such as /dev/null, is written to, never replaced.
        if path.exists() and not path.is_file():
            with open(path, "wb") as stream:
                yield stream
            return
        with open(partial, "xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            partial.chmod(stat.S_IMODE(target.stat().st_mode))
        partial.replace(target)
    except OSError as error:
        raise ConfigError(f"{printable(str(path))}: cannot write it: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            partial.unlink()
