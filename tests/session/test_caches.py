"""Key-value caches: copied once through `run`, and extended in place by a stream."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import neurun_py
from neurun_py.runtime.binding import Binding
from neurun_py.session import inside
from support.compare import assert_close, assert_equal
from support.decoders import MS, Decoder
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime

PROMPT = np.arange(1, 11)[None]
unguarded = pytest.mark.skipif("NEURUN_GUARD_ARENA" in os.environ, reason="a guarded arena holds every operand")


@pytest.fixture(scope="module", params=["written", "grouped"])
def decoder(request):
    decoder = Decoder(request.param)
    decoder.file = decoder.model().SerializeToString()
    decoder.session = neurun_py.load(decoder.file, threads=2)
    return decoder


def test_results_are_the_callers_own(decoder):
    kept, copies = [], []
    for number, (feed, results) in enumerate(decoder.steps(decoder.session.run, PROMPT, [1] * 9)):
        assert list(results) == [spec.name for spec in decoder.session.outputs]
        assert not any(np.may_share_memory(a, b) for a in results.values() for b in feed.values())
        assert all(x.flags.c_contiguous and x.flags.writeable for x in results.values())
        if number % 3 == 0:  # a view is all that is left of these
            kept.append(results["present.1.value"][:, 1:])
            copies.append(kept[-1].copy())
    assert_equal(kept, copies)


@pytest.mark.parametrize("change", [np.asfortranarray, lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)])
def test_a_past_may_be_strided_or_read_only(decoder, change):
    *_, (feed, results) = decoder.steps(decoder.session.run, PROMPT, [1])
    assert_equal(decoder.session.run({name: change(x) for name, x in feed.items()}), results)


@unguarded
def test_the_arena_holds_no_cache(decoder):
    *_, (_, results) = decoder.steps(decoder.session.run, np.tile(PROMPT, 40), [1])
    assert inside(decoder.session).plans.latest.plan.held_bytes < 2 * results["present.0.key"].nbytes


def test_a_stream_gives_what_the_loop_gives_while_its_cache_grows(decoder):
    stream = decoder.session.stream()
    for feed, results in decoder.steps(decoder.session.run, PROMPT, [1, 1, 120, *[1] * 20, 200, 1]):
        assert_equal(stream.run(feed["input_ids"]), {"logits": results["logits"]})
    assert_close(results, run_onnxruntime(decoder.file, feed))


@unguarded
def test_a_stream_leaves_its_cache_where_it_is(decoder):
    stream, addresses = decoder.session.stream(), set()
    stream.run(PROMPT)
    for token in range(1, 20):
        stream.run([[token]])
        addresses.add(tuple(cache.ctypes.data for cache in stream._now.state.values()))
    assert len(addresses) == 1


def test_a_stream_keeps_its_state_through_errors_and_interrupts(decoder, monkeypatch):
    stream, run = decoder.session.stream(), Binding.run

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    for feed, results in decoder.steps(decoder.session.run, PROMPT, [1] * 4):
        for wrong in ([3], [[50]], [[1, 2, 50]]):
            with pytest.raises(neurun_py.InputError):
                stream.run(np.array(wrong))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Binding, "run", interrupted)
            stream.run([[7]])
        assert_equal(stream.run(feed["input_ids"])["logits"], results["logits"])


def test_a_stream_refuses_another_batch(decoder):
    stream = decoder.session.stream()
    steps = decoder.steps(decoder.session.run, PROMPT, [1, 1])
    for number, (feed, results) in enumerate(steps):
        if number:
            with pytest.raises(neurun_py.InputError):
                stream.run([[1], [2]])
        assert_equal(stream.run(feed["input_ids"])["logits"], results["logits"])


def test_streams_and_loops_share_a_session_across_threads(decoder):
    def generate(length):
        stream = decoder.session.stream()
        for feed, results in decoder.steps(decoder.session.run, PROMPT[:, :length], [1] * 30):
            assert_equal(stream.run(feed["input_ids"])["logits"], results["logits"])
        return results

    with ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(generate, range(3, 7))), list(map(generate, range(3, 7))))


def counted(rows="past", read_cache=False):
    """One GroupQueryAttention that is told its lengths, and after it a Gather that fails where `pick` is 99."""
    b = OnnxBuilder()
    x = b.Relu(b.input((1, 1, 32), "x", ["batch", "count", 32]))
    pasts = [b.input((1, 2, 0, 16), f"past_key_values.0.{n}", ["batch", 2, rows, 16]) for n in ("key", "value")]
    lengths = b.input(np.int32([0]), "last", ["batch"]), b.input(np.int32(0), "total")
    y, *caches = b.node(MS + "GroupQueryAttention", x, x, x, *pasts, *lengths, outputs=3, num_heads=2, kv_num_heads=2)
    y = b.Gather(
        b.Add(y, b.ReduceSum(caches[0], keepdims=0)) if read_cache else y, b.input(np.int64([0, 1]), "pick"), axis=2
    )
    return b.model(b.named(y, "y"), *map(b.named, caches, ("present.0.key", "present.0.value"))).SerializeToString()


def follow(model, steps, rows=0):
    """Each step is a count of tokens, the lengths after it, and whether it fails. The peer never sees those that do."""
    stream, batch = neurun_py.load(model).stream(), len(steps[0][1])
    pasts = dict.fromkeys(("key", "value"), np.zeros((batch, 2, rows, 16), np.float32))
    for number, (count, lengths, fails) in enumerate(steps):
        x = np.random.default_rng(number).random((batch, count, 32), np.float32)
        feed = {"x": x, "last": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32)}
        feed["pick"] = np.int64([0, 99 if fails else 17])
        if fails:
            with pytest.raises(neurun_py.InputError, match="Gather"):
                stream.run(feed)
            continue
        expected = run_onnxruntime(model, feed | {f"past_key_values.0.{name}": x for name, x in pasts.items()})
        assert_close(stream.run(feed)["y"], expected["y"])
        pasts = {name: expected[f"present.0.{name}"] for name in pasts}


@pytest.mark.parametrize("rows", ["past", 12])
@pytest.mark.parametrize(
    "middle",
    [[(1, [3], True)], [(2, [4], True)], [(1, [8], True)], [(1, [3], False)], [(3, [10], True), (1, [2], True)]],
)
def test_a_failed_run_leaves_the_rows_that_it_would_have_replaced(middle, rows):
    steps = [(6, [6], False), (1, [7], False), *middle, (1, [8], False), (1, [9], False)]
    follow(counted(rows), steps, 0 if rows == "past" else rows)


def test_a_failed_run_leaves_no_rows_in_a_cache_of_a_fixed_length():
    follow(counted(12), [(4, [4], False), (1, [5], False), (2, [7], True), (1, [9], False)], 12)


def test_a_batch_of_unequal_lengths_in_a_stream():
    follow(counted(), [(5, [5, 5], False), (1, [6, 3], False), (1, [7, 2], True), (1, [7, 4], False)])


def test_a_cache_that_another_operator_reads():
    follow(counted(read_cache=True), [(3, [3], False), (1, [4], False), (1, [5], False)])


QUANTISED = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR"}
SLIDING = {"local_window_size": 5, "sliding_window_cache": 1}
# The type, the rows and the depth of a cache as ONNX Runtime starts it, and the attributes.
KINDS = {
    "shared": (np.float32, 0, 16, {}),
    "8 bits": (np.int8, 0, 16, QUANTISED | {"kv_cache_bit_width": 8}),
    "4 bits": (np.uint8, 0, 8, QUANTISED | {"kv_cache_bit_width": 4}),
    "sliding": (np.float32, 5, 16, SLIDING),
}
PASTS = "past_key_values.0.key", "past_key_values.0.value"


def layer(kind):
    """A decoder of one layer. In the shared kind, a second one reads the first one's cache."""
    (dtype, _, depth, settings), b = KINDS[kind], OnnxBuilder()
    x = b.input((1, 1, 32), "inputs_embeds", ["batch", "count", 32])
    mask = b.input(np.ones((1, 1), np.int64), "attention_mask", ["batch", "total"])
    pasts = [b.input(np.zeros((1, 2, 0, depth), dtype), name, ["batch", 2, "past", "depth"]) for name in PASTS]
    lengths = [b.Cast(n, to=6) for n in (b.Sub(b.ReduceSum(mask, [1], keepdims=0), 1), b.Gather(b.Shape(mask), 1))]
    scales = [*[None] * 5, *np.float32([[0.125], [0.125]])] if "bits" in kind else []
    attention = functools.partial(b.node, MS + "GroupQueryAttention", num_heads=2, kv_num_heads=2, **settings)
    y, *caches = attention(x, x, x, *pasts, *lengths, *scales, outputs=3)
    if kind == "shared":
        nothing = b.Slice(x, [0], [0], [1])
        y, *_ = attention(y, nothing, nothing, *caches, *lengths, outputs=3)
    model = b.model(b.named(y, "y"), *map(b.named, caches, ("present.0.key", "present.0.value")))
    for present in model.graph.output[1:]:
        present.type.tensor_type.elem_type = model.graph.input[2].type.tensor_type.elem_type
    return model.SerializeToString()


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_carries_each_kind_of_cache(kind):
    (dtype, rows, depth, _), model, rng = KINDS[kind], layer(kind), np.random.default_rng(0)
    stream, peer = neurun_py.load(model).stream(), pytest.importorskip("onnxruntime").InferenceSession(model)
    pasts, total, sizes = [np.zeros((1, 2, rows, depth), dtype)] * 2, 0, set()
    for count in (7, *[1] * 150, 3, *[1] * 150):
        x, total = rng.random((1, count, 32), np.float32), total + count
        feed = {"inputs_embeds": x, "attention_mask": np.ones((1, total), np.int64)}
        y, *pasts = peer.run(None, feed | dict(zip(PASTS, pasts, strict=True)))
        assert_close(stream.run(x)["y"], y)
        sizes.add(stream._now.state[PASTS[0]].nbytes)
    assert len(sizes) == (1 if kind == "sliding" else 302)


def test_a_stream_asks_for_the_mask_of_a_sliding_cache_that_it_is_given():
    session, x = neurun_py.load(layer("sliding")), np.ones((1, 1, 32), np.float32)
    feed = {"inputs_embeds": x, **dict.fromkeys(PASTS, np.ones((1, 2, 5, 16), np.float32))}
    with pytest.raises(neurun_py.InputError, match='give "attention_mask"'):
        session.stream().run(feed)
    feed["attention_mask"] = np.ones((1, 9), np.int64)
    assert_equal(session.stream().run(feed)["y"], session.run(feed)["y"])
