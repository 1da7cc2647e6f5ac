"""A node knows the PyTorch module that the exporter wrote into its metadata."""

import onnx
import pytest

import neurun_py
from support.commands import neurun
from support.onnx_builder import OnnxBuilder

SCOPES = (
    ["", "stem", "node"],
    ["", "net.layer.3", "net.layer.3.act", "node"],
    ["", "net.layer.3", "node"],
    ["", "net.layer.30", "node"],
    ["", "0", "node"],
    ["", "it's <b>\x1b", "node"],
    ["", "node"],
)


@pytest.fixture(scope="module")
def model():
    b = OnnxBuilder()
    x = b.input((1, 2, 3, 4))
    for scopes in SCOPES:
        x = b.Softmax(x)
        b.nodes[-1].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
    return b.model(x)


@pytest.mark.parametrize(
    ("nodes", "pinned"),
    [
        ({"*layer.3*": "acl_like"}, [1, 2, 3]),
        ({"*layer.3": "acl_like"}, [1, 2]),
        ({"net.layer": "acl_like", "net.layer.3.act": "cpu"}, [2, 3]),
        ({"net.layer.3": "acl_like", "t2": "cpu"}, [1]),
        ({"0": "acl_like"}, [0]),
        ({"[0]": "acl_like"}, [4]),
    ],
)
def test_a_pin_takes_all_that_is_within_a_module(model, nodes, pinned):
    steps = neurun_py.load(model.SerializeToString(), {"nodes": nodes}).describe()["steps"]
    assert [step["node"] for step in steps if step.get("backend") == "acl_like"] == pinned


def test_the_views_name_the_module(model, tmp_path):
    onnx.save(model, path := tmp_path / "model.onnx")
    steps = neurun_py.load(path).describe()["steps"]
    assert [step.get("module") for step in steps if step.get("node") in (1, 6)] == ["net.layer.3.act", None]
    assert "net.layer.3.act" in neurun("dump", path, "--explain")
    page = neurun("dump", path, "--format", "html")
    assert '["Module", "net.layer.3.act"]' in page and "1 net.layer.3.act<" in page
    assert "<b>\\" not in page and "\x1b" not in page
