"""Choose the order in which each elementwise or axis-bearing node runs, so that the fewest bytes are permuted.

A tensor costs its size once for each axis order in which it is produced or consumed (see `values`). A region is a
connected set of nodes that can run in any order. For each order that occurs at a region's border, a minimum cut picks
the nodes that switch to it, as in alpha expansion.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from neurun_py.ir import HOST, Node, Permutation, ops
from neurun_py.ir.layout import identity
from neurun_py.ir.symbolic import clamped, typical
from neurun_py.passes.min_cut import Charge, cheapest_labels
from neurun_py.passes.values import Axes, Order, Port, Value, Values, axes_of, order_of, permutation_to, rank_of
from neurun_py.passes.views import has_movable_scales

# Two layouts make two orders. The limit keeps the time linear on graphs that have every order.
MOST_ORDERS_TRIED = 8


@dataclass(eq=False, slots=True)
class Member:
    """A node that can run on operands transposed by any `permutation`."""

    node: Node
    ports: list[Port]
    links: list[Port]  # the ports that are not broadcast; the region grows through these
    permutation: Permutation
    axes: Axes = ()  # its axes, numbered as those of the region's first member


class Regions:
    def __init__(self, values: Values, takes_any_order: Callable[[Node], bool]) -> None:
        self._values = values
        self._takes_any_order = takes_any_order
        self._members: dict[Node, Member | None] = {}
        self._demands: dict[Value, Counter[Order]] = {}

    def demand(self, value: Value) -> Counter[Order]:
        """How many of its producer, its consumers and the caller want each order."""
        if value not in self._demands:
            wanted = [operand for node, operand in value.uses if not self._takes_any_order(node)]
            wanted += [operand for operand in value.orders if operand.output_names]
            self._demands[value] = Counter([value.orders[operand] for operand in (value.root, *wanted)])
        return self._demands[value]

    def improve_around(self, value: Value) -> None:
        for node in _neighbours(value):
            member = self._member(node)
            if member and not member.axes:
                region, names = self._grow(member)
                for target in islice(self._border_orders(names), MOST_ORDERS_TRIED):
                    self._cut(region, target)

    def moved(self) -> dict[Node, Member]:
        members = filter(None, self._members.values())
        return {member.node: member for member in members if member.permutation != identity(len(member.permutation))}

    def _member(self, node: Node) -> Member | None:
        if node not in self._members:
            self._members[node] = self._new_member(node) if _is_flexible(node) else None
        return self._members[node]

    def _new_member(self, node: Node) -> Member:
        rank = rank_of(node)
        computed = dict.fromkeys([operand for operand in (*node.inputs, *node.outputs) if operand.constant is None])
        ports = [self._values.port(node, operand, rank) for operand in computed]
        spanned = len({position for port in ports for position, axis in enumerate(port.axes) if axis is not None})
        links = [port for port in ports if rank - port.axes.count(None) == spanned > 1]
        return Member(node, ports, links, identity(rank))

    def _grow(self, seed: Member) -> tuple[list[Member], dict[Value, dict[int | None, int | None]]]:
        """The seed's region and, for each value in it, a map from the value's axes to the seed's."""
        seed.axes = seed.links[0].axes if seed.links else (None,)
        region = [seed]
        names: dict[Value, dict[int | None, int | None]] = {}
        for member in region:
            for value, axes, _ in member.links:
                if value in names:
                    continue
                names[value] = name = {None: None, **dict(zip(axes, member.axes, strict=True))}
                for neighbour in filter(None, map(self._member, _neighbours(value))):
                    if not neighbour.axes and (link := next((p for p in neighbour.links if p.value is value), None)):
                        neighbour.axes = tuple([name[axis] for axis in link.axes])
                        region.append(neighbour)
        return region, names

    def _border_orders(self, names: dict[Value, dict[int | None, int | None]]) -> Iterator[Axes]:
        targets: dict[Order, Axes] = {}
        for value, name in names.items():
            if len(self.demand(value)) > 1:
                for operand, order in value.orders.items():
                    axes = tuple([name[axis] for axis in axes_of(operand.shape, order)])
                    targets.setdefault(order_of(axes, identity(len(axes))), axes)
        return iter(targets.values())

    def _cut(self, region: list[Member], target: Axes) -> None:
        wanted = order_of(target, identity(len(target)))
        moves = [(m, permutation_to(m.axes, target)) for m in region if order_of(m.axes, m.permutation) != wanted]
        changes: list[tuple[int, Value, Order, Order]] = []
        leaving: defaultdict[tuple[Value, Order], list[int]] = defaultdict(list)
        arriving: defaultdict[tuple[Value, Order], list[int]] = defaultdict(list)
        for variable, (member, moved) in enumerate(moves):
            for value, axes, _ in member.ports:
                before, after = order_of(axes, member.permutation), order_of(axes, moved)
                if before != after:
                    changes.append((variable, value, before, after))
                    leaving[value, before].append(variable)
                    arriving[value, after].append(variable)
        charges = [
            Charge(clamped(typical(value.root.type.nbytes), 0), label, variables)
            for label, group in ((False, leaving), (True, arriving))
            for (value, order), variables in group.items()
            if self.demand(value)[order] == len(leaving.get((value, order), ()))  # else it is paid whatever happens
        ]
        labels = cheapest_labels(len(moves), charges)
        for variable, value, before, after in changes:
            if labels[variable]:
                self.demand(value)[before] -= 1
                self.demand(value)[after] += 1
        for (member, moved), label in zip(moves, labels, strict=True):
            if label:
                member.permutation = moved


def _neighbours(value: Value) -> list[Node]:
    users = [node for node, _ in value.uses]
    return [value.root.producer, *users] if value.root.producer else users


def _is_flexible(node: Node) -> bool:
    copies = isinstance(node.op, ops.Permute) and node.op.type is ops.PermuteType.COPY
    if not copies and not isinstance(node.op, ops.Elementwise | ops.AxisBearing):
        return False
    return all(operand.memory == HOST and has_movable_scales(operand) for operand in (*node.inputs, *node.outputs))
