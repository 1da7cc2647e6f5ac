"""Matrix products."""

from neurun_py.ir.arithmetic import ceil_div
from neurun_py.ir.ops.base import (
    NO_CLAMP,
    Clamp,
    InvalidOperation,
    OrderSensitive,
    broadcast,
    family,
    operation,
    pinned,
    product_type,
    require,
    require_bias,
    require_clamp,
    require_same_dtype,
)
from neurun_py.ir.quantization import Rescale
from neurun_py.ir.tensor import INT32, INT64, UINT8, TensorType


@operation
class FullyConnected(OrderSensitive):
    """[..., depth] times weights of [channels, depth] gives [..., channels]."""

    clamp: Clamp = NO_CLAMP
    rescale: Rescale | None = None

    roles = ("Input", "Weight", "Bias")

    def infer(self, *inputs: TensorType) -> TensorType:
        x, weights, bias = inputs
        weights = pinned(weights) if weights.dtype.kind == "f" else weights
        if weights.rank != 2 or x.shape[-1:] != weights.shape[1:]:
            raise InvalidOperation(f"its weights {weights} do not fit its input {x}")
        channels = weights.shape[0]
        require_bias(bias, x, weights, channels, 0)
        require_clamp(self.clamp)
        return product_type((*x.shape[:-1], channels), x, weights, self.rescale, channels)


@operation
class BlockFullyConnected(OrderSensitive):
    """A FullyConnected whose weights are `(level - zero) * scale`, with a scale for each `block` along the depth.

    Levels are unsigned, of `bits` each, and fill bytes of [channels, blocks, bytes] from the lowest bit up. The last
    block may reach beyond the depth. Scales are [channels, blocks], and so are the zeros unless there is only one.
    """

    bits: int
    block: int
    int8_inputs: bool = False  # whether a backend may round each block of the input to 8 bits
    codes: tuple[float, ...] = ()  # unless empty, what each level of 4 bits stands for

    roles = ("Input", "Weight", "Scale", "Zero", "Bias")

    def infer(self, *inputs: TensorType) -> TensorType:
        x, levels, scales, zeros, bias = inputs
        require(self.bits in (2, 4, 8), f"it takes weights of 2, 4 or 8 bits, not {self.bits}")
        require(not self.codes or (len(self.codes), self.bits) == (16, 4), "it lacks a code for each level of 4 bits")
        require(self.block > 0 and self.block % 16 == 0, f"its block of {self.block} is no multiple of 16")
        require(x.dtype.kind == "f" and x.rank and bias.rank == 1, "it needs floats, and a bias of rank 1")
        require_same_dtype(x, scales, zeros, bias)
        shape = (bias.shape[0], ceil_div(x.shape[-1], self.block))
        if levels.dtype != UINT8 or levels.shape != (*shape, self.block * self.bits // 8):
            raise InvalidOperation(f"its weights {levels} do not fit its input {x} and its bias {bias}")
        require(scales.shape == shape and zeros.shape in ((), shape), "it lacks a scale and a zero for each block")
        return x.with_shape((*x.shape[:-1], shape[0]))


@family
class Routed(OrderSensitive):
    """A product with the weights that `Choices`, of [tokens, choices], pick from those of several experts.

    The input is [tokens, choices, depth], or has one row for all of a token's choices. Each table of weights has a
    first axis more than in the `plain` operation. A choice out of range is an InputError at run time.
    """

    @property
    def plain(self) -> OrderSensitive:
        raise NotImplementedError

    def infer(self, *inputs: TensorType) -> TensorType:
        x, *tables, bias, choices = inputs
        require(choices.rank == 2 and choices.dtype in (INT32, INT64), "its choices are not a matrix of integers")
        fits = x.rank == 3 and x.shape[0] == choices.shape[0] and x.shape[1] in (1, choices.shape[1])
        require(fits and x.dtype.kind == "f", f"its input {x} does not fit its choices {choices}")
        fits = bias.rank == 2 and all(table.shape[:1] in ((), bias.shape[:1]) for table in tables)
        require(fits and not tables[0].quantization, "its weights and its bias differ in their counts of experts")
        (result,) = self.plain.result_types([x, *[table.with_shape(table.shape[1:]) for table in (*tables, bias)]])
        return result.with_shape((*choices.shape, bias.shape[1]))


@operation
class RoutedFullyConnected(Routed):
    roles = (*FullyConnected.roles, "Choices")

    @property
    def plain(self) -> FullyConnected:
        return FullyConnected()


@operation
class RoutedBlockFullyConnected(Routed):
    bits: int
    block: int
    int8_inputs: bool = False

    roles = (*BlockFullyConnected.roles, "Choices")

    @property
    def plain(self) -> BlockFullyConnected:
        return BlockFullyConnected(bits=self.bits, block=self.block, int8_inputs=self.int8_inputs)


@operation
class BatchMatMul(OrderSensitive):
    """numpy's matmul of ranks 2 and above. The flags swap an input's last two axes first."""

    transpose_lhs: bool = False
    transpose_rhs: bool = False
    rescale: Rescale | None = None

    roles = ("Lhs", "Rhs")

    def infer(self, *inputs: TensorType) -> TensorType:
        lhs, rhs = inputs
        require(min(lhs.rank, rhs.rank) >= 2, "it needs inputs of rank 2 or above")
        rows, depth = lhs.shape[-2:][:: -1 if self.transpose_lhs else 1]
        rhs_depth, columns = rhs.shape[-2:][:: -1 if self.transpose_rhs else 1]
        if depth != rhs_depth:
            raise InvalidOperation(f"{lhs} and {rhs} differ in depth")
        shape = (*broadcast(lhs.shape[:-2], rhs.shape[:-2]), rows, columns)
        return product_type(shape, lhs, rhs, self.rescale, columns)
