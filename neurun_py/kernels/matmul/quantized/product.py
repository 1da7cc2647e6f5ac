"""Convolutions and matrix products in one description: a grouped convolution of 8-bit operands."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from neurun_py.ir import Node, Operand, Rescale, ops
from neurun_py.ir.graph import is_bytes
from neurun_py.ir.symbolic import is_open, typical
from neurun_py.ir.tensor import INT32
from neurun_py.kernels.geometry import stride_phases
from neurun_py.kernels.quantized.encoding import bytes_of, flip_of, needs_bytes, zero_of
from neurun_py.kernels.quantized.epilogue import byte_function
from neurun_py.kernels.quantized.rescaling import rescale_refusal
from neurun_py.kernels.rule import Context
from neurun_py.simd import TARGET, Buffer, Pointer, Subkernel
from neurun_py.simd.integer import PAIRS, QUADS, Dot
from neurun_py.simd.matrices import OCTETS

# Without VNNI, a dot product is a multiply and an add. With it, only half of the vector units take one.
INSTRUCTIONS_FOR_A_DOT = 4 if TARGET.tiles == "neon" and not QUADS else 2
INSTRUCTIONS_TO_FINISH = 12

_MOST_PHASES = 4096  # of a transposed convolution, each of which is planned as a kernel
_ANY_PADDED_SIZE = 1 << 24  # padding is staged, so beyond this it must be in proportion to the operands


@dataclass(frozen=True)
class QuantizedProduct:
    x: Operand
    weights: Operand
    bias: Operand | None
    y: Operand
    rescale: Rescale | None
    clamp: ops.Clamp
    # From the weights as they are written to [channels, height, width, depth]. `recipe` names it.
    arrange: Callable[[np.ndarray], np.ndarray]
    recipe: Hashable
    channel_step: int  # from a weight to that of the next output channel, as they are written
    depth: int  # the input channels of a group
    channels: int
    image: ops.Pair
    size: ops.Pair  # of the result
    batch: int = 1
    groups: int = 1
    window: ops.Pair = (1, 1)
    stride: ops.Pair = (1, 1)
    dilation: ops.Pair = (1, 1)
    before: ops.Pair = (0, 0)  # the padding above and to the left, which crops where it is negative
    # Where the result lies in a larger output image, in pixels: the first, and the steps to the next row and column.
    first: int = 0
    steps: ops.Pair | None = None
    # What is applied to the stored result, and the operand that then holds it in place of `y`.
    epilogue: Subkernel | None = None
    epilogue_output: Operand | None = None
    # Scratch that stands in for the input, and for the result.
    source: Buffer | None = None
    sink: Buffer | None = None
    has_cold_weights: bool = False  # they serve few rows, so the wait for memory shows
    may_sum_inputs: bool = False  # see `input_sums`
    may_pair_rows: bool = False  # see `simd.matrices`
    saturating: Dot | None = None  # see `splitting`

    @property
    def target(self) -> Operand:
        return self.epilogue_output or self.y

    def input_bytes(self, context: Context) -> Pointer:
        return self.source or bytes_of(self.x, context.weights)

    def result_bytes(self, context: Context) -> Pointer:
        return self.sink or bytes_of(self.target, context.weights, self.first * self.channels)

    @property
    def reach(self) -> ops.Pair:
        """The rows and columns that a window spans."""
        return (self.window[0] - 1) * self.dilation[0] + 1, (self.window[1] - 1) * self.dilation[1] + 1

    @property
    def is_pointwise(self) -> bool:
        plain = (self.window, self.stride, self.before, self.steps) == ((1, 1), (1, 1), (0, 0), None)
        return plain and self.image == self.size

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.depth == 1 and self.channels == self.groups

    @property
    def pixels(self) -> int:
        return self.batch * self.size[0] * self.size[1]

    @functools.cached_property
    def weight_zeros(self) -> np.ndarray:
        """Each channel's zero point, for weights that are held as int8. An open count of channels shares one."""
        zeros = self.weights.quantization.zero_points if self.weights.quantization else (0,)
        count = 1 if is_open(self.channels) else self.channels
        return np.broadcast_to(np.array(zeros, np.int16) + flip_of(self.weights) - 128, count)

    @functools.cached_property
    def dot(self) -> Dot:
        """Weights less a zero point take nine bits, which only the 16-bit product has."""
        if QUADS and (self.may_sum_inputs or not self.weight_zeros.any()):
            return OCTETS if OCTETS and self.may_pair_rows else QUADS
        return self.saturating or PAIRS

    def staged_flip(self, dot: Dot) -> int:
        """What turns an input byte into a factor of `dot`."""
        return flip_of(self.x) ^ (128 if dot.activation == np.int8 else 0)

    def staged_zero(self, dot: Dot) -> int:
        return zero_of(self.x) - (128 if dot.activation == np.int8 else 0)

    @property
    def padding_byte(self) -> int:
        return zero_of(self.x) ^ flip_of(self.x)

    def centred(self, weights: np.ndarray) -> np.ndarray:
        """The weights less their zero points, arranged, as int16."""
        quantization = self.weights.quantization
        zeros = np.array(quantization.zero_points if quantization else 0, np.int16)
        if quantization and quantization.axis is not None:
            zeros = zeros.reshape(-1, *[1] * (weights.ndim - 1 - quantization.axis))
        return self.arrange(weights - zeros)

    def key(self, *packing: Hashable) -> Hashable:
        return self.recipe, self.weights.quantization, *packing

    @property
    def is_constant(self) -> bool:
        return all(operand.constant for operand in self.constants)

    @property
    def constants(self) -> list[Operand]:
        return [self.weights, self.bias] if self.bias else [self.weights]

    def starts(self, dot: Dot, weights: np.ndarray, bias: np.ndarray | int = 0) -> np.ndarray:
        """What each channel's total starts from: its bias, less what the input's zero point will add."""
        sums = self.centred(weights).sum(axis=(1, 2, 3), dtype=np.int64)
        return (bias - self.staged_zero(dot) * sums).astype(np.int32)


def with_epilogue(product: QuantizedProduct, nodes: Sequence[Node], context: Context) -> QuantizedProduct:
    if not nodes:
        return product
    return replace(product, epilogue=byte_function(nodes, product.y, context), epilogue_output=nodes[-1].output)


def product_refusal(node: Node) -> str | None:
    x, weights, *bias = node.inputs
    rescale = getattr(node.op, "rescale", None)
    if not is_bytes(x):
        return f"it has no {node.op.name} on {x.dtype}"
    if not is_bytes(weights) or any(operand.dtype != INT32 for operand in bias):
        return "it needs weights of 8 bits and a bias of 32"
    if rescale:
        return needs_bytes(node, [x, node.output]) or rescale_refusal(rescale)
    if node.output.dtype != INT32 or getattr(node.op, "clamp", ops.NO_CLAMP) != ops.NO_CLAMP:
        return "it needs a scale, or else an output of int32 with no activation"
    return None


def phases_refusal(node: Node) -> str | None:
    op = node.op
    if isinstance(op, ops.TransposeConv2D):
        size = op.nhwc(node.output.shape)[1:3]
        if math.prod(op.stride) > _MOST_PHASES and math.prod(map(min, op.stride, size)) > _MOST_PHASES:
            return f"it takes no stride of more than {_MOST_PHASES} pixels in all"
    return None


def convolution_refusal(node: Node) -> str | None:
    op, (x, weights, _) = node.op, node.inputs
    assert isinstance(op, ops.Convolution)
    if refusal := product_refusal(node) or phases_refusal(node):
        return refusal
    if isinstance(op, ops.TransposeConv2D):
        margins = [2 * (weights.shape[1 + axis] - 1) * op.dilation[axis] // op.stride[axis] for axis in (0, 1)]
    else:
        margins = [sum(op.padding[:2]), sum(op.padding[2:])]
    # Smaller images than the typical one stage less, and larger ones less in proportion.
    _, height, width, depth = op.nhwc(x.shape)
    padded = typical((height + margins[0]) * (width + margins[1]) * depth)
    if padded > max(_ANY_PADDED_SIZE, 16 * typical(x.type.size + node.output.type.size)):
        return "it takes no padding or dilation this much larger than its image"
    return None


def convolution_products(node: Node) -> list[QuantizedProduct]:
    """A convolution as one product, or a transposed one as a product for each phase of its stride."""
    op, (x, weights, bias) = node.op, node.inputs
    assert isinstance(op, ops.Convolution)
    batch, height, width, depth = op.nhwc(x.shape)
    _, rows, columns, channels = op.nhwc(node.output.shape)
    # A plan is for one size of filter, even where the weights come at run time.
    depth, channels, *window = map(int, (depth, channels, *weights.shape[1:3]))
    is_depthwise = isinstance(op, ops.DepthwiseConv2D)
    groups = depth if is_depthwise else getattr(op, "groups", 1)
    product = QuantizedProduct(
        x=x,
        weights=weights,
        bias=bias,
        y=node.output,
        rescale=op.rescale,
        clamp=op.clamp,
        arrange=(lambda data: data.swapaxes(0, 3)) if is_depthwise else np.asarray,
        recipe=(is_depthwise, groups),
        channel_step=1 if is_depthwise else math.prod(window) * depth // groups,
        depth=depth // groups,
        channels=channels,
        image=(height, width),
        size=(rows, columns),
        batch=batch,
        groups=groups,
        window=(window[0], window[1]),
        stride=op.stride,
        dilation=op.dilation,
        before=(op.padding[0], op.padding[2]),
    )
    return list(_phases(product)) if isinstance(op, ops.TransposeConv2D) else [product]


def _phases(whole: QuantizedProduct) -> Iterator[QuantizedProduct]:
    """The outputs that lie a stride apart meet the same taps, so each such grid is an ordinary convolution."""
    axes = map(stride_phases, whole.size, whole.window, whole.stride, whole.dilation, whole.before)
    for down, across in itertools.product(*axes):
        taps = down.taps, across.taps
        yield replace(
            whole,
            arrange=functools.partial(_some_taps, *taps),
            recipe=(whole.recipe, taps),
            size=(down.outputs, across.outputs),
            window=(len(down.taps), len(across.taps)) if all(taps) else (1, 1),
            stride=(1, 1),
            dilation=(down.dilation, across.dilation),
            before=(down.padding, across.padding),
            first=down.first * whole.size[1] + across.first,
            steps=(whole.stride[0] * whole.size[1], whole.stride[1]),
        )


def _some_taps(rows: Sequence[int], columns: Sequence[int], weights: np.ndarray) -> np.ndarray:
    """Outputs that no tap reaches get one weight of zero."""
    return weights[:, rows][:, :, columns] if rows and columns else np.zeros_like(weights[:, :1, :1])
