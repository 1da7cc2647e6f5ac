"""A formula gives the same on plain numbers, as stored code, in a table and in the native evaluator."""

import itertools
import math

import numpy as np
import pytest

from neurun_py.compiler.symbols import Symbols
from neurun_py.executable.formulas import FLOAT, INT, OPERATIONS, Formulas, run_on_arrays, spelled
from neurun_py.frontends.elements import element, has_formula
from neurun_py.ir import Constant, Node, Operand, TensorSpec, TensorType, ops
from neurun_py.ir.symbolic import Dim, Real, ShapeRange, Tape, Trace, equal, formula
from neurun_py.kernels.formulas import Evaluate
from neurun_py.kernels.quantized.lines import _share_of_scale
from neurun_py.semantics.quantized.rescaling import for_wide_totals, rescale_of
from neurun_py.semantics.registry import evaluate
from neurun_py.semantics.resampling import resize_taps
from neurun_py.simd import aligned
from support.lone_kernel import callable_of
from support.shared import seeds

INTS = [0, 1, -1, 2, -7, 12, 3 << 30, -(1 << 32), 3037000500, 1 << 62, -(1 << 62), (1 << 63) - 1, -(1 << 63)]
FLOATS = [0.0, -0.0, 0.5, -0.5, -1.5, 2.5, 0.1, 1e-42, 65520.0, 3e9, 2.0**52 - 0.5, 2.0**63, -(2.0**63), 1e39]
FLOATS += [math.inf, -math.inf, math.nan]


def natively(formulas):
    slots = aligned(formulas.initial)
    failed = callable_of(Evaluate(code=aligned(formulas.code), count=len(formulas.code), slots=slots))()
    return None if failed else slots


def same_bits(a, b, dtype=FLOAT):
    """Any NaN counts as any other."""
    a, b = np.asarray(a).view(dtype), np.asarray(b).view(dtype)
    return bool(((a.view(INT) == b.view(INT)) | ((a != a) & (b != b))).all())


@pytest.mark.parametrize("opcode", range(len(OPERATIONS)), ids=[each.name for each in OPERATIONS])
def test_each_operation_on_edge_values(opcode):
    operation, code = OPERATIONS[opcode], np.int32([[opcode, 3, 0, 1, 2]])
    values = INTS if operation.takes is INT else FLOATS
    for arguments in itertools.product(values[:5] if operation.arity == 3 else values, repeat=operation.arity):
        initial = np.array([*arguments, 0, 0, 0][:4], operation.takes).view(INT)
        expected, native = Formulas(initial, code).evaluate(()), natively(Formulas(initial, code))
        assert (expected is None) == (native is None), arguments
        if expected is not None:
            arrays = list(initial.reshape(4, 1, 1))
            run_on_arrays(code, arrays)
            assert same_bits(expected[3], native[3], operation.gives), arguments
            assert same_bits(expected[3], arrays[3], operation.gives), arguments


@pytest.mark.parametrize("seed", seeds(3))
def test_the_native_evaluator_on_random_code(seed):
    rng, failures = np.random.default_rng(seed), 0
    for _ in range(200):
        ints = rng.integers(-(1 << 62), 1 << 62, 4) >> rng.integers(25, 62, 4)
        initial = np.concatenate([ints, (rng.standard_normal(4) * 10.0 ** rng.integers(-3, 9, 4)).view(INT), [0] * 24])
        known, code = {INT: [0, 1, 2, 3], FLOAT: [4, 5, 6, 7]}, []
        for result, opcode in enumerate(rng.integers(len(OPERATIONS), size=24), 8):
            operation = OPERATIONS[opcode]
            code.append([opcode, result, *rng.choice(known[operation.takes], 3)])
            if operation.name != "float32_word":  # which would show a NaN's sign
                known[operation.gives].append(result)
        formulas = Formulas(initial, np.int32(code))
        expected, native = formulas.evaluate(()), natively(formulas)
        assert (expected is None) == (native is None)
        failures += expected is None
        assert expected is None or all(same_bits(expected[each], native[each], dtype) for dtype, each in known.items())
    assert 10 < failures < 190


def open_numbers(*examples):
    trace = Trace()
    numbers = [
        (Real if isinstance(value, float) else Dim)(trace, trace.add_input(n, f"x{n}", value, 1, (-math.inf, math.inf)))
        for n, value in enumerate(examples)
    ]
    return trace, numbers


def test_a_formula_cannot_branch():
    trace, (a,) = open_numbers(5)
    with pytest.raises(TypeError, match="cannot branch"):
        Tape(trace).slot(formula(lambda x: 1 if x > 3 else 2)(a))


def test_a_tape_that_fails_for_its_own_example_is_refused():
    trace, (a,) = open_numbers(5)
    for value in (a * (1 << 61), a + (1 << 70)):
        tape = Tape(trace)
        tape.slot(value)
        with pytest.raises(OverflowError):
            tape.finish()


def test_a_message_names_open_sizes():
    trace, (a,) = open_numbers(5)
    tape = Tape(trace)
    text = tape.text(("axes of ", 2 * a, " and ", 7))
    assert spelled(text, tape.finish().evaluate([21])) == "axes of 42 and 7"


def test_a_long_chain_of_formulas_needs_no_deep_stack():
    trace, (a,) = open_numbers(5)
    for _ in range(3000):
        a = formula(lambda x: x + 1)(a)
    tape = Tape(trace)
    slot = tape.slot(a)
    assert tape.finish().evaluate([7])[slot] == trace.evaluator({0: 7})(a) == 3007


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("coordinates", ops.Coordinates.__args__)
def test_open_tables_of_a_resize_are_the_fixed_ones(mode, coordinates):
    rng = np.random.default_rng(0)
    for antialias, arithmetic in itertools.product((False, True), ("onnx", "tflite")):

        def taps(size, extent, scale, antialias=antialias, arithmetic=arithmetic):
            scales = (scale, scale) if arithmetic == "onnx" else None
            settings = {"antialias": antialias, "exclude_outside": antialias, "arithmetic": arithmetic}
            op = ops.Resize(size=(size, size), mode=mode, coordinates=coordinates, scales=scales, **settings)
            return resize_taps(op, 0, extent)

        trace, numbers = open_numbers(9, 5, 1.8)
        tape = Tape(trace)
        tables = list(map(tape.table, taps(*numbers)))
        formulas = tape.finish()
        assert not trace.guards
        for size, extent in [(1, 7), (7, 1), *rng.integers(2, 300, (6, 2)).tolist()]:
            sizes = size, extent, size / extent
            for table, expected in zip(tables, taps(*sizes), strict=True):
                assert table.fill(formulas.evaluate(sizes)).tobytes() == expected.tobytes()


def test_the_share_of_a_products_scale_is_that_of_its_definition():
    rng = np.random.default_rng(0)
    for _ in range(3000):
        x, y = (float(np.float32(2.0 ** rng.choice([rng.uniform(-40, 40), rng.integers(-8, 8)]))) for _ in range(2))
        count = int(rng.choice([1, 2, 3, rng.integers(1, 5000)]))
        multiplier, shift = _share_of_scale(x, y, count)
        assert (math.ldexp(multiplier, -shift),) == for_wide_totals(rescale_of(x / y ** (1 / count))).scales


SAMPLES = {
    "f": [0.0, -0.0, 0.5, 1.5, 2.5, -2.5, 7.0, -0.3, 1e-6, 2049.0, 65519.0, 65520.0, 1e30, math.inf, math.nan],
    "i": [0, 1, -1, 2, 7, -7, 100, -128],
    "u": [0, 1, 2, 7, 200],
    "b": [0, 1],
}
TYPES = list(map(np.dtype, ["f2", "f4", "f8", "i1", "i8", "u1", "u4", "?"]))


def elementwise_nodes():
    plain = [kind for kind in ops.OPERATIONS.values() if issubclass(kind, ops.Unary | ops.Binary)]
    operations = [ops.Cast(dtype=dtype) for dtype in TYPES] + [ops.Clip(low=-2, high=6), ops.Add(clamp=(0, 6))]
    for kind in plain:
        try:
            operations.append(kind())
        except TypeError:  # it needs attributes
            continue
    for op, dtype in itertools.product(operations, TYPES):
        for exponent in (0.5, 2, -1) if isinstance(op, ops.Pow) else (None,):
            inputs = [Operand(0, "", TensorType((), dtype)) for _ in op.roles]
            if exponent:
                inputs[1].constant = Constant.of(np.array(exponent).astype(dtype))
            try:
                (result,) = op.result_types([x.type for x in inputs])
            except ops.InvalidOperation:
                continue
            yield Node(op, tuple(inputs), (Operand(0, "", result),))


def test_each_followed_operation_gives_the_bits_of_its_definition():
    nodes = list(filter(has_formula, elementwise_nodes()))
    assert len(nodes) > 200
    for node in nodes:
        choices = [[x.data.item()] if x.constant else SAMPLES[x.dtype.kind] for x in node.inputs]
        with np.errstate(all="ignore"):
            cases = [list(map(np.array, case, [x.dtype for x in node.inputs])) for case in itertools.product(*choices)]
        if node.op.name in ("Div", "Mod", "FloorDiv", "FloorMod") and node.output.dtype.kind != "f":
            cases = [case for case in cases if case[1]]
        served = []
        for case in cases:
            sizes = [float(x) if x.dtype.kind == "f" else int(x) for x in case]
            if not any(shapes.holds(dict(enumerate(sizes))) for shapes, _, _ in served):
                trace, numbers = open_numbers(*sizes)
                given = [size if x.constant else n for x, size, n in zip(node.inputs, sizes, numbers, strict=True)]
                result, tape = element(node, given), Tape(trace)
                served.append((ShapeRange(trace), tape.slot(result), tape.finish()))
            slot, formulas = next(rest for shapes, *rest in served if shapes.holds(dict(enumerate(sizes))))
            dtype = FLOAT if node.output.dtype.kind == "f" else INT
            actual, expected = formulas.evaluate(sizes).view(dtype)[slot], evaluate(node, case)[0].astype(dtype)
            may_differ_in_sign = node.op.name in ("Maximum", "Minimum", "Clip", "Relu", "Relu6", "Add", "Pow")
            assert same_bits(actual, expected, dtype) or (may_differ_in_sign and actual == expected), (node.op, case)
        assert len(served) == 1 or node.output.dtype.kind != "f"


def bound_by_value(values, exact=False):
    feed = {"x": np.zeros(40, np.float32), "v": np.array(values)}
    symbols = Symbols({"v": TensorSpec("v", (len(values),), feed["v"].dtype)}, feed, exact)
    symbols.bind_value("v")
    return symbols.trace, symbols.binding.shapes["x"][0], *symbols.binding.values["v"]


@pytest.mark.parametrize(
    ("values", "use", "holds"),
    [
        ([16000], lambda length, v: equal(v, 16000) and int(v), False),
        ([7], lambda length, v: (v > 3, int(length), int(v // 7), v + length), False),
        ([7], lambda length, v: int(v), True),
        ([7], lambda length, v: range((v + length) // 3), True),
        ([1 << 40], lambda length, v: None, True),
        ([1.0, 2.5], lambda length, a, b: (float(a), b > 2), False),
        ([2.5], lambda length, v: float(formula(lambda x: 2 * x)(v)), True),
    ],
)
def test_a_trace_knows_when_it_holds_a_value_of_an_input(values, use, holds):
    trace, *numbers = bound_by_value(values)
    use(*numbers)
    assert bool(trace.pinned_values) == holds


def test_an_exact_binding_holds_its_values():
    cases = [[0, 1, -1], [0, 5], [1.0], [0.5]]
    assert [bool(bound_by_value(values, exact=True)[0].pinned_values) for values in cases] == [False, True] * 2
