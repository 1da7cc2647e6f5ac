"""Compiled kernels: in this process, else on disk, else compiled now."""

import functools
import hashlib
import importlib.util
import logging
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import llvmlite
import numpy as np

from neurun_py.building import BUILDING, collection_paused
from neurun_py.cache import folder
from neurun_py.interrupts import imported, signals_deferred
from neurun_py.simd.block import Form, ParameterBlock
from neurun_py.simd.fingerprint import fingerprint
from neurun_py.simd.target import TARGET
from neurun_py.simd.vector import BUILTINS

logger = logging.getLogger("neurun_py.compile")

_by_form: dict[Form, bytes] = {}
_by_key: dict[str, bytes] = {}


def machine_code(forms: Sequence[Form], cores: int = 1) -> list[bytes]:
    """The code of each form, which begins with its entry. What is missing is compiled on up to `cores`."""
    with BUILDING:
        keys = {form: fingerprint(form, *_environment()) for form in dict.fromkeys(forms) if form not in _by_form}
        missing = {key: form for form, key in keys.items() if key not in _by_key and not _load(key)}
        if missing:
            _compile_all(missing, cores)
        _by_form.update((form, _by_key[key]) for form, key in keys.items())
        return [_by_form[form] for form in forms]


@functools.cache
def _environment() -> tuple[object, ...]:
    """What shapes machine code beside the kernel. The compiler's side is read as files, to spare importing it."""
    here = Path(__file__).parent
    numba = importlib.util.find_spec("numba")
    assert numba and numba.origin
    files = [
        here / "codegen.py",
        here / "numba_types.py",
        here / "jit.py",
        here / "pipeline.py",
        Path(numba.origin).parent / "_version.py",
    ]
    compiler = hashlib.sha256(b"".join(file.read_bytes() for file in files if file.exists())).hexdigest()
    return ParameterBlock, BUILTINS, fingerprint(compiler, llvmlite.__version__, sys.version_info[:2], TARGET)


def _path(key: str) -> str | None:
    top = folder.root()
    return top and os.path.join(top, f"{key}.kernel")


def _load(key: str) -> bool:
    if (path := _path(key)) and (code := folder.read(path)) is not None:
        _by_key[key] = code.tobytes()
    return key in _by_key


def _compile_all(missing: dict[str, Form], cores: int) -> None:
    with imported("neurun_py.simd.compilers").compiling_elsewhere(list(missing.values()), cores), collection_paused():
        for number, (key, form) in enumerate(missing.items(), 1):
            logger.info("compiling kernel %d of %d (%s)", number, len(missing), form.detail.__name__)
            if not _load(key):  # another process may have got there meanwhile
                with signals_deferred():
                    _compile(key, form)
    folder.trim_if_due()


def _compile(key: str, form: Form) -> None:
    from neurun_py.simd import codegen

    started = time.perf_counter()
    code = _by_key[key] = codegen.machine_code(form)
    logger.debug("%s took %.2f s", form.detail.__name__, time.perf_counter() - started)
    if path := _path(key):
        folder.write(path, np.frombuffer(code, np.uint8))
