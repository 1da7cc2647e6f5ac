"""A depthwise convolution with the 1x1 convolutions around it, fused through the cache.

    expand (1x1)  ->  a ring of rows  ->  depthwise  ->  a band of rows  ->  project (1x1)

Either end may be missing, and a 2x2 max pool may stand for the projection.
The wide tensors in between never exist whole.
"""

import functools
from collections.abc import Sequence
from typing import Any

from neurun_py.backends.cpu.depthwise import (
    DepthwiseRows,
    DepthwiseSignal,
    depthwise_rows,
    depthwise_seconds,
    has_row_kernel,
    is_signal,
)
from neurun_py.backends.cpu.geometry import is_pointwise
from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.symbolic import larger, search, smaller, typical
from neurun_py.ir.symbolic.terms import cheapest
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels import budgets
from neurun_py.kernels.epilogue import LONGEST, build_epilogue, channel_epilogue_nodes
from neurun_py.kernels.functions import greater_of
from neurun_py.kernels.matmul.cross_sums import share_of_time, suits_weights
from neurun_py.kernels.matmul.fully_connected import pointwise_gemm
from neurun_py.kernels.matmul.packing import Packer, needs_float_layer
from neurun_py.kernels.matmul.planning import Layer
from neurun_py.kernels.matmul.product import PackedProduct
from neurun_py.kernels.matmul.skipping import is_rectified
from neurun_py.kernels.rule import Context, IsFree, Rule
from neurun_py.semantics.digits import needs_finite_weights
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Subkernel,
    call,
    ceil_div,
    load,
    parameters,
    round_up,
    routine,
    scratch,
    share,
    store,
    unrolled,
)
from neurun_py.simd.kernel import whole_lines

LEAST_BAND_PIXELS = 48
_ROWS_FOR_A_SHARED_ROW = 16
_SHARE_WHEN_FUSED = 0.92  # of the time of a 1x1 convolution that runs alone
HALVING = ops.MaxPool2D(window=(2, 2), stride=(2, 2))


@parameters
class HalveRows(Subkernel):
    """The max pool `HALVING`. It is called as a product is, on pairs of whole rows of one image."""

    height: int
    width: int
    channels: int

    def run(self, x: Pointer, y: Pointer, first: int, last: int, _0: int, _1: int, _2: Pointer, _3: int) -> None:
        channels, pitch, top = self.channels, self.width * self.channels, first // self.width
        output_row = top // self.height * (self.height // 2) + top % self.height // 2
        source, target = x + top * pitch, y + output_row * (self.width // 2) * channels
        for pair in range((last // self.width - top) // 2):
            for column in range(self.width // 2):
                pixel = source + 2 * (pair * pitch + column * channels)
                for start in range(0, channels, LANES):
                    _halve(pixel, target, min(start, channels - LANES), channels, pitch)
                target += channels


@unrolled
def _halve(pixel: Pointer, target: Pointer, channel: Any, across: Any, down: Any) -> None:
    values = [load(pixel + channel + offset) for offset in (0, across, down, down + across)]
    store(target + channel, functools.reduce(greater_of, values))


@parameters
class Separable(Kernel):
    depthwise: DepthwiseRows
    expand: PackedProduct | DepthwiseRows  # called only where its count of panels is not 0
    project: PackedProduct | HalveRows | DepthwiseRows
    expand_panels: int
    project_panels: int
    x: Pointer
    y: Pointer
    buffers: Pointer  # for each thread, the ring and then the band
    ring_size: int
    band_size: int
    ring_rows: int
    band_rows: int
    unit: int  # the rows that stay together
    images: int
    height: int
    width: int
    channels: int
    output_height: int
    output_width: int
    stride: int
    reach: int
    top: int

    def run(self, worker: int, workers: int, thread: int) -> None:
        ring = self.buffers + thread * (self.ring_size + self.band_size)
        band = ring + self.ring_size
        units = ceil_div(self.output_height, self.unit)
        position, end = share(self.images * units, worker, workers)
        position = position // units * self.output_height + position % units * self.unit
        end = end // units * self.output_height + end % units * self.unit
        expanded = 0
        while position < end:
            image, first = position // self.output_height, position % self.output_height
            rows = min(min(self.band_rows, end - position), self.output_height - first)
            source = self.x + image * self.height * self.width * self.channels
            if self.expand_panels:
                top = first * self.stride - self.top
                bottom = min(self.height, top + (rows - 1) * self.stride + self.reach)
                _expand(self, ring, image, max(top, expanded if first else 0), bottom)
                source, expanded = ring, max(bottom, 0)
            pixel = position * self.output_width
            target = band - pixel * self.channels if self.project_panels else self.y
            call(self.depthwise, source, target, image, first, first + rows, self.ring_rows, 0, self.output_width)
            if self.project_panels:
                # The input rows that the next band adds.
                row_size, stop = self.width * self.channels, pixel + rows * self.output_width
                wanted = source + ((first + rows - 1) * self.stride + self.reach - self.top) * row_size
                wanted_size = rows * self.stride * row_size
                call(self.project, target, self.y, pixel, stop, 0, self.project_panels, wanted, wanted_size)
            position += rows


@routine
def _expand(kernel: Separable, ring: Pointer, image: int, row: int, last: int) -> None:
    while row < last:
        slot = row % kernel.ring_rows
        rows = min(last - row, kernel.ring_rows - slot)
        pixel = (image * kernel.height + row) * kernel.width
        target = ring + (slot * kernel.width - pixel) * kernel.channels
        call(kernel.expand, kernel.x, target, pixel, pixel + rows * kernel.width, 0, kernel.expand_panels, ring, 0)
        row += rows


def _is_small_pointwise(node: Node | None, is_free: IsFree) -> bool:
    if node is None or not is_free(node) or not is_pointwise(node) or needs_float_layer(node):
        return False
    # A quicker method gains more than fusing does, as long as its input and its result stay in the cache.
    nbytes = max(typical(each.type.nbytes) for each in (node.inputs[0], node.output))
    is_quicker = nbytes < 2 * budgets.LEAST_FUSED_EXPANSION and share_of_time(node, Options()) < _SHARE_WHEN_FUSED
    if is_quicker and suits_weights(node):
        return False
    return node.inputs[1].type.nbytes <= budgets.SEPARABLE_WEIGHTS and all(
        operand.constant for operand in node.inputs[1:]
    )


def _expansion(node: Node, is_free: IsFree) -> list[Node]:
    """The 1x1 convolution, with its epilogue, whose result only this depthwise convolution needs."""
    x = node.inputs[0]
    if x.sole_consumer is not node or typical(x.type.nbytes) < budgets.LEAST_FUSED_EXPANSION or x in node.inputs[1:]:
        return []
    head = x.producer
    for _ in range(LONGEST + 1):
        if head is None or not is_free(head):
            break
        if isinstance(head.op, ops.Conv2D):
            chain = [head, *channel_epilogue_nodes(head, is_free)] if _is_small_pointwise(head, is_free) else []
            return chain if chain and chain[-1].output is x else []
        head = next((operand.producer for operand in head.inputs if operand.producer), None)
    return []


def _projection(node: Node, is_free: IsFree) -> list[Node]:
    """The 1x1 convolution, with its epilogue, that alone needs a depthwise convolution's result."""
    project = [node, *channel_epilogue_nodes(node, is_free)][-1].output.sole_consumer
    return (
        [project, *channel_epilogue_nodes(project, is_free)]
        if project and _is_small_pointwise(project, is_free)
        else []
    )


def _ends_in_depthwise(node: Node, is_free: IsFree) -> bool:
    """Whether depthwise and 1x1 convolutions of large images alternate from here on, with a depthwise one last."""
    while projection := _projection(node, is_free):
        result = projection[-1].output
        user = result.sole_consumer
        is_depthwise = user and isinstance(user.op, ops.DepthwiseConv2D) and is_free(user) and has_row_kernel(user)
        if not (user and is_depthwise) or typical(result.type.nbytes) < budgets.LEAST_FUSED_EXPANSION:
            return False
        node = user
    return True


def _halving_pool(result: Operand, is_free: IsFree) -> list[Node]:
    pool = result.sole_consumer
    if not (pool and is_free(pool) and pool.op == HALVING and result.shape[3] >= LANES):
        return []
    return [pool] if typical(result.type.nbytes) >= budgets.LEAST_FUSED_EXPANSION else []


def _extend(node: Node, is_free: IsFree) -> list[Node]:
    """The depthwise convolution's epilogue, then the projection and the expansion, each with its epilogue."""
    nodes = channel_epilogue_nodes(node, is_free)
    if is_signal(node):
        return nodes
    expansion = _expansion(node, is_free)
    # Taking each projection would leave the last depthwise convolution alone, waiting for memory.
    projection = [] if expansion and _ends_in_depthwise(node, is_free) else _projection(node, is_free)
    return nodes + (projection or _halving_pool([node, *nodes][-1].output, is_free)) + expansion


def _stages(nodes: Sequence[Node]) -> tuple[list[Node], list[Node], list[Node]]:
    """The expansion, the depthwise convolution and the projection, each with its epilogue."""
    chains: list[list[Node]] = []
    for node in nodes:
        if isinstance(node.op, ops.Convolution | ops.Pooling):
            chains.append([])
        chains[-1].append(node)
    depthwise, *others = chains
    expand = next((chain for chain in others if chain[-1].output is depthwise[0].inputs[0]), [])
    return expand, depthwise, next((chain for chain in others if chain is not expand), [])


def _pointwise(chain: Sequence[Node], packer: Packer) -> tuple[PackedProduct, Operand]:
    epilogue, result = build_epilogue(chain, -1, packer.context.weights)
    x, weights, bias = chain[0].inputs
    gemm, width = pointwise_gemm(chain[0]), chain[0].output.shape[2]
    return Layer(weights, bias, rectified=is_rectified(x)).product(gemm, epilogue, packer, gemm.rows(width)), result


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    before, middle, after = _stages(nodes)
    node, packer = middle[0], Packer(context)
    assert isinstance(node.op, ops.DepthwiseConv2D)
    images, height, width, channels = node.inputs[0].shape
    _, output_height, output_width, _ = node.output.shape
    epilogue, result = build_epilogue(middle, -1, context.weights)
    depthwise = depthwise_rows(node, epilogue, packer)
    if is_signal(node):
        signal = DepthwiseSignal(
            rows=depthwise,
            x=context.weights.address(node.inputs[0]),
            y=buffer(result),
            images=images,
            image_size=height * width * channels,
            height=height,
            width=output_width,
            pixels=depthwise.pixels,
            parts=context.parts(depthwise_seconds(node)),
        )
        return CompiledStep([*packer.kernels, signal], method="depthwise")
    expand = _pointwise(before, packer)[0] if before else None
    pool = (
        HalveRows(height=output_height, width=output_width, channels=channels)
        if after and after[0].op == HALVING
        else None
    )
    project, result = _pointwise(after, packer) if after and not pool else (None, after[0].output if pool else result)
    unit = 2 if pool else 1
    if project and not expand and typical(node.inputs[0].type.nbytes) >= budgets.COLD_INPUT:
        project.fetches = "wanted"
    seconds = depthwise_seconds(node) + sum(
        pointwise_gemm(c[0]).seconds for c, p in ((before, expand), (after, project)) if p
    )
    parts = context.parts(seconds, images * output_height)

    stride, reach = node.op.stride[0], (node.inputs[1].shape[1] - 1) * node.op.dilation[0] + 1
    tile = project.rows if project else 1
    band_rows = _band_rows(output_height, output_width, channels, tile) if before or after else output_height
    band_rows = round_up(band_rows, unit)
    ring_rows = smaller(height, (band_rows - 1) * stride + reach) if before else height
    ring_size = whole_lines(ring_rows * width * channels) if before else 0
    band_size = whole_lines(band_rows * output_width * channels) if after else 0
    # A part may end in a short band, and two parts both expand the rows between them.
    least_rows = larger(3 * band_rows if after else 1, _ROWS_FOR_A_SHARED_ROW * (reach - stride) if before else 1)
    kernel = Separable(
        parts=context.finer(parts, seconds, images * output_height // least_rows),
        depthwise=depthwise,
        expand=expand or depthwise,
        project=project or pool or depthwise,
        expand_panels=expand.panels if expand else 0,
        project_panels=project.panels if project else int(bool(pool)),
        x=context.weights.address((before or middle)[0].inputs[0]),
        y=buffer(result),
        buffers=scratch(parts * (ring_size + band_size), FLOAT32),
        ring_size=ring_size,
        band_size=band_size,
        ring_rows=ring_rows,
        band_rows=band_rows,
        unit=unit,
        images=images,
        height=height,
        width=width,
        channels=channels,
        output_height=output_height,
        output_width=output_width,
        stride=stride,
        reach=reach,
        top=node.op.padding[0],
    )
    stages = [
        name
        for name, chain in (("expand", before), ("depthwise", middle), ("pool" if pool else "project", after))
        if chain
    ]
    stages += ["skips zeros"] * any(product and product.skips for product in (expand, project))
    return CompiledStep([*packer.kernels, kernel], method=", ".join(stages))


@search
def _band_rows(height: int, width: int, channels: int, tile: int) -> int:
    """About what the first-level cache holds, and a number of pixels that tiles cover with little to spare."""
    rows = smaller(height, larger(budgets.SEPARABLE_BAND // (4 * width * channels), ceil_div(LEAST_BAND_PIXELS, width)))

    def tiles(rows: int) -> int:
        return height // rows * ceil_div(rows * width, tile) + ceil_div(height % rows * width, tile)

    return cheapest(lambda count: tiles(count) * (1 + 0.02 * (count - rows)), rows, 1, height - rows + 1, 3)


RULES = (
    Rule(
        operations=(ops.DepthwiseConv2D,),
        refusal=lambda node: (
            needs_float_layer(node)
            or needs_finite_weights(node)
            or (None if has_row_kernel(node) else "it has no row kernel for it")
        ),
        cost=lambda node, options: depthwise_seconds(node),
        extend=_extend,
        build=_build,
        priority=3,
    ),
)
