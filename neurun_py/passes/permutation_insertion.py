"""Make layouts physical, with a PermuteNode wherever an operand passes from one placement to another.

Conv2D [acl_like, NCHW] -> Softmax [cpu, NHWC]
Conv2D [acl_like, NCHW] -> Permute(NCHW to NHWC) -> Softmax [cpu, NHWC]
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from neurun_py.ir import HOST, Graph, Layout, Node, Operand, Placement, ops
from neurun_py.ir.layout import NHWC_TO_NCHW
from neurun_py.passes.constants import expanded, transposed_constant


class Side(NamedTuple):
    """The placement in which an operand is defined or used."""

    backend: str
    layout: Layout


CALLER = Side("cpu", Layout.NHWC)  # of the model's inputs and outputs


class PermutationInsertionPass:
    name = "permutation_insertion"

    def __init__(self, graph: Graph, memory_of: Callable[[str], str]) -> None:
        self._graph = graph
        self._memory_of = memory_of
        self._permuted: dict[tuple[Operand, Side], Operand] = {}

    def run(self) -> int:
        """Returns the number of PermuteNodes inserted."""
        graph = self._graph
        if all(node.placement and (node.placement.backend, node.placement.layout) == CALLER for node in graph.nodes):
            return 0
        for node in graph.nodes:
            assert node.placement
            inputs = tuple([self._input(node, index) for index in range(len(node.inputs))])
            if inputs != node.inputs:
                graph.set_inputs(node, inputs)
            memory = self._memory_of(node.placement.backend)
            for operand in node.outputs:
                operand.memory = memory
            if node.placement.layout is Layout.NCHW:
                _make_planar(node)
        for name, operand in list(graph.outputs.items()):
            if operand.producer:
                graph.set_output(name, self._carry(operand, CALLER, HOST, operand.producer.position))
        check_permutes(graph)
        return len(self._permuted)

    def _input(self, node: Node, index: int) -> Operand:
        assert node.placement
        operand, backend = node.inputs[index], node.placement.backend
        planar = _is_planar(node, index)
        if operand.constant:
            return transposed_constant(self._graph, operand, NHWC_TO_NCHW) if planar else operand
        memory = self._memory_of(backend)
        if planar and needs_expanding(operand):
            operand = self._carry(operand, Side(backend, Layout.NHWC), memory, node.position)
            reshape = self._graph.add(ops.Reshape(shape=expanded(operand.shape, 4)), [operand], like=node)
            reshape.placement = Placement(backend, Layout.NHWC, "expands an operand that is broadcast under NCHW")
            reshape.implied, reshape.pin = True, None
            operand = reshape.output
            operand.memory = memory
        return self._carry(operand, _use(node, index, operand), memory, node.position)

    def _carry(self, operand: Operand, use: Side, memory: str, position: int) -> Operand:
        """The operand as `use` needs it. One PermuteNode serves all uses in a placement."""
        definition = _definition(operand)
        if definition == use:
            return operand
        if (operand, use) not in self._permuted:
            op = ops.Permute(
                type=_type_between(definition, use), dtype=operand.dtype, source=definition.backend, target=use.backend
            )
            permute = self._graph.add(op, [operand])
            permute.position = position
            permute.output.memory = memory
            permute.output.name = operand.name
            self._permuted[operand, use] = permute.output
        return self._permuted[operand, use]


def needs_expanding(operand: Operand) -> bool:
    """Whether a computed operand must get rank 4 to be broadcast under NCHW."""
    return operand.constant is None and len(operand.shape) < 4 and operand.type.size != 1


def check_permutes(graph: Graph) -> None:
    """Right after insertion, every PermuteNode must agree with the placements on both its sides."""

    def check(operand: Operand, use: Side, user: object) -> None:
        producer = operand.producer
        if producer and isinstance(producer.op, ops.Permute):
            definition, op = _definition(producer.inputs[0]), producer.op
            agrees = (op.type, op.source, op.target) == (
                _type_between(definition, use),
                definition.backend,
                use.backend,
            )
        else:
            agrees = operand.constant is not None or _definition(operand) == use
        if not agrees:
            raise AssertionError(f"{graph.origin}: {operand!r} does not reach {user} in {use.backend}, {use.layout}")

    for node in graph.nodes:
        if node.placement:
            for index, operand in enumerate(node.inputs):
                check(operand, _use(node, index, operand), node)
    for operand in graph.outputs.values():
        check(operand, CALLER, "the caller")


def _make_planar(node: Node) -> None:
    if isinstance(node.op, ops.Spatial):
        node.op = replace(node.op, layout=Layout.NCHW)
    elif isinstance(node.op, ops.AxisBearing):
        node.op = node.op.transposed(NHWC_TO_NCHW)
    for operand in node.outputs:
        if len(operand.shape) == 4:
            operand.type = operand.type.transposed(NHWC_TO_NCHW)


def _is_planar(node: Node, index: int) -> bool:
    assert node.placement
    return node.placement.layout is Layout.NCHW and not (index and isinstance(node.op, ops.Spatial))


def _use(node: Node, index: int, operand: Operand) -> Side:
    assert node.placement
    planar = _is_planar(node, index) and len(operand.shape) == 4
    return Side(node.placement.backend, Layout.NCHW if planar else Layout.NHWC)


def _definition(operand: Operand) -> Side:
    placement = operand.producer.placement if operand.producer else None
    if placement is None:
        return CALLER
    return Side(placement.backend, placement.layout if len(operand.shape) == 4 else Layout.NHWC)


def _type_between(definition: Side, use: Side) -> ops.PermuteType:
    if definition.layout is use.layout:
        return ops.PermuteType.COPY
    return ops.PermuteType.NHWC_TO_NCHW if use.layout is Layout.NCHW else ops.PermuteType.NCHW_TO_NHWC
