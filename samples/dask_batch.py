"""Classify a folder of images on Dask distributed, and print a CSV row for each.

It needs `pip install "dask[distributed]"`. The session is pickled once for each worker, whose threads share it.
Images travel as bytes, so the workers need neurun-py but no shared disk.
"""

import argparse
import csv
import io
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster
from PIL import Image, ImageOps

import neurun_py

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
Row = tuple[str, int | None, float | None, str]  # file, class, score, error


def prepare(data: bytes, spec: neurun_py.TensorSpec) -> np.ndarray:
    """Pixels from 0 to 255, in NHWC. Change this to what your model was trained on."""
    _, height, width, channels = spec.shape
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("L" if channels == 1 else "RGB")
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.int16)
    return (pixels - 128 if spec.dtype == np.int8 else pixels).astype(spec.dtype).reshape(1, height, width, channels)


def classify(session: neurun_py.Session, images: list[tuple[str, bytes]]) -> list[Row]:
    """Runs on a worker. An image that cannot be read gets a row with the cause."""
    rows: list[Row] = []
    for name, data in images:
        try:
            pixels = prepare(data, session.inputs[0])
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            rows.append((name, None, None, f"not a readable image ({type(error).__name__})"))
            continue
        spec = session.outputs[0]
        scores = session.run(pixels)[spec.name].ravel().astype(float)
        if spec.quantization:
            scores = (scores - spec.quantization.zero_point) * spec.quantization.scale
        rows.append((name, int(scores.argmax()), round(float(scores.max()), 6), ""))
    return rows


def classify_all(client: Client, session: neurun_py.Session, paths: list[Path], batch: int) -> Iterator[Row]:
    """Rows in the order of `paths`. Only a few batches are under way at once, so any folder fits in memory."""
    shared = client.scatter(session, broadcast=True, hash=False)
    most_waiting = 2 * sum(client.nthreads().values())
    waiting: deque = deque()
    for start in range(0, len(paths), batch):
        images = [(str(path), path.read_bytes()) for path in paths[start : start + batch]]
        waiting.append(client.submit(classify, shared, client.scatter([images], hash=False)[0], pure=False))
        if len(waiting) > most_waiting:
            yield from waiting.popleft().result()
    for future in waiting:
        yield from future.result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="of a running cluster (default: start a local one)")
    parser.add_argument("--workers", type=int, default=2, help="processes of the local cluster (default: 2)")
    parser.add_argument("--batch", type=int, default=16, help="images in one task (default: 16)")
    parser.add_argument("--config", type=Path)
    arguments = parser.parse_args()

    # Dask keeps the cores busy, so each run takes one thread.
    session = neurun_py.load(arguments.model, config=arguments.config, threads=1)
    if [(len(spec.shape), spec.shape[-1:] in ((1,), (3,))) for spec in session.inputs] != [(4, True)]:
        sys.exit(f"error: {arguments.model} does not take one NHWC image; adapt prepare() to it")
    paths = sorted(path for path in arguments.folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    if not paths:
        sys.exit(f"error: {arguments.folder} holds no images")

    local = {"n_workers": arguments.workers, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    cluster = arguments.scheduler or LocalCluster(**local, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"})
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["file", "class", "score", "error"])
    failures = 0
    with Client(cluster) as client:
        for row in classify_all(client, session, paths, arguments.batch):
            table.writerow(row)
            failures += bool(row[3])
    if not arguments.scheduler:
        cluster.close()
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (neurun_py.NeurunError, OSError) as error:
        sys.exit(f"error: {error}")
