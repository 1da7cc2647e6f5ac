"""A transform of any length: at once, as a matrix of shorter ones, or as a convolution by Bluestein's method."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import smaller
from neurun_py.ir.tensor import COMPLEX64, FLOAT32
from neurun_py.kernels import budgets
from neurun_py.kernels.fourier.kernel import POINT, Fourier, Signals
from neurun_py.kernels.rule import CYCLE, STEP_SECONDS, Context, Rule
from neurun_py.simd import LANES, ceil_div, scratch, table

# A pass takes as many steps as its radix. Above this, the two longer transforms of a convolution are faster.
LARGEST_RADIX = 127
# A shorter line is not cut up, even where it leaves lanes idle.
LEAST_CUT_LENGTH = 256


def _radices(length: int) -> list[int] | None:
    radices = []
    for radix in (4, *range(2, LARGEST_RADIX + 1)):
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices if length == 1 else None


def _turns(numerators: np.ndarray, denominator: int) -> np.ndarray:
    """`exp(-2 pi i numerators / denominator)`, which is exact at each quarter of a turn."""
    return np.exp(-2j * np.pi * (numerators % denominator) / denominator).round(14)


def _chirp(length: int) -> np.ndarray:
    return _turns(np.arange(length) ** 2, 2 * length)


def _chirp_spectrum(length: int, padded: int) -> np.ndarray:
    taps = np.zeros(padded, complex)
    taps[:length] = taps[-np.arange(length)] = _chirp(length).conj()
    return np.fft.fft(taps) / padded


def _seconds(values: int, length: int) -> float:
    return values * (4 + 4 * math.log2(length) / LANES) * CYCLE


class _Transforms:
    """Gathers the kernels that transform `count` signals."""

    def __init__(self, count: int, context: Context) -> None:
        self.kernels: list[Fourier] = []
        self._count, self._context = count, context

    def add(self, x: Signals, y: Signals, length: int) -> None:
        radices = _radices(length)
        if radices is None:
            self._convolve(x, y, length)
            return
        fits_cache = 2 * length * POINT * FLOAT32.itemsize <= budgets.FOURIER_BUFFERS
        if length < LEAST_CUT_LENGTH or (fits_cache and 2 * self._count >= LANES):
            self.add_lines(x, y, length, 1)
            return
        rows = 1
        for radix in sorted(radices, reverse=True):
            rows *= radix if (rows * radix) ** 2 <= 2 * length else 1
        self._as_matrix(x, y, rows, length // rows)

    def add_lines(self, x: Signals, y: Signals, length: int, signal_lines: int) -> None:
        lines, radices = self._count * signal_lines, _radices(length)
        assert radices is not None
        parts = self._context.parts(_seconds(lines * length, length), ceil_div(lines, LANES))
        kernel = Fourier(
            x=x,
            y=y,
            lines=lines,
            signal_lines=signal_lines,
            length=length,
            radices=table(radices),
            passes=len(radices),
            roots=self._table(("roots", length), lambda: _turns(np.arange(length), length)),
            space=scratch(2 * parts * length * POINT, FLOAT32),
            parts=parts,
        )
        self.kernels.append(kernel)

    def _as_matrix(self, x: Signals, y: Signals, rows: int, columns: int) -> None:
        """Transform the columns, turn each value, and transform the rows. The result is read down the columns."""
        length, between = rows * columns, self._scratch(rows * columns)
        turns = self._table(("turns", rows, columns), lambda: _turns(np.outer(range(rows), range(columns)), length))
        down = replace(between, line_step=1, step=columns, factors=turns)
        self.add_lines(replace(x, line_step=1, step=columns), down, rows, columns)
        self.add_lines(replace(between, line_step=columns), replace(y, line_step=1, step=rows), columns, rows)

    def _convolve(self, x: Signals, y: Signals, length: int) -> None:
        """With a chirp before it and after it, a transform is a convolution with that chirp's conjugate."""
        padded = 1 << (2 * length - 2).bit_length()
        spectrum = self._scratch(padded)
        chirp = self._table(("chirp", length), lambda: _chirp(length))
        taps = self._table(("chirp's spectrum", length), lambda: _chirp_spectrum(length, padded))
        self.add(replace(x, factors=chirp), replace(spectrum, factors=taps), padded)
        # The way back is the conjugate of the transform of the conjugate.
        conjugate = self._table(("chirp's conjugate", length), lambda: _chirp(length).conj())
        result = replace(y, factors=conjugate, scales=(y.scales[0], -y.scales[1]))
        self.add(replace(spectrum, scales=(1.0, -1.0)), result, padded)

    def _scratch(self, length: int) -> Signals:
        return Signals(data=scratch(2 * self._count * length, FLOAT32), parts=2, pitch=length, given=length)

    def _table(self, recipe: tuple[object, ...], compute: Callable[[], np.ndarray]) -> np.ndarray:
        return self._context.weights.packed(("fourier", *recipe), lambda: compute().astype(COMPLEX64).view(FLOAT32))


def _build_dft(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), op = nodes, nodes[0].op
    assert isinstance(op, ops.DFT)
    (*batch, pitch, parts), length = node.inputs[0].shape, int(op.length)
    x = Signals(data=context.weights.address(node.inputs[0]), parts=parts, pitch=pitch, given=smaller(pitch, length))
    *_, kept, result_parts = node.output.shape
    y = Signals(data=buffer(node.output), parts=result_parts, pitch=kept, given=kept)
    if op.inverse:
        x = replace(x, scales=(1.0, -1.0), period=length if op.onesided else None)
        y = replace(y, scales=(1 / length, -1 / length))
    transforms = _Transforms(math.prod(batch), context)
    transforms.add(x, y, length)
    return CompiledStep(transforms.kernels, method="FFT")


def _build_real(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), op = nodes, nodes[0].op
    assert isinstance(op, ops.RealFFT)
    (x,), length, bins = node.inputs, int(node.inputs[0].shape[-1]), node.output.shape[-1]
    samples = Signals(data=context.weights.address(x), parts=1, pitch=length, given=length)
    spectra = Signals(data=buffer(node.output, 0, FLOAT32), parts=2, pitch=bins, given=bins)
    across = _Transforms(x.type.size // length, context)
    across.add(samples, spectra, length)
    if op.rank == 1:
        return CompiledStep(across.kernels, method="FFT")
    height, down = int(x.shape[-2]), _Transforms(math.prod(x.shape[:-2]), context)
    columns = replace(spectra, pitch=height * bins, given=height * bins, line_step=1, step=bins)
    down.add_lines(columns, columns, height, bins)
    return CompiledStep([*across.kernels, *down.kernels], method="FFT")


def _dft_cost(node: Node, options: Options) -> float:
    assert isinstance(node.op, ops.DFT)
    length = int(node.op.length)
    return STEP_SECONDS + _seconds(math.prod(node.output.shape[:-2]) * length, length) * (1 if _radices(length) else 12)


def _real_cost(node: Node, options: Options) -> float:
    assert isinstance(node.op, ops.RealFFT)
    x = node.inputs[0]
    return STEP_SECONDS + sum(_seconds(x.type.size, int(length)) for length in x.shape[-node.op.rank :])


RULES = (
    Rule(operations=(ops.DFT,), build=_build_dft, cost=_dft_cost),
    Rule(operations=(ops.RealFFT,), build=_build_real, refusal=lambda node: None, cost=_real_cost),
)
