"""The operations on vectors and pointers that Python has no operator for. Most take scalars too."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from neurun_py.simd.kernel import unrolled
from neurun_py.simd.target import LANES, TARGET
from neurun_py.simd.values import (
    BOOL,
    FLOAT,
    INDEX,
    LANE_INDEX,
    RAW_POINTER,
    WORD,
    Address,
    Pointer,
    Traced,
    Vector,
    as_value,
    builder,
    call_intrinsic,
    llvm_type,
    type_suffix,
    unify,
)


@unrolled
def load(pointer: Pointer, lanes: int = LANES) -> Vector:
    return pointer.read(lanes)


@unrolled
def store(pointer: Pointer, value: Vector) -> None:
    pointer.write(value)


def store_past_cache(pointer: Address, value: Vector) -> None:
    """To an address that is a multiple of the vector's size, without reading its line first. See `drain_stores`."""
    instruction = builder().store(value.llvm, pointer.to(value.llvm.type), value.lanes * value.dtype.itemsize)
    instruction.set_metadata("nontemporal", builder().module.add_metadata([LANE_INDEX(1)]))


@unrolled
def drain_stores() -> None:
    """A kernel that has stored past the cache ends with this, or another thread might not see the values yet."""
    if not TARGET.is_arm:
        call_intrinsic("llvm.x86.sse.sfence", ir.VoidType())


@unrolled
def store_partial(pointer: Pointer, value: Vector, count: Any) -> None:
    """Store the first `count` lanes: all of them for a larger count, none for 0 or less."""
    if isinstance(count, int):
        if count > 0:
            store(pointer, take(value, 0, min(count, value.lanes)))
        return
    with builder().if_else((count >= value.lanes).llvm, likely=True) as (whole, partial):
        with whole:
            store(pointer, value)
        with partial, when(count > 0):
            if TARGET.has("avx512bw", "avx512vl") and value.dtype != BOOL:
                _store_masked(pointer, value, iota(value.lanes) < count)
            else:
                _store_in_halves(pointer, value, count)


def _store_masked(pointer: Address, value: Traced, mask: Traced) -> None:
    name = f"llvm.masked.store.{type_suffix(value)}.p0"
    call_intrinsic(name, ir.VoidType(), value.llvm, pointer.to(value.llvm.type), LANE_INDEX(1), mask.llvm)


def _store_in_halves(pointer: Address, value: Vector, count: Traced) -> None:
    """One store for each bit of the count, since AVX2's masked store is microcoded on some processors."""
    spill = local(value.lanes, value.dtype)
    store(spill, value)
    for bit in reversed(range((value.lanes - 1).bit_length())):
        with when((count & (1 << bit)) != 0):
            done = count & -(2 << bit)
            store(pointer + done, load(spill + done, 1 << bit))


@unrolled
def gather(pointer: Pointer, indices: Vector) -> Vector:
    return vector_of([pointer[indices[lane]] for lane in range(indices.lanes)])


@unrolled
def prefetch(pointer: Pointer) -> None:
    """Ask for a cache line. Any address is safe."""
    read, keep_close, data = LANE_INDEX(0), LANE_INDEX(3), LANE_INDEX(1)
    call_intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer.llvm, read, keep_close, data)


@unrolled
def keep_order() -> None:
    """Keep later loads from moving above this point, where LLVM would gather them all and then spill. It is free."""
    builder().fence("seq_cst", "singlethread")


def finished(value: Vector, *spared: Vector) -> Vector:
    """The same value, computed before any later load. LLVM may move arithmetic past `keep_order`. It is free.

    It does not take the register of one of its `spared` operands, so a total stays in its own through a loop.
    """
    bits = 8 * value.lanes * value.dtype.itemsize
    # An operand of assembly must fit one register.
    if not (bits == 128 if TARGET.is_arm else TARGET.has({256: "avx", 512: "avx512f"}.get(bits, "no such feature"))):
        return value
    kind, register = value.llvm.type, "w" if TARGET.is_arm else "v" if TARGET.has("avx512vl") or bits == 512 else "x"
    operands = [each.llvm for each in (value, *spared)]
    rules = ",".join([f"={register}", "0", *[register] * len(spared), "~{memory}"])
    return value.like(builder().asm(ir.FunctionType(kind, [kind] * len(operands)), "", rules, operands, True))


def as_summed(value: Vector) -> Vector:
    """The same value. LLVM regroups sums of integers, which spills their terms, but not across this. It is free."""
    floats = reinterpret(value, FLOAT)
    fenced = call_intrinsic(f"llvm.arithmetic.fence.{type_suffix(floats)}", floats.llvm.type, floats.llvm)
    return reinterpret(floats.like(fenced), value.dtype)


def as_factor(scalar: Any, lanes: int = LANES) -> Vector:
    """`splat` for a loaded factor. Arm multiplies by a lane, which spares a vector unit the spreading."""
    if not TARGET.is_arm or lanes > 4:
        return splat(scalar, lanes)
    alone = builder().insert_element(llvm_type(scalar.dtype, 4)(ir.Undefined), scalar.llvm, LANE_INDEX(0))
    held = as_summed(Traced(alone, scalar.dtype, 4))
    return shuffle(held, held, [0] * lanes)


@unrolled
def local(count: int, dtype: Any = FLOAT) -> Pointer:
    """Room on the stack for a static, small number of elements."""
    dtype, entry = np.dtype(dtype), builder().function.entry_basic_block
    # At the very start of the function, so that a loop does not grow the stack.
    space = ir.AllocaInstr(entry, ir.ArrayType(ir.IntType(8), count * dtype.itemsize), None, "")
    space.align = 64
    entry.instructions.insert(0, space)
    builder().position_at_end(builder().block)
    return Address(builder().bitcast(space, RAW_POINTER), dtype)


@unrolled
def splat(scalar: Any, lanes: int = LANES) -> Vector:
    return as_value(scalar, None, lanes)


@unrolled
def zeros(lanes: int = LANES, dtype: Any = FLOAT) -> Vector:
    return as_value(0, dtype, lanes)


@unrolled
def iota(lanes: int = LANES) -> Vector:
    return vector_of(range(lanes), np.int32)


def vector_of(items: Iterable[Any], dtype: Any = None) -> Vector:
    scalars = [as_value(item, dtype) for item in items]
    kind = llvm_type(scalars[0].dtype, len(scalars))
    if all(isinstance(scalar.llvm, ir.Constant) for scalar in scalars):
        result = kind([scalar.llvm for scalar in scalars])
    else:
        result = kind(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            result = builder().insert_element(result, scalar.llvm, LANE_INDEX(lane))
    return Traced(result, scalars[0].dtype, len(scalars))


@unrolled
def convert(value: Any, dtype: Any) -> Vector:
    """As in C: integers wrap, and a float must fit the integer that it is truncated to."""
    return as_value(value, dtype)


@unrolled
def reinterpret(value: Any, dtype: Any) -> Any:
    """The same bits, or the same address, as another type. A scalar gives a vector of narrower elements."""
    dtype = np.dtype(dtype)
    if isinstance(value, Address):
        return Address(value.llvm, dtype)
    count = (value.lanes or 1) * value.dtype.itemsize // dtype.itemsize
    lanes = count if value.lanes or count > 1 else None
    return Traced(builder().bitcast(value.llvm, llvm_type(dtype, lanes)), dtype, lanes)


def shuffle(first: Vector, second: Vector, lanes: Iterable[int]) -> Vector:
    """The chosen lanes of two equal vectors laid end to end."""
    picks = _picks(tuple(lanes))
    return Traced(builder().shuffle_vector(first.llvm, second.llvm, picks.llvm), first.dtype, picks.lanes)


@functools.lru_cache(maxsize=1024)
def _picks(lanes: tuple[int, ...]) -> Vector:
    """A constant, which is slow to make and to spell, and belongs to no function."""
    return vector_of(lanes, np.int32)


@unrolled
def take(value: Vector, start: int, count: int) -> Vector:
    return value if (start, count) == (0, value.lanes) else shuffle(value, value, range(start, start + count))


def join(parts: Sequence[Vector]) -> Vector:
    if len(parts) == 1:
        return parts[0]
    halves = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    width = max(half.lanes for half in halves)
    first, second = (shuffle(half, half, [min(lane, half.lanes - 1) for lane in range(width)]) for half in halves)
    return shuffle(first, second, [*range(halves[0].lanes), *range(width, width + halves[1].lanes)])


@unrolled
def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    if isinstance(chosen, Address):
        return Address(builder().select(condition.llvm, chosen.llvm, otherwise.llvm), chosen.dtype)
    a, b = (as_value(value, None, condition.lanes) for value in unify(chosen, otherwise))
    return a.like(builder().select(condition.llvm, a.llvm, b.llvm))


@contextmanager
def when(condition: Any) -> Iterator[None]:
    """A run-time `if` inside an unrolled function. For stores only: no value made inside may be used after it."""
    with builder().if_then(as_value(condition).llvm):
        yield


@unrolled
def maximum(value: Any, bound: Any) -> Any:
    """A NaN in `value` stays; one in `bound` is ignored. Kernels may spell it `max`."""
    return where(value < bound, bound, value)


@unrolled
def minimum(value: Any, bound: Any) -> Any:
    """A NaN in `value` stays; one in `bound` is ignored. Kernels may spell it `min`."""
    return where(value > bound, bound, value)


# What these names mean in code that numba compiles.
BUILTINS = {"min": minimum, "max": maximum}


def _float_function(name: str) -> Callable[..., Vector]:
    def function(*values: Any) -> Vector:
        unified = unify(*values)
        first = unified[0]
        return first.like(
            call_intrinsic(f"llvm.{name}.{type_suffix(first)}", first.llvm.type, *[v.llvm for v in unified])
        )

    return unrolled(function)


fma = _float_function("fmuladd")  # a * b + c, rounded once where the machine can
sqrt = _float_function("sqrt")
absolute = _float_function("fabs")
copysign = _float_function("copysign")


def _rounding(name: str, from_nearest: Callable[[Vector, Vector], Vector]) -> Callable[..., Vector]:
    """`from_nearest(x, its nearest integer)` serves without SSE4.1, where LLVM would call the C library."""

    def by_addition(value: Any) -> Vector:
        x = as_value(value)
        least_whole = 2.0 ** np.finfo(x.dtype).nmant
        nearest = where(absolute(x) < least_whole, copysign(absolute(x) + least_whole - least_whole, x), x)
        return copysign(from_nearest(x, nearest), x)

    return _float_function(name) if TARGET.is_arm or TARGET.has("sse4.1") else unrolled(by_addition)


floor = _rounding("floor", lambda x, nearest: where(nearest > x, nearest - 1, nearest))
ceil = _rounding("ceil", lambda x, nearest: where(nearest < x, nearest + 1, nearest))
truncate = _rounding("trunc", lambda x, n: where(absolute(n) > absolute(x), absolute(n) - 1, n))
round_even = _rounding("rint", lambda x, nearest: nearest)


def repeated(value: Vector, goes_on: Callable[[Vector], Any], step: Callable[[Vector], Vector]) -> Vector:
    """A run-time loop in an unrolled function: each lane takes `step` for as long as `goes_on` holds for it."""
    place = local(value.lanes or 1, value.dtype)
    store(place, value)
    test, body, done = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    current = place.read(value.lanes)
    active = goes_on(current)
    builder().cbranch((any_lane(active) if value.lanes else active).llvm, body, done)
    builder().position_at_end(body)
    store(place, where(active, step(current), current))
    builder().branch(test)
    builder().position_at_end(done)
    return current


def float_remainder(a: Vector, b: Vector) -> Vector:
    """C's `fmod`, exactly. Each pass takes away the largest multiple of the divisor by a power of two."""
    a, b = unify(a, b)
    is_defined = (absolute(a) < np.inf) & (absolute(b) > 0)
    dividend, divisor = where(is_defined, absolute(a), 0), where(is_defined, absolute(b), 1)

    def reduced(rest: Vector) -> Vector:
        return rest - repeated(divisor, lambda multiple: multiple + multiple <= rest, lambda multiple: multiple * 2)

    return where(is_defined, copysign(repeated(dividend, lambda rest: rest >= divisor, reduced), a), np.nan)


def fold_lanes(value: Vector, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine all lanes, a power of two of them, into a scalar by halving."""
    while value.lanes > 1:
        half = value.lanes // 2
        value = combine(take(value, 0, half), take(value, half, half))
    return value[0]


def fold_each(vectors: Sequence[Vector], combine: Callable[[Any, Any], Any]) -> Vector:
    """`fold_lanes` of up to `LANES` vectors, in the first lanes. The other lanes repeat some of the results."""
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [combine(*(shuffle(a, b, range(first, 2 * LANES, 2)) for first in (0, 1))) for a, b in pairs]
    return vectors[0]


@unrolled
def any_lane(mask: Vector) -> Any:
    bits = ir.IntType(mask.lanes)
    return Traced(builder().icmp_unsigned("!=", builder().bitcast(mask.llvm, bits), bits(0)), BOOL)


def lane_bits(mask: Vector) -> Any:
    """An int64 with a bit for each lane, the first lowest."""
    return Traced(builder().zext(builder().bitcast(mask.llvm, ir.IntType(mask.lanes)), WORD), INDEX)


@unrolled
def share(count: Any, worker: Any, workers: Any) -> tuple[Any, Any]:
    """Where a worker's even part of `count` items starts and stops."""
    count = as_value(count, INDEX)
    return count * worker // workers, count * (worker + 1) // workers
