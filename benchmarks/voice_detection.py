"""Silero VAD follows a stream, with its state carried along: `python benchmarks/voice_detection.py`.

Both runtimes have one thread, and take each stream in turn.
"""

import functools

import common
import numpy as np
from models import SHARED
from runtimes import Run, interleaved, neurun, onnxruntime

CHUNKS = 100
CHUNK_SAMPLES = {16000: 576, 8000: 288}


def follow(run: Run, chunks: np.ndarray, rate: int) -> None:
    state, sample_rate = np.zeros((2, 1, 128), np.float32), np.array(rate)
    for chunk in chunks:
        results = run({"input": chunk, "state": state, "sr": sample_rate})
        _, state = results.values() if isinstance(results, dict) else results


def main() -> None:
    rounds = common.parser(__doc__, rounds=5).parse_args().rounds
    table = common.Table("task", "neurun-py, ms", "ONNX Runtime, ms", "ratio")
    path = SHARED / "models" / "tasks" / "silero_vad.onnx"
    runs = {"ours": neurun(path, 1), "peer": onnxruntime(path, 1)}
    for rate, samples in CHUNK_SAMPLES.items():
        chunks = np.random.default_rng(0).uniform(-1, 1, (CHUNKS, 1, samples)).astype(np.float32)
        jobs = {name: functools.partial(follow, run, chunks, rate) for name, run in runs.items()}
        ours, peer = interleaved(jobs, rounds, pause=0).values()
        table.row(f"{CHUNKS} chunks at {rate} Hz", *map(common.milliseconds, (ours, peer)), ours / peer)


if __name__ == "__main__":
    main()
