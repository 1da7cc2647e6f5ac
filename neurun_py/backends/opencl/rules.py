"""The table from an operation to the functions that build its step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from neurun_py import semantics
from neurun_py.backends.opencl.nests import AXES
from neurun_py.backends.opencl.steps import Builder
from neurun_py.ir import Node, Operand, ops

MOST_BYTES = 1 << 30  # of a tensor: kernels count in 32 bits

# It takes the builder, the node's operation, the node, and the nodes of its epilogue.
Build = Callable[[Builder, Any, Node, Sequence[Node]], None]
Objection = Callable[[Node], str | None]


class Rule(NamedTuple):
    build: Build
    objection: Objection
    has_epilogue: bool


_RULES: dict[type[ops.Op], list[Rule]] = {}


def builds(
    *kinds: type[ops.Op], unless: Objection = lambda _: None, epilogue: bool = False
) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        for kind in kinds:
            _RULES.setdefault(kind, []).append(Rule(build, unless, epilogue))
        return build

    return register


def rule_for(node: Node) -> Rule | str:
    """The first rule that takes the node, or why none does."""
    rules = [rule for kind in type(node.op).__mro__ for rule in _RULES.get(kind, ())]
    reasons = []
    for rule in rules:
        if (reason := rule.objection(node)) is None:
            return rule
        reasons.append(reason)
    # That a rule is for another type is the least telling reason.
    return min(reasons, key=lambda reason: " on " in reason, default=f"it has no {node.op.name}")


def refusal(node: Node) -> str | None:
    if isinstance(rule := rule_for(node), str):
        return rule
    for operand in (*node.inputs, *node.outputs):
        if not operand.type.size:
            return "it takes no empty tensor"
        if operand.type.nbytes > MOST_BYTES or len(operand.shape) > AXES:
            return f"it takes tensors of at most 1 GiB and {AXES} axes"
    return semantics.refusal(node)


def is_float(operand: Operand) -> bool:
    return bool(operand.dtype == np.float32)


def wrong_type(node: Node) -> str:
    types = dict.fromkeys(f"{'quantised ' * bool(x.quantization)}{x.dtype}" for x in (*node.inputs, *node.outputs))
    return f"it has no {node.op.name} on {' and '.join(types)}"


def not_floats(node: Node) -> str | None:
    return None if all(map(is_float, (*node.inputs, *node.outputs))) else wrong_type(node)
