"""The rules that both compiled backends end their lists with."""

from neurun_py.kernels import quantized
from neurun_py.kernels.rule import Rule

RULES: tuple[Rule, ...] = (*quantized.RULES,)
