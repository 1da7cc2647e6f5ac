"""The intermediate representation: graph, operands, operations, layouts and the verifier."""

from neurun_py.executable.specs import Quantization, Shape, TensorSpec
from neurun_py.ir import ops
from neurun_py.ir.constant import Constant
from neurun_py.ir.graph import HOST, Graph, Node, Operand, Pin, Placement, Source
from neurun_py.ir.layout import Layout, Permutation
from neurun_py.ir.quantization import Rescale, Rounding
from neurun_py.ir.tensor import TensorType
from neurun_py.ir.verifier import verify

__all__ = [
    "HOST",
    "Constant",
    "Graph",
    "Layout",
    "Node",
    "Operand",
    "Permutation",
    "Pin",
    "Placement",
    "Quantization",
    "Rescale",
    "Rounding",
    "Shape",
    "Source",
    "TensorSpec",
    "TensorType",
    "ops",
    "verify",
]
