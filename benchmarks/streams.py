"""One step of a model with a state, against LiteRT with XNNPACK: `python benchmarks/streams.py [--rounds 15]`.

A step takes an array and gives the outputs as new arrays. LiteRT and our `Interpreter` get the very same calls.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import numpy as np
from ai_edge_litert.interpreter import Interpreter as LiteRT
from models import SHARED
from runtimes import PAUSE_SECONDS, interleaved

import neurun_py
from neurun_py.compat import Interpreter

MODELS = ("wake_word_int8", "svdf_int8", "lstm_int8")


def stepper(interpreter: Any, array: np.ndarray) -> Callable[[], object]:
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    source, result = source["index"], result["index"]

    def step() -> object:
        interpreter.set_tensor(source, array)
        interpreter.invoke()
        return interpreter.get_tensor(result)

    return step


def measure(path: Path, threads: int, rounds: int) -> dict[str, float]:
    session = neurun_py.load(path, threads=threads)
    (spec,) = session.inputs
    array = np.random.default_rng(0).integers(-128, 128, spec.shape).astype(spec.dtype)  # type: ignore[arg-type]
    jobs = {
        "LiteRT": stepper(LiteRT(str(path), num_threads=threads), array),
        "stream": functools.partial(session.stream().run, {spec.name: array}),
        "Interpreter": stepper(Interpreter(path, num_threads=threads), array),
    }
    for job in [*jobs.values()] * 12:
        job()
    return interleaved(jobs, rounds, PAUSE_SECONDS if threads > 1 else 0)


def main() -> None:
    arguments = common.parser(__doc__, MODELS, threads=[1, 2], rounds=15).parse_args()
    table = common.Table("model", "threads", "LiteRT, µs", "`stream.run`, µs", "ratio", "`Interpreter`, µs", "ratio")
    for name in arguments.names:
        for threads in arguments.threads:
            peer, *ours = measure(
                SHARED / "models" / "streaming" / f"{name}.tflite", threads, arguments.rounds
            ).values()
            cells = [cell for seconds in ours for cell in (f"{seconds * 1e6:.1f}", seconds / peer)]
            table.row(name, threads, f"{peer * 1e6:.1f}", *cells)


if __name__ == "__main__":
    main()
