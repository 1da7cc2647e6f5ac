"""Loops that reduce slices of rows run in one step, and give what they give pass by pass."""

import numpy as np
import pytest

from neurun_py import InputError
from support.compare import assert_close
from support.embedding_bags import embedding_bag
from support.onnx_builder import operations
from support.peers import run_onnxruntime


@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize(("reduction", "weighted"), [("ReduceSum", True), ("ReduceMean", False), ("ReduceMax", False)])
def test_all_bags_are_one_step(reduction, weighted, appends):
    b, y = embedding_bag(reduction, appends, weighted)
    session = b.check(y, config={"backends": ["cpu"]})
    assert "EmbeddingBag" in operations(session) and "Gather" not in operations(session)
    feed = {**b.feed, "offsets": np.int64([3, 9, 2, -5, 70, 11])}  # as a Slice takes them, though PyTorch would not
    assert_close(session.run(feed), run_onnxruntime(b.model(y), feed), 1e-5)


@pytest.mark.parametrize(("reduction", "order"), [("ReduceMean", 1), ("ReduceMax", -1)])
def test_bags_that_leave_out_a_padding_index_are_one_stage(reduction, order):
    b, y = embedding_bag(reduction, appends=True, table=(3, 20), padding=1, order=order)
    session = b.check(y, config={"backends": ["cpu"]})
    assert "EmbeddingBag" in operations(session) and len(session.describe()["stages"]) == 1
    for changes in ({"ids": np.ones(60, np.int64)}, {"offsets": np.int64([3, 9, 2, 60, 60, 11])}):
        assert_close(session.run(b.feed | changes), run_onnxruntime(b.model(y), b.feed | changes), 1e-5)
    with pytest.raises(InputError, match="out of range"):
        session.run(b.feed | {"offsets": np.int64([0, 70])})


def test_a_sequence_that_is_read_by_item_keeps_its_items():
    b, y = embedding_bag("ReduceSum", appends=True, bags=3)
    sequence = b.nodes[-1].input[0]
    b.check(y, b.SequenceAt(sequence, 2), b.SequenceLength(sequence))


def test_a_body_that_does_more_runs_pass_by_pass():
    b, y = embedding_bag("ReduceSum", appends=False, bags=4)
    (body,) = (attribute.g for attribute in b.nodes[-1].attribute)
    body.node[-1].input[1] = ""  # a sum over both axes
    assert "EmbeddingBag" not in operations(b.check(y))
