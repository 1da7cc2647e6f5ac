"""The rules that both compiled backends end their lists with."""

from neurun_py.kernels import detection, fourier, quantized, transpose
from neurun_py.kernels.axes import arg_extremes, normalization, ranking, reduction, softmax, windows
from neurun_py.kernels.dense import fully_connected
from neurun_py.kernels.elementwise import chains, dynamic_quantize
from neurun_py.kernels.matmul import rules as matmul
from neurun_py.kernels.movement import gather, padding, slicing
from neurun_py.kernels.rule import Rule
from neurun_py.kernels.sequences import scan

RULES: tuple[Rule, ...] = (
    *slicing.RULES,
    *quantized.RULES,
    *fully_connected.RULES,
    *chains.RULES,
    *padding.RULES,
    *gather.RULES,
    *reduction.RULES,
    *arg_extremes.RULES,
    *softmax.RULES,
    *normalization.RULES,
    *ranking.RULES,
    *windows.RULES,
    *dynamic_quantize.RULES,
    *matmul.RULES,
    *scan.RULES,
    *transpose.RULES,
    *fourier.RULES,
    *detection.RULES,
)
