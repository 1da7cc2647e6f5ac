"""Paths on the command line, and files that appear whole or not at all."""

import os
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from neurun_py.errors import ConfigError, printable

SAMPLE_PREFIX = "sample:"


def located(argument: str) -> Path:
    """A path, where `sample:NAME` is a file that ships in the package."""
    if argument.startswith(SAMPLE_PREFIX):
        return Path(__file__).parents[1] / "data" / argument.removeprefix(SAMPLE_PREFIX)
    return Path(os.path.expanduser(argument))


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


def write_text(path: Path | None, text: str) -> None:
    """Write to a file, or with no path to stdout."""
    text = text if text.endswith("\n") else f"{text}\n"
    if path is None:
        sys.stdout.write(text)
        return
    with replacing(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a .npy of the one array, or a .npz of all."""
    import zipfile

    with replacing(path) as stream:
        if path.suffix.lower() == ".npy":
            np.save(stream, next(iter(arrays.values())))
            return
        # np.savez takes names as keywords, and so fails on a tensor called "file".
        with zipfile.ZipFile(stream, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
