"""Quantised NCHW kernels."""

from dataclasses import replace

from neurun_py.backends.acl_like.quantized import convolution
from neurun_py.kernels.quantized import pooling, resize
from neurun_py.kernels.rule import Rule

RULES: tuple[Rule, ...] = (
    convolution.RULE,
    replace(pooling.RULE, cost=pooling.planar_pool_seconds),
    replace(resize.RULE, cost=resize.planar_resize_seconds),
)
