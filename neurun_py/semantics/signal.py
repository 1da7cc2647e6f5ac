"""Fourier transforms, and the parts of complex numbers."""

import numpy as np

from neurun_py.ir.ops import signal
from neurun_py.semantics.registry import defines


@defines(signal.RealFFT)
def real_fft(op: signal.RealFFT, x: np.ndarray) -> np.ndarray:
    return np.fft.rfftn(x.astype(np.float64), axes=range(-op.rank, 0))


@defines(signal.DFT)
def dft(op: signal.DFT, x: np.ndarray) -> np.ndarray:
    values = np.zeros((*x.shape[:-2], op.length), np.complex128)
    given = x[..., : op.length, :]
    values[..., None].view(np.float64)[..., : given.shape[-2], : x.shape[-1]] = given
    if op.inverse and op.onesided:
        return np.fft.irfft(values, op.length)[..., None]
    result = np.fft.ifft(values) if op.inverse else np.fft.fft(values)
    return result[..., : op.length // 2 + 1 if op.onesided else None, None].view(np.float64)


@defines(signal.ComplexAbs)
def magnitude(op: signal.ComplexAbs, x: np.ndarray) -> np.ndarray:
    return np.hypot(x.real, x.imag, dtype=np.float64)


@defines(signal.Real)
def real_part(op: signal.Real, x: np.ndarray) -> np.ndarray:
    return x.real


@defines(signal.Imag)
def imaginary_part(op: signal.Imag, x: np.ndarray) -> np.ndarray:
    return x.imag
