"""A plan as plain data: what `Session.describe` returns and `neurun dump --format json` prints."""

from typing import Any

from neurun_py.dump import facts
from neurun_py.ir import ops
from neurun_py.program import Program
from neurun_py.runtime.plan import PlannedStep

VERSION = 1


def describe(program: Program) -> dict[str, Any]:
    return {
        "version": VERSION,
        "arena_bytes": program.plan.arena_bytes,
        "permuted_bytes": facts.permuted_bytes(program),
        "steps": [describe_step(step) for step in program.plan.steps],
    }


def describe_step(step: PlannedStep) -> dict[str, Any]:
    op, placement = step.node.op, step.node.placement
    moved = {"bytes": facts.written_bytes(step)} if facts.only_moves_data(step) else {}
    if isinstance(op, ops.Permute):
        return {"op": op.name, "type": op.type.value, "from": op.source, "to": op.target, **moved}
    assert placement
    own, *absorbed = facts.sources(step) or [None]
    return {
        "op": op.name,
        "node": own.index if own else None,
        "name": own.name if own else "",
        "backend": placement.backend,
        "layout": placement.layout.value,
        "fused": [source.index for source in absorbed if source],
        **moved,
        "reason": placement.reason,
        "refusals": dict(placement.refusals),
        "method": step.method,
    }
