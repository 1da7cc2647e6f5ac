"""Fourier transforms, and the way back from complex numbers to real ones."""

from neurun_py.executable import limits
from neurun_py.ir.ops.base import Elementwise, OrderSensitive, family, operation, require, require_extents
from neurun_py.ir.tensor import COMPLEX64, FLOAT32, TensorType


@operation
class RealFFT(OrderSensitive):
    """numpy's `rfftn` over the last `rank` axes, each a power of two. The last shrinks to `n // 2 + 1`."""

    rank: int = 1

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require(x.dtype == FLOAT32 and 1 <= self.rank <= min(x.rank, 2), "it needs one or two axes of float32")
        require(all(n.bit_count() == 1 for n in x.shape[-self.rank :]), "its lengths are not powers of two")
        return TensorType((*x.shape[:-1], x.shape[-1] // 2 + 1), COMPLEX64)


@operation
class DFT(OrderSensitive):
    """Along the last axis but one, which is cut or filled up with zeros. The last is (real) or (real, imaginary).

    With `onesided`, a spectrum has only its first `length // 2 + 1` values, and the inverse gives a real signal.
    """

    length: int
    inverse: bool = False
    onesided: bool = False

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require(x.dtype.kind == "f" and x.rank >= 2 and x.shape[-1] in (1, 2), "it needs real or complex floats")
        require_extents("length", [self.length], 1, limits.TRANSFORM_LENGTH)
        if not self.onesided:
            return x.with_shape((*x.shape[:-2], self.length, 2))
        return x.with_shape((*x.shape[:-2], *((self.length, 1) if self.inverse else (self.length // 2 + 1, 2))))


@family
class OfComplex(Elementwise):
    def infer(self, *inputs: TensorType) -> TensorType:
        require(inputs[0].dtype == COMPLEX64, "it needs complex64")
        return TensorType(inputs[0].shape, FLOAT32)


@operation
class ComplexAbs(OfComplex):
    pass


@operation
class Real(OfComplex):
    pass


@operation
class Imag(OfComplex):
    pass
