"""Exact integer instructions: dot products, wide multiplies, saturating packs and byte tables.

Each has a generic form with the same result, which serves any machine that lacks the instruction.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import binding, ir

from neurun_py.simd.target import LANES, TARGET
from neurun_py.simd.values import Pointer, Traced, Vector, as_value, call_intrinsic, llvm_type, type_suffix
from neurun_py.simd.vector import convert, gather, join, load, maximum, minimum, reinterpret, shuffle, take, where

_X86 = not TARGET.is_arm
_ARM = TARGET.is_arm
# The 32-bit lanes of the widest register that integer instructions take.
_NATIVE = min(LANES, 16 if TARGET.has("avx512bw") else 8 if TARGET.has("avx2") else 4)
_VNNI = TARGET.has("avx512vnni", "avx512vl") or (TARGET.has("avxvnni") and _NATIVE < 16)

BYTES = 4 * LANES  # in a vector


@dataclass(frozen=True)
class Dot:
    """How a 32-bit word holds the factors that one instruction multiplies and adds into a lane."""

    depth: int  # factors in a word
    activation: np.dtype
    weight: np.dtype
    saturates: bool = False  # it sums in 16 bits first, over one word or two, so the weights must be small

    @property
    def nbytes(self) -> int:
        return self.depth * self.activation.itemsize


PAIRS = Dot(2, np.dtype(np.int16), np.dtype(np.int16))


def _byte_dot() -> Dot | None:
    """Borrowed tiles bring their machine's dot product along, in its generic form."""
    if TARGET.tiles == "neon" and (TARGET.has("dotprod") or not _ARM):
        return Dot(4, np.dtype(np.int8), np.dtype(np.int8))
    if _VNNI or (TARGET.tiles == "avx512" and not TARGET.has("avx512f")):
        return Dot(4, np.dtype(np.uint8), np.dtype(np.int8))
    return None  # AVX2's byte product saturates


QUADS = _byte_dot()
# Faster than `PAIRS` on an x86 without VNNI.
SATURATING = tuple(
    Dot(depth, np.dtype(np.uint8), np.dtype(np.int8), True) for depth in (4, 8) if TARGET.has("ssse3") and not QUADS
)


def _registers(value: Vector) -> list[Vector]:
    lanes = min(value.lanes, 4 * _NATIVE // value.dtype.itemsize)
    return [take(value, start, lanes) for start in range(0, value.lanes, lanes)]


def _call(name: str, dtype: Any, *registers: Vector) -> Vector:
    """An intrinsic whose result is as wide as its first operand."""
    dtype = np.dtype(dtype)
    lanes = registers[0].lanes * registers[0].dtype.itemsize // dtype.itemsize
    return Traced(call_intrinsic(name, llvm_type(dtype, lanes), *[r.llvm for r in registers]), dtype, lanes)


def _x86(operation: str, dtype: Any, *registers: Vector, oldest: str = "sse2") -> Vector:
    names = {4: f"{oldest}.{operation}.128", 8: f"avx2.{operation}", 16: f"avx512.{operation}.512"}
    return _call(f"llvm.x86.{names[_NATIVE]}", dtype, *registers)


def _pick(value: Vector, lanes: Any) -> Vector:
    return shuffle(value, value, lanes)


def dot(kind: Dot, total: Vector, activations: Vector, weights: Vector) -> Vector:
    """Each int32 lane of `total` gains the products of the factors in that lane of two other vectors. Sums wrap."""
    if kind.saturates:
        sums = byte_pair_products(activations, weights)
        if kind.depth == 8:
            sums = take(sums, 0, sums.lanes // 2) + take(sums, sums.lanes // 2, sums.lanes // 2)
        return dot(PAIRS, total, sums, as_value(1, np.int16, sums.lanes))
    if kind.activation == kind.weight and isinstance(activations.llvm, ir.ShuffleVector) and _ARM:
        activations, weights = weights, activations  # only the second factor can be a lane: see `as_factor`
    factors = reinterpret(activations, kind.activation), reinterpret(weights, kind.weight)
    return join([_dot(kind, *parts) for parts in zip(*map(_registers, (total, *factors)), strict=True)])


def _dot(kind: Dot, total: Vector, x: Vector, w: Vector) -> Vector:
    if _VNNI and kind.activation != np.int8:
        factors = (x, w) if binding.llvm_version_info[0] >= 22 else (reinterpret(v, np.int32) for v in (x, w))
        name = "vpdpwssd" if kind == PAIRS else "vpdpbusd"
        return _call(f"llvm.x86.avx512.{name}.{32 * _NATIVE}", np.int32, total, *factors)
    if _X86 and kind == PAIRS:
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[_NATIVE]
        return total + _call(f"llvm.x86.{name}", np.int32, x, w)
    if TARGET.has("dotprod") and kind.activation == np.int8:
        return _call("llvm.aarch64.neon.sdot.v4i32.v16i8", np.int32, total, x, w)
    products = convert(x, np.int32) * convert(w, np.int32)
    if _ARM and kind == PAIRS:  # LLVM would part the lanes first
        return total + _call("llvm.aarch64.neon.addp.v4i32", np.int32, take(products, 0, 4), take(products, 4, 4))
    while products.lanes > total.lanes:
        products = _pick(products, range(0, products.lanes, 2)) + _pick(products, range(1, products.lanes, 2))
    return total + products


def byte_pair_products(unsigned: Vector, signed: Vector) -> Vector:
    """The int16 sums of the products of each two neighbouring bytes. They must fit."""
    parts = zip(_registers(reinterpret(unsigned, np.uint8)), _registers(reinterpret(signed, np.int8)), strict=True)
    if TARGET.has("ssse3"):
        name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[_NATIVE]
        return join([_call(f"llvm.x86.{name}", np.int16, *part) for part in parts])
    products = join([convert(a, np.int16) * convert(b, np.int16) for a, b in parts])
    return _pick(products, range(0, products.lanes, 2)) + _pick(products, range(1, products.lanes, 2))


# Products of 64 bits fill two vectors. Arm's instructions take the lower and the upper lanes; x86's the even and odd.
_BY_HALVES = TARGET.tiles == "neon"
STRAIGHT = (0, 1, 2, 3)
# Of each four lanes that `high_halves` gives. One shuffle gathers even and odd lanes only if they may stay crossed.
HIGH_ORDER = STRAIGHT if _BY_HALVES else (0, 2, 1, 3)


def wide_parts(values: np.ndarray) -> list[np.ndarray]:
    """The last axis, in the two parts that `wide_products` makes of the lanes."""
    return np.split(values, 2, axis=-1) if _BY_HALVES else [values[..., 0::2], values[..., 1::2]]


def wide_products(value: Vector, first: Vector, second: Vector) -> list[Vector]:
    """The int64 products of each part of an int32 vector with the even int32 lanes of another."""
    if _BY_HALVES:
        halves = [take(value, start, value.lanes // 2) for start in (0, value.lanes // 2)]
        factors = [_pick(vector, range(0, value.lanes, 2)) for vector in (first, second)]
        return [convert(a, np.int64) * convert(b, np.int64) for a, b in zip(halves, factors, strict=True)]
    odd = _pick(value, [lane | 1 for lane in range(value.lanes)])
    return [_even_lanes(value) * _even_lanes(first), _even_lanes(odd) * _even_lanes(second)]


def _even_lanes(value: Vector) -> Vector:
    return (reinterpret(value, np.int64) << 32) >> 32


def high_halves(first: Vector, second: Vector) -> Vector:
    """The upper 32 bits of the two parts of some products, in `HIGH_ORDER`."""
    if _BY_HALVES:
        return bits_of(first, second, 32)
    lanes = 2 * first.lanes
    picks = [start + pick for start in range(0, lanes, 4) for pick in (1, 3, lanes + 1, lanes + 3)]
    return shuffle(reinterpret(first, np.int32), reinterpret(second, np.int32), picks)


def bits_of(first: Vector, second: Vector, lowest: int) -> Vector:
    """32 bits, from bit `lowest` up, of the two parts of some products, in the order of their factors."""
    if _BY_HALVES:
        return convert(join([first, second]) >> lowest, np.int32)
    low = reinterpret(reinterpret(first, np.uint64) >> lowest, np.int32)
    high = reinterpret(second << 32 - lowest, np.int32)
    return shuffle(low, high, [lane + low.lanes * (lane % 2) for lane in range(low.lanes)])


def with_sign(magnitude: Vector, sign: Vector) -> Vector:
    """`-magnitude` where `sign` is negative. The magnitude must be 0 where the sign is."""
    if _NATIVE == 8 and sign.lanes % 8 == 0:
        pairs = zip(_registers(magnitude), _registers(sign), strict=True)
        return join([_call("llvm.x86.avx2.psign.d", np.int32, *pair) for pair in pairs])
    return where(sign < 0, -magnitude, magnitude)


def narrow(
    vectors: Sequence[Vector], offset: Any, order: Sequence[int] = STRAIGHT, signed: bool = False
) -> list[Vector]:
    """`lane + offset` of int32 vectors in `order`, clipped to uint8 or int8, as bytes. Each four vectors give one."""
    registers = [register for vector in vectors for register in _registers(vector)]
    registers += registers[-1:] * (-len(vectors) % 4 * LANES // _NATIVE)
    packed = [_narrow(registers[start : start + 4], offset, order, signed) for start in range(0, len(registers), 4)]
    return [join(packed[start : start + LANES // _NATIVE]) for start in range(0, len(packed), LANES // _NATIVE)]


def _narrow(registers: Sequence[Vector], offset: Any, order: Sequence[int], signed: bool) -> Vector:
    def saturate(first: Vector, second: Vector, dtype: Any, operation: str) -> Vector:
        if _X86:
            return _x86(operation, dtype, first, second)
        return convert(maximum(minimum(join([first, second]), np.iinfo(dtype).max), np.iinfo(dtype).min), dtype)

    halves = [saturate(registers[start], registers[start + 1], np.int16, "packssdw") for start in (0, 2)]
    offset = as_value(offset, np.int16, halves[0].lanes)
    first, second = (_call(f"llvm.sadd.sat.{type_suffix(half)}", np.int16, half, offset) for half in halves)
    result = saturate(first, second, *((np.int8, "packsswb") if signed else (np.uint8, "packuswb")))
    if tuple(order) != STRAIGHT:
        result = _pick(result, [order[lane % 4] + lane // 4 * 4 for lane in range(result.lanes)])
    # x86 packs each 128 bits apart.
    words = [4 * part + register for register in range(4) for part in range(_NATIVE // 4)]
    return reinterpret(_pick(reinterpret(result, np.int32), words), np.uint8)


# Whether one instruction can round downward, whatever the mode of the thread.
ROUNDS_DOWN = TARGET.has("avx512f") and LANES == 16
_DOWNWARD = 9  # and without exceptions


def fma_down(a: Vector, b: Vector, c: Vector) -> Vector:
    """`a * b + c` in float32, rounded once and downward."""
    return _call("llvm.x86.avx512.vfmadd.ps.512", np.float32, a, b, c, as_value(_DOWNWARD, np.int32))


def floor_of_sum(a: Vector, b: Vector) -> Vector:
    """Exactly, as int32."""
    mode, unused, every_lane = as_value(_DOWNWARD, np.int32), as_value(0, np.int32, 16), as_value(-1, np.int16)
    total = _call("llvm.x86.avx512.add.ps.512", np.float32, a, b, mode)
    return _call("llvm.x86.avx512.mask.cvtps2dq.512", np.int32, total, unused, every_lane, mode)


def interleave(rows: Sequence[Vector]) -> Vector:
    """The first lane of each of two or four byte vectors, then the second of each, and so on."""
    if len(rows) == 2:
        return shuffle(
            rows[0], rows[1], [lane + row * rows[0].lanes for lane in range(rows[0].lanes) for row in (0, 1)]
        )
    pairs = [reinterpret(interleave(rows[start : start + 2]), np.uint16) for start in (0, 2)]
    return reinterpret(interleave(pairs), rows[0].dtype)


def look_up(table: Pointer, indices: Vector) -> Vector:
    """Entries of a table of 256 uint8, for a whole vector of uint8 indices."""
    return join([_look_up(table, register) for register in _registers(indices)])


def _look_up(table: Pointer, indices: Vector) -> Vector:
    if TARGET.has("avx512vbmi") and _NATIVE == 16:
        low, high = (
            _call("llvm.x86.avx512.vpermi2var.qi.512", np.uint8, load(half, 64), indices, load(half + 64, 64))
            for half in (table, table + 128)
        )
        return where(indices < 128, low, high)
    if _ARM:
        quarters = [
            _call(
                "llvm.aarch64.neon.tbl4.v16i8",
                np.uint8,
                *[load(table + s + n, 16) for n in (0, 16, 32, 48)],
                indices - s,
            )
            for s in (0, 64, 128, 192)
        ]
        return quarters[0] | quarters[1] | quarters[2] | quarters[3]
    if not TARGET.has("ssse3"):
        return gather(table, indices)
    # The low four bits pick from each row of 16 entries, and then each higher bit picks between rows.
    rows = [join([load(table + start, 16)] * (_NATIVE // 4)) for start in range(0, 256, 16)]
    rows = [_x86("pshuf.b", np.uint8, row, indices & 15, oldest="ssse3") for row in rows]
    for bit in range(4, 8):
        is_set = reinterpret(reinterpret(indices, np.uint16) << 7 - bit, np.int8) < 0
        rows = [where(is_set, rows[number + 1], rows[number]) for number in range(0, len(rows), 2)]
    return rows[0]


def least_lane(value: Vector) -> Any:
    """The least of an unsigned vector's lanes."""
    kind = ir.IntType(8 * value.dtype.itemsize)
    return Traced(call_intrinsic(f"llvm.vector.reduce.umin.{type_suffix(value)}", kind, value.llvm), value.dtype)


def leading_zeros(value: Vector) -> Vector:
    return value.like(call_intrinsic(f"llvm.ctlz.{type_suffix(value)}", value.llvm.type, value.llvm, ir.IntType(1)(0)))


def trailing_zeros(word: Traced) -> Traced:
    """Of a scalar that is not 0."""
    return word.like(call_intrinsic(f"llvm.cttz.{type_suffix(word)}", word.llvm.type, word.llvm, ir.IntType(1)(1)))
