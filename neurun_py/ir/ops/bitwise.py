"""Elementwise functions of the bits of integers."""

from neurun_py.ir.ops.base import family, operation
from neurun_py.ir.ops.binary import Binary
from neurun_py.ir.ops.unary import Unary


@operation
class BitwiseNot(Unary):
    kinds = "iu"


@family
class Bitwise(Binary):
    kinds = "iu"


@operation
class BitwiseAnd(Bitwise):
    pass


@operation
class BitwiseOr(Bitwise):
    pass


@operation
class BitwiseXor(Bitwise):
    pass


@operation
class ShiftLeft(Bitwise):
    """A count that is negative, or not below the type's width, shifts every bit out."""


@operation
class ShiftRight(Bitwise):
    """As ShiftLeft. A signed integer keeps its sign."""
