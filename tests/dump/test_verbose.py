"""The verbose LIR of a model with open sides: short, and with every fact in it."""

import math
import re

import numpy as np
import pytest
from onnx import TensorProto

import neurun_py
from neurun_py.session import inside
from support.onnx_builder import OnnxBuilder
from support.shared import shared_path

MIXED = {"backends": ["cpu"], "ops": {"Conv2D": "acl_like"}}


def detector(height="height", name="stem"):
    """Two scales that meet again, and a grid that is computed in floats from the shape."""
    b = OnnxBuilder()
    x = b.input((1, 3, 32, 48), "images", [1, 3, height, "width"])
    maps = []
    for depth in (3, 4):
        x = b.Conv(x, b.noise(4, depth, 3, 3), strides=[2, 2], pads=[1] * 4)
        x = b.Mul(x, b.Sigmoid(x))
        maps.append(x)
    b.nodes[0].name = name
    y = b.Relu(b.Conv(b.Add(b.Resize(x, None, [1.0, 1.0, 2.0, 2.0]), maps[0]), b.noise(4, 4, 1, 1)))
    columns = b.Range(0.0, b.Cast(b.Gather(b.Shape(y), 3), to=TensorProto.FLOAT), 1.0)
    session = b.load(b.Add(y, columns), config=MIXED)
    session.run(b.feed)
    return session


@pytest.fixture(scope="module", params=["generated", "published"])
def session(request):
    return detector() if request.param == "generated" else neurun_py.load(shared_path("models/ocr_detection.onnx"))


def parts(session):
    """The definitions of the sizes, the passes and the plan."""
    legend, rest = session.lir(verbose=True).split("== Sizes ==\n")[1].split("\n\n", 1)
    return legend.split("\n"), *rest.split("== Plan ==")


def values_of(legend):
    """Each name's value, computed from its definition."""
    values = {}
    functions = {"floor": math.floor, "float32": float, "steps_between": lambda a, b, c: len(np.arange(a, b, c))}
    for line in legend:
        name, definition, stated = re.fullmatch(r"  (\S+)(?: = (\S+))?, here (\d+)", line).groups()
        assert name not in values
        values[name] = int(stated)
        if definition:
            assert eval(filled(definition, values), functions) == int(stated), line
    return values


def filled(text, values):
    return re.sub(r"[$a-z][\w.]*", lambda name: str(values.get(name[0], name[0])), text)


def test_each_size_is_defined_once_and_nothing_is_a_repr(session):
    legend, passes, plan = parts(session)
    definitions = [line.split(" = ")[1] for line in legend if " = " in line]
    assert len(set(definitions)) == len(definitions) > 3
    assert set(re.findall(r"\$\d+", passes + plan)) <= set(values_of(legend))
    assert not re.search(r"floor\(|<class|<function|object at|\de\+\d", passes + plan)
    assert "<class" not in str(session.describe())


def test_it_has_each_tensors_shape_and_offset_and_each_reason(session):
    legend, _, text = parts(session)
    chosen = inside(session).sections()[0].chosen
    plan, values = chosen.plan.compiled.get().at(chosen.sizes).plan, values_of(legend)
    for number, step in enumerate(plan.steps):
        block = "".join(each for each in text.split("\n* ") if re.search(rf"  # step {number}\b", each))
        assert step.method in block
        for node in step.group.nodes:
            assert not node.placement or node.placement.reason in block
            assert all(f'{source.index} "{source.name}"' in block for source in node.sources if node.placement)
            assert all(f"({x.index})" in block for x in node.inputs)
            for y in node.outputs:
                place = "inside the step" if plan.offset(y) is None else f"at arena offset {plan.offset(y)}"
                assert f"({y.index}) {y.type} {place}" in filled(block, values)


def test_the_changes_lead_to_the_plan(session):
    _, passes, plan = parts(session)
    latest = {}
    for section in passes.split("\n\n"):
        for gone in re.findall(r"^- (%\d+|Transposes.*)", section.replace(",\n", ","), re.MULTILINE):
            latest |= dict.fromkeys(re.findall(r"\d+", gone))
        for index, tensor, title in re.findall(r"^\+ %(\d+): (\S+) = (\w+)", section, re.MULTILINE):
            latest[index] = tensor, title
        for index, title, tensor in re.findall(r"^~ %(\d+) = (\w+).*? -> (\w+\[\S*\])", section, re.MULTILINE):
            latest[index] = tensor, title
    nodes = re.findall(r"^\* (\w+).*\n(?:  - Inputs.*\n)?  - Output : \w+\((\d+)\) (\S+)", plan, re.MULTILINE)
    final = {index: (tensor, title) for title, index, tensor in nodes}
    assert len(latest) > 10 and {index: final.get(index) for index in latest} == latest


def test_a_pass_shows_its_own_changes_alone():
    section = detector().lir(verbose=True).split("== After fuse_swish: swishes fused: 2 ==\n")[1].split("\n\n")[0]
    changes = re.findall(r"^(.) %\d+: float32\[1,4,\$\d+,\$\d+\] = (\w+)", section, re.MULTILINE)
    assert changes == [("-", "Sigmoid"), ("-", "Mul"), ("+", "Swish")] * 2 and section.count("\n") == 5


def test_names_from_the_model_stay_text():
    verbose = detector("h\x1b[2J\n== Plan ==", "a\x07\n- %1").lir(verbose=True)
    assert all(line.isprintable() for line in verbose.split("\n")) and verbose.split("\n").count("== Plan ==") == 1
    assert "floor(((h\\x1b[2J\\n== Plan ==)+3)/4)" in verbose and '"a\\x07\\n- %1"' in verbose
