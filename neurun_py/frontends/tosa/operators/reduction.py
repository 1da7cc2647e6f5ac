"""Reductions along one axis."""

from neurun_py.frontends.tosa.importer import Importer, converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.tensor import INT32
from neurun_py.tosa.graph import Tensor
from neurun_py.tosa.mapping.reduction import REDUCTIONS

_OPERATIONS = {operator: operation for operation, operator in REDUCTIONS.items()}


@converts(*_OPERATIONS)
def reduce(importer: Importer, tensor: Tensor) -> Operand:
    op = _OPERATIONS[tensor.operator](axes=(tensor.attributes["axis"],), keep_dims=True)
    return importer.add(op, *importer.values(tensor))


@converts("ARGMAX")
def arg_max(importer: Importer, tensor: Tensor) -> Operand:
    return importer.add(ops.ArgMax(axes=(tensor.attributes["axis"],), dtype=INT32), importer.value(tensor.inputs[0]))
