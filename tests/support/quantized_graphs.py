"""Seeded graphs of quantised operations, with extreme scales and zero points, saturation and exact ties."""

import math
from unittest import mock

import numpy as np

from neurun_py.contract import CompiledStep, buffer
from neurun_py.ir import Quantization, Rescale, Rounding, TensorType, ops
from neurun_py.kernels.movement.copy import Region, copy_kernel
from neurun_py.kernels.nest import dense_strides
from support.ir_graphs import Net
from support.shared_kernels import check_graph

BYTE_TYPES = (np.dtype(np.int8), np.dtype(np.uint8))


def permutes_as_copies():
    """The fast transposes have a kernel for each shape of tile, which random shapes would all compile."""

    def strided_copy(x, y, permutation, context):
        source = Region(context.weights.address(x), 0, [dense_strides(x.shape)[axis] for axis in permutation])
        return CompiledStep([copy_kernel(source, Region(buffer(y), 0, dense_strides(y.shape)), y.shape, context)])

    return mock.patch("neurun_py.compiler.permute.transpose_step", strided_copy)


class QuantizedNet(Net):
    """Every result is an output, unless another node takes it."""

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def pair(self, low, high):
        return self.between(low, high), self.between(low, high)

    def zero_point(self, dtype):
        limits = np.iinfo(dtype)
        return self.pick(limits.min, limits.max, limits.min + 128, *self.pair(limits.min, limits.max))

    def type(self, shape, dtype=None, scale=None, zero_point=None):
        dtype = np.dtype(dtype or self.pick(*BYTE_TYPES))
        scale = scale or self.pick(2.0 ** self.between(-8, 0), *np.exp(self.rng.uniform(-6, 0, 3)))
        zero_point = self.zero_point(dtype) if zero_point is None else zero_point
        return TensorType(tuple(shape), dtype, Quantization((float(np.float32(scale)),), (zero_point,)))

    def operand(self, kind, constant=False):
        if not constant:
            return self.input(*kind.shape, dtype=kind.dtype, quantization=kind.quantization)
        limits = np.iinfo(kind.dtype)
        values = self.rng.integers(limits.min, limits.max, kind.shape, kind.dtype, endpoint=True)
        return self.graph.add_constant(values, quantization=kind.quantization)

    def tensor(self, *shape, constant=False, **options):
        return self.operand(self.type(shape, **options), constant)

    def apply(self, op, *inputs, **options):
        """With a scale and a zero point of its own."""
        y = self(op, *inputs)
        y.type = self.type(y.shape, **{"dtype": y.dtype, **options})
        return y

    def weights(self, shape, axis, centred, constant=True):
        """`centred` ones have their zero point in the middle of their type, as the byte dot product needs."""
        dtype, count = self.pick(*BYTE_TYPES), self.pick(1, shape[axis])
        middle = np.iinfo(dtype).min + 128
        zero_points = tuple(middle if centred else self.zero_point(dtype) | 1 for _ in range(count))
        quantization = Quantization((1.0,) * count, zero_points, axis % len(shape) if count > 1 else None)
        return self.operand(TensorType(tuple(shape), dtype, quantization), constant)

    def bias(self, channels):
        """Now and then so large that the total wraps."""
        values = self.rng.integers(-20_000, 20_000, channels, np.int32)
        values[self.rng.random(channels) < 0.05] = self.pick(-(1 << 31), (1 << 31) - 1)
        return self.graph.add_constant(values)

    def rescale(self, rounding, channels, depth, below_half=False):
        """Mostly of a size that spreads the results over their type. Powers of two give ties."""
        if rounding is None:
            return None
        usual = 0.008 / math.sqrt(depth)
        extremes = (1e-12, 2.0**-31, 0.25) + (() if below_half else (0.5, 1.0, 3e4))

        def scale():
            power = 2.0 ** round(math.log2(usual))
            return self.pick(*[power, 1.5 * power, *usual * self.rng.uniform(0.3, 2, 3)] * 2, self.pick(*extremes))

        scales = [scale() for _ in range(self.pick(1, channels, channels))]
        return Rescale.from_scales(np.float32(scales) if "float_" in rounding else scales, rounding)

    def product(self, kind, x, weights, channels, rounding=Rounding.DOUBLE, rectified=False, **attributes):
        """A `rectified` one clamps at the zero point and has small scales, so that one rounding may serve."""
        result = self.type(())
        rescale = self.rescale(rounding, channels, weights.type.size / channels, below_half=rectified)
        inputs = [x, weights] if kind is ops.BatchMatMul else [x, weights, self.bias(channels)]
        if rescale and kind is not ops.BatchMatMul:
            limits = np.iinfo(result.dtype)
            low = result.quantization.zero_point if rectified else self.pick(-math.inf, limits.min + 9)
            attributes["clamp"] = (low, max(low, self.pick(math.inf, limits.max - 20)))
        y = self(kind(rescale=rescale, **attributes), *inputs)
        if rescale:
            y.type = TensorType(y.shape, result.dtype, result.quantization)
        return y

    def window(self, largest=4):
        """The size of an image and of a window that fits it, and the other attributes."""
        window, dilation = self.pair(1, largest), self.pick((1, 1), (1, 1), self.pair(1, 3))
        padding = self.pick(ops.NO_PADDING, (*self.pair(0, 3), *self.pair(0, 3)))
        least = [(window[a] - 1) * dilation[a] + 1 - sum(padding[2 * a : 2 * a + 2]) for a in (0, 1)]
        image = [max(extent, 1) + self.pick(0, 3, self.between(0, 36)) for extent in least]
        return (
            image,
            window,
            {"stride": self.pick((1, 1), (2, 2), self.pair(1, 4)), "dilation": dilation, "padding": padding},
        )

    def convolution(self, kind, depth, channels, groups=1, centred=True, constant=True, pointwise=False, **options):
        """`depth` and `channels` are those of one group."""
        image, window, attributes = (self.pair(1, 20), (1, 1), {}) if pointwise else self.window()
        if kind is ops.TransposeConv2D:
            image, attributes["padding"] = self.pair(3, 7), (*self.pair(-2, 1), *self.pair(-2, 1))
        x = self.tensor(self.pick(1, 1, 2), *image, groups * depth)
        if kind is ops.DepthwiseConv2D:
            weights = self.weights((1, *window, groups * channels), 3, centred, constant)
        else:
            weights = self.weights((groups * channels, *window, depth), 0, centred, constant)
            attributes["groups"] = groups
        return self.product(kind, x, weights, groups * channels, **attributes, **options)

    def arithmetic(self, kind, a, b, rounding=Rounding.DOUBLE):
        """With the rescales that a converter would give."""
        first, second = (x.quantization.scale for x in (a, b))
        common, attributes = 2 * max(first, second), {}
        if kind in (ops.Mul, ops.Div):
            unit, scale = (first * second, 60 * first * second) if kind is ops.Mul else (first / second,) * 2
        else:
            shift, power = (7, 2) if kind is ops.SquaredDifference else (20, 1)
            inputs = tuple(Rescale.from_scales([side / common], rounding) for side in (first, second))
            attributes = {"left_shift": shift, "input_rescales": inputs}
            unit, scale = (common / 2**shift) ** power, common**power * 30 ** (power - 1)
        scale *= self.pick(1, 1e-2, *self.rng.uniform(0.3, 2, 4))
        clamp = self.pick(ops.NO_CLAMP, ops.NO_CLAMP, (5, 120))
        op = kind(rescale=Rescale.from_scales([unit / scale], rounding), clamp=clamp, **attributes)
        return self.apply(op, a, b, scale=scale)

    def check(self, backend="cpu"):
        """Equal to the definitions in every bit, on one thread and on three. Returns the plan's steps."""
        graph = self.done(*[node.output for node in self.graph.nodes if not node.output.consumers])
        with permutes_as_copies():
            return check_graph(graph, tolerance=0, backend=backend)
