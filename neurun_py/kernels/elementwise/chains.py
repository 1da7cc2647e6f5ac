"""Which elementwise nodes share a pass, and the formula that they make."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.tensor import FLOAT16, FLOAT32, FLOAT64, INT32, INT64
from neurun_py.kernels.elementwise import conversions
from neurun_py.kernels.elementwise.kernel import Stage, elementwise_kernel, elementwise_seconds, input_of, may_overwrite
from neurun_py.kernels.functions import FUNCTIONS, Function, entry_of
from neurun_py.kernels.rule import STEP_SECONDS, Context, IsFree, Rule, needs_float32
from neurun_py.semantics.elementwise import fake_quant_grid

LONGEST = 12


class Formula(NamedTuple):
    """What a node computes. Numbers that differ from node to node are arguments, so that one kernel serves all."""

    function: Function
    op: ops.Op | None
    arguments: Sequence[Operand | np.ndarray]


def _levels(operand: Operand, zero_point_type: np.dtype) -> list[np.ndarray]:
    """Scales and zero points, shaped to broadcast against the operand."""
    quantization = operand.quantization
    assert quantization
    shape = () if quantization.axis is None else (-1,) + (1,) * (len(operand.shape) - 1 - quantization.axis)
    scales, zero_points = np.array(quantization.scales, FLOAT32), np.array(quantization.zero_points, zero_point_type)
    return [scales.reshape(shape), zero_points.reshape(shape)]


def _cast(node: Node) -> Formula:
    assert isinstance(node.op, ops.Cast)
    if node.op.saturate:
        return Formula(Function(conversions.saturating_cast, 6), node.op, node.inputs)
    return Formula(FUNCTIONS[ops.Identity], None, node.inputs)


def _quantize(node: Node) -> Formula:
    levels = _levels(node.output, FLOAT32 if node.output.dtype.itemsize < 4 else FLOAT64)
    return Formula(Function(conversions.quantize, 16), node.op, [*node.inputs, *levels])


def _dequantize(node: Node) -> Formula:
    (x,) = node.inputs
    return Formula(
        Function(conversions.dequantize, 4), node.op, [x, *_levels(x, INT32 if x.dtype.itemsize < 4 else INT64)]
    )


def _fake_quantize(node: Node) -> Formula:
    assert isinstance(node.op, ops.FakeQuant)
    low, high, step = fake_quant_grid(node.op)
    grid = [np.array(number, FLOAT32) for number in (low, high, step, 1 / step)]
    return Formula(Function(conversions.fake_quantize, 10), None, [*node.inputs, *grid])


_PLAIN_POWERS = {2.0: FUNCTIONS[ops.Square], 3.0: Function(lambda op, x: x * x * x, 2)}


def _power(node: Node) -> Formula:
    base, exponent = node.inputs
    if exponent.constant and exponent.type.size == 1 and (function := _PLAIN_POWERS.get(exponent.data.item())):
        return Formula(function, None, [base])
    return Formula(FUNCTIONS[ops.Pow], node.op, node.inputs)


_FORMULAS: dict[type[ops.Op], Callable[[Node], Formula]] = {
    ops.Cast: _cast,
    ops.Quantize: _quantize,
    ops.Dequantize: _dequantize,
    ops.FakeQuant: _fake_quantize,
    ops.Pow: _power,
}
_OPERATIONS = (*FUNCTIONS, *_FORMULAS)
_ON_STORED_VALUES = (ops.Cast, ops.Identity, ops.Where, ops.Maximum, ops.Minimum)


def _formula(node: Node) -> Formula:
    if special := _FORMULAS.get(type(node.op)):
        return special(node)
    function = entry_of(node.op)
    assert function
    return Formula(function, node.op, node.inputs)


def _refusal(node: Node) -> str | None:
    op, operands = node.op, (*node.inputs, *node.outputs)
    if isinstance(op, ops.Quantize):
        if op.dtype.itemsize > 4 or node.inputs[0].dtype.itemsize < 4 or not node.output.quantization:
            return f"it has no Quantize from {node.inputs[0].dtype} to {op.dtype}"
    elif not isinstance(op, (ops.Dequantize, *_ON_STORED_VALUES)) and (
        getattr(op, "rescale", None) or any(operand.quantization for operand in operands)
    ):
        return f"it has no {op.name} on these quantised operands"
    if isinstance(op, ops.BitCast) and node.inputs[0].dtype == FLOAT16:
        return "it has no BitCast of float16"  # a chain widens each float16 that it reads
    for operand in node.outputs if isinstance(op, ops.OfComplex) else operands:
        if operand.dtype.kind not in "bfiu" or (operand.dtype == FLOAT64 and _formula(node).function.float32_only):
            return f"it has no {op.name} on {operand.dtype}"
    return None


def _cost(node: Node, options: Options) -> float:
    nbytes = sum(operand.type.nbytes for operand in (*node.inputs, node.output))
    return STEP_SECONDS + elementwise_seconds(node.output.type.size, nbytes, _formula(node).function.instructions)


def can_chain(node: Node) -> bool:
    return isinstance(node.op, _OPERATIONS) and _refusal(node) is None


def _chain(first: Node, is_free: IsFree) -> list[Node]:
    """The largest set of nodes of one shape, around `first`, from which only one result leaves."""

    def joins(node: Node) -> bool:
        return node is first or (is_free(node) and can_chain(node) and node.output.shape == first.output.shape)

    best, last = [first], first
    for _ in range(LONGEST):
        users = list(last.output.consumers)
        if last.output.output_names or not users or not all(map(joins, users)):
            break
        last = max(users, key=lambda user: user.position)
        if first in (cone := cone_of(last, joins)):
            best = cone
    return [node for node in best if node is not first]


def cone_of(last: Node, joins: Callable[[Node], bool]) -> list[Node]:
    """`last`, and the nodes that work for nothing else, producers first."""
    cone = [last]
    for node in cone:
        for operand in node.inputs:
            maker = operand.producer
            inner = not operand.output_names and all(user in cone for user in operand.consumers)
            if maker and inner and maker not in cone and len(cone) < LONGEST and joins(maker):
                cone.append(maker)
    return cone[::-1]


def _producers_first(nodes: Sequence[Node]) -> list[Node]:
    (last,) = [node for node in nodes if not any(user in nodes for user in node.output.consumers)]
    return cone_of(last, nodes.__contains__)


class Expression(NamedTuple):
    stages: tuple[Stage, ...]
    sources: list[Operand | np.ndarray]
    instructions: int


def expression_of(nodes: Sequence[Node], *first_sources: Operand) -> Expression:
    """The formula of nodes that are in running order."""
    formulas = {id(node.output): _formula(node) for node in nodes}
    arguments = [*first_sources, *(argument for formula in formulas.values() for argument in formula.arguments)]
    sources = {id(argument): argument for argument in arguments if id(argument) not in formulas}
    numbers = {key: number for number, key in enumerate([*sources, *formulas])}
    stages = tuple(
        Stage(function.apply, op, tuple(numbers[id(argument)] for argument in own), node.output.dtype)
        for node, (function, op, own) in zip(nodes, formulas.values(), strict=True)
    )
    return Expression(
        stages, list(sources.values()), sum(formula.function.instructions for formula in formulas.values())
    )


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    nodes = _producers_first(nodes)
    y, (stages, sources, instructions) = nodes[-1].output, expression_of(nodes)
    inputs = [input_of(source, context) for source in sources]
    kernel = elementwise_kernel(stages, inputs, buffer(y), y.shape, context, instructions)
    operands = [source for source in sources if isinstance(source, Operand) and not source.constant]
    alike = [x for x in operands if (x.type.size, x.type.nbytes) == (y.type.size, y.type.nbytes)]
    return CompiledStep([kernel], overwrites=[(y, x) for x in alike if may_overwrite(kernel)])


RULES = (Rule(operations=_OPERATIONS, build=_build, refusal=_refusal, cost=_cost, extend=_chain),)
FLOAT_RULES = tuple(replace(rule, refusal=needs_float32) for rule in RULES)
