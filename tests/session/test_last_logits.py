import numpy as np
import pytest

import neurun_py
from neurun_py import ConfigError
from neurun_py.session import inside
from support.compare import assert_close
from support.decoders import Decoder
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime


def rows_of_layers(plans):
    plan, sizes, _ = plans.latest
    nodes = plan.compiled.get().at(sizes).lowered.graph.nodes
    return [node.output.shape[-2] for node in nodes if node.op.name.endswith("FullyConnected")]


@pytest.mark.caches
@pytest.mark.parametrize("decoder", [Decoder("written", layers=1), Decoder("grouped", layers=1, bits=4)])
def test_a_stream_computes_the_logits_of_the_last_position_only(decoder, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(decoder.model().SerializeToString())
    for _ in range(2):
        session = neurun_py.load(path, threads=1)
        whole, last = session.stream(), session.stream(last_logits=True)
        for count in (7, 1, 1, 5):
            ids = np.arange(count)[None]
            assert_close(last.run(ids), {"logits": whole.run(ids)["logits"][:, -1:]})
    assert inside(session).catalog._compiler is None  # the second session found all in the cache
    assert rows_of_layers(inside(session).with_last_logits().plans) == [5, 5, 5, 1, 1, 1, 1, 1]


def late_logits(through):
    """Logits behind a size, or a branch, that the data decides."""
    b, one, other = OnnxBuilder(), OnnxBuilder(prefix="one"), OnnxBuilder(prefix="other")
    ids = b.input(np.int64([[1, 0, 3, 2]]), "input_ids", [1, "new"])
    x = b.Gather(b.noise(4, 8), ids)
    if through == "size":
        y = b.MatMul(b.Compress(x, b.Greater(b.Reshape(ids, np.int64([-1])), np.int64(0)), axis=1), b.noise(8, 6))
    else:
        is_large = b.Greater(b.ReduceSum(x, keepdims=0), 0.0)
        y = b.If(is_large, then_branch=one.graph(one.Neg(x)), else_branch=other.graph(other.Abs(x)))
    return b.model(b.named(y, "logits")).SerializeToString(), b.feed


@pytest.mark.parametrize("through", ["size", "branch"])
def test_logits_of_a_later_stage(through):
    model, feed = late_logits(through)
    session = neurun_py.load(model, threads=1)
    stream, expected = session.stream(last_logits=True), run_onnxruntime(model, feed)["logits"][:, -1:]
    for _ in range(5):
        assert_close(stream.run(feed), {"logits": expected})
    if through == "size":
        assert rows_of_layers(inside(session).with_last_logits().plans.latest.plan.inner[-1]) == [1]


def test_a_model_without_logits_is_refused():
    b = OnnxBuilder()
    session = neurun_py.load(b.model(b.Neg(b.input(np.int64([[1, 2]]), "input_ids"))).SerializeToString())
    with pytest.raises(ConfigError, match=r'last_logits: it needs .* an output "logits"'):
        session.stream(last_logits=True)
