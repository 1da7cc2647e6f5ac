"""Whole tasks against ONNX Runtime, planning included: `python benchmarks/onnx_tasks.py [--requests 200]`.

MiniLM serves requests of mixed batch and length, most of them of a shape that it has not met. Silero VAD follows a
stream, with its state carried along. Both runtimes have one thread, and take each request or stream in turn.
"""

import argparse
import functools
import resource
import time
from collections.abc import Iterator

import numpy as np
from models import SHARED, cases
from runtimes import Run, interleaved, neurun, onnxruntime

CHUNKS = 100
CHUNK_SAMPLES = {16000: 576, 8000: 288}


def requests(count: int) -> Iterator[dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    for _ in range(count):
        ids = rng.integers(1000, 30000, (rng.integers(1, 9), rng.integers(5, 129)))
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def mixed_requests(count: int) -> None:
    (case,) = cases(["minilm.onnx"])
    runs = {"ours": neurun(case.path, 1), "peer": onnxruntime(case.path, 1)}
    seconds, peaks = dict.fromkeys(runs, 0.0), []
    for feed in requests(count):
        for name, run in runs.items():
            started = time.perf_counter()
            run(feed)
            seconds[name] += time.perf_counter() - started
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
    report(f"MiniLM, {count} requests", seconds)
    print(f"  peak memory of both together: {peaks[count // 2]} MB halfway, {peaks[-1]} MB at the end")


def follow(run: Run, chunks: np.ndarray, rate: int) -> None:
    state, sample_rate = np.zeros((2, 1, 128), np.float32), np.array(rate)
    for chunk in chunks:
        results = run({"input": chunk, "state": state, "sr": sample_rate})
        _, state = results.values() if isinstance(results, dict) else results


def voice_detection() -> None:
    path = SHARED / "models" / "tasks" / "silero_vad.onnx"
    runs = {"ours": neurun(path, 1), "peer": onnxruntime(path, 1)}
    for rate, samples in CHUNK_SAMPLES.items():
        chunks = np.random.default_rng(0).uniform(-1, 1, (CHUNKS, 1, samples)).astype(np.float32)
        jobs = {name: functools.partial(follow, run, chunks, rate) for name, run in runs.items()}
        report(f"Silero VAD, {CHUNKS} chunks at {rate} Hz", interleaved(jobs, rounds=5, pause=0))


def report(task: str, seconds: dict[str, float]) -> None:
    ours, peer = seconds["ours"], seconds["peer"]
    print(f"{task}: {ours:.3f} s against ONNX Runtime's {peer:.3f} s, a ratio of {ours / peer:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200)
    voice_detection()
    mixed_requests(parser.parse_args().requests)
