"""The models that the benchmarks run, and their inputs."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SHARED = Path(os.environ.get("NEURUN_SHARED", Path(__file__).resolve().parents[2] / "shared"))

# Open dimensions, as these models are commonly used.
SHAPES = {"ocr_direction": (1, 3, 48, 192), "ocr_detection": (1, 3, 320, 320), "minilm": (1, 64)}


@dataclass(frozen=True)
class Case:
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def quantized(self) -> bool:
        return self.name.endswith(("int8", "hybrid"))

    def feed(self) -> dict[str, np.ndarray]:
        """Seeded noise; for a text model, token numbers and a full mask."""
        from neurun_py import frontends

        rng, feed = np.random.default_rng(0), {}
        for spec in frontends.read(self.path).inputs:
            shape = SHAPES.get(self.name) or tuple(n if isinstance(n, int) else 1 for n in spec.shape)
            if spec.dtype.kind == "f":
                values = rng.uniform(-1, 1, shape)
            elif spec.dtype.itemsize == 1:
                values = rng.integers(0, 256, shape)
            else:
                values = rng.integers(1000, 9000, shape) if "input_ids" in spec.name else np.ones(shape)
            feed[spec.name] = values.astype(spec.dtype)
        return feed


def cases(patterns: list[str]) -> list[Case]:
    """The files given; else the shared and large models whose names contain any of the patterns."""
    if patterns and all(Path(pattern).is_file() for pattern in patterns):
        return [Case(Path(pattern)) for pattern in patterns]
    folders = [SHARED / "models", *map(Path, filter(None, [os.environ.get("NEURUN_LARGE_MODELS")]))]
    paths = [path for folder in folders for suffix in ("tflite", "onnx") for path in sorted(folder.glob(f"*.{suffix}"))]
    found = [Case(path) for path in paths if not patterns or any(pattern in path.name for pattern in patterns)]
    if not found:
        raise SystemExit(f"no such model in {' or '.join(map(str, folders))}")
    return sorted(found, key=lambda case: case.quantized)
