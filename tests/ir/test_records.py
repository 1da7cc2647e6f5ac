"""Operations are frozen dataclasses, whoever declares them."""

import dataclasses
import pickle

import pytest

from neurun_py.ir import ops
from neurun_py.ir.ops.base import family


def test_a_built_in_operation():
    op = ops.Softmax(axis=1)
    assert op == pickle.loads(pickle.dumps(op)) != dataclasses.replace(op, axis=2)
    assert len({op, ops.Softmax(axis=1), ops.LogSoftmax(axis=1)}) == 2
    assert repr(op).startswith("Softmax(axis=1")
    with pytest.raises(dataclasses.FrozenInstanceError):
        op.axis = 2
    for wrong in ({}, {"axis": 1, "axes": 1}):
        with pytest.raises(TypeError, match=r"Softmax lacks, or does not take, ax[ie]s"):
            ops.Softmax(**wrong)


def test_a_plug_in_has_all_features_of_dataclasses():
    @family
    class Own(ops.Softmax):
        notes: list = dataclasses.field(default_factory=list, compare=False)

        def __post_init__(self):
            self.notes.append("made")

    assert Own(axis=1).notes == ["made"]
    assert len({Own(axis=1), Own(axis=1, notes=["other"])}) == 1
