"""ONNX Runtime's own quantised operators, as Dequantize, the float operation and Quantize, which backends fuse."""

from collections.abc import Callable
from typing import Any

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters import pooling, recurrent
from neurun_py.frontends.onnx.converters.quantization import dequantize, quantize
from neurun_py.frontends.onnx.converters.reduction import softmax_of
from neurun_py.frontends.onnx.converters.registry import ALL, converts
from neurun_py.frontends.onnx.converters.slicing import concat
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require


def _in_either_order(pool: Callable[[Builder, Operand], Operand]) -> Callable[[Builder, Operand], Operand]:
    def convert(node: Builder, x: Operand) -> Operand:
        if not node.get("channels_last"):
            return pool(node, x)
        last = len(x.shape) - 1
        return node.transpose(pool(node, node.transpose(x, (0, last, *range(1, last)))), (0, *range(2, last + 1), 1))

    return convert


# The number of inputs, each with a scale and a zero point, and what is done to their real values.
_OPERATORS: dict[str, tuple[int, Callable[..., Operand]]] = {
    "Add": (2, lambda node, a, b: node.emit(ops.Add(), a, b)),
    "Mul": (2, lambda node, a, b: node.emit(ops.Mul(), a, b)),
    "Sigmoid": (1, lambda node, x: node.emit(ops.Sigmoid(), x)),
    "LeakyRelu": (1, lambda node, x: node.emit(ops.LeakyRelu(alpha=node.get("alpha", 0.01)), x)),
    "Softmax": (1, lambda node, x: softmax_of(node, "Softmax", x, node.get("axis", -1), node["opset"])),
    "AveragePool": (1, _in_either_order(pooling.average_pool)),
    "GlobalAveragePool": (1, _in_either_order(pooling.global_average_pool)),
}
_PREFIX = "com.microsoft.QLinear"


def _real_values(node: Builder, triples: tuple[Any, ...]) -> list[Operand]:
    require(triples and len(triples) % 3 == 0, "its inputs do not each have a scale and a zero point")
    return [dequantize(node, *triples[start : start + 3]) for start in range(0, len(triples), 3)]


@converts(*[_PREFIX + name for name in _OPERATORS], quantized=ALL)
def through_floats(node: Builder, x: Operand, *rest: Any) -> Operand:
    count, convert = _OPERATORS[node.node.kind.removeprefix(_PREFIX)]
    inputs: tuple[Any, ...] = (x, *rest, None)
    scale, zero = inputs[3 * count : 3 * count + 2]
    return quantize(node, convert(node, *_real_values(node, inputs[: 3 * count])), scale, zero, x.dtype)


@converts(_PREFIX + "Concat", quantized=ALL)
def linear_concat(node: Builder, scale: Operand, zero: Operand, *triples: Any) -> Operand:
    """Each part changes its scale first, so that the parts are joined as bytes."""
    parts = []
    for start in range(0, len(triples), 3):
        x, *own = triples[start : start + 3]
        if not all(a.constant and b.constant and a.data == b.data for a, b in zip(own, (scale, zero), strict=True)):
            x = quantize(node, dequantize(node, x, *own), scale, zero, zero.dtype)
        parts.append(x)
    return concat(node, *parts)


@converts(_PREFIX + "Where", quantized=ALL)
def linear_where(node: Builder, condition: Operand, *rest: Any) -> Operand:
    scale, zero = rest[6:]
    return quantize(node, node.emit(ops.Where(), condition, *_real_values(node, rest[:6])), scale, zero, zero.dtype)


@converts("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(node: Builder, x: Operand, w: Operand, r: Operand, *rest: Any) -> list[Operand]:
    """All of the input has one scale, and so has the whole batch's state at each step."""

    def weights(values: Operand, *parameters: Operand) -> recurrent.Weights:
        require(len(values.shape) == 3 and values.shape[0], "its weights are not 3-D")
        directions, _, rows = values.shape
        require(all(p and p.type.size in (directions, directions * rows) for p in parameters), "its scales do not fit")
        tables = (
            node.expand(node.reshape(p, (directions, p.type.size // directions)), (directions, rows))
            for p in parameters
        )
        return recurrent.Weights(node.transpose(values, (0, 2, 1)), *tables)

    require(len(rest) == 9, "it does not have 12 inputs")
    return recurrent.lstm_of(node, x, weights(w, *rest[5:7]), weights(r, *rest[7:]), *rest[:5])
