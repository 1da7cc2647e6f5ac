"""A shuffle whose pattern is known only at run time."""

from neurun_py.simd.target import TARGET
from neurun_py.simd.values import Pointer, Vector, call_intrinsic
from neurun_py.simd.vector import gather, load

# By the lanes of float32: the feature that it needs, and the instruction.
_PERMUTES = {
    4: ("avx", "llvm.x86.avx.vpermilvar.ps"),
    8: ("avx2", "llvm.x86.avx2.permps"),
    16: ("avx512f", "llvm.x86.avx512.permvar.sf.512"),
}


def gather_close(pointer: Pointer, indices: Vector) -> Vector:
    """`gather` of float32 for int32 indices from 0 to less than their count. It may read that many elements."""
    feature, name = _PERMUTES.get(indices.lanes, ("", ""))
    if not (name and TARGET.has(feature)):
        return gather(pointer, indices)
    near = load(pointer, indices.lanes)
    return near.like(call_intrinsic(name, near.llvm.type, near.llvm, indices.llvm))
