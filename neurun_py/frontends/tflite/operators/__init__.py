"""A converter for each operator: it takes a `Site` and returns the operands of the operator's outputs."""

from neurun_py.frontends.tflite.operators import (
    control,
    conversion,
    detection,
    elementwise,
    images,
    products,
    recurrent,
    reduction,
    shapes,
    signal,
    slicing,
)
from neurun_py.frontends.tflite.operators.table import CONVERTERS

__all__ = [
    "CONVERTERS",
    "control",
    "conversion",
    "detection",
    "elementwise",
    "images",
    "products",
    "recurrent",
    "reduction",
    "shapes",
    "signal",
    "slicing",
]
