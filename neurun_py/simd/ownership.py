"""Moving a cache line to this core before it is written."""

from llvmlite import ir

from neurun_py.simd.kernel import unrolled
from neurun_py.simd.values import LANE_INDEX, Pointer, call_intrinsic


@unrolled
def claim(pointer: Pointer) -> None:
    """Ask for a line to write to. Any address is safe.

    Stores wait in turn for each line that another core has used, whereas many claims can be under way at once.
    """
    write, keep_close, data = LANE_INDEX(1), LANE_INDEX(3), LANE_INDEX(1)
    call_intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer.llvm, write, keep_close, data)
