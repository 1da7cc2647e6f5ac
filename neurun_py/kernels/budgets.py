"""How many bytes each kernel keeps in which cache.

Each number is the size that timed best on the default `Machine`, a Zen 3, and scales with the cache that it must fit.
Only planning code reads a budget: a kernel gets the outcome as a parameter, so its machine code serves any cache.
"""

from neurun_py.simd.machine import MACHINE, Machine


def _in_l1(fitted: int) -> int:
    return fitted * MACHINE.l1_bytes // Machine.l1_bytes


def _in_l2(fitted: int) -> int:
    return fitted * MACHINE.l2_bytes // Machine.l2_bytes


COPY_PIECE = _in_l1(12 << 10)  # what interleaved copies move in one turn
TRANSPOSE_BLOCK = _in_l1(16 << 10)
QUANTIZED_BAND = _in_l1(20_000)  # a band's staged input and its output
WEIGHT_SPAN = _in_l1(16 << 10)  # a part of a panel, beside the next
WEIGHT_BLOCK = _in_l2(96 << 10)  # packed panels, beside the next such block and the pixels that pass by
MATMUL_BAND = _in_l2(256 << 10)  # rows of the left-hand side, while the panels pass
WINOGRAD_CHUNK = _in_l2(256 << 10)  # the transformed tiles that go through the product together
FOURIER_BUFFERS = _in_l2(512 << 10)  # a longer transform is cut into shorter ones

# NHWC.
SEPARABLE_BAND = _in_l1(24 << 10)  # the rows between the depthwise convolution and the projection
SEPARABLE_WEIGHTS = _in_l2(192 << 10)  # at most, since each band passes over all of them
# A smaller expanded tensor stays in the cache unfused, and workers would compute the rows between them twice.
LEAST_FUSED_EXPANSION = _in_l2(192 << 10)
PADDED_BAND = _in_l2(96 << 10)  # the input rows of a direct convolution

# NCHW.
PLANAR_CHUNK = _in_l1(16 << 10)  # of a panel, beside the weights and the results
PLANAR_SPARSE_CHUNK = _in_l1(11 << 10)  # its results pass by three times as fast
PLANAR_SPARSE_PASS = _in_l1(20 << 10)  # the inputs that a sparse tile picks from
PLANAR_RESIZE_BAND = _in_l1(16 << 10)
PLANAR_QUANTIZED_BAND = _in_l1(24_000)
PLANAR_SEPARABLE_BAND = _in_l1(32 << 10)
LARGEST_PLANAR_SEPARABLE_BAND = _in_l2(320 << 10)  # beyond this the two convolutions are not fused
PLANAR_UNFOLDED_PANEL = _in_l2(96 << 10)

# Thresholds.
COLD_INPUT = MACHINE.l3_bytes  # it comes from main memory, so a fused step prefetches its next rows
COLD_WEIGHTS = MACHINE.l3_bytes // 2  # they come from main memory
SHARED_WINOGRAD_WEIGHTS = MACHINE.l3_bytes // 4  # beyond this, workers with few tiles divide the weights instead
