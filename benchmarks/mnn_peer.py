"""MNN as a peer. It runs only files of its own, and its converter and its runtime both crash on some models.

So a process of its own, which is this program, converts the model and tries it first.
"""

import contextlib
import ctypes
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

Feed = Mapping[str, np.ndarray]

TOLERANCE = 1e-2  # of an output's largest value: a wrong result would be no time to compare with


def runner(path: Path, threads: int, feed: Feed, expected: Mapping[str, np.ndarray]) -> "_Runner":
    """It raises a RuntimeError unless MNN gives the `expected` outputs."""
    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder, "model.mnn")
        trial = pickle.dumps((path.resolve(), converted, dict(feed), dict(expected)))
        tried = subprocess.run([sys.executable, __file__], input=trial, capture_output=True, cwd=folder)
        if tried.returncode:
            said = tried.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(said if tried.returncode > 0 else "it crashes")
        return _Runner(converted, path.suffix, threads, list(feed), list(expected))


class _Runner:
    def __init__(self, converted: Path, suffix: str, threads: int, inputs: list[str], outputs: list[str]) -> None:
        with _silenced():
            from MNN import expr, nn

            self._manager = nn.create_runtime_manager(({"backend": 0, "numThread": threads},))
            self._module = nn.load_module_from_file(
                str(converted), inputs, outputs, runtime_manager=self._manager, shape_mutable=False
            )
        self._expr, self._order = expr, expr.NCHW if suffix == ".onnx" else expr.NHWC
        self._types = {"f": (np.float32, expr.float), "i": (np.int32, expr.int), "u": (np.uint8, expr.uint8)}

    def __call__(self, feed: Feed) -> Sequence[np.ndarray]:
        expr, order, inputs = self._expr, self._order, []
        for array in feed.values():
            dtype, kind = self._types[array.dtype.kind]
            inputs.append(expr.const(np.asarray(array, dtype), list(array.shape), order, kind))
        outputs = [expr.convert(y, order) if y.data_format == expr.NC4HW4 else y for y in self._module.forward(inputs)]
        return [np.array(y.read()) for y in outputs]


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """MNN prints from C, into the table."""
    sys.stdout.flush()
    kept = os.dup(1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)


def _try(path: Path, converted: Path, feed: Feed, expected: Mapping[str, np.ndarray]) -> str | None:
    import _tools  # the converter itself: `mnnconvert` around it reports each use to its makers

    _tools.mnnconvert(["", "-f", path.suffix[1:].upper(), "--modelFile", str(path), "--MNNModel", str(converted)])
    if not converted.exists():
        return "its converter refuses the model"
    results = _Runner(converted, path.suffix, 1, list(feed), list(expected))(feed)
    if len(results) != len(expected):
        return "it fails to run the model"
    for result, wanted in zip(results, [np.ravel(each).astype(float) for each in expected.values()], strict=True):
        if result.size != wanted.size or not np.abs(result.ravel() - wanted).max() <= TOLERANCE * np.abs(wanted).max():
            return "its results are others"
    return None


if __name__ == "__main__":
    sys.exit(_try(*pickle.load(sys.stdin.buffer)))
