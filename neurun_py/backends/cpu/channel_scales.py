"""A squeeze-and-excite scale in front of a 1x1 convolution is applied to the weights, which are far fewer."""

from collections.abc import Sequence
from dataclasses import replace

from neurun_py.backends.cpu.geometry import is_pointwise
from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Node, Operand, ops
from neurun_py.ir.symbolic import typical
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels.elementwise.kernel import Input, Stage, elementwise_kernel
from neurun_py.kernels.functions import FUNCTIONS
from neurun_py.kernels.matmul.bfloat import uses_pairs
from neurun_py.kernels.matmul.fully_connected import build_pointwise
from neurun_py.kernels.matmul.product import Pointwise
from neurun_py.kernels.rule import Context, IsFree, Rule
from neurun_py.simd import LANES, scratch


def _image_and_scales(product: Node) -> list[Operand]:
    return sorted(product.inputs, key=lambda operand: -typical(operand.type.size))


def _scaling(node: Node, is_free: IsFree) -> list[Node]:
    x, weights, _ = node.inputs
    product = x.producer
    if not (
        product and product.op == ops.Mul() and x.sole_consumer is node and is_free(product) and is_pointwise(node)
    ):
        return []
    image, scales = _image_and_scales(product)
    per_channel = image.shape == x.shape and scales.shape[-1:] == (scales.type.size,) == x.shape[-1:]
    pays = weights.constant and weights.dtype == FLOAT32 and 2 * weights.type.size < typical(x.type.size)
    return [product] if per_channel and pays and not image.constant and not uses_pairs(node) else []


def with_channel_scales(rule: Rule) -> Rule:
    """The same rule for convolutions, whose steps also take in such a scale."""

    def extend(node: Node, is_free: IsFree) -> list[Node]:
        assert rule.extend
        return [*rule.extend(node, is_free), *_scaling(node, is_free)]

    def build(nodes: Sequence[Node], context: Context) -> CompiledStep:
        if nodes[-1] is not nodes[0].inputs[0].producer:
            return rule.build(nodes, context)
        step = build_pointwise(nodes[:-1], context)
        *packing, kernel = step.kernels
        assert isinstance(kernel, Pointwise)
        image, scales = _image_and_scales(nodes[-1])
        panels = kernel.product.weights
        shape = kernel.product.panels, scales.type.size, kernel.product.vectors * LANES
        inputs = [Input(panels, shape), Input(context.weights.address(scales), (scales.type.size, 1))]
        scaled = scratch(panels.size, FLOAT32)
        stage = Stage(FUNCTIONS[ops.Mul].apply, ops.Mul(), (0, 1), FLOAT32)
        scale = elementwise_kernel([stage], inputs, scaled, shape, context)
        kernel = replace(kernel, x=buffer(image), product=replace(kernel.product, weights=scaled))
        return replace(step, kernels=[*packing, scale, kernel], method=f"{step.method}, scaled weights")

    return replace(rule, extend=extend, build=build)
