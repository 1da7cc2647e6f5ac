"""A computation on open dimensions equals that on ints, for all sizes that its guards admit."""

import contextlib
import itertools
import operator

import numpy as np
import pytest

from neurun_py.ir.arithmetic import ceil_div, span_of
from neurun_py.ir.symbolic import Dim, ShapeRange, Tape, Trace, equal, formula, larger, smaller, typical
from neurun_py.ir.symbolic.terms import select, truncated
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


def test_an_estimate_never_becomes_a_number():
    _, (a,) = dims(a=3)
    with pytest.raises(TypeError):
        float(1 / a)


def test_a_span_is_that_of_a_slice():
    ends = [None, *range(-7, 8)]
    for extent, start, stop, step in itertools.product((0, 1, 5), ends, ends, (1, 2, -1, -3)):
        first, size, stride = span_of(extent, start, stop, step)
        assert [first + index * stride for index in range(size)] == list(range(extent)[start:stop:step])
