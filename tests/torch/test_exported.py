"""`neurun_py.load` of an `ExportedProgram`."""

import pickle
import re

import pytest

import neurun_py
from support.commands import ROOT
from support.pytorch import assert_close, nn, torch


def exported(module, **settings):
    return torch.export.export(module, (torch.randn(2, 3, 6, 6),), **settings)


def answer(session, x):
    (y,) = session.run(x.numpy()).values()
    return torch.from_numpy(y)


def test_a_session_keeps_the_weights_that_it_loaded_and_a_later_one_gets_the_new():
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval()
    program, x = exported(module, dynamic_shapes=[{0: torch.export.Dim("batch")}]), torch.randn(5, 3, 6, 6)
    first, before = neurun_py.load(program, {"nodes": {"[0]": "acl_like"}}), module(x)
    module[0].weight.data.mul_(2)
    module[1].running_mean.add_(1)
    assert_close(answer(neurun_py.load(program), x), module(x))
    assert_close(answer(first, x), before)
    assert_close(answer(pickle.loads(pickle.dumps(first)), x), before)
    assert ("0", "acl_like") in [(step.get("module"), step.get("backend")) for step in first.describe()["steps"]]


def test_what_cannot_be_loaded_says_what_to_do(tmp_path):
    class Writing(nn.Module):
        def forward(self, x):
            return x.add_(1) * 2

    torch.export.save(training := exported(nn.Dropout()), tmp_path / "model.pt2")
    cases = {
        training: "training mode",
        exported(Writing()): 'writes to "x"',
        nn.ReLU(): "through torch.export.export",
        tmp_path / "model.pt2": "torch.export.load",
    }
    for model, words in cases.items():
        with pytest.raises(neurun_py.NeurunError, match=words):
            neurun_py.load(model)


def test_the_examples_of_the_manual_run():
    names = {}
    for code in re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs" / "pytorch.md").read_text("utf-8")):
        exec(code, names)
    assert (names["y"].shape, names["scores"].shape) == ((2, 4), (5, 4))
