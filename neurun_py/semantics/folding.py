"""Computes an operation at load, by its definition."""

import functools
from collections.abc import Sequence

import numpy as np

from neurun_py.ir import Constant, Node, Operand, TensorType, ops
from neurun_py.ir.ops import InvalidOperation
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.verifier import type_problem
from neurun_py.semantics.domains import faults_of, has_fault
from neurun_py.semantics.registry import evaluate, refusal


def check_possible(tensor: TensorType) -> TensorType:
    if problem := type_problem(tensor):
        raise InvalidOperation(problem)
    return tensor


def fold(op: ops.Op, inputs: Sequence[Operand], results: Sequence[TensorType]) -> list[Constant] | None:
    """The outputs of an operation on constants, or with empty outputs.

    None where it has no definition, draws random numbers or is a user's, or where the outputs have an open dimension.
    """
    if any(is_open(result.shape) for result in results):
        return None
    if all(0 in result.shape for result in results):
        return [Constant.of(np.empty(result.shape, result.dtype)) for result in results]
    input_types = [operand.type for operand in inputs]
    # Operands of its own, so that a lazy constant does not keep a whole graph alive.
    node = Node(op, tuple([Operand(0, "", x) for x in input_types]), tuple([Operand(0, "", x) for x in results]))
    if refusal(node) or is_open(op) or isinstance(op, ops.Random | ops.Custom) or not all(x.constant for x in inputs):
        return None
    if faults_of(node) and has_fault(node, [operand.data for operand in inputs]):
        return None  # the run that reaches the node raises the error
    sources = [operand.constant for operand in inputs if operand.constant]
    recipe = f"{op} {[(x.shape, x.dtype.str, x.quantization) for x in (*input_types, *results)]}"
    return [
        Constant.derive(f"{recipe} {index}", functools.partial(_output, node, index), sources, result.nbytes)
        for index, result in enumerate(results)
    ]


def _output(node: Node, index: int, *inputs: np.ndarray) -> np.ndarray:
    return evaluate(node, inputs)[index]
