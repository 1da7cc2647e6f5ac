"""Cases on 8-bit quantised tensors, whose results must be equal to the bit."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from neurun_py.conformance.case import Case, Values, single
from neurun_py.conformance.plain_cases import IMAGE, SAME
from neurun_py.ir import Quantization, Rescale, Rounding, ops
from neurun_py.ir.tensor import INT8, INT16, INT32, UINT8


def _cases(dtype: np.dtype) -> Iterator[Case]:
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    middle = low + 128
    x = Values(IMAGE.shape, dtype, low, high + 1, quantization=Quantization((0.05,), (middle - 9,)))
    result = Quantization((0.11,), (middle + 5,))

    def case(op: ops.Op, *inputs: Values, note: str = "", quantization: Quantization | None = None) -> Case:
        return single(op, *inputs, note=f"{dtype}{note and ', '}{note}", quantization=quantization)

    def product(kind: type, first: Values, shape: tuple[int, ...], axis: int, note: str = "", **more: object) -> Case:
        """int8 weights have a scale for each channel; uint8 weights have one, and a zero point."""
        channels = shape[axis]
        scales = tuple(np.linspace(0.002, 0.004, channels if dtype == INT8 else 1).tolist())
        stored = Quantization(scales, (0,) * channels, axis) if dtype == INT8 else Quantization(scales, (121,))
        weights = Values(shape, dtype, low + 1, high + 1, True, stored)
        rounding = Rounding.SINGLE if note else Rounding.DOUBLE
        rescale = Rescale.from_scales([0.05 * scale / result.scale for scale in scales], rounding)
        op = kind(rescale=rescale, clamp=(low + 3, high), **more)
        return case(op, first, weights, Values((channels,), INT32, -5000, 5000, True), note=note, quantization=result)

    yield product(ops.Conv2D, x, (10, 3, 3, 12), 0, padding=SAME)
    yield product(ops.Conv2D, x, (10, 1, 1, 12), 0, "strided 1x1, rounding once", stride=(2, 2))
    yield product(ops.DepthwiseConv2D, x, (1, 3, 3, 12), 3, padding=SAME)
    yield product(ops.TransposeConv2D, x, (10, 3, 3, 12), 0, stride=(2, 2))
    yield product(ops.FullyConnected, replace(x, shape=(3, 37)), (11, 37), 0)
    yield product(ops.FullyConnected, replace(x, shape=(1, 601)), (11, 601), 0, "one deep row, rounding once")
    matrices = replace(x, shape=(2, 5, 7)), replace(x, shape=(2, 7, 9))
    yield case(ops.BatchMatMul(rescale=Rescale.from_scales([0.003])), *matrices, quantization=result)

    halves = Rescale.from_scales([0.5]), Rescale.from_scales([0.5])
    back = Rescale.from_scales([0.1 / (1 << 20) / result.scale])
    for kind in (ops.Add, ops.Sub):
        yield case(kind(left_shift=20, input_rescales=halves, rescale=back), x, x, quantization=result)
    yield case(ops.Mul(rescale=Rescale.from_scales([0.05 * 0.05 / result.scale])), x, x, quantization=result)
    yield case(ops.Maximum(), x, x)
    yield case(ops.Minimum(), x, x)
    yield case(ops.Relu6(), x)
    mean = ops.Mean(axes=(1, 2), rescale=Rescale.from_scales([0.05 / 63 / result.scale]))
    yield case(mean, x, quantization=result)
    yield case(ops.ArgMax(axes=(3,)), x)
    yield case(ops.Softmax(axis=3), x, quantization=Quantization((1 / 256,), (low,)))
    line = replace(x, shape=(2, 301))
    mean = ops.Mean(axes=(1,), rescale=Rescale.from_scales([0.5 / 301 / result.scale]))
    yield case(mean, line, note="long lines", quantization=result)
    yield case(ops.Softmax(axis=1), line, note="long lines", quantization=Quantization((1 / 256,), (low,)))

    yield case(ops.MaxPool2D(window=(3, 3), stride=(2, 2), padding=SAME), x)
    yield case(ops.AveragePool2D(window=(3, 3), stride=(2, 2), padding=SAME), x)
    yield case(ops.Resize(size=(18, 14), mode="linear", coordinates="half_pixel"), x)
    yield case(ops.Concat(axis=3), x, x)
    yield case(ops.Pad(pads=((0, 0), (1, 2), (3, 0), (0, 0)), value=middle - 9), x)
    yield case(ops.Reshape(shape=(2, 756)), x)
    yield case(ops.Transpose(permutation=(0, 3, 1, 2)), x)

    yield case(ops.Quantize(dtype=dtype), replace(IMAGE, low=-20, high=20), quantization=result)
    yield case(ops.Dequantize(), x)
    yield case(ops.Requantize(dtype=dtype, rescale=Rescale.from_scales([0.05 / result.scale])), x, quantization=result)
    yield case(ops.Lookup(dtype=dtype, table=tuple(low + i * 37 % 256 for i in range(256))), x, quantization=result)


def _sequences() -> Iterator[Case]:
    def integers(shape: tuple[int, ...], dtype: np.dtype, bound: int, scale: float, constant: bool = False) -> Values:
        return Values(shape, dtype, -bound, bound, constant, Quantization((scale,), (0,)))

    def totals(*shape: int, constant: bool = False) -> Values:
        return Values(shape, INT32, -8000, 8000, constant)

    each_gate = Rescale.from_scales([0.3, 0.2, 0.4, 0.25])
    op = ops.QuantizedLSTM(
        input_rescale=each_gate,
        gate_rescale=each_gate,
        hidden_rescale=Rescale.from_scales([2.0**-23]),
        hidden_zero_point=0,
        cell_bits=3,
    )
    inputs = [totals(4, 2, 20), integers((20, 5), INT8, 127, 0.01, constant=True), integers((2, 5), INT8, 127, 2.0**-7)]
    inputs += [integers((2, 5), INT16, 8000, 2.0**-12), totals(3, 4, 5, constant=True)]
    yield single(op, *inputs)
    fields = {**vars(op), "norm_rescale": each_gate, "least_variances": (1,) * 4}
    projected = ops.QuantizedProjectedLSTM(projection_rescale=Rescale.from_scales([0.005]), **fields)
    yield single(projected, *inputs, integers((5, 5), INT8, 127, 0.01, constant=True), totals(5, constant=True))
    svdf = ops.SVDF(rank=2, state_rescale=Rescale.from_scales([0.7]), rescale=Rescale.from_scales([1e-6]))
    weights, state = integers((6, 5), INT16, 8000, 0.001, constant=True), integers((2, 6, 5), INT16, 8000, 0.001)
    yield single(svdf, totals(2, 6), weights, totals(3, constant=True), state, note="int8")


def cases() -> Iterator[Case]:
    yield from _cases(INT8)
    yield from _cases(UINT8)
    yield from _sequences()
    yield single(ops.DynamicQuantize(), IMAGE)
    yield single(ops.QuantizeItems(), IMAGE)
    yield single(ops.QuantizeItems(levels="asymmetric"), IMAGE, note="asymmetric")
