"""A tensor together with all its views, so that a permute is no more than a second order in which it is needed.

Dimensions of 1 play no part: two operands that differ only in those are the same bytes.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from neurun_py.ir import HOST, Node, Operand, Permutation, Shape, ops
from neurun_py.passes.views import is_plain_view, permutation_of

# A value's axes above 1 are numbered as its root has them. An order lists them as some operand has them.
Order = tuple[int, ...]
# For each axis of an operand, the value's axis that it is, or None for a dimension of 1.
Axes = tuple[int | None, ...]


def axes_of(shape: Shape, order: Order) -> Axes:
    remaining = iter(order)
    return tuple([None if extent == 1 else next(remaining) for extent in shape])


def order_of(axes: Axes, permutation: Permutation) -> Order:
    """The order after a transpose."""
    return tuple([axis for position in permutation if (axis := axes[position]) is not None])


def arrangement(axes: Axes, target: Axes) -> Permutation:
    """The permutation that gives `axes` the target's order and, if the ranks are equal, its dimensions of 1."""
    ones = iter([position for position, axis in enumerate(axes) if axis is None])
    others = iter([axes.index(axis) for axis in target if axis is not None])
    return tuple([next(ones if slot is None else others) for slot in (target if len(target) == len(axes) else axes)])


def solid(shape: Shape) -> Shape:
    return tuple([extent for extent in shape if extent != 1])


def only_reorders(node: Node) -> bool:
    """Whether the node is a view in host memory that neither merges nor splits an axis, and is no mere copy."""
    if not is_plain_view(node):
        return False
    source, result = node.inputs[0], node.outputs[0]
    if isinstance(node.op, ops.Permute) and node.op.type is ops.PermuteType.COPY:
        return False
    if isinstance(node.op, ops.Reshape) and solid(source.shape) != solid(result.shape):
        return False
    return source.memory == result.memory == HOST


@dataclass(eq=False, slots=True)
class Value:
    root: Operand
    orders: dict[Operand, Order]  # of the root and of each view's result
    views: list[Node] = field(default_factory=list)
    uses: list[tuple[Node, Operand]] = field(default_factory=list)  # by all other nodes


class Port(NamedTuple):
    """An operand as one node sees it: `axes` has an entry for each axis of the node, after broadcasting."""

    value: Value
    axes: Axes
    operand: Operand


class Values:
    """The values of a graph, found on demand. Editing the graph makes them stale."""

    def __init__(self, views: "set[Node] | None" = None) -> None:
        """`views` are the nodes to see through: by default, all that only reorder."""
        self._is_view = only_reorders if views is None else views.__contains__
        self._found: dict[Operand, Value] = {}

    def __getitem__(self, operand: Operand) -> Value:
        if operand not in self._found:
            root = operand
            while root.producer and self._is_view(root.producer):
                root = root.producer.inputs[0]
            self._explore(root)
        return self._found[operand]

    def port(self, node: Node, operand: Operand, rank: int) -> Port:
        """How an elementwise or axis-bearing node of that rank sees one of its inputs or outputs."""
        value = self[operand]
        axes = axes_of(operand.shape, value.orders[operand])
        if len(axes) < rank and operand.producer is node and isinstance(node.op, ops.Reduction):
            kept = iter(axes)
            axes = tuple([None if axis in node.op.axes else next(kept) for axis in range(rank)])
        return Port(value, (None,) * (rank - len(axes)) + axes, operand)

    def _explore(self, root: Operand) -> None:
        value = Value(root, {root: tuple(range(len(solid(root.shape))))})
        operands = [root]
        for operand in operands:
            self._found[operand] = value
            for node in operand.consumers:
                if not self._is_view(node):
                    value.uses.append((node, operand))
                    continue
                order = value.orders[operand]
                if not isinstance(node.op, ops.Reshape):
                    order = order_of(axes_of(operand.shape, order), permutation_of(node))
                value.orders[node.output] = order
                value.views.append(node)
                operands.append(node.output)


def rank_of(node: Node) -> int:
    return max([len(operand.shape) for operand in node.inputs])
