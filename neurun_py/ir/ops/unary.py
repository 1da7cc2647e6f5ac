"""Elementwise functions of one input."""

import math

from neurun_py.ir.ops.base import Elementwise, InvalidOperation, family, operation, require
from neurun_py.ir.tensor import BOOL, TensorType


@family
class Unary(Elementwise):
    kinds = "fiu"  # numpy's letters for the types that it takes

    def infer(self, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        if x.dtype.kind not in self.kinds and not (x.quantization and "f" in self.kinds):
            raise InvalidOperation(f"it does not take {x.dtype}")
        return x


@family
class RealUnary(Unary):
    """A function of real numbers: floats, or quantised integers."""

    kinds = "f"


@operation
class Identity(Unary):
    kinds = "bfiuc"


@operation
class Clip(Unary):
    """Bounds are real values, for a quantised tensor too."""

    low: float = -math.inf
    high: float = math.inf

    def infer(self, *inputs: TensorType) -> TensorType:
        require(self.low <= self.high, "its lower bound is above the upper")
        return super().infer(*inputs)


@operation
class Relu(Clip):
    low: float = 0.0


@operation
class Relu6(Clip):
    low: float = 0.0
    high: float = 6.0


@operation
class LeakyRelu(RealUnary):
    alpha: float


@operation
class Elu(RealUnary):
    """`gain * (x if x > 0 else alpha * (exp(x / width) - 1))`, which covers Selu and Celu."""

    alpha: float = 1.0
    gain: float = 1.0
    width: float = 1.0


@operation
class HardSigmoid(RealUnary):
    """`alpha * x + beta`, clipped to 0 and 1."""

    alpha: float = 1 / 6
    beta: float = 0.5


@operation
class Gelu(RealUnary):
    approximate: bool = False


@operation
class Swish(RealUnary):
    """`x * sigmoid(x)`."""


@operation
class Round(RealUnary):
    """Ties go to even."""


@operation
class Abs(Unary):
    pass


@operation
class Neg(Unary):
    pass


@operation
class Sign(Unary):
    pass


@operation
class Square(Unary):
    pass


@operation
class HardSwish(RealUnary):
    pass


@operation
class Sigmoid(RealUnary):
    pass


@operation
class Tanh(RealUnary):
    pass


@operation
class Softplus(RealUnary):
    pass


@operation
class Erf(RealUnary):
    pass


@operation
class Exp(RealUnary):
    pass


@operation
class Log(RealUnary):
    pass


@operation
class Sqrt(RealUnary):
    pass


@operation
class Rsqrt(RealUnary):
    pass


@operation
class Reciprocal(RealUnary):
    pass


@operation
class Sin(RealUnary):
    pass


@operation
class Cos(RealUnary):
    pass


@operation
class Floor(RealUnary):
    pass


@operation
class Ceil(RealUnary):
    pass


@operation
class LogicalNot(Unary):
    kinds = "b"


@family
class Predicate(RealUnary):
    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(super().infer(*inputs).shape, BOOL)


@operation
class IsNaN(Predicate):
    pass


@operation
class Tan(RealUnary):
    pass


@operation
class Asin(RealUnary):
    pass


@operation
class Acos(RealUnary):
    pass


@operation
class Atan(RealUnary):
    pass


@operation
class Sinh(RealUnary):
    pass


@operation
class Cosh(RealUnary):
    pass


@operation
class Asinh(RealUnary):
    pass


@operation
class Acosh(RealUnary):
    pass


@operation
class Atanh(RealUnary):
    pass


@operation
class Expm1(RealUnary):
    pass


@operation
class Log1p(RealUnary):
    pass
