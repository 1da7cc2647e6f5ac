"""Make the sample model, neurun_py/data/digits.tflite, and its input, seven.png.

The script draws its own digits from pen strokes, distorts them at random and trains a small CNN on them in
numpy. The model takes a 28x28 grey image with values from 0 to 255, in either polarity.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import flatbuffers
import numpy as np
from circle_schema.v0_10 import circle
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw

SIZE = 28
CHANNELS = (1, 16, 16, 32)
FEATURES = 3 * 3 * CHANNELS[-1]

# Ways to write each digit on a 10x10 grid. A pair of figures is a point (x, y); a slash lifts the pen.
STROKES = (
    ("50 22 15 28 59 88 95 82 50", "60 31 14 17 39 68 85 81 50"),
    ("50 53 56 59", "23 50 50 55 59", "32 50 50 55 59 / 29 59 89"),
    ("12 30 60 82 65 19 19 59 99", "22 50 71 74 48 19 17 47 69 98"),
    ("11 50 81 63 44 44 75 87 59 18", "10 80 80 44 44 75 87 59 18"),
    ("60 16 16 56 96 / 70 75 79", "20 13 15 55 85 / 70 75 79"),
    ("80 20 20 14 14 54 86 68 49 18", "90 31 31 24 54 76 69 39 18"),
    ("70 32 16 28 59 87 65 35 17", "50 23 17 49 78 86 55 37 39", "81 50 21 15 28 59 88 85 53 15"),
    ("10 50 90 90 64 39", "10 50 80 80 65 49 / 35 65 95", "12 10 10 80 80 64 59"),
    ("50 21 23 55 87 69 39 17 54 82 50", "70 40 22 44 66 68 39 27 54 81"),
    ("81 50 21 13 45 73 81 81 75 69", "82 60 30 12 34 64 82 82 86 69 28", "18 49 78 84 71 40 11 14 46 84"),
)


def smooth(points: np.ndarray) -> np.ndarray:
    """Round a polyline by cutting its corners. A point given twice stays sharp."""
    for _ in range(2):
        cuts = np.stack([0.75 * points[:-1] + 0.25 * points[1:], 0.25 * points[:-1] + 0.75 * points[1:]], axis=1)
        points = np.concatenate([points[:1], cuts.reshape(-1, 2), points[-1:]])
    return points


def draw(digit: int, rng: np.random.Generator, scale: int = 3) -> Image.Image:
    """A digit, white on black, drawn large and then shrunk."""
    image = Image.new("L", (SIZE * scale, SIZE * scale))
    distortion = np.diag(rng.uniform((1.1, 1.7), (2.1, 2.5))) + rng.normal(0, (0.35, 0.15), (2, 2)).T * (1 - np.eye(2))
    centre = rng.normal(SIZE / 2, 1.2, 2)
    wobble = rng.normal(0, 0.4, (10, 10, 2))
    width = round(rng.uniform(1.2, 3.8) * scale)
    for stroke in rng.choice(STROKES[digit]).split("/"):
        grid = np.array([[int(figure) for figure in pair] for pair in stroke.split()])
        points = (smooth(grid + wobble[grid[:, 0], grid[:, 1]]) - 4.5) @ distortion.T + centre
        ImageDraw.Draw(image).line((points * scale).ravel().tolist(), fill=255, width=width, joint="curve")
    return image.reduce(scale)


def dataset(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    digits = rng.integers(10, size=count)
    ink = np.stack([np.asarray(draw(digit, rng)) for digit in digits])[..., None] / 255
    dark, light = rng.uniform(-0.2, 0.25, (count, 1, 1, 1)), rng.uniform(0.75, 1.2, (count, 1, 1, 1))
    ink = np.where(rng.random((count, 1, 1, 1)) < 0.5, ink, 1 - ink)
    return (dark.clip(0) + ink * (light.clip(0, 1) - dark.clip(0))).astype(np.float32), digits


def patches(x: np.ndarray) -> np.ndarray:
    """Each pixel's 3x3 neighbourhood as a row."""
    windows = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
    return windows.transpose(0, 1, 2, 4, 5, 3).reshape(-1, 9 * x.shape[3])


def forward(weights: list[np.ndarray], x: np.ndarray) -> tuple[np.ndarray, list]:
    """Three times convolution, ReLU and max pooling, then a dense layer. It returns what `backward` needs too."""
    kept = []
    for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        rows = patches(x)
        active = np.maximum(rows @ kernel.reshape(len(kernel), -1).T + bias, 0).reshape(*x.shape[:3], -1)
        half = x.shape[1] // 2
        blocks = active[:, : 2 * half, : 2 * half].reshape(len(x), half, 2, half, 2, -1)
        pooled = blocks.max((2, 4), keepdims=True)
        kept.append((rows, (blocks == pooled) & (pooled > 0), x.shape[1]))
        x = pooled[:, :, 0, :, 0]
    features = x.reshape(len(x), -1)
    return features @ weights[-2].T + weights[-1], [*kept, features]


def backward(weights: list[np.ndarray], kept: list, slope: np.ndarray) -> list[np.ndarray]:
    gradients = [slope.T @ kept[-1], slope.sum(0)]
    slope = slope @ weights[-2]
    for layer, (rows, winners, size) in reversed(list(enumerate(kept[:-1]))):
        kernel, count, half = weights[2 * layer], len(winners), size // 2
        spread = (winners * slope.reshape(count, half, 1, half, 1, -1)).reshape(count, 2 * half, 2 * half, -1)
        spread = np.pad(spread, ((0, 0), (0, size % 2), (0, size % 2), (0, 0)))
        flat = spread.reshape(-1, len(kernel))
        gradients[:0] = [(flat.T @ rows).reshape(kernel.shape), flat.sum(0)]
        if layer:
            slope = patches(spread) @ kernel[:, ::-1, ::-1].transpose(1, 2, 0, 3).reshape(-1, kernel.shape[3])
    return gradients


def train(images: np.ndarray, digits: np.ndarray, epochs: int, rng: np.random.Generator) -> list[np.ndarray]:
    shapes = [(after, 3, 3, before) for before, after in pairwise(CHANNELS)] + [(10, FEATURES)]
    weights = []
    for shape in shapes:
        kernel = rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        weights += [kernel.astype(np.float32), np.zeros(shape[0], np.float32)]
    means, squares = ([np.zeros_like(weight) for weight in weights] for _ in range(2))
    batches = np.concatenate([rng.permutation(len(images)) for _ in range(epochs)]).reshape(-1, 32)
    for step, batch in enumerate(batches, 1):
        logits, kept = forward(weights, images[batch])
        slope = np.exp(logits - logits.max(1, keepdims=True))
        slope /= slope.sum(1, keepdims=True)
        slope[np.arange(len(batch)), digits[batch]] -= 1
        rate = 0.006 * min(step / 30, 1 - step / len(batches))
        for weight, gradient, mean, square in zip(weights, backward(weights, kept, slope), means, squares, strict=True):
            mean += 0.1 * (gradient - mean)  # Adam
            square += 0.01 * (gradient**2 - square)
            weight -= rate * mean / (np.sqrt(square) + 1e-6)
    return weights


def filled(table, **fields):
    for name, value in fields.items():
        setattr(table, name, value)
    return table


def tflite(weights: list[np.ndarray]) -> bytes:
    buffers, tensors, operators, codes = [circle.Buffer.BufferT()], [], [], []

    def tensor(name: str, shape: tuple[int, ...], data: np.ndarray | None = None) -> int:
        described = filled(circle.Tensor.TensorT(), name=name, shape=list(shape))
        if data is not None:
            described.buffer = len(buffers)
            described.type = circle.TensorType.TensorType.INT32 if data.dtype == np.int32 else described.type
            buffers.append(filled(circle.Buffer.BufferT(), data=data.ravel().view(np.uint8)))
        tensors.append(described)
        return len(tensors) - 1

    def operator(kind: str, name: str, shape: tuple, x: int, constants: list, options: str, **fields) -> int:
        code = getattr(circle.BuiltinOperator.BuiltinOperator, kind)
        if code not in codes:
            codes.append(code)
        inputs = [x, *(tensor(f"{name}/constant{i}", c.shape, c) for i, c in enumerate(constants))]
        added = filled(circle.Operator.OperatorT(), opcodeIndex=codes.index(code), inputs=inputs)
        added.outputs = [tensor(name, shape)]
        added.builtinOptionsType = getattr(circle.BuiltinOptions.BuiltinOptions, options)
        added.builtinOptions = filled(getattr(getattr(circle, options), f"{options}T")(), **fields)
        operators.append(added)
        return added.outputs[0]

    x, size = tensor("image", (1, SIZE, SIZE, 1)), SIZE
    weights = [weights[0] / 255, *weights[1:]]
    convolution = {"strideH": 1, "strideW": 1, "fusedActivationFunction": 1}  # SAME padding, ReLU
    pooling = {"padding": 1, "strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2}  # VALID padding
    for layer, depth in enumerate(CHANNELS[1:], 1):
        constants = weights[2 * layer - 2 : 2 * layer]
        x = operator("CONV_2D", f"conv{layer}", (1, size, size, depth), x, constants, "Conv2DOptions", **convolution)
        size //= 2
        x = operator("MAX_POOL_2D", f"pool{layer}", (1, size, size, depth), x, [], "Pool2DOptions", **pooling)
    x = operator("RESHAPE", "flatten", (1, FEATURES), x, [np.array([-1, FEATURES], np.int32)], "ReshapeOptions")
    x = operator("FULLY_CONNECTED", "logits", (1, 10), x, weights[-2:], "FullyConnectedOptions")
    x = operator("SOFTMAX", "digit", (1, 10), x, [], "SoftmaxOptions", beta=1.0)

    graph = filled(circle.SubGraph.SubGraphT(), tensors=tensors, operators=operators, inputs=[0], outputs=[x])
    model = filled(circle.Model.ModelT(), version=3, subgraphs=[graph], buffers=buffers, description="digits")
    model.operatorCodes = [
        filled(circle.OperatorCode.OperatorCodeT(), builtinCode=code, deprecatedBuiltinCode=code) for code in codes
    ]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "neurun_py" / "data")
    parser.add_argument("--images", type=int, default=9600, help="how many to train on: a multiple of 32")
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    weights = train(*dataset(arguments.images, rng), arguments.epochs, rng)
    images, digits = dataset(arguments.images // 10, rng)
    print(f"accuracy on {len(digits)} new drawings: {np.mean(forward(weights, images)[0].argmax(1) == digits):.1%}")
    (arguments.folder / "digits.tflite").write_bytes(tflite(weights))
    draw(7, rng).save(arguments.folder / "seven.png")


if __name__ == "__main__":
    main()
