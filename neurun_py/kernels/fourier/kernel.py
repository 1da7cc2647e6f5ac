"""Stockham's FFT, with one line in each lane. Each pass moves the points to the other of two buffers, in order."""

from collections.abc import Sequence
from typing import Any

from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    ceil_div,
    fma,
    load,
    parameters,
    routine,
    share,
    static,
    store,
    unrolled,
    where,
    zeros,
)

POINT = 2 * LANES  # floats in a buffer: the real parts, then the imaginary ones
# A line moves this many values before the next has its turn, so that both sides stay in the cache.
_RUN = 32

Complex = tuple[Vector, Vector]


@parameters
class Signals:
    """Each signal holds some lines, and a line's value `index` lies at `line * line_step + index * step`."""

    data: Pointer
    parts: int = static()  # of a value: 1 where it is real
    pitch: int  # in values, from one signal to the next
    given: int  # beyond so many values of a signal, zeros are read and nothing is written
    line_step: int = 0
    step: int = 1
    factors: Pointer | None = None  # a complex one for each value of a signal
    scales: tuple[float, float] = (1.0, 1.0)  # of the real and the imaginary part, on their way in or out
    # Where it is set, the values beyond half of this length are the conjugates of those before.
    period: int | None = None


@unrolled
def _times(value: Complex, factor: Pointer) -> Complex:
    real, imaginary = value
    return fma(real, factor[0], -imaginary * factor[1]), fma(real, factor[1], imaginary * factor[0])


@unrolled
def _read(x: Signals, signal: Pointer, position: Any, point: Pointer) -> None:
    source, imaginary_scale = position, x.scales[1]
    if x.period is not None:
        is_mirrored = 2 * position > x.period
        source = where(is_mirrored, x.period - position, position)
        imaginary_scale = where(is_mirrored, -imaginary_scale, imaginary_scale)
    is_given = (source < x.given) & (True if x.period is None else position < x.period)
    stored = signal + where(is_given, source, 0) * x.parts
    value = stored[0] * x.scales[0], stored[1] * imaginary_scale if x.parts == 2 else 0.0
    if x.factors is not None:
        value = _times(value, x.factors + 2 * where(is_given, position, 0))
    point[0], point[LANES] = (where(is_given, part, 0.0) for part in value)


@unrolled
def _write(y: Signals, signal: Pointer, position: Any, point: Pointer) -> None:
    value = point[0], point[LANES]
    if y.factors is not None:
        value = _times(value, y.factors + 2 * position)
    for part in range(y.parts):
        signal[position * y.parts + part] = value[part] * y.scales[part]


@unrolled
def _load(point: Pointer) -> Complex:
    return load(point), load(point + LANES)


@unrolled
def _store(point: Pointer, value: Complex) -> None:
    store(point, value[0])
    store(point + LANES, value[1])


def _sum_and_difference(a: Complex, b: Complex) -> tuple[Complex, Complex]:
    return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])


@unrolled
def _butterfly_of_four(source: Pointer, gap: Any, target: Pointer, step: Any, roots: Sequence[Pointer]) -> None:
    a, b, c, d = (_load(source + number * gap) for number in range(4))
    (even_sum, even_difference), (odd_sum, odd_difference) = _sum_and_difference(a, c), _sum_and_difference(b, d)
    first, third = _sum_and_difference(even_sum, odd_sum)
    second, fourth = _sum_and_difference(even_difference, (odd_difference[1], -odd_difference[0]))
    _store(target, first)
    for number, (value, root) in enumerate(zip((second, third, fourth), roots, strict=True), 1):
        _store(target + number * step, _times(value, root))


@unrolled
def _add_term(total: Complex, point: Pointer, root: Pointer) -> Complex:
    real, imaginary = _load(point)
    return fma(imaginary, -root[1], fma(real, root[0], total[0])), fma(imaginary, root[0], fma(real, root[1], total[1]))


@routine
def _pass(kernel: "Fourier", radix: int, done: int, source: Pointer, target: Pointer) -> None:
    """`done` is the product of the radices before."""
    roots, share_of_line = kernel.roots, kernel.length // radix
    gap, step = share_of_line * POINT, done * POINT
    for start in range(0, share_of_line, done):
        if radix == 4:
            turns = roots + 2 * start, roots + 4 * start, roots + 6 * start
            for index in range(done):
                place = target + (4 * start + index) * POINT
                _butterfly_of_four(source + (start + index) * POINT, gap, place, step, turns)
        else:
            for output in range(radix):
                for index in range(done):
                    total, root = _load(source + (start + index) * POINT), 0
                    for term in range(1, radix):
                        root += output * share_of_line
                        root = where(root < kernel.length, root, root - kernel.length)
                        total = _add_term(total, source + ((start + index) * POINT + term * gap), roots + 2 * root)
                    place = target + ((radix * start + index) * POINT + output * step)
                    _store(place, _times(total, roots + 2 * output * start))


@parameters
class Fourier(Kernel):
    x: Signals
    y: Signals
    lines: int
    signal_lines: int
    length: int
    radices: Pointer  # whose product is the length
    passes: int
    roots: Pointer  # exp(-2 pi i n / length)
    space: Pointer

    def run(self, worker: int, workers: int) -> None:
        x, y, length = self.x, self.y, self.length
        first, last = share(ceil_div(self.lines, LANES), worker, workers)
        for group in range(first, last):
            points = self.space + 2 * worker * length * POINT
            spare, lanes = points + length * POINT, min(self.lines - group * LANES, LANES)
            if lanes < LANES:  # leftovers in the idle lanes could be subnormal, and slow
                for index in range(length):
                    _store(points + index * POINT, (zeros(), zeros()))
            first_signal, first_line = group * LANES // self.signal_lines, group * LANES % self.signal_lines
            for start in range(0, length, _RUN):
                signal, line = x.data + first_signal * x.pitch * x.parts, first_line
                for lane in range(lanes):
                    for index in range(start, min(start + _RUN, length)):
                        _read(x, signal, line * x.line_step + index * x.step, points + (index * POINT + lane))
                    signal, line = _next_line(self, x, signal, line)
            done = 1
            for number in range(self.passes):
                _pass(self, self.radices[number], done, points, spare)
                points, spare, done = spare, points, done * self.radices[number]
            for start in range(0, min(length, y.given), _RUN):
                signal, line = y.data + first_signal * y.pitch * y.parts, first_line
                for lane in range(lanes):
                    for index in range(start, min(start + _RUN, length)):
                        position = line * y.line_step + index * y.step
                        if position < y.given:
                            _write(y, signal, position, points + (index * POINT + lane))
                    signal, line = _next_line(self, y, signal, line)


@unrolled
def _next_line(kernel: Fourier, signals: Signals, signal: Pointer, line: Any) -> tuple[Pointer, Any]:
    is_last = line + 1 == kernel.signal_lines
    return signal + where(is_last, signals.pitch * signals.parts, 0), where(is_last, 0, line + 1)
