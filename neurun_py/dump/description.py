"""A step as plain data, for `Session.describe` and `neurun bench --json`."""

from typing import Any

from neurun_py.compiler.plan import PlannedStep
from neurun_py.dump import facts
from neurun_py.ir import ops


def describe_step(step: PlannedStep) -> dict[str, Any]:
    op, placement = step.node.op, step.node.placement
    moved = {"bytes": facts.written_bytes(step)} if facts.only_moves_data(step) else {}
    if isinstance(op, ops.Permute):
        return {"op": op.name, "type": op.type.value, "from": op.source, "to": op.target, **moved}
    assert placement
    sources = facts.sources(step)
    return {
        "op": op.name,
        "node": sources[0].index if sources else None,
        "name": sources[0].name if sources else "",
        **({"module": sources[0].module} if sources and sources[0].module else {}),
        "backend": placement.backend,
        "layout": placement.layout.value,
        "fused": [source.index for source in sources[1:]],
        **moved,
        "reason": placement.reason,
        "refusals": dict(placement.refusals),
        "method": step.method,
    }
