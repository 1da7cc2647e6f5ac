"""The safety line. Kernels check no bounds, so every shape, size and attribute is checked here first."""

import math

import numpy as np

from neurun_py.errors import ModelError, printable
from neurun_py.executable import limits
from neurun_py.executable.specs import shape_problem
from neurun_py.ir.graph import Graph, Node, Operand
from neurun_py.ir.ops.base import InvalidOperation, require
from neurun_py.ir.ops.shape import Permute
from neurun_py.ir.symbolic import equal
from neurun_py.ir.tensor import TensorType


def verify(graph: Graph) -> None:
    """Raise a ModelError that names the first node or tensor at fault."""
    if len(graph) > limits.NODES:
        raise ModelError(f"{graph.origin}: {len(graph)} nodes are more than the limit of {limits.NODES}")
    defined: set[Operand] = set()

    def define(operand: Operand) -> None:
        if problem := type_problem(operand.type):
            raise ModelError(f"{graph.origin}: {_describe(operand)}: {problem}")
        defined.add(operand)

    def use(operand: Operand) -> None:
        if operand not in defined:
            if operand.constant is None:
                raise ModelError(f"{graph.origin}: {_describe(operand)}: it is used, but nothing defines it")
            define(operand)

    for operand in graph.inputs.values():
        define(operand)
    for node in graph.nodes:
        for operand in node.inputs:
            use(operand)
        try:
            require(defined.isdisjoint(node.outputs), "one of its outputs is defined twice")
            for operand in node.outputs:
                define(operand)
            verify_node(node)
        except InvalidOperation as error:
            raise ModelError(f"{graph.origin}: {node}: {error}") from None
    for operand in graph.outputs.values():
        use(operand)


def type_problem(tensor: TensorType) -> str | None:
    """Why no tensor can have this type, if none can."""
    if problem := shape_problem(tensor.shape, tensor.dtype):
        return problem
    return _quantization_problem(tensor) if tensor.quantization else None


def _quantization_problem(tensor: TensorType) -> str | None:
    assert tensor.quantization
    scales, zero_points, axis = tensor.quantization.scales, tensor.quantization.zero_points, tensor.quantization.axis
    if tensor.dtype.kind not in "iu":
        return f"{tensor.dtype} cannot be quantised"
    if axis is not None and not 0 <= axis < tensor.rank:
        return f"its quantised axis {axis} is outside its shape {list(tensor.shape)}"
    count = 1 if axis is None else tensor.shape[axis]
    if len(scales) != count or len(zero_points) != count:
        return f"it has {len(scales)} scales and {len(zero_points)} zero points, but needs {count} of each"
    for scale in scales:
        if not math.isfinite(scale):
            return f"its scale {scale} is not a finite number"
    bounds = np.iinfo(tensor.dtype)
    for zero_point in (min(zero_points, default=0), max(zero_points, default=0)):
        if not bounds.min <= zero_point <= bounds.max:
            return f"its zero point {zero_point} is outside the range of {tensor.dtype}"
    return None


def verify_node(node: Node) -> None:
    inferred = node.op.result_types([operand.type for operand in node.inputs])
    require(inferred, "it gives nothing")
    if len(inferred) != len(node.outputs):
        raise InvalidOperation(f"it has {len(node.outputs)} outputs, but needs {len(inferred)}")
    for number, operand in enumerate(node.outputs):
        declared, expected = operand.type, inferred[number]
        fits = declared.rank == expected.rank and all(map(equal, declared.shape, expected.shape))
        if not fits or not (declared.dtype == expected.dtype or _rescales_to(node, declared)):
            raise InvalidOperation(f"its output is declared {declared}, but its inputs give {expected}")
        if operand.constant:
            raise InvalidOperation("it writes to a constant")
    for operand in (*node.inputs, *node.outputs):
        if operand.memory != node.outputs[0].memory and not operand.constant and not isinstance(node.op, Permute):
            raise InvalidOperation("its operands live in different memories")


def _rescales_to(node: Node, declared: TensorType) -> bool:
    return getattr(node.op, "rescale", None) is not None and declared.dtype.kind in "iu"


def _describe(operand: Operand) -> str:
    return f'tensor {operand.index} ("{printable(operand.name)}")' if operand.name else f"tensor {operand.index}"
