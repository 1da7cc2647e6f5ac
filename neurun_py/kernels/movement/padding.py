"""Pad: the input is copied to the middle, and then the borders grow from it, one axis at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from neurun_py.ir import Node, ops
from neurun_py.kernels.movement.copy import Copy, box_of, copy_kernel, fill_kernel
from neurun_py.kernels.movement.slicing import takes_any_type
from neurun_py.kernels.rule import Context, Rule
from neurun_py.kernels.step import CompiledStep


def _stretches(mode: str, extent: int, border: int) -> Iterator[tuple[int, int, int, int]]:
    """How a border grows outward from a line, whose own edge is at 0 and whose other elements lie below that.

    Each item is (first target, count, first source, step between sources). What is done doubles every time.
    """
    edge = 0
    while edge < border:
        done = edge + extent
        if mode in ("constant", "edge") or extent == 1:
            count, source, step = border, 0, 0
        else:
            count, source, step = {
                "reflect": (done - 1, edge - 1, -1),
                "symmetric": (done, edge, -1),
                "wrap": (done, 1 - extent, 1),
            }[mode]
        count = min(count, border - edge)
        yield edge + 1, count, source, step
        edge += count


def _borders(node: Node, op: ops.Pad, axis: int, context: Context) -> Iterator[Copy]:
    """Along one axis, once all later ones are complete."""
    (x,), y = node.inputs, node.output
    before, after = op.pads[axis]
    corner = [pair[0] for pair in op.pads[:axis]]
    for edge, outward, border in ((before, -1, before), (before + x.shape[axis] - 1, 1, after)):
        for first, count, origin, step in _stretches(op.mode, x.shape[axis], border):
            shape = (*x.shape[:axis], count, *y.shape[axis + 1 :])
            lowest = 0 if outward > 0 else count - 1
            target = box_of(y, context, [*corner, edge + outward * (first + lowest)])
            if 0 in shape:
                continue
            if op.mode == "constant":
                yield fill_kernel(np.asarray(op.value).astype(y.dtype), target, shape, context)
            else:
                source = box_of(y, context, [*corner, edge + outward * (origin + step * lowest)])
                strides = [stride * step if number == axis else stride for number, stride in enumerate(source.strides)]
                yield copy_kernel(source._replace(strides=strides), target, shape, context)


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.Pad)
    middle = box_of(node.output, context, [before for before, _ in op.pads])
    kernels = [copy_kernel(box_of(x, context), middle, x.shape, context)] if x.type.size else []
    for axis in reversed(range(len(op.pads))):
        kernels += _borders(node, op, axis, context)
    return CompiledStep(kernels)


RULES = (Rule(operations=(ops.Pad,), build=_build, refusal=takes_any_type, takes_empty=True),)
