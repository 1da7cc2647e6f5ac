"""Quantised NHWC kernels."""

from neurun_py.backends.cpu.quantized import convolution
from neurun_py.kernels.rule import Rule

RULES: tuple[Rule, ...] = (convolution.RULE,)
