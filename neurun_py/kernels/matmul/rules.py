"""The rules for FullyConnected and BatchMatMul."""

from collections.abc import Sequence
from dataclasses import replace

from neurun_py.contract import CompiledStep
from neurun_py.ir import Node, ops
from neurun_py.kernels.matmul import blocks, dynamic, embedding, experts, fully_connected, hybrid, rounding
from neurun_py.kernels.matmul.batched import build_product, product_seconds, with_transposes
from neurun_py.kernels.matmul.quantized import rule as quantized
from neurun_py.kernels.quantized.epilogue import byte_epilogue_nodes
from neurun_py.kernels.rule import Context, Rule


def _build_on_bytes(nodes: Sequence[Node], context: Context) -> CompiledStep:
    is_dynamic = dynamic.rest_of_layer(nodes[0], nodes.__contains__)
    return (dynamic.build_layer if is_dynamic else quantized.RULE.build)(nodes, context)


RULES = (
    rounding.rule_for(ops.FullyConnected),
    hybrid.RULE,
    fully_connected.RULE,
    *blocks.RULES,
    experts.RULE,
    embedding.RULE,
    Rule(
        operations=(ops.BatchMatMul,),
        build=build_product,
        cost=lambda node, options: product_seconds(node),
        extend=with_transposes,
        priority=2,
    ),
    replace(
        quantized.RULE,
        build=_build_on_bytes,
        extend=lambda node, is_free: dynamic.rest_of_layer(node, is_free) or byte_epilogue_nodes(node, is_free),
    ),
)
