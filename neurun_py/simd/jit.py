"""LLVM's machine for the target, and the engine that makes object code callable."""

import ctypes
import functools
import itertools
import mmap
from pathlib import Path

from llvmlite import binding

from neurun_py.simd.target import TARGET


def _new_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(TARGET.triple)
    features = TARGET.feature_string
    if TARGET.has("avx512f"):
        features += ",-prefer-256-bit"
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(TARGET.cpu, features, opt=2, reloc=relocation, codemodel="jitdefault", jit=True)


target_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> binding.ExecutionEngine:
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine())
    # Never freed: at exit a worker thread may still be spinning in this code.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    engine.close = lambda: None
    return engine


def link(code: bytes, symbol: str) -> int:
    """Load object code, and return the address of a function in it."""
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    return int(engine.get_function_address(symbol))


def release_pages() -> None:
    """Unmap the pages of LLVM's library. Linux maps some 70 MB of its file around the little that linking runs."""
    for start, stop in _as_in_the_file():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


@functools.cache
def _as_in_the_file() -> list[tuple[int, ...]]:
    """The read-only parts of the library that the loader has not written to, so their pages come back unchanged."""
    try:
        maps = Path("/proc/self/smaps").read_bytes()
    except OSError:
        return []
    found = []
    for before, after in itertools.pairwise(maps.split(b"/libllvmlite.so\n")):
        span, access, *_ = before.rpartition(b"\n")[2].split()
        counts = after.partition(b"VmFlags")[0].split()
        is_unwritten = all(key in counts and counts[counts.index(key) + 1] == b"0" for key in (b"Anonymous:", b"Swap:"))
        if access in (b"r--p", b"r-xp") and is_unwritten:
            found.append(tuple(int(address, 16) for address in span.split(b"-")))
    return found


release_pages()
