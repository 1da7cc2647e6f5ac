"""Rules for operations that slide a window."""

from dataclasses import replace

from neurun_py.executable import limits
from neurun_py.ir import Node, ops
from neurun_py.ir.arithmetic import ceil_div
from neurun_py.ir.symbolic import is_open
from neurun_py.passes.constants import derived
from neurun_py.passes.engine import rule
from neurun_py.passes.rewriter import Rewriter
from neurun_py.semantics.digits import has_finite_weights, lower_bound

_TAPS_FOR_A_STEP = 8  # what writing a tensor and reading it again costs a pool


@rule(ops.Conv2D, ops.DepthwiseConv2D, ops.MaxPool2D, ops.AveragePool2D, outcome="pads folded: {}")
def fold_pad(node: Node, rewriter: Rewriter) -> bool:
    """Pad -> Conv2D  becomes  Conv2D(padding), where the operation's own padding means the same."""
    op, padded = node.op, node.inputs[0]
    assert isinstance(op, ops.Convolution | ops.Pooling)
    pad = padded.producer
    if not pad or not isinstance(pad.op, ops.Pad) or pad.op.mode != "constant":
        return False
    (batch, rows, columns, channels), x = pad.op.pads, pad.inputs[0]
    if any((*batch, *channels)) or x.quantization != padded.quantization or not x.type.size:
        return False
    if x.quantization and x.quantization.axis is not None:
        return False
    fused = replace(op, padding=_widened(op.padding, rows, columns))
    if isinstance(fused, ops.MaxPool2D):
        # Its own padding takes no part, so the value must never win, and each window must see the image.
        sides = zip(fused.padding, (fused.window[0],) * 2 + (fused.window[1],) * 2, strict=True)
        same = pad.op.value <= lower_bound(x) and fused.dilation == (1, 1) and all(p < window for p, window in sides)
    elif isinstance(fused, ops.AveragePool2D):
        fused = replace(fused, counted_padding=_widened(fused.counted_padding, rows, columns))
        same = pad.op.value == 0 and x.dtype.kind == "f"
    else:
        same = pad.op.value == (x.quantization.zero_point if x.quantization else 0)
    if not same or max(fused.padding) > limits.WINDOW_EXTENT:
        return False
    return rewriter.replace(node, fused, [x, *node.inputs[1:]], absorbed=[pad])


def _widened(padding: ops.Padding, rows: tuple[int, int], columns: tuple[int, int]) -> ops.Padding:
    return padding[0] + rows[0], padding[1] + rows[1], padding[2] + columns[0], padding[3] + columns[1]


@rule(ops.AveragePool2D, outcome="whole-image pools turned into means: {}")
def pool_as_mean(node: Node, rewriter: Rewriter) -> bool:
    """AveragePool2D over the whole image  becomes  Mean, which runs in any layout. A pinned pool stays as written."""
    op = node.op
    assert isinstance(op, ops.AveragePool2D)
    whole = ops.AveragePool2D(window=(node.inputs[0].shape[1], node.inputs[0].shape[2]), stride=op.stride)
    if op != whole or node.pin or not rewriter.may_round_differently(node):
        return False
    return rewriter.replace(node, ops.Mean(axes=(1, 2), keep_dims=True), node.inputs)


@rule(ops.MaxPool2D, outcome="large pools separated: {}")
def separate_pool(node: Node, rewriter: Rewriter) -> bool:
    """A large float MaxPool2D  becomes  one down the columns, then one along the rows. Integer kernels do so anyway."""
    op, (x,), result = node.op, node.inputs, node.output
    assert isinstance(op, ops.MaxPool2D)
    if x.dtype.kind != "f" or is_open((op.window, op.stride)):
        return False
    height, width = op.window
    if height * width <= height * op.stride[1] + width + _TAPS_FOR_A_STEP:
        return False
    down = ops.MaxPool2D(
        window=(height, 1), stride=(op.stride[0], 1), dilation=(op.dilation[0], 1), padding=(*op.padding[:2], 0, 0)
    )
    along = replace(
        op, window=(1, width), stride=(1, op.stride[1]), dilation=(1, op.dilation[1]), padding=(0, 0, *op.padding[2:])
    )
    between = rewriter.graph.new_operand(down.infer(x.type), result.name)
    halves = replace(node, op=down, outputs=(between,)), replace(node, op=along, inputs=(between,))
    if not all(rewriter.support.takes(half, node) for half in halves):
        return False
    rewriter.graph.remove(node)
    rewriter.note_new_operand(between, result)
    for half in halves:
        rewriter.add(half.op, half.inputs, half.outputs, like=node)
    return True


@rule(ops.Conv2D, ops.DepthwiseConv2D, outcome="windows trimmed: {}")
def trim_window(node: Node, rewriter: Rewriter) -> bool:
    """Drop the outer taps that meet only padding, as a large dilation has on a small image."""
    op, (x, weights, bias) = node.op, node.inputs
    assert isinstance(op, ops.Convolution)
    if not weights.constant or is_open((x.shape[1:3], op.padding)) or not any(op.padding):
        return False
    if weights.quantization and weights.quantization.axis in (1, 2):
        return False
    kept, padding, dilation = [], list(op.padding), list(op.dilation)
    for axis in (0, 1):
        travel, gap = (node.output.shape[1 + axis] - 1) * op.stride[axis], dilation[axis]
        sides = op.padding[2 * axis : 2 * axis + 2]
        # Those that the last window has before the image, and those that the first has after it.
        idle = ceil_div(sides[0] - travel, gap), weights.shape[1 + axis] - ceil_div(sides[0] + x.shape[1 + axis], gap)
        before, after = (min(max(0, count), side // gap) for count, side in zip(idle, sides, strict=True))
        kept.append(range(before, weights.shape[1 + axis] - after))
        padding[2 * axis] -= before * gap
        padding[2 * axis + 1] -= after * gap
        dilation[axis] = gap if len(kept[-1]) > 1 else 1
    shape = (weights.shape[0], *map(len, kept), weights.shape[3])
    if shape == weights.shape or not all(kept) or not has_finite_weights(node):
        return False
    inner = derived(
        rewriter.graph,
        weights.type.with_shape(shape),
        f"taps {kept}",
        lambda w: w[:, kept[0]][:, :, kept[1]],
        [weights],
    )
    trimmed = replace(op, padding=(padding[0], padding[1], padding[2], padding[3]), dilation=(dilation[0], dilation[1]))
    return rewriter.replace(node, trimmed, [x, inner, bias])
