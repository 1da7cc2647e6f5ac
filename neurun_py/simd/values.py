"""The values that an unrolled function sees: each operation on one emits LLVM IR."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

# In annotations. One name stands for a numba value in a kernel and for a traced one in an unrolled function.
Vector: TypeAlias = Any
Pointer: TypeAlias = Any

BOOL, INDEX, FLOAT = np.dtype(np.bool_), np.dtype(np.int64), np.dtype(np.float32)
WORD, LANE_INDEX = ir.IntType(64), ir.IntType(32)
RAW_POINTER = ir.IntType(8).as_pointer()

emission = threading.local()  # `builder` is where the function being traced puts its instructions


def builder() -> ir.IRBuilder:
    return emission.builder


@functools.cache
def llvm_type(dtype: np.dtype, lanes: int | None = None) -> ir.Type:
    element: ir.Type
    if dtype.kind == "f":
        element = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def _arithmetic(on_floats: str, signed: str, unsigned: str = "", swap: bool = False) -> Callable[..., "Traced"]:
    def method(self: "Traced", other: Any) -> "Traced":
        if isinstance(other, Address):
            return NotImplemented
        a, b = unify(other, self) if swap else unify(self, other)
        name = {"f": on_floats, "i": signed}.get(a.dtype.kind, unsigned or signed)
        if not name:
            raise TypeError(f"{on_floats or signed} does not take {a.dtype}")
        return a.like(getattr(builder(), name)(a.llvm, b.llvm))

    return method


def _comparison(symbol: str) -> Callable[..., Any]:
    def method(self: "Traced", other: Any) -> "Traced":
        a, b = unify(self, other)
        on_floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": on_floats, "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        return Traced(getattr(builder(), name)(symbol, a.llvm, b.llvm), BOOL, a.lanes)

    return method


class Traced:
    """A scalar, or a vector of any number of lanes. Integers wrap, and `//` and `%` truncate as in C."""

    __array_ufunc__ = None  # so that a numpy scalar on the left defers to the reflected operators

    def __init__(self, llvm: ir.Value, dtype: np.dtype, lanes: int | None = None) -> None:
        self.llvm = llvm
        self.dtype = dtype
        self.lanes = lanes

    def like(self, llvm: ir.Value) -> "Traced":
        return Traced(llvm, self.dtype, self.lanes)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __and__ = __rand__ = _arithmetic("", "and_")
    __or__ = __ror__ = _arithmetic("", "or_")
    __xor__ = __rxor__ = _arithmetic("", "xor")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __floordiv__, __rfloordiv__ = _arithmetic("", "sdiv", "udiv"), _arithmetic("", "sdiv", "udiv", swap=True)
    __mod__, __rmod__ = _arithmetic("", "srem", "urem"), _arithmetic("", "srem", "urem", swap=True)
    __lshift__, __rlshift__ = _arithmetic("", "shl"), _arithmetic("", "shl", swap=True)
    __rshift__, __rrshift__ = _arithmetic("", "ashr", "lshr"), _arithmetic("", "ashr", "lshr", swap=True)
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Traced":
        return self.like(builder().fneg(self.llvm)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Traced":
        return self ^ -1

    def __getitem__(self, lane: Any) -> "Traced":
        return Traced(builder().extract_element(self.llvm, as_value(lane).llvm), self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time: use `where`, `when`, `minimum` or `maximum`")

    def __iter__(self) -> Any:
        raise TypeError("a traced value is not iterable")


class Address:
    """A pointer. Sums and indices count elements, and nothing is checked."""

    __array_ufunc__ = None

    def __init__(self, llvm: ir.Value, dtype: np.dtype) -> None:
        self.llvm = llvm
        self.dtype = dtype

    def __add__(self, offset: Any) -> "Address":
        if isinstance(offset, int) and not offset:
            return self
        step = as_value(offset, INDEX) * self.dtype.itemsize if isinstance(offset, Traced) else None
        distance = step.llvm if step is not None else WORD(int(offset) * self.dtype.itemsize)
        return Address(builder().gep(self.llvm, [distance], inbounds=False), self.dtype)

    __radd__ = __add__

    def __sub__(self, offset: Any) -> "Address":
        return self + -offset

    def __getitem__(self, index: Any) -> Traced:
        return (self + index).read()

    def __setitem__(self, index: Any, value: Any) -> None:
        (self + index).write(as_value(value, self.dtype))

    def to(self, pointee: ir.Type) -> ir.Value:
        return builder().bitcast(self.llvm, pointee.as_pointer())

    def read(self, lanes: int | None = None) -> Traced:
        stored = np.dtype(np.uint8) if self.dtype == BOOL else self.dtype
        value = Traced(builder().load(self.to(llvm_type(stored, lanes)), align=1), stored, lanes)
        return as_value(value, self.dtype)

    def write(self, value: Traced) -> None:
        if value.dtype != self.dtype:
            raise TypeError(f"storing {value.dtype} through a pointer to {self.dtype}: convert it first")
        stored = as_value(value, np.uint8) if self.dtype == BOOL else value
        builder().store(stored.llvm, self.to(stored.llvm.type), align=1)


def as_value(value: Any, dtype: Any = None, lanes: int | None = None) -> Traced:
    """A number or a value, converted to `dtype` as in C and spread over `lanes`."""
    dtype = None if dtype is None else np.dtype(dtype)
    if not isinstance(value, Traced):
        if dtype is None:
            dtype = value.dtype if isinstance(value, np.generic) else {bool: BOOL, int: INDEX}.get(type(value), FLOAT)
        number = float(value) if dtype.kind == "f" else int(value) & 1 if dtype == BOOL else int(value)
        value = Traced(llvm_type(dtype)(number), dtype)
    elif dtype is not None and dtype != value.dtype:
        value = _converted(value, dtype)
    if not lanes or value.lanes == lanes:
        return value
    if value.lanes:
        raise TypeError(f"vectors of {value.lanes} and {lanes} lanes do not combine")
    empty = llvm_type(value.dtype, lanes)(ir.Undefined)
    first = builder().insert_element(empty, value.llvm, LANE_INDEX(0))
    return Traced(builder().shuffle_vector(first, empty, ir.VectorType(LANE_INDEX, lanes)(None)), value.dtype, lanes)


def unify(*values: Any) -> list[Traced]:
    """Bring values to one type. Vectors must agree; scalars follow vectors, and Python numbers follow either."""
    traced = [value for value in values if isinstance(value, Traced)]
    vectors = [value for value in traced if value.lanes]
    if vectors:
        dtype, lanes = vectors[0].dtype, vectors[0].lanes
        if any(vector.dtype != dtype for vector in vectors):
            raise TypeError(f"vectors of {[str(vector.dtype) for vector in vectors]} do not combine: convert one")
    else:
        dtypes = [value.dtype for value in traced or map(as_value, values)]
        dtype, lanes = max(dtypes, key=lambda dtype: (dtype.kind == "f", dtype != BOOL, dtype.itemsize)), None
        if dtype.kind != "f" and any(isinstance(value, float) for value in values):
            dtype = FLOAT
    return [as_value(value, dtype, lanes) for value in values]


def _converted(value: Traced, dtype: np.dtype) -> Traced:
    if dtype == BOOL:
        return value != 0
    source, signed = value.dtype, value.dtype.kind == "i"
    widens = source == BOOL or dtype.itemsize > source.itemsize
    if source.kind == "f":
        name = ("fpext" if widens else "fptrunc") if dtype.kind == "f" else "fptosi" if dtype.kind == "i" else "fptoui"
    elif dtype.kind == "f":
        name = "sitofp" if signed else "uitofp"
    elif widens:
        name = "sext" if signed else "zext"
    else:
        name = "trunc" if dtype.itemsize < source.itemsize else "bitcast"
    return Traced(getattr(builder(), name)(value.llvm, llvm_type(dtype, value.lanes)), dtype, value.lanes)


def call_intrinsic(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    module = builder().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def type_suffix(value: Traced) -> str:
    """How LLVM spells the type in an overloaded intrinsic's name."""
    bits = 1 if value.dtype == BOOL else 8 * value.dtype.itemsize
    return f"{f'v{value.lanes}' if value.lanes else ''}{'f' if value.dtype.kind == 'f' else 'i'}{bits}"
