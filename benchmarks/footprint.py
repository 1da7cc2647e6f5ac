"""Start to first result, and peak memory, of one runtime in a process of its own."""

import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np


def spawn(arguments: list[str], given: bytes = b"") -> tuple[float, bytes]:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        child.stdin.write(given)
        child.stdin.close()
        line = child.stdout.readline()
        return time.perf_counter() - started, line


def footprint(
    runtime: str, path: Path, threads: int, *feeds: Mapping[str, np.ndarray], repeats: int = 3
) -> tuple[float, float]:
    """Seconds and bytes. `runtime` names a function of runtimes.py."""
    samples = [spawn([__file__, runtime, str(path), str(threads)], pickle.dumps(feeds)) for _ in range(repeats)]
    return statistics.median(seconds for seconds, _ in samples), max(float(line) for _, line in samples)


def peak_bytes() -> float:
    """Linux's own count for this program. `ru_maxrss` would carry over the parent's."""
    return status_bytes("VmHWM")


def status_bytes(field: str) -> float:
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((1024.0 * int(line.split()[1]) for line in lines if line.startswith(field)), float("nan"))


if __name__ == "__main__":
    import runtimes

    inputs = pickle.load(sys.stdin.buffer)
    run = getattr(runtimes, sys.argv[1])(Path(sys.argv[2]), int(sys.argv[3]))
    for feed in inputs:
        run(feed)
    print(peak_bytes(), flush=True)
