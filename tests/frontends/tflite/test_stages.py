"""Open dimensions, and shapes, branches and loops that depend on the data."""

import numpy as np
import pytest

import neurun_py
from neurun_py.compat import Interpreter
from neurun_py.session import inside
from support.compare import assert_close
from support.peers import invoke, litert_interpreter, run_litert
from support.shared import shared_path
from support.tflite_builder import SAME, Scale, TfliteBuilder
from support.tflite_layers import assign, resource, running_sum

BACKENDS = pytest.mark.parametrize("backend", ["reference", "cpu"])
PLAIN = {"fusedActivationFunction": 0}
rng = np.random.default_rng(0)


def noise(*shape):
    return rng.uniform(-1, 1, shape).astype(np.float32)


def ints(b, *shape):
    return b.tensor(shape, "int32")


def open_input(b, signature, dtype="float32", scale=None, name="x"):
    x = b.input([1 if extent < 0 else extent for extent in signature], dtype, scale, name)
    x.record.shapeSignature = list(signature)
    return x


def extent(b, x, axis):
    shape = b.op("SHAPE", x, out=ints(b), outType=2)
    return b.op("STRIDED_SLICE", shape, [axis], [axis + 1], [1], shrinkAxisMask=1)


def is_positive(b, x):
    return b.op("GREATER", b.op("SUM", x, [0], keepDims=False), 0.0, out=b.tensor((), "bool"))


def count_of_positives(b, x):
    flags = b.op("CAST", b.op("GREATER", x, 0.0, out=b.tensor((), "bool")), out=ints(b))
    return b.op("SUM", flags, [0], keepDims=False)


def check(b, outputs, feeds, config):
    model = b.finish(*outputs)
    session = neurun_py.load(model, {"backends": [config]} if isinstance(config, str) else config)
    for feed in feeds:
        assert_close(session.run(feed), run_litert(model, feed))
    return session


def range_plans(session):
    """The number of plans of the first stage beside that for the declared shapes, of which none may be exact."""
    plans = inside(session).plans.plans
    assert [plan.executable.why_exact for plan in plans] == [""] * len(plans)
    return sum(plan.compiled.get().program.plan.range is not None for plan in plans)


@BACKENDS
def test_shape_arithmetic_on_an_open_length_takes_one_plan(backend):
    b = TfliteBuilder()
    x = open_input(b, (-1, 6))
    n = extent(b, x, 0)
    twice = b.op("MUL", n, 2, **PLAIN)
    pair = b.op("PACK", n, 3, valuesCount=2)
    pads = b.op("RESHAPE", b.op("PACK", n, 0, 1, 2, valuesCount=4), [2, 2])
    outputs = [
        b.op("RESHAPE", x, b.op("PACK", twice, -1, valuesCount=2)),
        b.op("STRIDED_SLICE", x, [0, 1], [0, 5], [-1, 2], beginMask=1, endMask=1),
        b.op("STRIDED_SLICE", x, [-1], [0], [1], shrinkAxisMask=1),
        b.op("SLICE", x, [0, 2], pair),
        b.op("RANGE", b.constant(1), twice, 1),
        b.op("RANGE", b.constant(0.0), b.op("CAST", n, out=b.tensor()), 1.0),
        b.op("FILL", pair, 0.5, out=b.tensor()),
        b.op("TILE", x, pair),
        b.op("PAD", x, pads),
        b.op("ONE_HOT", b.constant([0, 3]), n, 1.0, 0.0, out=b.tensor(), axis=-1),
        b.op("DYNAMIC_UPDATE_SLICE", x, noise(1, 2), pair),
        pair,
    ]
    session = check(b, outputs, [{"x": noise(rows, 6)} for rows in (9, 3, 40, 17, 1)], backend)
    assert range_plans(session) == 1
    assert session.inputs[0].shape == (1, 6)
    with pytest.raises(neurun_py.InputError, match=r"\[\?, 6\], not \[3, 5\]"):
        session.run(noise(3, 5))


@BACKENDS
def test_same_padding_and_resizing_on_open_images_take_one_plan(backend):
    b = TfliteBuilder()
    x = open_input(b, (1, -1, -1, 4))
    strides = {"padding": SAME, "strideH": 2, "strideW": 2}
    small = b.op("CONV_2D", x, noise(8, 3, 3, 4), noise(8), **strides, dilationHFactor=1, dilationWFactor=1)
    size = b.op("PACK", extent(b, x, 1), extent(b, x, 2), valuesCount=2)
    outputs = [
        b.op("MAX_POOL_2D", small, **strides, filterHeight=3, filterWidth=3),
        b.op("RESIZE_BILINEAR", small, size),
    ]
    feeds = [{"x": noise(1, *size, 4)} for size in [(30, 41), (33, 32), (64, 27), (45, 45)]]
    assert range_plans(check(b, outputs, feeds, backend)) == 1


@BACKENDS
def test_a_quantised_mean_over_an_open_length_takes_one_plan(backend):
    b = TfliteBuilder()
    y = b.op("MEAN", open_input(b, (1, -1, 8), "int8", Scale(0.1, 3)), [1], out=b.tensor((), "int8", Scale(0.03)))
    feeds = [{"x": rng.integers(-128, 128, (1, n, 8), np.int8)} for n in (5, 64, 33, 200)]
    assert range_plans(check(b, [y], feeds, backend)) == 1


def test_the_mel_spectrogram_takes_any_length_in_one_plan():
    path = shared_path("models/streaming/mel_spectrogram.tflite")
    session, interpreter = neurun_py.load(path), Interpreter(str(path))
    (spec,) = session.inputs
    for length in (1280, 1760, 4001, 2222, 3000):
        feed = {spec.name: noise(1, length) * 1000}
        expected = run_litert(path, feed)
        assert_close(session.run(feed), expected, 1e-4)
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], (1, length))
        interpreter.allocate_tensors()
        assert_close(invoke(interpreter, feed), expected, 1e-4)
    assert range_plans(session) == 1
    (plans,) = interpreter._neurun_subgraphs[0]._loaded[1]._plans.values()
    assert len(plans.plans) == 2  # that for the first length, and one for all others
    assert "Conv2D" in neurun_py.load(path).lir()


def test_an_input_that_decides_a_shape_stays_an_input():
    b = TfliteBuilder()
    count = b.input((), "int32", name="count")
    y = b.op("EXP", b.op("CAST", b.op("RANGE", b.constant(0), count, 1), out=b.tensor()))
    session = check(b, [y], [{"count": np.array(n, np.int32)} for n in (3, 7, 5)], "cpu")
    assert len(inside(session).plans.plans) == 1
    assert len(session.describe()["steps"]) > 1


@BACKENDS
def test_where_and_unique_end_a_stage(backend):
    b = TfliteBuilder()
    x, ids = b.input((6, 5), name="x"), b.input((40,), "int8", Scale(0.5, 3), name="ids")
    places = b.op("WHERE", b.op("GREATER", x, 0.0, out=b.tensor((), "bool")), out=b.tensor((), "int64"))
    distinct, which = b.op("UNIQUE", ids, out=[b.tensor((), "int8", ids.scale), ints(b)], idxOutType=2)
    outputs = [b.op("NEG", b.op("GATHER_ND", x, places)), places, b.op("DEQUANTIZE", distinct, out=b.tensor()), which]
    feeds = [{"x": noise(6, 5) + shift, "ids": rng.integers(-n, n, 40, np.int8)} for shift, n in [(0, 4), (2, 90)]]
    results = check(b, outputs, feeds, backend).run({"x": noise(6, 5) - 2, "ids": np.zeros(40, np.int8)})
    assert [each.shape for each in results.values()] == [(0,), (0, 2), (1,), (40,)]  # LiteRT cannot return the first


@BACKENDS
@pytest.mark.parametrize("sigma", [None, 0.0, 0.5])
def test_non_max_suppression(backend, sigma):
    b = TfliteBuilder()
    boxes, scores = open_input(b, (-1, 4), name="boxes"), open_input(b, (-1,), name="scores")
    settings = b.input((), "int32", name="most"), b.input((), name="overlap"), 0.1
    if sigma is None:
        outputs = b.op("NON_MAX_SUPPRESSION_V4", boxes, scores, *settings, out=[ints(b), ints(b)])
    else:
        outputs = b.op("NON_MAX_SUPPRESSION_V5", boxes, scores, *settings, sigma, out=[ints(b), b.tensor(), ints(b)])
    feeds = [
        {"boxes": noise(n, 4), "scores": noise(n), "most": np.array(most, np.int32), "overlap": np.array(overlap, "f")}
        for n, most, overlap in [(63, 60, 0.5), (9, 20, 0.3), (50, 3, 1), (60, 40, 0), (30, 10, 0.4)]
    ]
    feeds[-1]["boxes"][feeds[-1]["scores"].argsort()[-3], :] = 0  # without area
    assert range_plans(check(b, outputs, feeds, backend)) == 1


@BACKENDS
def test_a_computed_count_binds_the_next_stage(backend):
    b = TfliteBuilder()
    x = b.input((100,), name="x")
    count = count_of_positives(b, x)
    outputs = [
        b.op("RANGE", b.constant(0), count, 1),
        b.op("NEG", b.op("SLICE", x, [0], b.op("RESHAPE", count, [1]))),
        *b.op("TOPK_V2", x, count, out=[b.tensor(), ints(b)]),
    ]
    session = check(b, outputs, [{"x": noise(100) + shift} for shift in (0, 0.3, -0.4)], backend)
    (rest,) = inside(session).plans.latest.plan.inner
    assert len(rest.plans) == 1


def branch_on_data(b, x):
    then, otherwise = TfliteBuilder(b), TfliteBuilder(b)
    then.set_outputs(then.op("MUL", then.input((3,)), then.input((3,)), **PLAIN))
    otherwise.set_outputs(otherwise.op("CONCATENATION", otherwise.input((3,)), otherwise.input((3,)), axis=0))
    choice = {"thenSubgraphIndex": then.index, "elseSubgraphIndex": otherwise.index}
    return b.op("IF", is_positive(b, x), x, noise(3), out=b.tensor((3,), name="chosen"), **choice)


@BACKENDS
def test_a_branch_on_data_may_change_the_shape(backend):
    b = TfliteBuilder()
    y = b.op("TANH", branch_on_data(b, b.input((3,), name="x")))
    session = check(b, [y], [{"x": noise(3) + shift} for shift in (1, -1, 1)], backend)
    assert '(IF "chosen"), else, stage 1' in session.lir()


def test_pins_reach_into_bodies_and_later_stages():
    b = TfliteBuilder()
    y = b.op("TANH", branch_on_data(b, b.input((3,), name="x")), out=b.tensor(name="y"))
    config = {"backends": ["cpu"], "nodes": {"chosen": "reference", "y": "acl_like"}}
    steps = check(b, [y], [{"x": noise(3) + 1}], config).describe()["steps"]
    placed = {step["op"]: step.get("backend") for step in steps}
    assert [placed[op] for op in ("ReduceSum", "Mul", "Concat", "Tanh")] == [
        "cpu",
        "reference",
        "reference",
        "acl_like",
    ]


def counted_loop(b, limit, x, step_of, *extra):
    """`x = step_of(body, x, step, *extra)`, `limit` times."""
    test, body = TfliteBuilder(b), TfliteBuilder(b)

    def arguments(graph):
        found = [graph.input((), "int32"), graph.input((), "int32"), graph.input(x.shape)]
        for each in extra:
            found.append(graph.input(each.shape))
            found[-1].record.type = each.record.type
        return found

    test.set_outputs(test.op("LESS", *arguments(test)[:2], out=test.tensor((), "bool")))
    step, end, state, *others = arguments(body)
    body.set_outputs(body.op("ADD", step, 1, **PLAIN), end, step_of(body, state, step, *others), *others)
    out = [ints(b), ints(b), b.tensor(x.shape), *[b.tensor(each.shape) for each in extra]]
    for result, each in zip(out[3:], extra, strict=True):
        result.record.type = each.record.type
    return b.op("WHILE", 0, limit, x, *extra, out=out, condSubgraphIndex=test.index, bodySubgraphIndex=body.index)[2]


def dense_step(body, x, step, weights):
    return body.op("TANH", body.op("FULLY_CONNECTED", x, weights, None, out=body.tensor(x.shape), **PLAIN))


@BACKENDS
@pytest.mark.parametrize(("count", "is_unrolled"), [(3, True), (16, True), (17, False), (400, False)])
def test_only_a_short_loop_is_unrolled(backend, count, is_unrolled):
    b = TfliteBuilder()
    y = counted_loop(
        b, count, b.input((1, 4), name="x"), dense_step, b.constant(np.eye(4, dtype="f") + noise(4, 4) / 9)
    )
    session = check(b, [y], [{"x": noise(1, 4)}], backend)
    products = [step for step in session.describe()["steps"] if step["op"] == "FullyConnected"]
    assert len(products) == (count if is_unrolled else 1)


@BACKENDS
def test_a_loop_over_an_open_length_takes_one_plan(backend):
    def add_row(body, total, step, rows):
        row = body.op("SLICE", rows, body.op("PACK", step, 0, valuesCount=2), [1, 4])
        return body.op("ADD", total, row, out=body.tensor((1, 4)), **PLAIN)

    b = TfliteBuilder()
    x = open_input(b, (-1, 4))
    y = counted_loop(b, extent(b, x, 0), b.constant(noise(1, 4)), add_row, x)
    assert range_plans(check(b, [y], [{"x": noise(n, 4)} for n in (5, 9, 30, 2)], backend)) == 1


def check_state(model, feeds, backend):
    config = {"backends": [backend]}
    peer, ours = litert_interpreter(model), Interpreter(model_content=model, config=config)
    session = neurun_py.load(model, config)
    stream = session.stream()
    peer.allocate_tensors()
    ours.allocate_tensors()
    for feed in feeds:
        expected = invoke(peer, feed)
        assert_close(stream.run(feed), expected)
        assert_close(invoke(ours, feed), expected)
    assert_close(session.run(feeds[-1]), run_litert(model, feeds[-1]))


def add_to_variable(graph, handle, x):
    before = graph.op("READ_VARIABLE", handle, out=graph.tensor((3,)))
    total = graph.op("ADD", before, x, out=graph.tensor((3,)), **PLAIN)
    assign(graph, handle, total)
    return total


@BACKENDS
@pytest.mark.parametrize("passes_handle", [False, True])
def test_variables_carry_through_loops_and_stages(backend, passes_handle):
    def step(body, x, _, *handle):
        add_to_variable(body, handle[0] if handle else resource(body, "total"), x)
        return body.op("MUL", x, 0.5, out=body.tensor((3,)), **PLAIN)

    b = TfliteBuilder()
    x, first = running_sum(b)
    handle = resource(b, "total")
    halved = counted_loop(b, count_of_positives(b, x), x, step, *[handle] * passes_handle)
    outputs = first, b.op("READ_VARIABLE", handle, out=b.tensor((3,))), add_to_variable(b, handle, halved)
    check_state(b.finish(*outputs), [{"x": noise(3) + shift} for shift in (0, 2, -2, 0, 0, 1)], backend)


def test_the_condition_of_a_loop_may_assign_a_variable():
    b = TfliteBuilder()
    x, first = running_sum(b)
    test, body = TfliteBuilder(b), TfliteBuilder(b)
    total = add_to_variable(test, resource(test, "total"), test.input((3,)))
    test.set_outputs(test.op("LESS", test.op("SUM", total, [0], keepDims=False), 30.0, out=test.tensor((), "bool")))
    body.set_outputs(body.op("ADD", body.input((3,)), 0.5, out=body.tensor((3,)), **PLAIN))
    y = b.op("WHILE", x, out=b.tensor((3,)), condSubgraphIndex=test.index, bodySubgraphIndex=body.index)
    last = b.op("READ_VARIABLE", resource(b, "total"), out=b.tensor((3,)))
    check_state(b.finish(first, y, last), [{"x": noise(3) + shift} for shift in (0, -9, 1, -9)], "reference")


@BACKENDS
def test_a_branch_may_give_a_variable_its_first_value(backend):
    b = TfliteBuilder()
    then, otherwise = TfliteBuilder(b), TfliteBuilder(b)
    assign(then, resource(then, "latest"), then.input((3,)))
    otherwise.input((3,))
    x = b.input((3,), name="x")
    b.op("IF", is_positive(b, x), x, out=[], thenSubgraphIndex=then.index, elseSubgraphIndex=otherwise.index)
    model = b.finish(b.op("READ_VARIABLE", resource(b, "latest"), out=b.tensor((3,))))
    check_state(model, [{"x": noise(3) + shift} for shift in (2, -2, -2, 2)], backend)
    with pytest.raises(neurun_py.ModelError, match="to which nothing has been assigned"):
        neurun_py.load(model, {"backends": [backend]}).run(noise(3) - 2)


@BACKENDS
def test_a_layer_keeps_its_state_before_and_after_a_stage_ends(backend):
    def layer(x):
        weights = noise(3, 3), noise(3, 3), noise(3)
        return b.op(
            "RNN",
            b.op("RESHAPE", x, [1, 3], out=b.tensor((1, 3))),
            *weights,
            b.variable((1, 3)),
            out=b.tensor((1, 3)),
            fusedActivationFunction=4,
        )

    b = TfliteBuilder()
    x = b.op("RESHAPE", layer(b.input((3,), name="x")), [3], out=b.tensor((3,)))
    y = counted_loop(b, 20, x, lambda body, x, _: body.op("SIN", x, out=body.tensor((3,))))
    check_state(b.finish(layer(y)), [{"x": noise(3)} for _ in range(6)], backend)


def test_a_layer_in_a_branch_starts_afresh_each_time_as_in_litert():
    b = TfliteBuilder()
    branches = TfliteBuilder(b), TfliteBuilder(b)
    for each in branches:
        inputs = each.input((1, 3)), noise(3, 3), noise(3, 3), noise(3), each.variable((1, 3))
        each.set_outputs(each.op("RNN", *inputs, out=each.tensor((1, 3)), fusedActivationFunction=4))
    x, choice = b.input((3,), name="x"), {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2}
    row = b.op("RESHAPE", x, [1, 3], out=b.tensor((1, 3)))
    y = b.op("IF", is_positive(b, x), row, out=b.tensor((1, 3)), **choice)
    check_state(b.finish(y), [{"x": noise(3) + shift} for shift in (1, 1, -1, -1, 1)], "reference")


@BACKENDS
@pytest.mark.parametrize("is_on_data", [False, True])
def test_stored_values_take_the_scales_of_the_subgraph_that_they_enter(backend, is_on_data):
    b = TfliteBuilder()
    branch = TfliteBuilder(b)
    terms = [branch.input((3,), "int8", Scale(0.2, -5)) for _ in range(2)]
    branch.set_outputs(branch.op("ADD", *terms, out=branch.tensor((3,), "int8", Scale(0.3, 1)), **PLAIN))
    x, choice = b.input((3,), name="x"), {"thenSubgraphIndex": 1, "elseSubgraphIndex": 1}
    terms = b.op("QUANTIZE", x, out=b.tensor((3,), "int8", Scale(0.1, 3))), b.constant(np.int8([1, 2, 3]), Scale(1))
    condition = is_positive(b, x) if is_on_data else b.constant(np.array(True))
    y = b.op("IF", condition, *terms, out=b.tensor((3,), "int8", Scale(0.5)), **choice)
    check(b, [b.op("DEQUANTIZE", y, out=b.tensor((3,)))], [{"x": noise(3)}], backend)
