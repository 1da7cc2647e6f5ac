"""A graph of Dynamo's, taken apart: what its inputs and outputs are, and the computation that can be exported."""

import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import is_constant_source
from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from neurun_py.errors import UnsupportedError, printable
from neurun_py.files.exported import check_devices
from neurun_py.pytorch.fast_paths import STAND_INS

EXAMPLE = "example_value"
# A float that is an operand of these may stay a tensor, so a new value needs no new export.
_ARITHMETIC = {operator.add, operator.sub, operator.mul, operator.truediv}
_STRIDED = {"as_strided", torch.as_strided, torch.ops.aten.as_strided, torch.ops.aten.as_strided.default}


class View(NamedTuple):
    """An output that shares memory. Its sizes, strides and offset may be formulas in the open sizes."""

    of_input: int | None  # or else it shares with the other outputs of its storage
    storage: int
    example: Tensor
    offset: Any


class Traced:
    def __init__(self, traced: GraphModule, origin: str) -> None:
        self.origin = origin
        graph = Graph()
        copies: dict[Node, Node] = {}
        outputs: Any = graph.graph_copy(traced.graph, copies)
        self._outputs: list[Node] = list(outputs)
        self.inputs = list(graph.find_nodes(op="placeholder"))
        self.held = self._lift_attributes(traced, graph)  # the last of the inputs
        self.examples = [node.meta[EXAMPLE] for node in self.inputs]
        for node in graph.nodes:
            node.target = STAND_INS.get(node.target, node.target)
            stack = node.meta.get("nn_module_stack", {}).items()
            node.meta["nn_module_stack"] = {key: (_module_path(path), kind) for key, (path, kind) in stack}
        self._read_sizes_from_tensors(graph)
        self.floats = [place for place, node in enumerate(self.inputs) if _fixed_as_float(node)]
        self.weights = [place for place, node in enumerate(self.inputs) if _is_weight(node)]
        # An input's place with an axis, or with None for an integer that the graph reads.
        self.open: list[tuple[int, int | None]] = [
            (place, axis)
            for place, x in enumerate(self.examples)
            if isinstance(x, Tensor)
            for axis, extent in enumerate(x.shape)
            if isinstance(extent, SymInt)
        ]
        self.open += [(place, None) for place, x in enumerate(self.inputs) if _is_integer(x) and x.users]
        self.results = [node.meta.get(EXAMPLE) for node in self._outputs]
        self.views = self._views()
        # The outputs that the session gives. A view of an input needs no work.
        self.computed = [n for n in range(len(outputs)) if n not in self.views or self.views[n].of_input is None]
        graph.output(tuple(_as_tensor(graph, self._outputs[n]) for n in self.computed))
        self.module = GraphModule(traced, graph)

    def check(self, arguments: Sequence[Any]) -> None:
        check_devices(self.module, EXAMPLE, self.origin)
        if any(isinstance(y, Tensor) and y.requires_grad for y in (self.results[n] for n in self.computed)):
            raise UnsupportedError(
                f"{self.origin}: its result needs gradients, but neurun-py only runs inference; call .eval() on the "
                "module, and run it under torch.no_grad() or torch.inference_mode()"
            )
        for node, x in zip(self.inputs, arguments, strict=True):
            is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_quantized
            if not (is_plain or isinstance(x, int)):
                kind = f"{type(x).__name__} of {x.layout}, {x.dtype}" if isinstance(x, Tensor) else type(x).__name__
                raise UnsupportedError(f'{self.origin}: "{printable(node.name)}" is a {kind}, not a plain tensor')
        passed = [node for place, node in enumerate(self.inputs) if place not in self.weights]
        for node in (*passed, *self._outputs):
            if isinstance(x := node.meta.get(EXAMPLE), Tensor) and (x.dtype.is_complex or not _has_numpy_type(x)):
                raise UnsupportedError(
                    f'{self.origin}: "{printable(node.name)}" is {x.dtype}, which is not supported; use float32 '
                    "without autocast (the config's `precision: bf16` gives products in bfloat16)"
                )
        for node in self.module.graph.nodes:
            # The exporter takes the strides to count in the order of the elements, and not in that of the memory.
            if node.target in _STRIDED and not _is_in_order(node.all_input_nodes[0].meta[EXAMPLE]):
                name = printable(node.name)
                raise UnsupportedError(f'{self.origin}: "{name}" is as_strided of a view; make its input contiguous')
        for n, view in self.views.items():
            others = [x.example for x in self.views.values() if x.storage == view.storage]
            if view.example.dtype != (others[0] if view.of_input is None else self.examples[view.of_input]).dtype:
                name = printable(self._outputs[n].name)
                raise UnsupportedError(f'{self.origin}: "{name}" is a view of a tensor of another type; clone it')

    def symbols(self, arguments: Sequence[Any]) -> dict[Any, int]:
        """The value of each open size."""
        pairs = []
        for example, x in zip(self.examples, arguments, strict=True):
            if isinstance(example, SymInt):
                pairs.append((example, x))
            elif isinstance(example, Tensor):
                pairs += zip((*example.shape, *example.stride()), (*x.shape, *x.stride()), strict=True)
                pairs.append((example.storage_offset(), x.storage_offset()))
        return {size.node.expr: value for size, value in pairs if isinstance(size, SymInt)}

    def _lift_attributes(self, traced: GraphModule, graph: Graph) -> list[Tensor]:
        """Under Inductor's `freezing`, Dynamo leaves the weights in the graph, and would miss their replacement."""
        held = []
        for node in graph.find_nodes(op="get_attr"):
            if isinstance(tensor := operator.attrgetter(str(node.target))(traced), Tensor):
                if (source := traced._param_name_to_source.get(node.target)) and not is_constant_source(source):
                    install_guard(*map(source.make_guard, (GuardBuilder.ID_MATCH, GuardBuilder.TENSOR_MATCH)))
                with graph.inserting_after(self.inputs[-1]) if self.inputs else graph.inserting_before():
                    lifted = graph.placeholder(f"held_{node.name}")
                example = node.meta.get(EXAMPLE, tensor)
                lifted.meta = {EXAMPLE: example, "tensor_dict": {"_dynamo_static_input_type": "held"}}
                node.replace_all_uses_with(lifted)
                graph.erase_node(node)
                self._outputs = [lifted if y is node else y for y in self._outputs]
                self.inputs.append(lifted)
                held.append(tensor)
        return held

    def _read_sizes_from_tensors(self, graph: Graph) -> None:
        """Dynamo passes each open size as an integer too. A plan would have to depend on that integer's value."""
        pairs = [(node, x) for node, x in zip(self.inputs, self.examples, strict=True) if isinstance(x, Tensor)]
        axes = {
            n.node.expr: (node, axis) for node, x in pairs for axis, n in enumerate(x.shape) if isinstance(n, SymInt)
        }
        for node in filter(_is_integer, self.inputs):
            if found := axes.get(node.meta[EXAMPLE].node.expr):
                with graph.inserting_after(self.inputs[-1]):
                    size = graph.call_method("size", found)
                size.meta[EXAMPLE] = node.meta[EXAMPLE]
                node.replace_all_uses_with(size)
                self._outputs = [size if y is node else y for y in self._outputs]

    def _views(self) -> dict[int, View]:
        """After a graph break, the program may write to an output, and expect to see that in the other tensors."""
        inputs = {_storage(x): place for place, x in enumerate(self.examples) if isinstance(x, Tensor)}
        tensors = {n: y for n, y in enumerate(self.results) if isinstance(y, Tensor)}
        uses = Counter(map(_storage, tensors.values()))
        views = {}
        for n, y in tensors.items():
            if (place := inputs.get(_storage(y))) is not None:
                views[n] = View(place, _storage(y), y, y.storage_offset() - self.examples[place].storage_offset())
            elif uses[_storage(y)] > 1:
                views[n] = View(None, _storage(y), y, y.storage_offset())
        return views


def evaluated(size: Any, symbols: Mapping[Any, int]) -> int:
    return int(size.node.expr.xreplace(symbols)) if isinstance(size, SymInt) else size


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _is_in_order(tensor: Tensor) -> bool:
    return is_contiguous_or_false(tensor) and statically_known_true(tensor.storage_offset() == 0)


def _has_numpy_type(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.dtype in (torch.float16, torch.float32, torch.float64)


def _module_path(path: str) -> str:
    """From Dynamo's `L['self'].layer[slice(None, 12, None)].3`, the `layer.3` that `named_modules` gives."""
    path = re.sub(r"\[slice\(None, \w+, None\)\]|^[LG]\['\w*'\](\[\d+\])?", "", path)
    return path.removeprefix(".")


def _is_integer(node: Node) -> bool:
    return isinstance(node.meta[EXAMPLE], SymInt)


def _is_weight(node: Node) -> bool:
    """A parameter, a buffer, or any other tensor that a module holds."""
    x = node.meta[EXAMPLE]
    is_held = isinstance(x, torch.nn.Parameter) or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return (
        bool(is_held) and all(isinstance(n, int) for n in (*x.shape, *x.stride())) and not (x.is_conj() or x.is_neg())
    )


def _fixed_as_float(node: Node) -> bool:
    """Dynamo passes a float that may vary as a tensor, and reads its `item`. Returns whether it is a float again."""
    is_float = (
        getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False) and node.meta[EXAMPLE].dtype.is_floating_point
    )
    reads = list(node.users)
    if not (is_float and reads and all(read.target == "item" for read in reads)):
        return False
    stays_tensor = all(_is_arithmetic(use) for read in reads for use in read.users) and all(x.users for x in reads)
    for read in reads:
        read.replace_all_uses_with(node)
        node.graph.erase_node(read)
    return not stays_tensor


def _is_arithmetic(node: Node) -> bool:
    """On a tensor whose type a scalar tensor does not change."""
    operands = (x.meta.get(EXAMPLE) for x in node.all_input_nodes)
    return node.target in _ARITHMETIC and any(
        isinstance(x, Tensor) and x.ndim and x.is_floating_point() for x in operands
    )


def _as_tensor(graph: Graph, output: Node) -> Node:
    value = output.meta.get(EXAMPLE)
    if isinstance(value, Tensor):
        return output
    kinds = {torch.bool: (bool, torch.SymBool), torch.int64: (int, SymInt)}
    dtype = next((dtype for dtype, types in kinds.items() if isinstance(value, types)), torch.float64)
    return graph.call_function(torch.scalar_tensor, (output,), {"dtype": dtype})
