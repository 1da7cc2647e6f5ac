"""A TosaGraph becomes a flatbuffer, by way of Arm's serializer."""

import importlib
import itertools
from types import ModuleType
from typing import Any

import numpy as np

from neurun_py.errors import BackendError, UnsupportedError, printable
from neurun_py.tosa import schema
from neurun_py.tosa.graph import Tensor, TosaGraph, upstream

MAX_FILE_BYTES = (1 << 31) - (1 << 24)  # a flatbuffer's offsets, less room for the operators
_SHARED_BYTES = 256  # equal constants up to this size are written once


def require_tools() -> ModuleType:
    """Arm's serializer, or an error that says what to install."""
    try:
        return importlib.import_module("tosa_tools.tosa_serializer")
    except ImportError as error:
        raise BackendError(
            f"TOSA needs Arm's tosa-tools, which the extra neurun-py[tosa] installs: pip install tosa-tools ({error})"
        ) from None


def serialize(graph: TosaGraph) -> bytes:
    tensors = upstream([*graph.inputs.values(), *graph.outputs.values()])
    if sum(tensor.data.nbytes for tensor in tensors if tensor.data is not None) > MAX_FILE_BYTES:
        raise UnsupportedError("a TOSA graph holds at most 2 GiB of weights")
    writer = _Writer(graph)
    for tensor in tensors:
        writer.write(tensor)
    return writer.finish()


class _Writer:
    def __init__(self, graph: TosaGraph) -> None:
        self._graph = graph
        self._tools = require_tools()
        self._file = self._tools.TosaSerializer("", targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)
        self._block = self._file.currRegion.currBasicBlock
        self._names = {tensor: name for name, tensor in (*graph.inputs.items(), *graph.outputs.items())}
        assert len(self._names) == len(graph.inputs) + len(graph.outputs), "a tensor has one name"
        self._taken = set(self._names.values())
        self._serials = itertools.count()
        self._constants: dict[tuple[object, ...], str] = {}

    def write(self, tensor: Tensor) -> None:
        if tensor.data is not None:
            self._write_constant(tensor, tensor.data)
            return
        name = self._name(tensor)
        self._block.addTensor(name, tensor.shape, self._dtype(tensor))
        if tensor.operator:
            fields = schema.SIGNATURES[tensor.operator].fields
            values = [self._attribute(kind, tensor.attributes[field]) for field, kind in fields]
            self._add_operator(tensor.operator, [self._names[source] for source in tensor.inputs], name, values)

    def finish(self) -> bytes:
        for name in self._graph.inputs:
            self._block.addInput(name)
        for name in self._graph.outputs:
            self._block.addOutput(name)
        return bytes(self._file.serialize())

    def _write_constant(self, tensor: Tensor, data: np.ndarray) -> None:
        if data.nbytes <= _SHARED_BYTES:
            key = (data.dtype, data.shape, data.tobytes())
            if key in self._constants:
                self._names[tensor] = self._constants[key]
                return
            self._constants[key] = self._name(tensor)
        name = self._name(tensor)
        if tensor.dtype == schema.SHAPE:
            self._block.addShape(name, data.size, data)
            self._add_operator("CONST_SHAPE", [], name, [])
        else:
            self._block.addTensor(name, tensor.shape, self._dtype(tensor), np.ascontiguousarray(data))
            self._add_operator("CONST", [], name, [])

    def _add_operator(self, operator: str, inputs: list[str], output: str, values: list[Any]) -> None:
        code, attributes = getattr(self._tools.Op, operator), self._tools.TosaSerializerAttribute()
        attributes.setAttribute(code, *values)
        self._block.addOperator(code, inputs, [output], attributes)

    def _name(self, tensor: Tensor) -> str:
        if tensor not in self._names:
            name = stem = printable(tensor.name) or tensor.operator.lower() or "const"
            while name in self._taken:
                name = f"{stem}_{next(self._serials)}"
            self._taken.add(name)
            self._names[tensor] = name
        return self._names[tensor]

    def _dtype(self, tensor: Tensor) -> Any:
        return getattr(self._tools.DType, schema.DTYPE_NAMES[tensor.dtype])

    def _attribute(self, kind: schema.FieldType, value: Any) -> Any:
        if kind in schema.ENUMERATIONS:
            return getattr(getattr(self._tools, kind), value)
        return list(value.tobytes()) if kind == "element" else value
