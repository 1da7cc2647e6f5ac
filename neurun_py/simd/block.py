"""A parameter block: its form, which a kernel is compiled for, and its words, which the kernel reads at run time."""

import dataclasses
import functools
import operator
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from neurun_py.executable.formulas import float32_word
from neurun_py.ir.symbolic import Dim, OpenTable, Real, substituted
from neurun_py.simd.kernel import Buffer, Capacity, Fixed, Subkernel, Words
from neurun_py.simd.values import FLOAT, INDEX, RAW_POINTER, WORD, Address, Traced, builder, llvm_type


class Form(NamedTuple):
    kind: str  # int, float, buffer, array, subkernel, static, tuple or block
    detail: Any = None  # a pointer's dtype, a static's (type, value), or a block's class
    children: tuple["Form", ...] = ()

    @property
    def words(self) -> int:
        return sum(child.words for child in self.children) + (self.kind not in ("static", "tuple", "block"))


class Nested(NamedTuple):
    """A subkernel among a block's words. It stands for the address of its function's address, then its own words."""

    form: Form
    words: list[Any]


_INT, _FLOAT, _SUBKERNEL = Form("int"), Form("float"), Form("subkernel")


@functools.cache
def _fields(cls: Any) -> tuple[tuple[str, bool], ...]:
    return tuple((field.name, "static" in field.metadata) for field in dataclasses.fields(cls))


@functools.lru_cache(maxsize=4096, typed=True)
def _static(value: Any) -> Form:
    return Form("static", (type(value), value))


@functools.cache
def _pointer(kind: str, dtype: Any) -> Form:
    return Form(kind, np.dtype(dtype))


def flatten(value: Any, words: list[Any]) -> Form:
    """Append a value's words: numbers, and the buffers and arrays whose addresses belong there."""
    if type(value) is Fixed:
        return _static(int(value))
    if isinstance(value, Dim | Real):
        words.append(value)
        return _INT if isinstance(value, Dim) else _FLOAT
    if isinstance(value, (int, np.integer, np.bool_)):
        words.append(int(value))
        return _INT
    if isinstance(value, Capacity):
        words.append(value)
        return _INT
    if isinstance(value, Buffer):
        words.append(value)
        return _pointer("buffer", value.dtype)
    if isinstance(value, np.ndarray | OpenTable | Words):
        words.append(value)
        return _pointer("array", getattr(value, "dtype", INDEX))
    if isinstance(value, (float, np.floating)):
        words.append(float_word(value))
        return _FLOAT
    if value is None:
        return _static(None)
    if isinstance(value, (tuple, list)):
        return Form("tuple", None, tuple([flatten(item, words) for item in value]))
    if isinstance(value, Subkernel):
        own: list[Any] = []
        words.append(Nested(_flatten_fields(value, own), own))
        return _SUBKERNEL
    return _flatten_fields(value, words)


def float_word(value: Any) -> int:
    return float32_word(float(value))


def walk(words: list[Any]) -> Iterator[Any]:
    """The words of a block and of its subkernels."""
    for word in words:
        yield word
        if type(word) is Nested:
            yield from walk(word.words)


def _flatten_fields(value: Any, words: list[Any]) -> Form:
    children = []
    for name, static in _fields(value.__class__):
        member = getattr(value, name)
        if static:
            children.append(_static(substituted(member, operator.index)))
        elif type(member) is int:  # most fields, spared a call
            words.append(member)
            children.append(_INT)
        else:
            children.append(flatten(member, words))
    return Form("block", type(value), tuple(children))


class ParameterBlock:
    """A block as an unrolled function sees it: fields are loads, and methods are traced."""

    def __init__(self, form: Form, words: Any, arena: Any) -> None:
        self._form, self._words, self._arena = form, words, arena

    def __getattr__(self, name: str) -> Any:
        cls = self._form.detail
        names = [field for field, _ in _fields(cls)]
        if name in names:
            index = names.index(name)
            offset = sum(child.words for child in self._form.children[:index])
            return self._read(self._form.children[index], offset)
        member = getattr(cls, name)
        if isinstance(member, property):
            return member.__get__(self)
        return types.MethodType(member, self) if isinstance(member, types.FunctionType) else member

    def _read(self, form: Form, offset: int) -> Any:
        if form.kind == "static":
            return form.detail[1]
        if form.kind == "tuple":
            starts = np.cumsum([offset, *[child.words for child in form.children]])
            return tuple(self._read(child, int(start)) for child, start in zip(form.children, starts, strict=False))
        place = builder().gep(self._words, [WORD(8 * offset)], inbounds=True)
        if form.kind == "block":
            return ParameterBlock(form, place, self._arena)
        stored = {"float": llvm_type(FLOAT), "array": RAW_POINTER, "subkernel": RAW_POINTER}.get(form.kind, WORD)
        word = builder().load(builder().bitcast(place, stored.as_pointer()), align=8)
        # Parameters never change, so the load may leave every loop.
        word.set_metadata("invariant.load", builder().module.add_metadata([]))
        if form.kind == "subkernel":
            return Address(word, INDEX), Address(self._arena, INDEX)
        if form.kind == "buffer":
            return Address(builder().gep(self._arena, [word]), form.detail)
        return Address(word, form.detail) if form.kind == "array" else Traced(word, FLOAT if form is _FLOAT else INDEX)
