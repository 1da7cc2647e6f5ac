"""The main block of a .tosa file, as a graph of tensors whose names, data and attributes have been checked."""

import graphlib
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from neurun_py.errors import ModelError, UnsupportedError, printable
from neurun_py.executable import limits
from neurun_py.frontends.flatbuffer import Flatbuffer, Table
from neurun_py.ir import Constant, Source, TensorType
from neurun_py.ir.graph import describe_node
from neurun_py.ir.tensor import BOOL, INT8
from neurun_py.ir.verifier import type_problem
from neurun_py.tosa import schema
from neurun_py.tosa.graph import Tensor

OPEN = -1  # a dimension that the inputs decide
_CONSTANTS = ("CONST", "CONST_SHAPE")

# The fields of the schema's tables, in order.
_Root = IntEnum("_Root", "version regions", start=0)
_Region = IntEnum("_Region", "label blocks", start=0)
_Block = IntEnum("_Block", "label operators tensors inputs outputs shapes", start=0)
_Tensor = IntEnum("_Tensor", "label shape type data variable unranked variable_name offset size scale_type", start=0)
_Shape = IntEnum("_Shape", "label rank data", start=0)
_Operator = IntEnum("_Operator", "code attribute_type attribute inputs outputs", start=0)


@dataclass
class File:
    origin: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    sources: dict[Tensor, Source] = field(default_factory=dict)  # the operator that makes each tensor
    constants: dict[Tensor, Constant] = field(default_factory=dict)
    lacking: dict[Tensor, str] = field(default_factory=dict)  # what a tensor needs that we do not have

    def describe(self, tensor: Tensor) -> str:
        if tensor.operator:
            return describe_node(tensor.operator, [self.sources[tensor]])
        return f'tensor "{printable(tensor.name)}"'


def read_file(data: bytes, origin: str) -> File:
    buffer = Flatbuffer(data, origin, budget_per_byte=16)
    with buffer.checked():
        return _Reader(buffer).read()


def _named(names: tuple[str, ...], code: int) -> str:
    return names[code] if code < len(names) else f"number {code}"


class _Reader:
    def __init__(self, buffer: Flatbuffer) -> None:
        self._buffer = buffer
        self._file = File(buffer.origin)
        self._stored: dict[Tensor, np.ndarray] = {}

    def _check(self, condition: object, problem: str, tensor: Tensor | None = None) -> None:
        if not condition:
            where = f"{self._file.describe(tensor)}: " if tensor else ""
            raise ModelError(f"{self._file.origin}: {where}{problem}")

    def read(self) -> File:
        file, block = self._file, self._main_block()
        for table in block.tables(_Block.tensors):
            self._read_tensor(table)
        for table in block.tables(_Block.shapes):
            shape = (table.number(_Shape.rank, "<I"),)
            self._declare(Tensor(shape, schema.SHAPE, name=table.text(_Shape.label)), table.bytes(_Shape.data))
        operators = block.tables(_Block.operators)
        self._check(len(operators) <= limits.NODES, f"it has more nodes than the limit of {limits.NODES}")
        for index, table in enumerate(operators):
            self._read_operator(index, table)
        file.inputs = {name: self._tensor(name, "an input") for name in block.texts(_Block.inputs)}
        file.outputs = {name: self._tensor(name, "an output") for name in block.texts(_Block.outputs)}
        self._check(file.outputs, "it has no outputs")
        for tensor in file.inputs.values():
            self._check(tensor not in file.sources, "it is both an input and the result of an operator", tensor)
        try:
            graphlib.TopologicalSorter({tensor: tensor.inputs for tensor in file.sources}).prepare()
        except graphlib.CycleError as cycle:
            self._check(False, "it depends on a cycle", cycle.args[1][0])
        return file

    def _main_block(self) -> Table:
        root = self._buffer.root()
        version = root.table(_Root.version)
        major, minor = (version.number(part, "<i", -1) if version else -1 for part in (0, 1))
        self._check(major >= 0, "it states no TOSA version")
        if major != 1:
            raise UnsupportedError(f"{self._file.origin}: it is TOSA {major}.{minor}, but only 1.x can be read")
        tables = [root]
        for children, kind in ((_Root.regions, "region"), (_Region.blocks, "block")):
            tables = tables[0].tables(children)
            self._check(tables, f"it has no {kind}")
            tables = [table for table in tables if table.text(0) == "main"] or tables
        return tables[0]

    def _declare(self, tensor: Tensor, stored: np.ndarray) -> None:
        self._check(self._file.tensors.setdefault(tensor.name, tensor) is tensor, "it is declared twice", tensor)
        self._check(tensor.rank <= limits.RANK, f"its rank is above the limit of {limits.RANK}", tensor)
        self._check(min(tensor.shape, default=0) >= OPEN, "it has a negative dimension", tensor)
        self._stored[tensor] = stored

    def _read_tensor(self, table: Table) -> None:
        type_name = _named(schema.ENUMERATIONS["DType"], table.number(_Tensor.type, "<I"))
        dtype = schema.DTYPES.get(type_name, INT8)
        tensor = Tensor(table.integers(_Tensor.shape), dtype, name=table.text(_Tensor.label))
        # Files above 2 GB keep their data behind the flatbuffer.
        offset, size = table.number(_Tensor.offset, "<Q"), table.number(_Tensor.size, "<Q")
        self._declare(tensor, self._buffer.view(offset, size) if offset > 1 else table.bytes(_Tensor.data))
        features = {
            f"tensors of type {type_name}": type_name not in schema.DTYPES,
            "variables": table.number(_Tensor.variable, "<B"),
            "tensors of unknown rank": table.number(_Tensor.unranked, "<B"),
            "block-scaled tensors": table.number(_Tensor.scale_type, "<I"),
        }
        if lacking := [feature for feature, present in features.items() if present]:
            self._file.lacking[tensor] = lacking[0]

    def _tensor(self, name: str, user: str) -> Tensor:
        self._check(name in self._file.tensors, f'{user} refers to "{printable(name)}", which is not declared')
        return self._file.tensors[name]

    def _read_operator(self, index: int, table: Table) -> None:
        file, code = self._file, table.number(_Operator.code, "<I")
        kind, user = _named(schema.OPERATORS, code), f"node {index}"
        inputs = tuple(self._tensor(name, user) for name in table.texts(_Operator.inputs))
        outputs = [self._tensor(name, user) for name in table.texts(_Operator.outputs)]
        for tensor in outputs:
            self._check(tensor not in file.sources, f"{user} defines it a second time", tensor)
            file.sources[tensor] = Source(index, tensor.name)
            if kind in _CONSTANTS:
                self._read_constant(tensor)
                continue
            tensor.operator, tensor.inputs = kind, inputs
            self._buffer.spend(len(inputs))
            if kind not in schema.SIGNATURES:
                file.lacking[tensor] = f"the operator {kind}"
                continue
            count, _, fields = schema.SIGNATURES[kind]
            self._check(len(outputs) == 1, f"it has {len(outputs)} outputs, but needs 1", tensor)
            self._check(len(inputs) == (count or len(inputs) or 1), f"it cannot have {len(inputs)} inputs", tensor)
            attributes = (
                table.table(_Operator.attribute) if table.number(_Operator.attribute_type, "<B") == code else None
            )
            self._check(attributes or not fields, "it lacks its attributes", tensor)
            if attributes:
                tensor.attributes = {
                    name: self._attribute(tensor, attributes, number, type)
                    for number, (name, type) in enumerate(fields)
                }

    def _elements(self, tensor: Tensor, stored: np.ndarray, count: int) -> np.ndarray:
        """The serializer pads data to a multiple of 8 bytes."""
        needed = count * tensor.dtype.itemsize
        self._check(needed <= stored.size < needed + 8, f"it holds {stored.size} bytes, but needs {needed}", tensor)
        return stored[:needed] != 0 if tensor.dtype == BOOL else stored[:needed].view(tensor.dtype)

    def _read_constant(self, tensor: Tensor) -> None:
        if tensor not in self._file.lacking:
            problem = type_problem(TensorType(tensor.shape, tensor.dtype))
            self._check(not problem, problem or "", tensor)
            self._buffer.spend(tensor.size if tensor.dtype == BOOL else 0)
            tensor.data = self._elements(tensor, self._stored[tensor], tensor.size).reshape(tensor.shape)
            self._file.constants[tensor] = Constant.of(tensor.data)

    def _attribute(self, tensor: Tensor, table: Table, number: int, type: schema.FieldType) -> Any:
        match type:
            case "bool":
                return bool(table.number(number, "<B"))
            case "int":
                return table.number(number, "<i")
            case "ints":
                return table.integers(number)
            case "element":
                known = tensor not in self._file.lacking
                return self._elements(tensor, table.bytes(number), 1).reshape(()) if known else None
        return _named(schema.ENUMERATIONS[type], table.number(number, "<I"))
