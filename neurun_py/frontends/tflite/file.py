"""A .tflite or .circle flatbuffer, read into plain records. Every index is checked before a record holds it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from circle_schema import circle
from flatbuffers.table import Table

from neurun_py.errors import ModelError, UnsupportedError, printable
from neurun_py.executable import limits
from neurun_py.frontends.flatbuffer import Flatbuffer
from neurun_py.frontends.tflite.schema import NEWEST_FORMAT, newest_version, unknown_field
from neurun_py.frontends.tflite.sparse import Level, Sparsity
from neurun_py.frontends.tflite.tensor import Blocks, FileTensor, type_name
from neurun_py.ir import Quantization

ABSENT = -1  # the index of an optional input that is left out
_OPERATOR_NAMES = {code: name for name, code in vars(circle.BuiltinOperator.BuiltinOperator).items() if name.isupper()}
_CHANNELS_FIRST_FIELD = 14  # the place of `data_format`, which old circle files have, in the vtable of a subgraph
_BLOCKWISE = {False: 2, True: 3}  # its number among the kinds of quantisation: in a .tflite, and in a .circle
_SPARSE_INDEX_VECTORS: dict[int, Any] = {
    1: circle.Int32Vector.Int32Vector,
    2: circle.Uint16Vector.Uint16Vector,
    3: circle.Uint8Vector.Uint8Vector,
}


@dataclass(frozen=True)
class FileOperator:
    index: int
    kind: str  # the schema's name for a builtin, or a custom operator's own
    is_custom: bool
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]  # tensors that only carry the scales of its inner steps
    options: Mapping[str, Any]  # by the field names of the schema's object API
    custom_options: bytes
    lack: str = ""  # a version or a field of it that we do not know

    @property
    def key(self) -> str:
        """Its name in the table of converters. A custom operator may bear a builtin's name and mean something else."""
        return f"custom {self.kind}" if self.is_custom else self.kind


@dataclass(frozen=True)
class Subgraph:
    tensors: tuple[FileTensor, ...]
    operators: tuple[FileOperator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    """An entry point, with its own names for a subgraph's inputs and outputs."""

    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


class File(Flatbuffer):
    def __init__(self, data: bytes, origin: str) -> None:
        super().__init__(data, origin, budget_per_byte=4)
        self._is_circle = data[4:8] == b"CIR0"
        with self.checked():
            self._root = root = circle.Model.Model.GetRootAs(data)
            self._refuse(f"version {root.Version()} of the format" if root.Version() > NEWEST_FORMAT else "")
            self._refuse(unknown_field(root))
            self._kinds = [self._kind(code) for code in self._tables(root.OperatorCodes, root.OperatorCodesLength())]
            self.subgraphs = [self._subgraph(table) for table in self._tables(root.Subgraphs, root.SubgraphsLength())]
            self.require(self.subgraphs, "it has no subgraph")
            self.signatures = {
                self.text(table.SignatureKey()): self._signature(table)
                for table in self._tables(root.SignatureDefs, root.SignatureDefsLength())
            }
            self.metadata = {
                self.text(table.Name()): self._buffer(table.Buffer())
                for table in self._tables(root.Metadata, root.MetadataLength())
            }

    @cached_property
    def tensor_names(self) -> frozenset[str]:
        return frozenset(tensor.name for subgraph in self.subgraphs for tensor in subgraph.tensors)

    def _refuse(self, feature: str) -> None:
        """For what bears on the whole file."""
        if feature:
            raise UnsupportedError(f"{self.origin}: it needs what neurun-py lacks: {feature}")

    def _tables(self, element: Callable[[int], Any], count: int) -> Iterator[Any]:
        return map(element, self.table_indices(count))

    def _array(self, vector: np.ndarray | int) -> np.ndarray:
        """The generated readers give 0 for a vector that is absent."""
        if not isinstance(vector, np.ndarray):
            return np.empty(0, np.int32)
        self.spend(vector.size)
        return vector

    def _numbers(self, vector: np.ndarray | int) -> tuple[Any, ...]:
        return tuple(self._array(vector).tolist())

    def _buffer(self, index: int) -> np.ndarray:
        """A view of a buffer's bytes. Files above 2 GB keep them behind the flatbuffer."""
        if index == 0:
            return self.view(0, 0)
        self.require(index < self._root.BuffersLength(), f"it refers to buffer {index}, which it does not have")
        table = self._root.Buffers(index)
        self._refuse(unknown_field(table))
        if isinstance(inline := table.DataAsNumpy(), np.ndarray) and inline.size:
            return inline
        return self.view(table.Offset(), table.Size()) if table.Offset() > 1 else self.view(0, 0)

    def _kind(self, table: Any) -> tuple[str, bool, str]:
        """An operator's name, whether it is custom, and what of it we do not know."""
        code, short_code = table.BuiltinCode(), table.DeprecatedBuiltinCode()
        # Old files have only the short code, where circle's own operators are negative too.
        code = (code or short_code) if self._is_circle and min(code, short_code) < 0 else max(code, short_code)
        name = _OPERATOR_NAMES.get(code) if code >= 0 or self._is_circle else None
        is_custom, version = name == "CUSTOM", table.Version()
        kind = self.text(table.CustomCode()) if is_custom else name or f"builtin {code}"
        is_newer = version > (1 if is_custom else newest_version(kind))
        return kind, is_custom, f"version {version} of {printable(kind)}" if is_newer else unknown_field(table)

    def _subgraph(self, table: Any) -> Subgraph:
        self._refuse(unknown_field(table))
        if self._is_circle and (place := table._tab.Offset(_CHANNELS_FIRST_FIELD)):
            self._refuse("the data format CHANNELS_FIRST" if self.data[table._tab.Pos + place] else "")
        count = table.OperatorsLength()
        self.require(count <= limits.NODES, f"its {count} nodes are more than the limit of {limits.NODES}")
        taken: set[str] = set()
        tensors = tuple(
            self._tensor(index, tensor, taken)
            for index, tensor in enumerate(self._tables(table.Tensors, table.TensorsLength()))
        )
        operators = tuple(
            self._operator(index, operator, len(tensors))
            for index, operator in enumerate(self._tables(table.Operators, count))
        )
        inputs = self._tensor_indices(table.InputsAsNumpy(), 0, len(tensors), "an input")
        outputs = self._tensor_indices(table.OutputsAsNumpy(), 0, len(tensors), "an output")
        return Subgraph(tensors, operators, inputs, outputs)

    def _tensor_indices(self, vector: np.ndarray | int, least: int, count: int, user: str) -> tuple[int, ...]:
        indices = self._numbers(vector)
        for index in indices:
            if not least <= index < count:
                raise ModelError(f"{self.origin}: {user} refers to tensor {index}, but there are only {count}")
        return indices

    def _tensor(self, index: int, table: Any, taken: set[str]) -> FileTensor:
        written_name = name = self.text(table.Name())
        if not name or name in taken:
            name = f"{name or 'tensor'}#{index}"
            self.require(name not in taken, f'two tensors are called "{printable(name)}"')
        taken.add(name)
        quantization, sparsity = table.Quantization(), table.Sparsity()
        feature = next(filter(None, [unknown_field(part) for part in (table, quantization, sparsity) if part]), "")
        blocks = None
        if quantization and quantization.DetailsType():
            if quantization.DetailsType() == _BLOCKWISE[self._is_circle] and (union := quantization.Details()):
                details = circle.BlockwiseQuantization.BlockwiseQuantization()
                details.Init(union.Bytes, union.Pos)
                blocks = Blocks(details.Scales(), details.ZeroPoints(), details.BlockSize())
                feature = feature or unknown_field(details)
            else:
                feature = "custom, MX or multi-axis quantisation"
        if table.CompressionType():  # the same field names an external buffer in a .tflite
            feature = "compressed weights" if self._is_circle else "weights in another file"
        return FileTensor(
            origin=self.origin,
            index=index,
            name=name,
            written_name=written_name,
            shape=self._numbers(table.ShapeAsNumpy()),
            shape_signature=self._numbers(table.ShapeSignatureAsNumpy()),
            type_name=type_name(table.Type(), self._is_circle),
            stated_quantization=self._quantization(quantization) if quantization else None,
            stored=self._buffer(table.Buffer()),
            file=self.data,
            sparsity=self._sparsity(sparsity) if sparsity else None,
            is_variable=table.IsVariable(),
            unknown_feature=feature,
            blocks=blocks,
        )

    def _quantization(self, table: Any) -> Quantization | None:
        scales = self._numbers(table.ScaleAsNumpy())
        if not scales:
            return None
        return Quantization(scales, self._numbers(table.ZeroPointAsNumpy()), table.QuantizedDimension())

    def _sparsity(self, table: Any) -> Sparsity:
        levels = tuple(
            Level(
                dense_size=None if level.Format() else level.DenseSize(),
                segments=self._sparse_indices(level.ArraySegmentsType(), level.ArraySegments()),
                indices=self._sparse_indices(level.ArrayIndicesType(), level.ArrayIndices()),
            )
            for level in self._tables(table.DimMetadata, table.DimMetadataLength())
        )
        return Sparsity(self._numbers(table.TraversalOrderAsNumpy()), self._numbers(table.BlockMapAsNumpy()), levels)

    def _sparse_indices(self, kind: int, union: Table | None) -> np.ndarray:
        if union is None or kind not in _SPARSE_INDEX_VECTORS:
            return self._array(0)
        vector = _SPARSE_INDEX_VECTORS[kind]()
        vector.Init(union.Bytes, union.Pos)
        return self._array(vector.ValuesAsNumpy())

    def _operator(self, index: int, table: Any, tensor_count: int) -> FileOperator:
        code = table.OpcodeIndex()
        self.require(
            code < len(self._kinds), f"node {index} has the operator code {code}, which the file does not list"
        )
        if table.BuiltinOptions2Type():
            options_type, union = table.BuiltinOptions2Type(), table.BuiltinOptions2()
            record = circle.BuiltinOptions2.BuiltinOptions2Creator(options_type, union)
        else:
            options_type, union = table.BuiltinOptionsType(), table.BuiltinOptions()
            record = circle.BuiltinOptions.BuiltinOptionsCreator(options_type, union)
        fields = vars(record) if record else {}
        self.spend(sum(len(value) for value in fields.values() if isinstance(value, bytes)))
        kind, is_custom, lack = self._kinds[code]
        if record:
            name = type(record).__name__.removesuffix("T")
            lack = lack or unknown_field(union, getattr(getattr(circle, name), name))
        elif options_type and union:
            lack = lack or f"options of the unknown type {options_type}"
        custom_options = table.CustomOptionsAsNumpy()
        if table.LargeCustomOptionsOffset() > 1:
            custom_options = self.view(table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize())
        return FileOperator(
            index=index,
            kind=kind,
            is_custom=is_custom,
            inputs=self._tensor_indices(table.InputsAsNumpy(), ABSENT, tensor_count, f"node {index}"),
            outputs=self._tensor_indices(table.OutputsAsNumpy(), 0, tensor_count, f"node {index}"),
            intermediates=self._tensor_indices(table.IntermediatesAsNumpy(), 0, tensor_count, f"node {index}"),
            options={
                key: self._numbers(value) if isinstance(value, np.ndarray) else value
                for key, value in fields.items()
                if value is not None
            },
            custom_options=self._array(custom_options).tobytes(),
            lack=lack or unknown_field(table),
        )

    def _signature(self, table: Any) -> Signature:
        subgraph = table.SubgraphIndex()
        self.require(subgraph < len(self.subgraphs), f"a signature refers to subgraph {subgraph}, which is missing")
        inputs, outputs = (
            {self.text(entry.Name()): entry.TensorIndex() for entry in self._tables(element, count)}
            for element, count in ((table.Inputs, table.InputsLength()), (table.Outputs, table.OutputsLength()))
        )
        highest = max([*inputs.values(), *outputs.values()], default=-1)
        self.require(
            highest < len(self.subgraphs[subgraph].tensors), f"a signature refers to a missing tensor {highest}"
        )
        return Signature(subgraph, inputs, outputs)
