"""The operators and types of TOSA 1.0, as its flatbuffer numbers them."""

from typing import Literal, NamedTuple

import numpy as np

from neurun_py.ir.tensor import BOOL, FLOAT16, FLOAT32, INT8, INT16, INT32, INT64

# Level 8K, which every conforming implementation meets.
MAX_RANK = 6
MAX_WINDOW = 8192
MAX_LIST = 64
MAX_TENSOR_BYTES = (1 << 31) - 1

# Each enumeration lists its names in the order of their codes.
OPERATORS = (
    "UNKNOWN", "ARGMAX", "AVG_POOL2D", "CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "FFT2D", "MATMUL", "MAX_POOL2D",
    "RFFT2D", "TRANSPOSE_CONV2D", "CLAMP", "ERF", "SIGMOID", "TANH", "ADD", "ARITHMETIC_RIGHT_SHIFT", "BITWISE_AND",
    "BITWISE_OR", "BITWISE_XOR", "INTDIV", "LOGICAL_AND", "LOGICAL_LEFT_SHIFT", "LOGICAL_RIGHT_SHIFT", "LOGICAL_OR",
    "LOGICAL_XOR", "MAXIMUM", "MINIMUM", "MUL", "POW", "SUB", "TABLE", "ABS", "BITWISE_NOT", "CEIL", "CLZ", "COS",
    "EXP", "FLOOR", "LOG", "LOGICAL_NOT", "NEGATE", "RECIPROCAL", "RSQRT", "SIN", "SELECT", "EQUAL", "GREATER",
    "GREATER_EQUAL", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PRODUCT", "REDUCE_SUM", "CONCAT",
    "PAD", "RESHAPE", "REVERSE", "SLICE", "TILE", "TRANSPOSE", "GATHER", "SCATTER", "RESIZE", "CAST", "RESCALE",
    "CONST", "IDENTITY", "CUSTOM", "COND_IF", "WHILE_LOOP", "VARIABLE", "VARIABLE_WRITE", "VARIABLE_READ",
    "CONST_SHAPE",
)  # fmt: skip
ENUMERATIONS = {
    "DType": (
        "UNKNOWN", "BOOL", "INT4", "INT8", "INT16", "INT32", "INT48", "FP32", "FP16", "BF16", "SHAPE", "FP8E4M3",
        "FP8E5M2",
    ),
    "NanPropagationMode": ("UNKNOWN", "PROPAGATE", "IGNORE"),
    "ResizeMode": ("UNKNOWN", "NEAREST", "BILINEAR"),
    "RoundingMode": ("UNKNOWN", "SINGLE_ROUND", "INEXACT_ROUND", "DOUBLE_ROUND"),
}  # fmt: skip

SHAPE = INT64  # TOSA 1.0 has no 64-bit tensors, so this type is free to mark its shape values
DTYPES = {"BOOL": BOOL, "INT8": INT8, "INT16": INT16, "INT32": INT32, "FP16": FLOAT16, "FP32": FLOAT32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# An `element` is one value of the operator's own type, as bytes.
FieldType = Literal["bool", "int", "ints", "element", "DType", "NanPropagationMode", "ResizeMode", "RoundingMode"]


class Signature(NamedTuple):
    inputs: int | None  # None for a list
    dtypes: tuple[np.dtype, ...]  # that its data may have in the two base profiles
    fields: tuple[tuple[str, FieldType], ...] = ()  # its attributes, in the schema's order


_FLOATS = (FLOAT16, FLOAT32)
_INTEGERS = (INT8, INT16, INT32)
_NARROW = (INT8, *_FLOATS)
_WIDE = (INT32, *_FLOATS)
_NUMBERS = (*_INTEGERS, *_FLOATS)
_ALL = (BOOL, *_NUMBERS)

_Field = tuple[str, FieldType]
_AXIS: _Field = ("axis", "int")
_NAN: _Field = ("nan_mode", "NanPropagationMode")
_PAD: _Field = ("pad", "ints")
_STRIDE: _Field = ("stride", "ints")
_KERNEL: _Field = ("kernel", "ints")
_BOUND: _Field = ("local_bound", "bool")
_TOTAL: _Field = ("acc_type", "DType")
_CONVOLUTION = Signature(5, _NARROW, (_PAD, _STRIDE, ("dilation", "ints"), _BOUND, _TOTAL))

# The operators that we write or read. Each has one output.
SIGNATURES: dict[str, Signature] = {
    "CONV2D": _CONVOLUTION,
    "DEPTHWISE_CONV2D": _CONVOLUTION,
    "TRANSPOSE_CONV2D": Signature(5, _NARROW, (("out_pad", "ints"), _STRIDE, _BOUND, _TOTAL)),
    "MATMUL": Signature(4, _NARROW),
    "AVG_POOL2D": Signature(3, _NARROW, (_KERNEL, _STRIDE, _PAD, _TOTAL)),
    "MAX_POOL2D": Signature(1, _NARROW, (_KERNEL, _STRIDE, _PAD, _NAN)),
    "ARGMAX": Signature(1, _NARROW, (_AXIS, _NAN)),
    "CLAMP": Signature(1, _NARROW, (("min_val", "element"), ("max_val", "element"), _NAN)),
    **dict.fromkeys(("ERF", "SIGMOID", "TANH", "CEIL", "FLOOR", "COS", "SIN"), Signature(1, _FLOATS)),
    **dict.fromkeys(("EXP", "LOG", "RECIPROCAL", "RSQRT"), Signature(1, _FLOATS)),
    **dict.fromkeys(("ADD", "SUB", "EQUAL", "GREATER", "GREATER_EQUAL"), Signature(2, _WIDE)),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), Signature(2, _WIDE, (_NAN,))),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_XOR"), Signature(2, (BOOL,))),
    **dict.fromkeys(("BITWISE_AND", "BITWISE_OR", "BITWISE_XOR"), Signature(2, _INTEGERS)),
    **dict.fromkeys(("LOGICAL_LEFT_SHIFT", "LOGICAL_RIGHT_SHIFT"), Signature(2, _INTEGERS)),
    "ARITHMETIC_RIGHT_SHIFT": Signature(2, _INTEGERS, (("round", "bool"),)),
    "MUL": Signature(3, _NUMBERS),
    "INTDIV": Signature(2, (INT32,)),
    "POW": Signature(2, _FLOATS),
    "TABLE": Signature(2, (INT8,)),
    "ABS": Signature(1, _WIDE),
    "NEGATE": Signature(3, _NUMBERS),
    "BITWISE_NOT": Signature(1, _INTEGERS),
    "CLZ": Signature(1, (INT32,)),
    "LOGICAL_NOT": Signature(1, (BOOL,)),
    "SELECT": Signature(3, (BOOL,)),
    **dict.fromkeys(("REDUCE_ALL", "REDUCE_ANY"), Signature(1, (BOOL,), (_AXIS,))),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN"), Signature(1, _NUMBERS, (_AXIS, _NAN))),
    "REDUCE_PRODUCT": Signature(1, _FLOATS, (_AXIS,)),
    "REDUCE_SUM": Signature(1, _WIDE, (_AXIS,)),
    "CONCAT": Signature(None, (BOOL, INT8, *_WIDE), (_AXIS,)),
    **dict.fromkeys(("PAD", "SLICE"), Signature(3, _ALL)),
    **dict.fromkeys(("RESHAPE", "TILE"), Signature(2, _ALL)),
    "REVERSE": Signature(1, _ALL, (_AXIS,)),
    "TRANSPOSE": Signature(1, _ALL, (("perms", "ints"),)),
    "GATHER": Signature(2, _NUMBERS),
    "RESIZE": Signature(4, _NARROW, (("mode", "ResizeMode"),)),
    **dict.fromkeys(("CAST", "IDENTITY"), Signature(1, _ALL)),
    "RESCALE": Signature(
        5,
        _INTEGERS,
        (
            ("scale32", "bool"),
            ("rounding_mode", "RoundingMode"),
            ("per_channel", "bool"),
            ("input_unsigned", "bool"),
            ("output_unsigned", "bool"),
        ),
    ),
}
