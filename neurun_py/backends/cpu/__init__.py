"""The `cpu` backend: NHWC kernels, with the vector along the channels."""

from neurun_py.backends.compiled import CompiledBackend
from neurun_py.backends.cpu import quantized
from neurun_py.ir import Layout
from neurun_py.kernels import rules


class CpuBackend(CompiledBackend):
    name = "cpu"
    layouts = (Layout.NHWC,)
    rules = (*quantized.RULES, *rules.RULES)
