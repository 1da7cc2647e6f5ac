"""`precision: int8` against ONNX Runtime's floats: `python benchmarks/precision.py MODEL.onnx ...`.

Both compute the first output alone, from noise or from 128 tokens.
"""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx
from common import Table, milliseconds, parser
from runtimes import PAUSE_SECONDS, interleaved, neurun, onnxruntime

TOKENS = 128
# The open dimensions of a spectrogram and of an image, after the batch.
SIZES = {3: (80, 3000), 4: (3, 224, 224)}


def feed_for(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    rng, feed = np.random.default_rng(0), {}
    for each in model.graph.input:
        declared = [dimension.dim_value for dimension in each.type.tensor_type.shape.dim]
        shape = [own or usual for own, usual in zip(declared, (1, *SIZES.get(len(declared), (TOKENS,))), strict=True)]
        if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            feed[each.name] = rng.uniform(-1, 1, shape).astype(np.float32)
        else:
            feed[each.name] = rng.integers(1000, 9000, shape) if each.name == "input_ids" else np.ones(shape, np.int64)
    return feed


def main() -> None:
    made = parser(__doc__, threads=(1, 2), rounds=5)
    made.add_argument("models", type=Path, nargs="+")
    arguments = made.parse_args()
    table = Table("model", "threads", "ONNX Runtime, ms", "f32 over that", "int8 over that")
    for source in arguments.models:
        model = onnx.load(source)
        del model.graph.output[1:]
        feed = feed_for(model)
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := Path(folder, source.name))
            for threads in arguments.threads:
                runs = {each: neurun(path, threads, {"precision": each, "cache": False}) for each in ("f32", "int8")}
                runs["peer"] = onnxruntime(path, threads)
                jobs = {name: functools.partial(run, feed) for name, run in runs.items()}
                *ours, peer = interleaved(jobs, arguments.rounds, PAUSE_SECONDS * (threads > 1)).values()
                table.row(source.stem, threads, milliseconds(peer), *(each / peer for each in ours))


if __name__ == "__main__":
    main()
