"""A backend that is a list of kernel rules."""

from collections.abc import Sequence
from typing import ClassVar

from neurun_py.contract import Backend, CompiledStep, Group, Options, WeightStore
from neurun_py.ir import Graph, Node, ops
from neurun_py.kernels.elementwise.domains import with_check
from neurun_py.kernels.rule import Context, Rule
from neurun_py.semantics.domains import faults_of


class CompiledBackend(Backend):
    rules: ClassVar[Sequence[Rule]]
    _takes_open_shapes = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._rules_by_operation: dict[type[ops.Op], list[Rule]] = {}

    def refusal(self, node: Node) -> str | None:
        choice = self._choose(node)
        return choice if isinstance(choice, str) else None

    def cost(self, node: Node) -> float:
        rule = self._rule(node)
        return rule.cost(node, self.options) if rule else 0.0

    def absorbs(self, producer: Node, consumer: Node) -> bool:
        # A convolution that shares another's step still does all of its arithmetic.
        may_be_free = self.options.fuse_steps and not isinstance(consumer.op, ops.Convolution)
        may_be_free = may_be_free and not faults_of(producer) and not faults_of(consumer)
        rule = self._rule(producer) if may_be_free else None
        return bool(rule and rule.extend and rule.extend(producer, lambda node: node is consumer))

    def partition(self, graph: Graph, nodes: Sequence[Node]) -> list[list[Node]]:
        if not self.options.fuse_steps:
            return super().partition(graph, nodes)
        # A node that may have no result is a step of its own, so that its inputs can be checked and the error names it.
        rules = {node: rule for node in nodes if (rule := self._rule(node)) and not faults_of(node)}
        groups = [[node] for node in nodes if node not in rules]
        free = set(rules)
        for node, rule in sorted(rules.items(), key=lambda item: -item[1].priority):
            if node in free:
                free.remove(node)
                groups.append([node, *(rule.extend(node, free.__contains__) if rule.extend else ())])
                free.difference_update(groups[-1])
        return groups

    def compile(self, group: Group, weights: WeightStore) -> CompiledStep:
        node, context = group.nodes[0], Context(self.options, self.layouts[0], weights)
        if not (rule := self._rule(node)):
            return CompiledStep()
        step, faults = rule.build(group.nodes, context), faults_of(node)
        return with_check(step, node, faults, context) if faults else step

    def _candidates(self, node: Node) -> list[Rule]:
        kind = type(node.op)
        if kind not in self._rules_by_operation:
            self._rules_by_operation[kind] = [rule for rule in self.rules if issubclass(kind, rule.operations)]
        return self._rules_by_operation[kind]

    def _rule(self, node: Node) -> Rule | None:
        choice = self._choose(node)
        assert not isinstance(choice, str), choice
        return choice

    def _choose(self, node: Node) -> Rule | str | None:
        """The rule that serves a node, or why none does. A node whose outputs are all empty needs none."""
        has_empty = 0 in [extent for operand in (*node.inputs, *node.outputs) for extent in operand.type.shape]
        if has_empty and all(0 in operand.shape for operand in node.outputs):
            return None
        reason = ""
        for rule in self._candidates(node):
            refusal = "it takes no empty tensor here" if has_empty and not rule.takes_empty else rule.refusal(node)
            if refusal is None:
                return rule
            # A rule for another type only says so, which is the least telling reason.
            if not reason or reason.startswith("it has no "):
                reason = refusal
        return reason or f"it has no kernel for {node.op.name}"
