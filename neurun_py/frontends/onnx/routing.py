"""Finds the mixtures of experts that PyTorch's exporter writes out, one expert after another.

    mask = one_hot(choices).permute(2, 1, 0)
    for e, expert in enumerate(experts):
        slot, token = where(mask[e])
        total.index_add_(0, token, expert(x[None, token].reshape(-1, width)) * shares[token, slot, None])

As written, the count of each expert's tokens is a shape, and so each routing needs plans of its own. This becomes

    total + shares[:, None] @ expert(x[:, None]), where each product in `expert` takes the weights that `choices` pick
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from neurun_py.frontends.onnx.file import FileGraph, FileNode, FileTensor
from neurun_py.frontends.onnx.messages import pb
from neurun_py.frontends.onnx.ordering import pruned
from neurun_py.frontends.onnx.tensors import tensor_of
from neurun_py.ir import Constant

_BITS = "com.microsoft.MatMulNBits"
_PRODUCTS = "MatMul", _BITS
_ELEMENTWISE = "Add", "Div", "Erf", "Gelu", "Mul", "Relu", "Sigmoid", "Swish", "Tanh", "com.microsoft.QuickGelu"
_LONGEST_EXPERT = 32  # nodes
_LARGEST_SETTING = 4  # values


class _Mismatch(Exception):
    pass


def _expect(condition: object) -> None:
    if not condition:
        raise _Mismatch


class _Mixture(NamedTuple):
    """What the terms of one sum have in common."""

    x: str
    shares: str
    choices: str
    experts: int
    structure: object  # of an expert, without its weights


class _Term(NamedTuple):
    mixture: _Mixture
    expert: int
    rows: str  # the expert's input
    nodes: Sequence[FileNode]  # each after those that it needs


def with_routed_products(graph: FileGraph) -> FileGraph:
    if not any(node.kind == "NonZero" for node in graph.nodes):
        return graph
    finder, tensors, nodes = _Finder(graph), dict(graph.tensors), []
    sums: dict[str, tuple[str, tuple[_Term, ...]]] = {}  # by their names: what each began with, and its terms so far
    for node in graph.nodes:
        nodes.append(node)
        try:
            before, term = finder.addition(node)
        except _Mismatch:
            continue
        start, terms = sums.pop(before, (before, ()))
        start, terms = (start, (*terms, term)) if terms and terms[0].mixture == term.mixture else (before, (term,))
        sums[node.outputs[0]] = start, terms
        if len(terms) == term.mixture.experts == len({each.expert for each in terms}):
            del sums[node.outputs[0]]
            nodes[-1:] = _rewritten(node, start, sorted(terms, key=lambda each: each.expert), finder, tensors)
    return pruned(replace(graph, nodes=tuple(nodes), tensors=tensors), graph.outputs)


class _Finder:
    """Reads a term from its end upward. Whatever differs from the formula raises `_Mismatch`."""

    def __init__(self, graph: FileGraph) -> None:
        self._tensors = graph.tensors
        self._producers = {name: node for node in graph.nodes for name in node.outputs if name}
        self._names, self._numbers = {*graph.tensors, *graph.inputs, *self._producers}, itertools.count()

    def new_name(self, stem: str) -> str:
        return next(name for number in self._numbers if (name := f"{stem} {number}") not in self._names)

    def tensor(self, name: str) -> FileTensor | None:
        """The exporter keeps equal constants once, behind an Identity."""
        node = self._producers.get(name)
        return self._tensors.get(node.inputs[0] if node and node.kind == "Identity" and not node.body else name)

    def _values(self, name: str) -> list[Any]:
        tensor = self.tensor(name)
        _expect(tensor and tensor.type.size <= _LARGEST_SETTING and tensor.type.dtype.kind in "fi")
        assert tensor
        return tensor.constant.array().ravel().tolist()

    def _inputs(self, name: str, kind: str, count: int, **settings: Sequence[Any]) -> Sequence[str]:
        """Of the node that gives a tensor. Each of `settings` lists the values that an attribute may have."""
        node = self._producers.get(name)
        _expect(node and node.kind == kind and len(node.inputs) == count and not (node.lacking or node.body))
        assert node
        _expect(all(node.attributes.get(key) in values for key, values in settings.items()))
        return node.inputs

    def _with(self, name: str, kind: str, *choices: list[int], **settings: Sequence[Any]) -> str:
        """The first input of a node whose second is one of these constants."""
        x, constant = self._inputs(name, kind, 2, **settings)
        _expect(self._values(constant) in choices)
        return x

    def _uncast(self, name: str) -> str:
        is_cast = name in self._producers and self._producers[name].kind == "Cast"
        return self._inputs(name, "Cast", 1, to=[pb.TensorProto.FLOAT])[0] if is_cast else name

    def _zeros(self, name: str) -> str:
        """The shape of a tensor of zeros."""
        (shape,) = self._inputs(name, "ConstantOfShape", 1)
        value = self._producers[name].attributes.get("value")
        _expect(value is None or (value.type.dtype.kind == "f" and not value.constant.array().any()))
        return shape

    def _measured(self, shape: str) -> str:
        return self._inputs(shape, "Shape", 1, start=[0, None], end=[None])[0]

    def addition(self, node: FileNode) -> tuple[str, _Term]:
        """What the node adds an expert's results to, and that expert."""
        _expect(node.kind in ("Add", "ScatterElements") and node.outputs)
        if node.kind == "Add":
            total, scattered = self._inputs(node.outputs[0], "Add", 2)
            zeros, places, updates = self._inputs(
                scattered, "ScatterElements", 3, axis=[0], reduction=["none", "add", None]
            )
            _expect(self._measured(self._zeros(zeros)) == total)
        else:
            total, places, updates = self._inputs(node.outputs[0], "ScatterElements", 3, axis=[0], reduction=["add"])
        column, shape = self._inputs(places, "Expand", 2)
        _expect(self._measured(shape) == updates)
        weighted, shape = self._inputs(updates, "Expand", 2)
        row, starts, ends, axes = self._inputs(self._measured(shape), "Slice", 4)
        _expect(
            row == total and (self._values(axes), self._values(starts), self._values(ends)[:1]) == ([0, 1], [0, 0], [1])
        )

        token = self._with(column, "Unsqueeze", [1], [-1])
        result, share = self._inputs(self._uncast(weighted), "Mul", 2)
        shares, slot = self._shares(share, token)
        choices, experts, expert = self._routing(slot, token)
        nodes: list[FileNode] = []
        self._walk(result, nodes, sources := set[str](), 0)
        _expect(len(sources) == 1)
        (rows,) = sources
        picked, shape = self._inputs(rows, "Reshape", 2)
        x, indices = self._inputs(picked, "Gather", 2, axis=[1])
        _expect(indices == token and any(each.kind in _PRODUCTS for each in nodes))
        outer = self._values(shape)[:-1] if self.tensor(shape) else self._values(self._inputs(shape, "Concat", 2)[0])
        _expect(outer == [-1])
        mixture = _Mixture(self._with(x, "Unsqueeze", [0]), shares, choices, experts, self._structure(rows, nodes))
        return total, _Term(mixture, expert, rows, nodes)

    def _shares(self, name: str, token: str) -> tuple[str, str]:
        """`shares` and `slot`, where the tensor is `shares[token, slot, None]`."""
        flat, shape = self._inputs(name, "Reshape", 2)
        table, index = self._inputs(self._inputs(flat, "Reshape", 2)[0], "Gather", 2, axis=[0])
        _expect(self._measured(self._inputs(shape, "Concat", 2)[0]) == index)
        (spaced,) = self._inputs(table, "Flatten", 1, axis=[2])
        slot, start = self._inputs(index, "Add", 2)
        row, width = self._inputs(start, "Mul", 2)
        _expect(row == token and self._measured(self._with(width, "Gather", [1])) == spaced)
        return self._with(spaced, "Unsqueeze", [2], [-1]), slot

    def _routing(self, slot: str, token: str) -> tuple[str, int, int]:
        """The choices, the count of experts and `e`, where `slot, token = where(mask[e])`."""
        columns = tuple(self._with(name, "Squeeze", [1], [-1]) for name in (slot, token))
        pairs = self._with(columns[0], "Split", [1, 1], axis=[1, -1])
        _expect(self._producers[columns[0]].outputs == columns)
        (flags,) = self._inputs(self._inputs(pairs, "Transpose", 1, perm=[(1, 0)])[0], "NonZero", 1)
        mask, expert = self._inputs(self._inputs(flags, "Cast", 1, to=[pb.TensorProto.BOOL])[0], "Gather", 2, axis=[0])
        (hot,) = self._inputs(mask, "Transpose", 1, perm=[(2, 1, 0)])
        choices, depth, values = self._inputs(hot, "OneHot", 3, axis=[-1, 2])
        # No token chooses an expert twice, so each row of a scatter is written once.
        self._inputs(choices, "TopK", 2, axis=[-1, 1])
        _expect(self._producers[choices].outputs[1:] == (choices,) and self._values(values) == [0, 1])
        numbers = [*self._values(depth), *self._values(expert)]
        _expect(len(numbers) == 2 and 0 <= numbers[1] < numbers[0] and all(type(n) is int for n in numbers))
        return choices, numbers[0], numbers[1]

    def _walk(self, name: str, nodes: list[FileNode], sources: set[str], depth: int) -> None:
        """Gather the row-wise nodes that a tensor comes from, and the other tensors that those read."""
        node = self._producers.get(name)
        if not node or node.kind not in (*_PRODUCTS, *_ELEMENTWISE):
            sources.add(name)
        elif node not in nodes:
            _expect(depth + len(nodes) < _LONGEST_EXPERT and len(node.outputs) == 1 and not (node.lacking or node.body))
            computed = [each for each in node.inputs if each and not self.tensor(each)]
            if node.kind in _PRODUCTS:
                _expect(computed and tuple(computed) == node.inputs[:1] and not any(node.inputs[4:5]))  # no g_idx
            for each in computed:
                self._walk(each, nodes, sources, depth + 1)
            nodes.append(node)

    def _structure(self, rows: str, nodes: Sequence[FileNode]) -> object:
        places = {name: number for number, name in enumerate([rows, *(node.outputs[0] for node in nodes)])}

        def described(node: FileNode, name: str) -> object:
            if not (tensor := self.tensor(name)):
                _expect(not name or name in places)
                return places.get(name)
            if node.kind in _PRODUCTS:
                _expect(tensor.type.size and (node.kind == _BITS or tensor.type.rank == 2))
                return tensor.type, tensor.element
            _expect(tensor.type.size == 1 and tensor.type.rank <= 2)
            return tensor.type, *self._values(name)

        return [(node.kind, node.attributes, [described(node, name) for name in node.inputs]) for node in nodes]


def _rewritten(
    end: FileNode, start: str, terms: Sequence[_Term], finder: _Finder, tensors: dict[str, FileTensor]
) -> list[FileNode]:
    mixture, nodes = terms[0].mixture, []

    def add(like: FileNode, kind: str, *inputs: str, **attributes: Any) -> str:
        name = finder.new_name(end.outputs[0])
        nodes.append(FileNode(kind, inputs, (name,), attributes, like.sources, like.opset))
        return name

    def stored(tensor: FileTensor) -> str:
        tensors[name := finder.new_name(end.outputs[0])] = tensor
        return name

    def stacked(number: int, place: int) -> str:
        parts = [finder.tensor(term.nodes[number].inputs[place]) for term in terms]
        if not parts[0]:
            return ""
        whole = parts[0].type.with_shape((len(parts), *parts[0].type.shape))
        constants = [part.constant for part in parts if part]
        constant = Constant.derive(f"stack {whole}", lambda *arrays: np.stack(arrays), constants, whole.nbytes)
        return stored(FileTensor(whole, constant, parts[0].element))

    axis = stored(tensor_of(np.array([1])))
    names = {terms[0].rows: add(end, "Unsqueeze", mixture.x, axis)}
    for number, node in enumerate(terms[0].nodes):
        inputs = [names.get(name, name) for name in node.inputs]
        if node.kind == "MatMul":
            result = add(node, "GroupedMatMul", inputs[0], stacked(number, 1), mixture.choices, transB=0)
        elif node.kind == _BITS:
            tables = [*(stacked(number, place) for place in range(1, len(inputs))), "", "", ""][:5]
            result = add(node, _BITS, inputs[0], *tables, mixture.choices, **node.attributes, experts=len(terms))
        else:
            result = add(node, node.kind, *inputs, **node.attributes)
        names[node.outputs[0]] = result
    mixed = add(end, "MatMul", add(end, "Unsqueeze", mixture.shares, axis), result)
    add(end, "Add", start, add(end, "Squeeze", mixed, axis))
    return [*nodes[:-1], replace(nodes[-1], outputs=end.outputs)]
