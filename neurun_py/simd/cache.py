"""Compiled kernels: in this process, else on disk, else compiled now."""

import contextlib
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

from neurun_py.interrupts import imported, signals_deferred
from neurun_py.simd import jit
from neurun_py.simd.block import Form, ParameterBlock
from neurun_py.simd.building import BUILDING, collection_paused
from neurun_py.simd.fingerprint import fingerprint
from neurun_py.simd.target import TARGET
from neurun_py.simd.vector import BUILTINS

logger = logging.getLogger("neurun_py.compile")

_by_form: dict[Form, int] = {}
_by_key: dict[str, int] = {}


def cache_folder() -> Path:
    if folder := os.environ.get("NEURUN_CACHE_DIR"):
        return Path(folder)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(base, "neurun-py")


def addresses(forms: Sequence[Form], cores: int = 1) -> list[int]:
    """The machine code for each form. What is missing is compiled on up to `cores`."""
    with contextlib.suppress(KeyError):
        return [_by_form[form] for form in forms]
    with BUILDING:
        keys = {form: fingerprint(form, *_environment()) for form in dict.fromkeys(forms) if form not in _by_form}
        missing = {key: form for form, key in keys.items() if key not in _by_key and not _load(key)}
        if missing:
            _compile_all(missing, cores)
        jit.release_pages()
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


def _load(key: str) -> bool:
    try:
        entry = (cache_folder() / f"{key}.kernel").read_bytes()
    except OSError:
        return False
    checksum, code = entry[:32], entry[32:]
    if checksum != _checksum(key, code):
        return False
    _by_key[key] = jit.link(code, f"kernel_{key}")
    return True


def _compile_all(missing: dict[str, Form], cores: int) -> None:
    with imported("neurun_py.simd.compilers").compiling_elsewhere(list(missing.values()), cores), collection_paused():
        for number, (key, form) in enumerate(missing.items(), 1):
            logger.info("compiling kernel %d of %d (%s)", number, len(missing), form.detail.__name__)
            if not _load(key):  # another process may have got there meanwhile
                with signals_deferred():
                    _compile(key, form)


def _compile(key: str, form: Form) -> None:
    from neurun_py.simd.codegen import object_code

    started = time.perf_counter()
    code = object_code(form, f"kernel_{key}")
    logger.debug("%s took %.2f s", form.detail.__name__, time.perf_counter() - started)
    _by_key[key] = jit.link(code, f"kernel_{key}")
    folder = cache_folder()
    draft = folder / f"{key}.{os.urandom(8).hex()}.draft"
    try:
        folder.mkdir(mode=0o700 if "NEURUN_CACHE_DIR" not in os.environ else 0o755, parents=True, exist_ok=True)
        draft.write_bytes(_checksum(key, code) + code)
        draft.replace(folder / f"{key}.kernel")
    except OSError as error:
        _warn_unwritable(folder, error.strerror)
        with contextlib.suppress(OSError):
            draft.unlink()


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


@functools.cache
def _warn_unwritable(folder: Path, cause: str) -> None:
    logger.warning("%s: kernels cannot be cached here (%s); set NEURUN_CACHE_DIR to a writable folder", folder, cause)
