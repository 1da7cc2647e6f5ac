"""DFT, STFT and the mel filter bank. A complex number is a last axis of 2, a real one of 1."""

import math

import numpy as np

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.products import product
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.frontends.onnx.tensors import dtype_of
from neurun_py.ir import Operand, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.ops import require
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import FLOAT16, FLOAT32
from neurun_py.semantics.registry import plain_definition

# A product with a matrix of up to so many numbers is faster than an FFT.
_LARGEST_MATRIX = 1 << 17


@converts("DFT")
def dft(node: Builder, x: Operand, length: Operand | None = None, axis: Operand | None = None) -> Operand:
    rank, inverse, onesided = len(x.shape), bool(node["inverse"]), bool(node["onesided"])
    along = node.axis(node.integer(axis) if axis else node.get("axis", -2), rank)
    require(along < rank - 1, "its axis is that of the real and imaginary parts")
    usual_length = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    op = ops.DFT(length=node.integer(length) if length else int(usual_length), inverse=inverse, onesided=onesided)
    others = [other for other in range(rank - 1) if other != along]
    order = (*others, along, rank - 1)
    return node.transpose(_transform(node, op, node.transpose(x, order)), tuple(map(order.index, range(rank))))


@converts("STFT")
def stft(
    node: Builder, x: Operand, step: Operand, window: Operand | None = None, length: Operand | None = None
) -> Operand:
    require(len(x.shape) in (2, 3), "its input is neither 2-D nor 3-D")
    x = x if len(x.shape) == 3 else node.reshape(x, (*x.shape, 1))
    size = node.integer(length) if length else int(window.shape[0] if window else x.shape[1])
    batch, samples, parts = x.shape
    hop = node.integer(step)
    require(0 < size <= samples and hop > 0, "its frames do not fit its input")
    # Frames are gathered in the longest pieces that all of them consist of.
    count, piece = 1 + (samples - size) // hop, math.gcd(size, hop)
    pieces, shape = (count - 1) * (hop // piece) + size // piece, (count, size // piece)
    x = node.reshape(node.slice(x, {1: Span(0, pieces * piece)}), (batch, pieces, piece * parts))
    starts = node.emit(ops.Mul(), node.positions(shape, 0), hop // piece)
    frames = node.emit(ops.Gather(axis=1), x, node.emit(ops.Add(), starts, node.positions(shape, 1)))
    op = ops.DFT(length=size, onesided=bool(node["onesided"]))
    return _transform(node, op, node.reshape(frames, (batch, count, size, parts)), window)


def _transform(node: Builder, op: ops.DFT, x: Operand, window: Operand | None = None) -> Operand:
    """A short transform is a product with a constant matrix.

    A window goes into the matrix. That saves a step, and sums seldom cancel to an exact 0, by which vocoders divide.
    """
    (*batch, given, parts), result = x.shape, op.infer(x.type)
    inputs, outputs = given * parts, math.prod(result.shape[-2:])
    is_short = not is_open(inputs) and 0 < inputs * max(outputs, inputs) <= _LARGEST_MATRIX
    if window and not (is_short and window.constant and window.shape == (given,)):
        x, window = node.emit(ops.Mul(), x, node.along(window, 0, 2)), None
    if not is_short:
        return node.emit(op, x)
    gains = window.data.astype(np.float64) if window else np.ones(given)

    def matrix() -> np.ndarray:
        impulses = np.diag(gains.repeat(parts)).reshape(inputs, given, parts)
        return plain_definition(op)(op, impulses).reshape(inputs, outputs).T

    weights = node.computed(f"{op} {parts} {gains.tobytes().hex()}", matrix, (outputs, inputs), x.dtype)
    rows = node.reshape(x, (*batch, inputs))
    return node.reshape(product(node, ops.FullyConnected(), rows, weights, None, None), result.shape)


@converts("MelWeightMatrix")
def mel_weight_matrix(
    node: Builder, bands: Operand, length: Operand, rate: Operand, lower: Operand, upper: Operand
) -> Operand:
    """Triangles whose corners lie on whole bins."""
    (count, points, hertz), edges = map(node.integer, (bands, length, rate)), [node.scalar(lower), node.scalar(upper)]
    bins, dtype = points // 2 + 1, dtype_of(node["output_datatype"])
    require(count >= 0 and points >= 0 and hertz > 0, "one of its counts is negative, or its sample rate is 0")
    require(all(0 <= (points + 1) * edge / hertz < bins for edge in edges), "an edge lies outside its spectrum")

    def matrix() -> np.ndarray:
        lowest, highest = 2595 * np.log10(1 + np.array(edges, np.float64) / 700)
        mels = lowest + (highest - lowest) / (count + 2) * np.arange(count + 2)
        corners = np.floor((points + 1) * (700 * (10 ** (mels / 2595) - 1)) / hertz)
        left, peak, right, place = corners[:-2], corners[1:-1], corners[2:], np.arange(bins)[:, None]
        rising, falling = (place - left) / np.maximum(peak - left, 1), (right - place) / np.maximum(right - peak, 1)
        return np.where(place == peak, 1, np.where(place < peak, rising, falling).clip(0))

    weights = node.computed(f"mel {points} {hertz} {edges}", matrix, (bins, count), dtype)
    if dtype == FLOAT16:
        node.scope.halves.update(node.node.outputs)
    return node.cast(weights, FLOAT32) if dtype == FLOAT16 else weights
