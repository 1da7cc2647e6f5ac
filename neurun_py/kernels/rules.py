"""The rules that both compiled backends end their lists with."""

from neurun_py.kernels import quantized
from neurun_py.kernels.axes import reduction, softmax
from neurun_py.kernels.dense import fully_connected
from neurun_py.kernels.elementwise import chains
from neurun_py.kernels.movement import gather, padding, slicing
from neurun_py.kernels.rule import Rule

RULES: tuple[Rule, ...] = (
    *slicing.RULES,
    *quantized.RULES,
    *fully_connected.RULES,
    *chains.RULES,
    *padding.RULES,
    *gather.RULES,
    *reduction.RULES,
    *softmax.RULES,
)
