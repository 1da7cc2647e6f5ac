"""RoutedFullyConnected. Each chosen expert's weights pass once, for all of its rows, and the others are not read."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels.epilogue import Epilogue
from neurun_py.kernels.matmul.packing import LEAST_NARROWED, Packer
from neurun_py.kernels.matmul.planning import Gemm, Layer, choose_tile
from neurun_py.kernels.matmul.product import PackedProduct, describe_tile
from neurun_py.kernels.matmul.routes import Routes, input_row, sorting
from neurun_py.kernels.matmul.tiles import TileShape
from neurun_py.kernels.rule import MACS_PER_SECOND, STEP_SECONDS, Context, Rule
from neurun_py.semantics.products import NO_SUCH_EXPERT
from neurun_py.simd import Kernel, Pointer, call, minimum, parameters, share, table, unrolled

_MANY_ROWS = 240  # a multiple of the height of each tile


@parameters
class RoutedWalk:
    """Pixels are slots."""

    routes: Routes
    pitch: int

    def begin(self, first: Any) -> Any:
        return 0

    def next_tile(self, rows: int, x: Pointer, start: Any, place: Any, last: Any) -> Any:
        slots = [minimum(start + row, last - 1) for row in range(rows)]
        inputs = [x + input_row(self.routes, slot) * self.pitch for slot in slots]
        return inputs, [self.routes.rows[slot] for slot in slots], start + rows, place


@unrolled
def _multiply(kernel: "ExpertProducts", which: int, first: Any, stop: Any, panel: Any, end: Any) -> None:
    product = kernel.products[min(which, len(kernel.products) - 1)]
    call(product, kernel.x, kernel.y, first, stop, panel, end, kernel.x, 0)


@parameters
class ExpertProducts(Kernel):
    """The workers divide each expert's panels, so their shares are even under any routing."""

    products: tuple[PackedProduct, ...]  # with tiles of one row and, for several tokens, of half and of full height
    height: int  # of the last
    routes: Routes
    panels: int  # of an expert
    block: int
    x: Pointer
    y: Pointer

    def run(self, worker: int, workers: int) -> None:
        low, high = share(self.panels, worker, workers)
        for expert in range(self.routes.experts):
            first, stop, base = self.routes.starts[expert], self.routes.stops[expert], expert * self.panels
            if stop - first == 1:
                _multiply(self, 0, first, stop, base + low, base + high)
            elif stop > first:
                rest = (stop - first) % self.height
                cut = stop - rest if 2 * rest <= self.height else stop
                for panel in range(base + low, base + high, self.block):
                    end = min(panel + self.block, base + high)
                    if first < cut:
                        _multiply(self, 2, first, cut, panel, end)
                    if cut < stop:
                        _multiply(self, 1, cut, stop, panel, end)


@dataclass(frozen=True)
class _Experts(Gemm):
    """The groups are the experts. A call keeps to one of them, so its tile is that of a single layer."""

    @functools.cached_property
    def tile(self) -> TileShape:
        return choose_tile(self.pixels, self.channels, 1)

    @property
    def is_worth_fixing(self) -> bool:
        return False


def refusal(node: Node) -> str | None:
    if node.inputs[0].dtype != FLOAT32:
        return f"it has no {node.op.name} on {node.inputs[0].dtype}"
    return None if all(x.constant for x in node.inputs[1:-1]) else "it takes only constant weights"


def seconds(node: Node, options: Options | None = None) -> float:
    return STEP_SECONDS + 2 * node.output.type.size * node.inputs[0].shape[2] / MACS_PER_SECOND


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    (x, weights, bias, _), sort = node.inputs, sorting(node, 1, context)
    (experts, channels, depth), walk = weights.shape, RoutedWalk(routes=sort.routes, pitch=x.shape[2])
    layer = Layer(weights, bias, "experts", _as_matrix, may_narrow=weights.type.size >= LEAST_NARROWED)

    def product_for(rows: int) -> PackedProduct:
        gemm = _Experts(rows, channels, depth, experts)
        product = layer.product(gemm, Epilogue(clamp=ops.NO_CLAMP), Packer(context), walk)
        return replace(product, panel_outputs=table(gemm.panel_starts * experts), output_pitch=channels)

    products = [product_for(1)]
    if is_open(x.shape[0]) or x.shape[0] > 1:
        tall = product_for(_MANY_ROWS)
        products += [replace(tall, rows=tall.rows // 2), tall]
    panels = products[0].panels // experts
    kernel = ExpertProducts(
        products=tuple(products),
        height=products[-1].rows,
        routes=sort.routes,
        panels=panels,
        block=products[-1].block,
        x=context.weights.address(x),
        y=buffer(node.output),
        parts=context.parts(seconds(node), panels),
    )
    return CompiledStep([sort, kernel], method=f"product, {describe_tile(products[-1])}", failure=NO_SUCH_EXPERT)


def _as_matrix(weights: Any) -> Any:
    return weights.reshape(-1, weights.shape[2])


RULE = Rule(operations=(ops.RoutedFullyConnected,), build=_build, refusal=refusal, cost=seconds)
