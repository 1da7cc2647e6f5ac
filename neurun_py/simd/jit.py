"""LLVM's machine for the target, and the engine that makes object code callable."""

import ctypes
import functools
import mmap
import re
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
def _as_in_the_file() -> list[tuple[int, int]]:
    """The read-only parts of the library that the loader has not written to, so their pages come back unchanged."""
    try:
        maps = Path("/proc/self/smaps").read_bytes()
    except OSError:
        return []
    found = re.findall(rb"(?m)^(\w+)-(\w+) r-.p .*/libllvmlite\.so\n((?:[A-Z].*\n)+)", maps)
    is_unwritten = re.compile(rb"(?ms)^Anonymous: +0 kB.*^Swap: +0 kB").search
    return [(int(start, 16), int(stop, 16)) for start, stop, counts in found if is_unwritten(counts)]


release_pages()
