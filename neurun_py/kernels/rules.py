"""The rules that both compiled backends end their lists with."""

from neurun_py.kernels import detection, int16, quantized, random, roi_align, suppression, transpose
from neurun_py.kernels.attention import rule as attention
from neurun_py.kernels.axes import arg_extremes, normalization, ranking, reduction, softmax, windows
from neurun_py.kernels.elementwise import chains, dynamic_quantize, quantize_items
from neurun_py.kernels.fourier import rule as fourier
from neurun_py.kernels.matmul import rules as matmul
from neurun_py.kernels.movement import bags, gather, overlap, padding, scatter, selection, sizes, slicing
from neurun_py.kernels.rule import Rule
from neurun_py.kernels.sequences import integer_lstm, scan, svdf

# The commonest float nodes find their rule first. The quantised rules come before those that take any type.
RULES: tuple[Rule, ...] = (
    *slicing.RULES,
    *matmul.RULES,
    *attention.RULES,
    *softmax.RULES,
    *chains.FLOAT_RULES,
    *quantized.RULES,
    *int16.RULES,
    *chains.RULES,
    *padding.RULES,
    *gather.RULES,
    *scatter.RULES,
    *bags.RULES,
    *overlap.RULES,
    *sizes.RULES,
    *reduction.RULES,
    *arg_extremes.RULES,
    *normalization.RULES,
    *ranking.RULES,
    *windows.RULES,
    *dynamic_quantize.RULES,
    *quantize_items.RULES,
    *scan.RULES,
    *integer_lstm.RULES,
    *svdf.RULES,
    *transpose.RULES,
    *fourier.RULES,
    *detection.RULES,
    *suppression.RULES,
    *roi_align.RULES,
    *selection.RULES,
    *random.RULES,
)
