"""Finds the integer operators in a QDQ model.

    DequantizeLinear -> Conv -> [Relu] -> QuantizeLinear      becomes      QLinearConv
    DequantizeLinear -> MaxPool -> QuantizeLinear             becomes      MaxPool, on the integers

MatMul and Gemm go as Conv does, and all that only moves values as MaxPool does. The rest stays as it is written.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from neurun_py.frontends.onnx.file import FileGraph, FileNode, FileTensor
from neurun_py.frontends.onnx.ordering import pruned
from neurun_py.frontends.onnx.tensors import ELEMENTS, tensor_of
from neurun_py.ir.tensor import FLOAT32, INT8, INT32, UINT8

_QUANTIZE = ("QuantizeLinear", "com.microsoft.QuantizeLinear")
_DEQUANTIZE = ("DequantizeLinear", "com.microsoft.DequantizeLinear")
_PRODUCTS = {"Conv": "QLinearConv", "MatMul": "QLinearMatMul", "Gemm": "com.microsoft.QGemm"}
_MOVES = frozenset(
    [
        "Concat",
        "DepthToSpace",
        "Expand",
        "Flatten",
        "Gather",
        "Identity",
        "MaxPool",
        "Reshape",
        "Resize",
        "Slice",
        "SpaceToDepth",
        "Split",
        "Squeeze",
        "Tile",
        "Transpose",
        "Unsqueeze",
    ]
)
_LARGEST_TOTAL = (1 << 31) - (1 << 10)  # less what rounding a float bias may add
_MARGIN = 0.01  # of a level, for the roundings on the way to it


@dataclass(frozen=True)
class _Scaling:
    """A QuantizeLinear or a DequantizeLinear whose parameters are constants."""

    node: FileNode
    scales: np.ndarray
    zeros: np.ndarray
    dtype: np.dtype
    names: tuple[str, str, str]  # its input, its scale and its zero point

    def same_as(self, other: "_Scaling") -> bool:
        pairs = ((self.scales, other.scales), (self.zeros, other.zeros))
        return self.dtype == other.dtype and all(a.size == b.size == 1 and a == b for a, b in pairs)

    @property
    def is_one_byte_pair(self) -> bool:
        return self.dtype in (INT8, UINT8) and self.scales.size == 1


@dataclass(frozen=True)
class _Bias:
    name: str  # empty for none
    sizes: np.ndarray  # in steps of the total


def with_integer_nodes(graph: FileGraph) -> FileGraph:
    if not any(node.kind in _QUANTIZE for node in graph.nodes):
        return graph
    finder = _Finder(graph)
    changes: dict[FileNode, FileNode | None] = {}
    for node in graph.nodes:
        find = finder.product if node.kind in _PRODUCTS else finder.move if node.kind in _MOVES else None
        with np.errstate(all="ignore"):
            found = find(node) if find and not node.lacking and not node.body else None
        if found:
            integer, absorbed = found
            changes |= dict.fromkeys(absorbed)
            changes[node] = replace(integer, sources=node.sources + tuple(other.sources[0] for other in absorbed))
    nodes = tuple(filter(None, (changes.get(node, node) for node in graph.nodes)))
    return pruned(replace(graph, nodes=nodes, tensors={**graph.tensors, **finder.added}), graph.outputs)


class _Finder:
    """Each search gives the integer node and the nodes after it that it absorbs."""

    def __init__(self, graph: FileGraph) -> None:
        self._tensors = graph.tensors
        self.added: dict[str, FileTensor] = {}
        self._producers = {name: node for node in graph.nodes for name in node.outputs}
        self._consumers: dict[str, list[FileNode | None]] = defaultdict(list, {name: [None] for name in graph.outputs})
        for node in graph.nodes:
            for name in node.needs:
                self._consumers[name].append(node)

    def product(self, node: FileNode) -> tuple[FileNode, list[FileNode]] | None:
        x, weights = self._before(node.inputs[0]), self._before(node.inputs[1])
        activation = self._sole_consumer(node.outputs[0])
        bounds = self._bounds(activation) if activation and node.kind != "MatMul" else None
        absorbed = [activation] if activation and bounds else []
        y = self._after([node, *absorbed][-1].outputs[0])
        if not (x and y and weights and x.is_one_byte_pair and y.is_one_byte_pair and self._fits(node, weights)):
            return None
        bias = self._bias(node, x, weights)
        if bias is None or not (x.scales[0] > 0 and y.scales[0] > 0):
            return None
        reach = self._reach(node, weights, bias.sizes)
        if not np.all(bias.sizes + reach < _LARGEST_TOTAL):
            steps = x.scales * weights.scales * node.attributes.get("alpha", 1)
            if (bias := self._smaller_bias(bias, reach, steps, y, bounds)) is None:
                return None
        factors, result = (*x.names, *weights.names), y.names[1:]
        inputs = (*factors, *{"Conv": (*result, bias.name), "Gemm": (bias.name, *result), "MatMul": result}[node.kind])
        attributes = {**node.attributes, **({"bounds": bounds} if bounds else {})}
        integer = replace(node, kind=_PRODUCTS[node.kind], inputs=inputs, outputs=y.node.outputs, attributes=attributes)
        return integer, [*absorbed, y.node]

    def move(self, node: FileNode) -> tuple[FileNode, list[FileNode]] | None:
        count = len(node.inputs) if node.kind == "Concat" else 1
        befores = [x for name in node.inputs[:count] if (x := self._before(name))]
        afters = [y for name in node.outputs if (y := self._after(name))]
        if (len(befores), len(afters)) != (count, len(node.outputs)) or not all(
            map(befores[0].same_as, befores + afters)
        ):
            return None
        if (node.kind == "Resize" and node.attributes["mode"] != "nearest") or not 0 < befores[0].scales[0] < math.inf:
            return None
        inputs = (*(x.names[0] for x in befores), *node.inputs[count:])
        return replace(node, inputs=inputs, outputs=tuple(y.node.outputs[0] for y in afters)), [y.node for y in afters]

    def _fits(self, node: FileNode, weights: _Scaling) -> bool:
        """Whether the weights are bytes with one scale, or one for each output channel."""
        if weights.is_one_byte_pair:
            return True
        quantizer = self._before(weights.names[0], _QUANTIZE)
        stored = self._tensors.get(quantizer.names[0] if quantizer else weights.names[0])
        if weights.dtype not in (INT8, UINT8) or stored is None or stored.type.rank < 2:
            return False
        axis = 0 if node.kind == "Conv" or node.attributes.get("transB") else stored.type.rank - 1
        return weights.node.attributes.get("axis", 1) in (axis, axis - stored.type.rank)

    def _reach(self, node: FileNode, weights: _Scaling, bias: np.ndarray) -> np.ndarray | int:
        """The most that each channel's products can add up to. A rough bound will do where that leaves room."""
        stored = self._tensors.get(weights.names[0])
        by_rows = node.kind == "Conv" or node.attributes.get("transB")
        shape = stored.type.shape if stored else ()
        if not stored or len(shape) < 2 or {weights.zeros.size, bias.size} - {1, shape[0 if by_rows else -1]}:
            return _LARGEST_TOTAL // 2  # unknown weights get the other half
        depth = math.prod(shape[1:]) if by_rows else shape[-2]
        if np.all(bias + depth * 255 * 255 < _LARGEST_TOTAL):
            return depth * 255 * 255
        values = stored.constant.array()
        columns = values.reshape(len(values), depth).T if by_rows else values
        sizes = np.abs(columns.astype(np.int16) - weights.zeros.astype(np.int16)).sum(-2, dtype=np.int64)
        return 255 * (sizes.max(axis=tuple(range(sizes.ndim - 1))) if sizes.ndim > 1 else sizes)

    def _smaller_bias(
        self, bias: _Bias, reach: np.ndarray | int, steps: np.ndarray, y: _Scaling, bounds: tuple[float, float] | None
    ) -> _Bias | None:
        """One with which no total leaves 32 bits, if that changes no result.

        A quantiser gives a dead channel a bias that nearly fills them, beside which its products do not show.
        """
        stored = self._tensors.get(bias.name)
        if not stored or stored.type.dtype != INT32 or np.size(reach) != stored.type.size:
            return None
        values, most = stored.constant.array().reshape(-1).astype(np.int64), _LARGEST_TOTAL - 1 - reach
        smaller, limits = values.clip(-most, most), np.iinfo(y.dtype)
        ends = np.array([np.minimum(values, smaller) - reach, np.maximum(values, smaller) + reach]) * steps
        levels = ends.clip(*bounds or (-math.inf, math.inf)) / y.scales + y.zeros
        lowest, highest = np.rint(levels + np.sign(steps) * np.array([[-_MARGIN], [_MARGIN]])).clip(
            limits.min, limits.max
        )
        if not np.all((most > 0) & ((lowest == highest) | (smaller == values))):
            return None
        name = f"{bias.name}\0smaller{len(self.added)}"
        self.added[name] = tensor_of(smaller.astype(INT32).reshape(stored.type.shape))
        return _Bias(name, np.abs(smaller))

    def _bias(self, node: FileNode, x: _Scaling, weights: _Scaling) -> _Bias | None:
        """None for a bias that cannot join the 32-bit totals."""
        if not any(node.inputs[2:]):
            return _Bias("", np.zeros(1))
        bias = self._before(node.inputs[2])
        name = bias.names[0] if bias else node.inputs[2]
        stored = self._tensors.get(name)
        if not stored or math.prod(stored.type.shape[:-1]) != 1 or node.attributes.get("beta", 1) != 1:
            return None
        steps = x.scales * weights.scales * node.attributes.get("alpha", 1)
        values = bias.scales if bias else stored.constant.array().reshape(-1)
        if values.size != steps.size and 1 not in (values.size, steps.size):
            return None
        if bias:
            fits = bias.dtype == INT32 and not bias.zeros.any() and np.allclose(values, steps, rtol=1e-5, atol=0)
            sizes = stored.constant.array().reshape(-1).astype(np.float64)
        else:
            fits, sizes = values.dtype == FLOAT32 and bool(np.all(steps > 0)), values.astype(np.float64) / steps
        return _Bias(name, np.abs(sizes)) if fits else None

    def _bounds(self, node: FileNode) -> tuple[float, float] | None:
        if node.kind not in ("Relu", "Clip") or node.lacking:
            return None
        bounds = [
            node.attributes.get("min", 0 if node.kind == "Relu" else -math.inf),
            node.attributes.get("max", math.inf),
        ]
        for side, name in enumerate(node.inputs[1:]):
            if name:
                value = self._array(name)
                bounds[side] = value[0] if value is not None and value.size == 1 else math.nan
        return (float(bounds[0]), float(bounds[1])) if bounds[0] <= bounds[1] else None

    def _sole_consumer(self, name: str) -> FileNode | None:
        return self._consumers[name][0] if len(self._consumers[name]) == 1 else None

    def _before(self, name: str, kinds: tuple[str, ...] = _DEQUANTIZE) -> _Scaling | None:
        node = self._producers.get(name)
        return self._scaling(node) if node and node.kind in kinds else None

    def _after(self, name: str) -> _Scaling | None:
        node = self._sole_consumer(name)
        return self._scaling(node) if node and node.kind in _QUANTIZE else None

    def _array(self, name: str) -> np.ndarray | None:
        return self._tensors[name].constant.array().reshape(-1) if name in self._tensors else None

    def _scaling(self, node: FileNode) -> _Scaling | None:
        x, scale, zero = (*node.inputs, "", "", "")[:3]
        scales, zeros = self._array(scale), self._array(zero)
        if scales is None or (zero and zeros is None) or node.attributes.get("block_size") or node.lacking:
            return None
        if len(node.outputs) != 1 or np.isinf(scales).any():
            return None
        if zeros is not None:
            # A zero point that was widened from 4 bits must not reach an operator that saturates at 8.
            narrow = self._tensors[zero].element != ELEMENTS[zeros.dtype]
            return None if narrow else _Scaling(node, scales, zeros, zeros.dtype, (x, scale, zero))
        if x in self._tensors and node.kind in _DEQUANTIZE and self._tensors[x].element in ELEMENTS.values():
            return _Scaling(node, scales, np.zeros(1), self._tensors[x].type.dtype, (x, scale, ""))
        return None
