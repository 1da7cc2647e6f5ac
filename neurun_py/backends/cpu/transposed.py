"""A transposed convolution as ordinary ones: one for each phase, the output pixels that are a stride apart."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from neurun_py.backends.cpu.convolution import winograd_scheme
from neurun_py.backends.cpu.direct import Sweep, sweep_kernel
from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.kernels.epilogue import build_epilogue, channel_epilogue_nodes, with_sizes
from neurun_py.kernels.geometry import StridePhase, stride_phases
from neurun_py.kernels.matmul.packing import Packer, needs_float_layer
from neurun_py.kernels.matmul.planning import Gemm, Layer
from neurun_py.kernels.rule import Context, Rule
from neurun_py.semantics.digits import needs_finite_weights
from neurun_py.simd import Kernel

MOST_PHASES = 1024


def _phases(node: Node, axis: int) -> list[StridePhase]:
    op = node.op
    assert isinstance(op, ops.TransposeConv2D)
    size, window = node.output.shape[1 + axis], node.inputs[1].shape[1 + axis]
    phases = stride_phases(size, window, op.stride[axis], op.dilation[axis], op.padding[2 * axis])
    # A phase that no tap reaches holds the bias alone: it reads padding only.
    return [phase if phase.taps else phase._replace(taps=(0,), padding=phase.outputs) for phase in phases]


def _gemm(node: Node, rows: StridePhase, columns: StridePhase, merged: int = 1) -> Gemm:
    assert isinstance(node.op, ops.TransposeConv2D)
    channels, _, _, depth = node.inputs[1].shape
    pixels, taps = node.output.shape[0] * rows.outputs * columns.outputs, len(rows.taps) * len(columns.taps)
    return Gemm(pixels, merged * channels // node.op.groups, taps * depth, node.op.groups)


def _mergeable(node: Node, columns: Sequence[StridePhase]) -> bool:
    """Whether the phases across all read the same input, so that they can be one with more channels."""
    reads = {(phase.outputs, len(phase.taps), phase.padding) for phase in columns}
    return len(reads) == 1 and getattr(node.op, "groups", 1) == 1


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    node = nodes[0]
    assert isinstance(node.op, ops.TransposeConv2D)
    if scheme := winograd_scheme(node, context.options, _direct_seconds(node)):
        return scheme.build(scheme, nodes, context)
    x, weights, bias = node.inputs
    _, height, width, _ = node.output.shape
    epilogue, result = build_epilogue(nodes, -1, context.weights)
    across, packer = _phases(node, 1), Packer(context)
    terms = [term for stage in epilogue.stages for term in stage.terms if term]
    merge = _mergeable(node, across) and all(term.extent in ("scalar", "full") for term in terms)
    merged = len(across) if merge else 1
    epilogue = with_sizes(epilogue, lambda channels: channels * merged)
    source = context.weights.address(x)
    kernels: list[Kernel] = []
    for rows in _phases(node, 0):
        for columns in [across] if merge else [[phase] for phase in across]:
            leftmost = columns[0]
            sweep = Sweep(
                image=(x.shape[1], x.shape[2]),
                size=(rows.outputs, leftmost.outputs),
                window=(len(rows.taps), len(leftmost.taps)),
                stride=(1, 1),
                dilation=(rows.dilation, leftmost.dilation),
                top=rows.padding,
                left=leftmost.padding,
                first=(rows.first * width + leftmost.first) // merged,
                down=node.op.stride[0] * width // merged,
                across=node.op.stride[1] // merged,
                image_step=height * width // merged,
            )
            layer = _phase_layer(Layer(weights, bias), rows.taps, tuple(phase.taps for phase in columns))
            gemm = _gemm(node, rows, leftmost, merged)
            kernels.append(sweep_kernel(source, buffer(result), sweep, layer, gemm, epilogue, packer))
    return CompiledStep([*packer.kernels, *kernels], method=f"direct, {len(kernels)} phases")


def _phase_layer(layer: Layer, rows: tuple[int, ...], columns: tuple[tuple[int, ...], ...]) -> Layer:
    return replace(
        layer,
        recipe=("phase", rows, columns),
        as_matrix=lambda data: np.concatenate([data.take(rows, 1).take(taps, 2) for taps in columns]),
        per_channel=lambda vector: np.tile(vector, len(columns)),
    )


def _refusal(node: Node) -> str | None:
    assert isinstance(node.op, ops.TransposeConv2D)
    if math.prod(node.op.stride) > MOST_PHASES:
        return f"it takes no strides whose product is above {MOST_PHASES}"
    return needs_float_layer(node) or needs_finite_weights(node)


def _cost(node: Node, options: Options) -> float:
    seconds = _direct_seconds(node)
    return scheme.seconds if (scheme := winograd_scheme(node, options, seconds)) else seconds


def _direct_seconds(node: Node) -> float:
    across = _phases(node, 1)
    columns, merged = (across[:1], len(across)) if _mergeable(node, across) else (across, 1)
    return sum(_gemm(node, rows, phase, merged).seconds for rows in _phases(node, 0) for phase in columns)


RULES = (
    Rule(
        operations=(ops.TransposeConv2D,),
        refusal=_refusal,
        cost=_cost,
        extend=channel_epilogue_nodes,
        build=_build,
        priority=2,
    ),
)
