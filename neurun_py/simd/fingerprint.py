"""A digest of everything that a kernel's machine code depends on.

It is taken from the loaded bytecode and all that this refers to, not from files. So an edit to a helper in another
module changes it, and an upgrade under a running process cannot file old code under a new key.
"""

import dataclasses
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

# Known by name alone: their versions are part of the cache's key, or they put nothing into a kernel.
_OUTSIDE = ("numpy.", "llvmlite.", "numba.", "neurun_py.ir.", "neurun_py.executable.", "neurun_py.errors.")
_PLAIN = (int, float, str, bytes, type(None), np.generic, np.dtype, enum.Enum, range, slice, type(Ellipsis))


def fingerprint(*roots: Any) -> str:
    pending: list[Any] = []
    parts = [_spell(roots, pending)]
    digests: dict[Any, str] = {}
    while pending:
        definition = pending.pop()
        if definition not in digests:
            digests[definition], references = _definition(definition)
            pending += references
        # At every mention, since two functions may share a name.
        parts.append(digests[definition])
    return _digest("".join(parts).encode())


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def _is_outside(module: str) -> bool:
    if module == "neurun_py.ir.arithmetic":  # the one part of `ir` that kernels call
        return False
    return module.partition(".")[0] in sys.stdlib_module_names or f"{module}.".startswith(_OUTSIDE)


def _spell(value: Any, references: list[Any]) -> str:
    """Text that stands for a value. The functions and classes that it mentions are added to `references`."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"({','.join([_spell(item, references) for item in value])})"
    if isinstance(value, dict):
        return _spell(list(value.items()), references)
    if isinstance(value, set | frozenset):
        return _spell(sorted(value, key=repr), references)
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}{_digest(value.tobytes())}"
    if isinstance(value, types.CodeType):
        return value.co_code.hex() + _spell((value.co_consts, value.co_names), references)
    if isinstance(value, functools.partial):
        return _spell((value.func, value.args, value.keywords), references)
    if isinstance(value, types.MethodType):
        return _spell((value.__func__, value.__self__), references)
    if isinstance(value, property):
        return _spell(value.fget, references)
    if isinstance(value, types.FunctionType | type):
        if not _is_outside(value.__module__ or "builtins"):
            references.append(value)
        return f"{value.__module__}.{value.__qualname__}"
    if hasattr(value, "__wrapped__"):
        return _spell(value.__wrapped__, references)
    if dataclasses.is_dataclass(value):
        return _spell([type(value), *[getattr(value, field.name) for field in dataclasses.fields(value)]], references)
    return str(getattr(value, "__name__", type(value).__name__))


@functools.cache
def _definition(definition: Any) -> tuple[str, list[Any]]:
    content: list[Any]
    if isinstance(definition, type):
        fields = (
            [field.name for field in dataclasses.fields(definition)] if dataclasses.is_dataclass(definition) else []
        )
        members = [item for item in vars(definition).items() if callable(item[1]) or not item[0].startswith("_")]
        content = [definition.__bases__, fields, [item for item in members if item[0] != "__annotate_func__"]]
    else:
        cells = [cell.cell_contents for cell in definition.__closure__ or ()]
        wrapped = getattr(definition, "__wrapped__", None), getattr(definition, "compiled_as", None)
        content = [definition.__code__, definition.__defaults__, definition.__kwdefaults__, cells, wrapped]
        content += _globals_used(definition.__code__, definition.__globals__)
    references: list[Any] = []
    return _digest(_spell(content, references).encode()), references


def _globals_used(code: types.CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    for name in code.co_names:
        value = scope.get(name)
        if isinstance(value, types.ModuleType) and not _is_outside(value.__name__):
            yield [getattr(value, attribute, None) for attribute in code.co_names]
        elif name in scope and not name.startswith("__"):
            yield value
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_used(constant, scope)
