"""The operands that an ONNX graph's names stand for."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from neurun_py.errors import printable
from neurun_py.frontends.onnx.file import FileGraph, FileNode, FileTensor
from neurun_py.frontends.onnx.tensors import BFLOAT16, NIBBLES, WIDENED, dtype_of
from neurun_py.frontends.stages import Value
from neurun_py.ir import Constant, Graph, Operand, TensorType
from neurun_py.ir.ops import InvalidOperation
from neurun_py.ir.tensor import FLOAT16, FLOAT32


class Scope(dict[str, Value]):
    """The values of a graph by name. A weight becomes an operand when it is first asked for."""

    def __init__(self, graph: Graph, body: FileGraph, parent: "Scope | None") -> None:
        super().__init__({"": None})
        self.halves = {name for name, spec in body.declared.items() if spec.dtype == FLOAT16}  # see `is_float16`
        self.bfloats: set[str] = set()  # those that are held as float32, but are bfloat16 in the file
        self.shared: dict[Hashable, Any] = {}  # what one node has derived from its inputs, and others would again
        self._graph = graph
        self._body = body
        self._tensors = body.tensors
        self._parent = parent

    def is_float16(self, name: str) -> bool:
        """Whether a tensor that is held as float32 is float16 in the file. A subgraph's own results do not tell."""
        if name in self._tensors:
            return self._tensors[name].type.dtype == FLOAT16
        return name in self.halves or (name not in self and self._parent is not None and self._parent.is_float16(name))

    def is_bfloat16(self, name: str) -> bool:
        if name in self._tensors:
            return self._tensors[name].element == BFLOAT16
        return name in self.bfloats or bool(name not in self and self._parent and self._parent.is_bfloat16(name))

    def was_4_bit(self, name: str) -> bool:
        """Whether a tensor that is held as bytes is a weight of 4-bit elements in the file."""
        if name in self._tensors:
            return self._tensors[name].element in NIBBLES
        return name not in self and self._parent is not None and self._parent.was_4_bit(name)

    def readers(self, name: str) -> list[FileNode | None]:
        """The nodes that read a tensor of this graph. None stands for whoever reads the graph's outputs."""
        return [node for node in self._body.nodes if name in node.needs] + [None] * bool(
            name and name in self._body.outputs
        )

    def __missing__(self, name: str) -> Value:
        if name in self._tensors:
            self[name] = operand_of(self._graph, self._tensors[name], name)
            return self[name]
        if self._parent is None:
            raise InvalidOperation(f'it reads "{printable(name)}", which nothing defines')
        return self._parent[name]


def operand_of(graph: Graph, tensor: FileTensor, name: str = "") -> Operand:
    if tensor.element not in WIDENED:
        dtype_of(tensor.element)
    if tensor.type.dtype != FLOAT16:
        return graph.new_operand(tensor.type, name, tensor.constant)
    wide = TensorType(tensor.type.shape, FLOAT32)
    return graph.new_operand(wide, name, Constant.derive("float32", _widen, [tensor.constant], wide.nbytes))


def _widen(array: np.ndarray) -> np.ndarray:
    return array.astype(FLOAT32)
