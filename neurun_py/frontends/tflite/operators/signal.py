"""Fourier and Hadamard transforms, and the parts of complex numbers."""

import numpy as np

from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.flexbuffer import scalar_options
from neurun_py.frontends.tflite.operators.table import converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require, signal
from neurun_py.ir.symbolic import smaller
from neurun_py.ir.tensor import FLOAT32

_PARTS: dict[str, ops.Op] = {"COMPLEX_ABS": signal.ComplexAbs(), "IMAG": signal.Imag(), "REAL": signal.Real()}
_LARGEST_HADAMARD_MATRIX = 64


@converts(*_PARTS)
def part(site: Site) -> Operand:
    return site.result(_PARTS[site.operator.kind], site.input())


@converts("RFFT2D")
def real_fft(site: Site) -> Operand:
    """The last two axes are first cut, or filled up with zeros, to the lengths of the transform."""
    x = site.input()
    require(x.type.rank >= 2, "its input has fewer than two axes")
    shape = (*x.shape[:-2], *site.integers(1, 2))
    kept = tuple(map(smaller, x.shape, shape))
    if kept != x.shape:
        x = site.add(ops.Slice(starts=(0,) * len(kept), sizes=kept, steps=(1,) * len(kept)), x, implied=True)
    if kept != shape:
        x = site.add(ops.Pad(pads=tuple((0, n - k) for n, k in zip(shape, kept, strict=True))), x, implied=True)
    return site.result(signal.RealFFT(rank=1 if shape[-2] == 1 else 2), x)


def _hadamard_matrix(size: int) -> np.ndarray:
    matrix: np.ndarray = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    return matrix / np.sqrt(size)


@converts("custom aeq.hadamard_rotation")
def hadamard_rotation(site: Site) -> Operand:
    """Its matrix is a Kronecker product of smaller ones. LiteRT does not use the random signs among its options."""
    x, size, node = site.input(), scalar_options(site, ["hadamard_size"])["hadamard_size"], site.emitter
    require(x.dtype == FLOAT32 and x.shape, "it needs rows of float32")
    require(size > 0 and size.bit_count() == 1 and x.shape[-1] % size == 0, f"its size {size} does not suit {x.type}")
    done = min(size, _LARGEST_HADAMARD_MATRIX)
    rows, matrix = node.reshape(x, (x.type.size // done, done)), node.constant(_hadamard_matrix(done), FLOAT32)
    y = node.emit(ops.FullyConnected(), rows, matrix, node.full((done,), 0, FLOAT32))
    while done < size:
        factor = min(size // done, _LARGEST_HADAMARD_MATRIX)
        blocks = node.reshape(y, (x.type.size // (factor * done), factor, done))
        y, done = node.emit(ops.BatchMatMul(), node.constant(_hadamard_matrix(factor), FLOAT32), blocks), done * factor
    return node.reshape(y, x.shape)
