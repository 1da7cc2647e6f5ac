"""What depends on the open sizes, as straight-line code over a closed set of operations.

The code works on a list of slots of 64 bits, which an operation reads as int64 or as float64. The first slots are the
sizes that a feed gives. An instruction is five numbers: its operation's place in `OPERATIONS`, the slot of its result,
and those of up to three arguments. An operation whose result is no int64 fails: an overflow, a division by zero, or a
float too large to truncate. The sizes then lie outside the plan's range. Floats follow IEEE 754, and never fail.

`kernels/formulas.py` runs the same code natively.
"""

import math
import operator
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neurun_py.executable.tuples import Record

INT, FLOAT = np.dtype(np.int64), np.dtype(np.float64)

# A message, as pieces of text and the slots whose values stand between them.
Text = tuple[str | int, ...]


class Operation(Record):
    name: str
    arity: int
    takes: np.dtype
    gives: np.dtype
    on_numbers: Callable[..., Any]
    on_arrays: Callable[..., Any]


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _floor(x: float) -> float:
    return math.copysign(math.floor(x), x) if math.isfinite(x) else x


def float32_word(x: float) -> int:
    """A kernel's float parameter: the float32 in both halves of a word."""
    return memoryview(array("f", (x, x))).cast("B").cast("q")[0]


def _float32_words(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32).view(np.uint32).astype(INT) * ((1 << 32) + 1)


def _as_ints(compare: np.ufunc) -> Callable[..., np.ndarray]:
    return lambda a, b: compare(a, b).astype(INT)


# The order is part of the stored format.
OPERATIONS = (
    Operation("add", 2, INT, INT, operator.add, np.add),
    Operation("sub", 2, INT, INT, operator.sub, np.subtract),
    Operation("mul", 2, INT, INT, operator.mul, np.multiply),
    Operation("floordiv", 2, INT, INT, operator.floordiv, np.floor_divide),
    Operation("min", 2, INT, INT, min, np.minimum),
    Operation("max", 2, INT, INT, max, np.maximum),
    Operation("less", 2, INT, INT, operator.lt, _as_ints(np.less)),
    Operation("equal", 2, INT, INT, operator.eq, _as_ints(np.equal)),
    # It moves bits, so it serves floats too. Both of its choices are computed, and either may fail.
    Operation("select", 3, INT, INT, lambda condition, a, b: a if condition else b, np.where),
    Operation("float_add", 2, FLOAT, FLOAT, operator.add, np.add),
    Operation("float_sub", 2, FLOAT, FLOAT, operator.sub, np.subtract),
    Operation("float_mul", 2, FLOAT, FLOAT, operator.mul, np.multiply),
    Operation("float_div", 2, FLOAT, FLOAT, _divide, np.divide),
    # Where the two have no order, these give the first.
    Operation("float_min", 2, FLOAT, FLOAT, min, lambda a, b: np.where(b < a, b, a)),
    Operation("float_max", 2, FLOAT, FLOAT, max, lambda a, b: np.where(b > a, b, a)),
    Operation("float_less", 2, FLOAT, INT, operator.lt, _as_ints(np.less)),
    Operation("float_equal", 2, FLOAT, INT, operator.eq, _as_ints(np.equal)),
    Operation("sqrt", 1, FLOAT, FLOAT, lambda x: math.sqrt(x) if x >= 0 else math.nan, np.sqrt),
    Operation("floor", 1, FLOAT, FLOAT, _floor, np.floor),
    Operation("to_float", 1, INT, FLOAT, float, lambda x: x.astype(FLOAT)),
    Operation("truncate", 1, FLOAT, INT, int, lambda x: x.astype(INT)),
    Operation("float32", 1, FLOAT, FLOAT, lambda x: array("f", (x,))[0], lambda x: x.astype(np.float32).astype(FLOAT)),
    Operation("float32_word", 1, FLOAT, INT, float32_word, _float32_words),
    # For tables: the sum along the second axis, of an argument that varies along it.
    Operation("sum", 1, FLOAT, FLOAT, lambda x: x + 0.0, lambda x: x.sum(axis=1, keepdims=True)),
)
OPCODES = {operation.name: opcode for opcode, operation in enumerate(OPERATIONS)}


class Formulas(Record):
    initial: np.ndarray  # int64 [slots]: the constants, with floats as their bits, and 0 elsewhere
    code: np.ndarray  # int32 [instructions, 5]

    def evaluate(self, sizes: Sequence[int | float], count: int | None = None) -> np.ndarray | None:
        """The slots, as `initial` holds them, after the first `count` instructions or all. None if one fails."""
        slots = self.initial.copy()
        memory = slots.data.cast("B")
        ints: Any = memory.cast("q")
        floats: Any = memory.cast("d")
        for slot, size in enumerate(sizes):
            if isinstance(size, float):
                floats[slot] = size
            else:
                ints[slot] = as_int64(size)
        steps = [
            (each.on_numbers, each.arity, ints if each.takes is INT else floats, ints if each.gives is INT else floats)
            for each in OPERATIONS
        ]
        try:
            for opcode, result, a, b, c in self.code[:count].tolist():
                function, arity, source, target = steps[opcode]
                if arity == 2:
                    target[result] = function(source[a], source[b])
                elif arity == 1:
                    target[result] = function(source[a])
                else:
                    target[result] = function(source[a], source[b], source[c])
        except (ArithmeticError, ValueError):  # a memoryview refuses what does not fit
            return None
        return slots


def as_int64(size: int) -> int:
    """An input's value as its slot holds it: a large uint64 keeps its bits."""
    return size - (1 << 64) if size >= 1 << 63 else size


def run_on_arrays(code: np.ndarray, values: list[Any]) -> None:
    """Run code on a list of int64 and float64 arrays, which broadcast. Nothing fails: a bad element is garbage."""
    with np.errstate(all="ignore"):
        for opcode, result, a, b, c in code.tolist():
            _, arity, takes, _, _, function = OPERATIONS[opcode]
            x = values[a]
            x = x if x.dtype is takes else x.view(takes)
            if arity == 1:
                values[result] = function(x)
            elif arity == 2:
                y = values[b]
                values[result] = function(x, y if y.dtype is takes else y.view(takes))
            else:
                values[result] = function(x, values[b].view(takes), values[c].view(takes))


class Table(Record):
    """An array whose elements are one formula in the slots and in their own indices.

    Its code numbers its own values: an index for each axis, then the slots that it `reads`, then the results.
    """

    dtype: np.dtype
    shape: tuple[int, ...]  # slots
    reads: tuple[int, ...]  # slots
    code: np.ndarray  # int32 [instructions, 5]
    element: int  # the number of the value that is stored: a float64 for a `dtype` of floats, and else an int64
    picks: tuple[np.ndarray, ...] = ()  # an index into the flattened array, where a kernel takes only those elements

    def fill(self, slots: np.ndarray) -> np.ndarray:
        """A new, flat array."""
        shape = [slots.item(slot) for slot in self.shape]
        values = [*index_grids(shape), *[slots[slot, ...] for slot in self.reads], *[None] * len(self.code)]
        run_on_arrays(self.code, values)
        element: Any = values[self.element]
        filled = np.empty(shape, self.dtype)
        filled[...] = element.view(FLOAT if self.dtype.kind == "f" else INT)
        return filled.ravel()[self.picks].ravel()


def index_grids(shape: Sequence[int]) -> list[np.ndarray]:
    """The indices along each axis, shaped to broadcast."""
    rank = len(shape)
    return [
        np.arange(extent, dtype=INT).reshape((1,) * axis + (extent,) + (1,) * (rank - 1 - axis))
        for axis, extent in enumerate(shape)
    ]


def spelled(text: Text, slots: np.ndarray) -> str:
    return "".join([piece if isinstance(piece, str) else str(slots[piece]) for piece in text])
