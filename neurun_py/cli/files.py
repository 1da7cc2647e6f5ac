"""Paths on the command line, and the files that commands write."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from neurun_py.files.writing import replacing

SAMPLE_PREFIX = "sample:"


def located(argument: str) -> Path:
    """A path, where `sample:NAME` is a file that ships in the package."""
    if argument.startswith(SAMPLE_PREFIX):
        return Path(__file__).parents[1] / "data" / argument.removeprefix(SAMPLE_PREFIX)
    return Path(os.path.expanduser(argument))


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
