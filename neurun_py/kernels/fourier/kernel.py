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
    local,
    maximum,
    minimum,
    parameters,
    routine,
    share,
    shuffle,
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
        signals, lines = local(LANES, "int64"), local(LANES, "int64")
        first, last = share(ceil_div(self.lines, LANES), worker, workers)
        for group in range(first, last):
            for lane in range(LANES):  # spare lanes share the last line's place
                number = min(group * LANES + lane, self.lines - 1)
                signals[lane], lines[lane] = number // self.signal_lines, number % self.signal_lines
            points = self.space + 2 * worker * self.length * POINT
            spare, lanes = points + self.length * POINT, min(self.lines - group * LANES, LANES)
            _move_in(self, signals, lines, lanes, points)
            done = 1
            for number in range(self.passes):
                _pass(self, self.radices[number], done, points, spare)
                points, spare, done = spare, points, done * self.radices[number]
            _move_out(self, signals, lines, lanes, points)


def _transposed(vectors: Sequence[Vector]) -> Sequence[Vector]:
    """A square of vectors, by repeated zipping."""
    half = LANES // 2
    zips = [[first + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for first in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [shuffle(vectors[row], vectors[row + half], picks) for row in range(half) for picks in zips]
    return vectors


@unrolled
def _in_squares(kernel: Fourier, side: Signals) -> Any:
    """How many of each line's first values lie side by side, and need no factor. Those move a square at a time."""
    if side.factors is not None:
        return kernel.length * 0
    count = minimum(kernel.length, side.given - (kernel.signal_lines - 1) * side.line_step)
    count = count if side.period is None else minimum(count, side.period // 2 + 1)
    return where(side.step == 1, maximum(count, 0) & -(LANES // side.parts), 0)


@unrolled
def _square(side: Signals, signals: Pointer, lines: Pointer, index: Any) -> list[Pointer]:
    places = [signals[lane] * side.pitch + lines[lane] * side.line_step + index for lane in range(LANES)]
    return [side.data + place * side.parts for place in places]


@unrolled
def _read_square(x: Signals, sources: Sequence[Pointer], points: Pointer) -> None:
    rows = [row * x.scales[number % x.parts] for number, row in enumerate(_transposed(list(map(load, sources))))]
    for index in range(LANES // x.parts):
        _store(
            points + index * POINT, (rows[2 * index], rows[2 * index + 1]) if x.parts == 2 else (rows[index], zeros())
        )


@unrolled
def _write_square(y: Signals, targets: Sequence[Pointer], points: Pointer) -> None:
    values = [_load(points + index * POINT) for index in range(LANES // y.parts)]
    rows = [value[part] * y.scales[part] for value in values for part in range(y.parts)]
    # The last line itself is written after the spare lanes that share its place.
    for target, line in reversed(list(zip(targets, _transposed(rows), strict=True))):
        store(target, line)


@routine
def _move_in(kernel: Fourier, signals: Pointer, lines: Pointer, lanes: int, points: Pointer) -> None:
    x, done = kernel.x, _in_squares(kernel, kernel.x)
    for index in range(0, done, LANES // x.parts):
        _read_square(x, _square(x, signals, lines, index), points + index * POINT)
    if lanes < LANES:  # leftovers in the spare lanes could be subnormal, and slow
        for index in range(done, kernel.length):
            _store(points + index * POINT, (zeros(), zeros()))
    for start in range(done, kernel.length, _RUN):
        for lane in range(lanes):
            signal, first = x.data + signals[lane] * x.pitch * x.parts, lines[lane] * x.line_step
            for index in range(start, min(start + _RUN, kernel.length)):
                _read(x, signal, first + index * x.step, points + (index * POINT + lane))


@routine
def _move_out(kernel: Fourier, signals: Pointer, lines: Pointer, lanes: int, points: Pointer) -> None:
    y, done, stop = kernel.y, _in_squares(kernel, kernel.y), min(kernel.length, kernel.y.given)
    for index in range(0, done, LANES // y.parts):
        _write_square(y, _square(y, signals, lines, index), points + index * POINT)
    for start in range(done, stop, _RUN):
        for lane in range(lanes):
            signal, first = y.data + signals[lane] * y.pitch * y.parts, lines[lane] * y.line_step
            for index in range(start, min(start + _RUN, stop)):
                if first + index * y.step < y.given:
                    _write(y, signal, first + index * y.step, points + (index * POINT + lane))
