"""The `cpu` backend: NHWC kernels, with the vector along the channels."""

from neurun_py.backends.compiled import CompiledBackend
from neurun_py.backends.cpu import (
    convolution,
    dot_convolution,
    int16,
    pooling,
    quantized,
    resize,
    separable,
    transposed,
)
from neurun_py.backends.cpu.channel_scales import with_channel_scales
from neurun_py.backends.cpu.quantized import hybrid
from neurun_py.ir import Layout, ops
from neurun_py.kernels import rules
from neurun_py.kernels.matmul import rounding


class CpuBackend(CompiledBackend):
    name = "cpu"
    layouts = (Layout.NHWC,)
    rules = (
        *separable.RULES,
        rounding.rule_for(ops.Conv2D),
        hybrid.RULE,
        *dot_convolution.RULES,
        *map(with_channel_scales, convolution.RULES),
        *transposed.RULES,
        *pooling.RULES,
        *resize.RULES,
        *quantized.RULES,
        *int16.RULES,
        *rules.RULES,
    )
