"""Generated models around the rarer operators, at realistic sizes, against ONNX Runtime: `operators.py [NAME...]`."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import common
import numpy as np
import onnx
from runtimes import PAUSE_SECONDS, interleaved, neurun, onnxruntime

from support.compare import assert_close
from support.embedding_bags import embedding_bag
from support.onnx_builder import OnnxBuilder

Model = tuple[OnnxBuilder, str]  # with its feed, and the name of its output


def _weights(b: OnnxBuilder, *shape: int) -> np.ndarray:
    """They keep the size of the values from layer to layer."""
    return b.noise(*shape) * np.float32(np.sqrt(3 / np.prod(shape[1:])))


def _conv(b: OnnxBuilder, x: str, inputs: int, outputs: int, window: tuple[int, ...], **attributes: object) -> str:
    attributes.setdefault("pads", [size // 2 for size in window] * 2)
    return b.Conv(x, _weights(b, outputs, inputs, *window), b.noise(outputs), **attributes)


def unet_3d() -> Model:
    """As nnU-Net builds it, on a patch of 64 voxels a side."""
    b, widths = OnnxBuilder(18), (32, 64, 128, 256)

    def block(x: str, inputs: int, outputs: int, stride: int = 1) -> str:
        for depth, step in ((inputs, stride), (outputs, 1)):
            x = _conv(b, x, depth, outputs, (3, 3, 3), strides=[step] * 3)
            x = b.LeakyRelu(b.InstanceNormalization(x, 1 + b.noise(outputs) / 4, b.noise(outputs)))
        return x

    skips = [block(b.input((1, 1, 64, 64, 64)), 1, widths[0])]
    for width in widths[1:]:
        skips.append(block(skips[-1], width // 2, width, stride=2))
    x = skips.pop()
    for width in widths[-2::-1]:
        x = b.ConvTranspose(x, _weights(b, 2 * width, width, 2, 2, 2), strides=[2, 2, 2])
        x = block(b.Concat(x, skips.pop(), axis=1), 2 * width, width)
    return b, _conv(b, x, widths[0], 3, (1, 1, 1))


def _inverse_stft(b: OnnxBuilder, x: str, size: int, hop: int, frames: int) -> str:
    """From [1, size + 2, frames]: the logarithms of the magnitudes, and then the phases."""
    magnitudes, phases = b.Split(x, axis=1, num_outputs=2, outputs=2)
    parts = [b.Unsqueeze(b.Mul(b.Exp(magnitudes), wave(phases)), [3]) for wave in (b.Cos, b.Sin)]
    pieces = b.Squeeze(b.DFT(b.Concat(*parts, axis=3), size, axis=1, inverse=1, onesided=1), [3])
    windowed = b.Mul(pieces, np.hanning(size).astype(np.float32)[:, None])
    return b.Col2Im(windowed, [1, (frames - 1) * hop + size], [1, size], strides=[1, hop])


def vocos() -> Model:
    """Eight ConvNeXt blocks and frames of 1,024 points, for four seconds at 24 kHz."""
    b, frames, width = OnnxBuilder(18), 375, 512

    def dense(x: str, inputs: int, outputs: int) -> str:
        return b.Add(b.MatMul(x, _weights(b, outputs, inputs).T), b.noise(outputs))

    def normalized(x: str) -> str:
        return b.LayerNormalization(b.Transpose(x, perm=[0, 2, 1]), 1 + b.noise(width) / 4, b.noise(width))

    x = b.Transpose(normalized(_conv(b, b.input((1, 100, frames)), 100, width, (7,))), perm=[0, 2, 1])
    for _ in range(8):
        y = dense(normalized(_conv(b, x, 1, width, (7,), group=width)), width, 3 * width)
        y = b.Mul(b.Mul(y, b.Add(b.Erf(b.Div(y, 2**0.5)), 1.0)), 0.5)
        x = b.Add(x, b.Transpose(b.Mul(dense(y, 3 * width, width), b.noise(width) / 8), perm=[0, 2, 1]))
    return b, _inverse_stft(b, b.Transpose(dense(normalized(x), width, 1026), perm=[0, 2, 1]), 1024, 256, frames)


def istftnet() -> Model:
    """Two of HiFi-GAN's stages and frames of 16 points, for two seconds at 22 kHz."""
    b, frames, width = OnnxBuilder(18), 172, 128
    x = _conv(b, b.input((1, 80, frames)), 80, width, (7,))
    for width in (64, 32):
        x = b.ConvTranspose(b.LeakyRelu(x, alpha=0.1), _weights(b, 2 * width, width, 16), strides=[8], pads=[4, 4])
        branches = []
        for size in (3, 7, 11):
            y = x
            for gap in (1, 3, 5):
                z = _conv(
                    b, b.LeakyRelu(y, alpha=0.1), width, width, (size,), dilations=[gap], pads=[size // 2 * gap] * 2
                )
                y = b.Add(y, _conv(b, b.LeakyRelu(z, alpha=0.1), width, width, (size,)))
            branches.append(y)
        x = b.Div(b.Sum(*branches), 9.0)
    return b, _inverse_stft(b, _conv(b, b.LeakyRelu(x), width, 18, (7,)), 16, 4, 64 * frames)


def deformable() -> Model:
    """CenterNet's neck on an image of 512 pixels: modulated deformable layers, each followed by an enlargement."""
    b = OnnxBuilder(19)
    x = b.input((1, 512, 16, 16))
    for inputs, outputs in ((512, 256), (256, 128), (128, 64), (64, 64)):
        offsets, mask = b.Split(_conv(b, x, inputs, 27, (3, 3)), [18, 9], axis=1, outputs=2)
        layer = _weights(b, outputs, inputs, 3, 3), offsets, b.noise(outputs), b.Sigmoid(mask)
        x = b.Relu(b.DeformConv(x, *layer, pads=[1] * 4))
        x = b.Resize(x, None, [1.0, 1.0, 2.0, 2.0], mode="linear") if inputs > outputs else x
    return b, x


def scatter(kind: str, reduction: str, columns: int = 64) -> Model:
    """A graph network's messages along 100,000 edges, summed at 10,000 nodes."""
    b, edges, nodes = OnnxBuilder(18), 100_000, 10_000
    indices = b.input(b.rng.integers(0, nodes, (edges, columns if kind == "elements" else 1)))
    inputs = b.input((nodes, columns)), b.Expand(indices, [edges, columns]) if kind == "expanded" else indices
    operator = "ScatterND" if kind == "rows" else "ScatterElements"
    return b, b.node(operator, *inputs, b.input((edges, columns)), reduction=reduction)


def bags(appends: bool) -> Model:
    return embedding_bag("ReduceMean", appends, table=(100_000, 64), indices=10_000, bags=256)


MODELS: dict[str, Callable[[], Model]] = {
    "unet_3d": unet_3d,
    "vocos": vocos,
    "istftnet": istftnet,
    "deformable": deformable,
    "index_add": functools.partial(scatter, "rows", "add"),
    "scatter_add": functools.partial(scatter, "expanded", "add"),
    "scatter_max": functools.partial(scatter, "elements", "max", 16),
    "embedding_bag": functools.partial(bags, appends=True),
    "embedding_bag_torchscript": functools.partial(bags, appends=False),
}


def main() -> None:
    arguments = common.parser(__doc__, MODELS, threads=[1, 2], rounds=5).parse_args()
    table = common.Table("model", "threads", "neurun-py, ms", "ONNX Runtime, ms", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.names:
            (b, output), path = MODELS[name](), Path(folder, f"{name}.onnx")
            onnx.save(b.model(output), path)
            for threads in arguments.threads:
                runs = {"ours": neurun(path, threads), "peer": onnxruntime(path, threads)}
                assert_close(runs["ours"](b.feed), {output: onnxruntime(path, 1)(b.feed)[0]}, 1e-3, name)
                jobs = {key: functools.partial(run, b.feed) for key, run in runs.items()}
                ours, peer = interleaved(jobs, arguments.rounds, PAUSE_SECONDS).values()
                table.row(name, threads, *map(common.milliseconds, (ours, peer)), ours / peer)


if __name__ == "__main__":
    main()
