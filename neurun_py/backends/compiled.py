"""A backend that is a list of kernel rules."""

from collections.abc import Sequence
from typing import ClassVar

from neurun_py.backends.interface import Backend, Group
from neurun_py.ir import Graph, Node, ops
from neurun_py.kernels.rule import Context, Options, Rule
from neurun_py.kernels.step import CompiledStep, WeightStore


class CompiledBackend(Backend):
    rules: ClassVar[Sequence[Rule]]

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._rules_by_operation: dict[type[ops.Op], list[Rule]] = {}

    def refusal(self, node: Node) -> str | None:
        if _gives_nothing(node):
            return None
        reason = f"it has no kernel for {node.op.name}"
        for number, rule in enumerate(self._candidates(node)):
            refusal = _refusal(rule, node)
            if refusal is None:
                return None
            # A rule for another type only says so, which is the least telling reason.
            if number == 0 or reason.startswith("it has no "):
                reason = refusal
        return reason

    def cost(self, node: Node) -> float:
        rule = self._rule(node)
        return rule.cost(node, self.options) if rule else 0.0

    def absorbs(self, producer: Node, consumer: Node) -> bool:
        # A convolution that shares another's step still does all of its arithmetic.
        may_be_free = self.options.fuse_steps and not isinstance(consumer.op, ops.Convolution)
        rule = self._rule(producer) if may_be_free else None
        return bool(rule and rule.extend and rule.extend(producer, lambda node: node is consumer))

    def partition(self, graph: Graph, nodes: Sequence[Node]) -> list[list[Node]]:
        if not self.options.fuse_steps:
            return super().partition(graph, nodes)
        rules = {node: rule for node in nodes if (rule := self._rule(node))}
        groups = [[node] for node in nodes if node not in rules]
        free = set(rules)
        for node, rule in sorted(rules.items(), key=lambda item: -item[1].priority):
            if node in free:
                free.remove(node)
                groups.append([node, *(rule.extend(node, free.__contains__) if rule.extend else ())])
                free.difference_update(groups[-1])
        return groups

    def compile(self, group: Group, weights: WeightStore) -> CompiledStep:
        rule = self._rule(group.nodes[0])
        return rule.build(group.nodes, Context(self.options, self.layouts[0], weights)) if rule else CompiledStep()

    def _candidates(self, node: Node) -> list[Rule]:
        kind = type(node.op)
        if kind not in self._rules_by_operation:
            self._rules_by_operation[kind] = [rule for rule in self.rules if issubclass(kind, rule.operations)]
        return self._rules_by_operation[kind]

    def _rule(self, node: Node) -> Rule | None:
        if _gives_nothing(node):
            return None
        return next(rule for rule in self._candidates(node) if _refusal(rule, node) is None)


def _gives_nothing(node: Node) -> bool:
    return all(0 in operand.shape for operand in node.outputs)


def _refusal(rule: Rule, node: Node) -> str | None:
    if not rule.takes_empty and any(0 in operand.shape for operand in (*node.inputs, *node.outputs)):
        return "it takes no empty tensor here"
    return rule.refusal(node)
