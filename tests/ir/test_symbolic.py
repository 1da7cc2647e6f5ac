"""A computation on open dimensions equals that on ints, for all sizes that its guards admit."""

import contextlib
import itertools
import operator

import numpy as np
import pytest

from neurun_py.ir.arithmetic import ceil_div, span_of
from neurun_py.ir.symbolic import (
    Dim,
    ShapeRange,
    Tape,
    Trace,
    clamped,
    equal,
    formula,
    from_function,
    larger,
    smaller,
    typical,
)
from neurun_py.ir.symbolic.terms import select, truncated
from neurun_py.simd import Fixed, Kernel, parameters, static
from neurun_py.simd.block import flatten
from support.shared import seeds

OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, ceil_div, smaller, larger, min),
    lambda a, b: a + 1 if equal(a, b) else b,
    lambda a, b: a if a == 1 else -b,
    lambda a, b: a * b // b,
    formula(lambda a, b: select((a < b) | (b % 3 == 1), truncated(a * 0.7), b - a)),
]


def dims(**sizes):
    trace = Trace()
    return trace, [Dim(trace, trace.add_input(name, name, size, 100, (2, 4095))) for name, size in sizes.items()]


def computed(seed, inputs):
    rng, values = np.random.default_rng(seed), list(inputs)
    for _ in range(8):
        a, b = (values[index] for index in rng.integers(len(values), size=2))
        values.append(
            OPERATIONS[rng.integers(len(OPERATIONS))](a, int(rng.integers(-2, 6)) if rng.random() < 0.5 else b)
        )
    return values


@pytest.mark.parametrize("batch", seeds(4))
def test_random_arithmetic(batch):
    checked = 0
    for seed in range(100 * batch, 100 * batch + 100):
        example = {"a": 2 + seed % 7, "b": 2 + seed % 5}
        trace, inputs = dims(**example)
        with contextlib.suppress(ZeroDivisionError):
            computed(seed, example.values())
            results = computed(seed, inputs)
            shapes, tape = ShapeRange(trace), Tape(trace)
            holds, prefix = tape.guards(), len(tape)
            slots, formulas = list(map(tape.slot, results)), tape.finish()
            assert shapes.holds(example)
            grid = dict(zip("ab", np.ix_(range(2, 12), range(2, 12)), strict=True))
            inside = np.broadcast_to(shapes.holds_for_each(grid), (10, 10))
            for a, b in itertools.product(range(2, 12), repeat=2):
                with contextlib.suppress(ZeroDivisionError):
                    expected = computed(seed, (a, b))
                    assert shapes.holds({"a": a, "b": b}) == inside[a - 2, b - 2]
                    guarded = formulas.evaluate((a, b), prefix)
                    assert (guarded is not None and guarded[holds] == 1) == inside[a - 2, b - 2]
                    if inside[a - 2, b - 2]:
                        values = formulas.evaluate((a, b))
                        assert [values[slot] for slot in slots] == expected, (seed, a, b)
                        checked += 1
    assert checked > 2000


def test_strides_compose_and_leave_no_guard():
    trace, (height,) = dims(height=37)
    assert ceil_div(ceil_div(height, 2), 2) == -(-height // 4)
    assert str(ceil_div(height, 4)) == "floor((height+3)/4)"
    assert height % 4 < 4 and typical(height // 3) == 33
    assert not trace.guards


def test_dimensions_that_are_equal_by_chance_stay_apart_until_the_model_needs_them_equal():
    trace, (a, b) = dims(a=5, b=5)
    assert a != b and not trace.guards
    assert equal(a, b) and a * b == a * a
    assert [ShapeRange(trace).holds({"a": 7, "b": b}) for b in (7, 8)] == [True, False]


def test_asking_for_an_int_pins_the_dimension():
    trace, (a,) = dims(a=3)
    assert list(range(a)) == [0, 1, 2] and a + 1 == 4
    assert [ShapeRange(trace).holds({"a": size}) for size in (3, 4)] == [True, False]


@pytest.mark.parametrize(
    "estimate_of",
    [
        lambda a: 1 / a,
        typical,
        lambda a: ceil_div(4096, typical(a)) % 7 * 2 + 1,
        lambda a: typical(a) * a,
        lambda a: formula(lambda x, y: x + y)(a, typical(a)),
        lambda a: formula(lambda x: (truncated(x), x))(a * 0.5)[0],
        lambda a: formula(lambda x: (x, 1))(typical(a))[1],
    ],
)
def test_an_estimate_becomes_a_number_only_by_being_clamped(estimate_of):
    trace, (a,) = dims(a=3)
    estimate = estimate_of(a)
    uses = [int, float, range, np.zeros, Fixed, Tape(trace).slot, lambda x: clamped(1, x)]
    uses += [lambda x: flatten(Kernel(parts=x), []), lambda x: flatten(Tile(rows=x), [])]
    uses += [lambda x: Tape(trace).table(from_function(operator.add, (a,), np.int64, x))]
    for use in uses:
        with pytest.raises(TypeError):
            flatten(use(estimate), [])
    assert 2 <= trace.evaluator({"a": 9})(clamped(estimate, 2, 5) + a) - 9 <= 5
    assert not trace.guards


@parameters
class Tile:
    rows: int = static()


def test_a_typical_extent_is_never_below_its_bounds():
    trace, (a, b, c) = dims(a=500, b=7, c=9)
    extents = [a - 400, c - b]
    assert all(extent > 1 for extent in extents)
    assert min(typical(extents)) == 2 and typical(extents[0] * b) >= 1 and typical(extents[0] * extents[1]) >= 1
    trace.enlarge_typical([extent.terms for extent in extents])
    assert typical(extents) == [400, 100]


def test_a_long_sum_is_one_term_and_keeps_its_value():
    sizes = {f"n{number}": 2 + number for number in range(200)}
    trace, terms = dims(**sizes)
    total = sum(4 * term for term in terms)
    assert len(total.terms) <= 32 and total % 4 == 0 and total >= 1600 and not trace.guards
    tape = Tape(trace)
    slot = tape.slot(total)
    assert tape.finish().evaluate([3] * 200)[slot] == 2400


def test_a_span_is_that_of_a_slice():
    ends = [None, *range(-7, 8)]
    for extent, start, stop, step in itertools.product((0, 1, 5), ends, ends, (1, 2, -1, -3)):
        first, size, stride = span_of(extent, start, stop, step)
        assert [first + index * stride for index in range(size)] == list(range(extent)[start:stop:step])
