import json

import numpy as np

import neurun_py
from neurun_py.compiler.program import build_program
from neurun_py.dump import explained, text
from neurun_py.dump.report import report_of
from neurun_py.ir import ops
from neurun_py.session.report import describe_stage
from support.commands import DIGITS, MIXED, neurun, refusal
from support.ir_graphs import Net, stand_ins
from support.onnx_builder import OnnxBuilder


def small_program():
    net = Net()
    y = net(ops.Tanh(), net(ops.Relu(), net.conv(net.input(1, 4, 5, 3), 2)), name="last\x1b[2J")
    config = {"backends": ["cpu"], "ops": {"Conv2D": "acl_like", "Tanh": "device"}, "optimize": False}
    config["passes"] = {"permutation_elimination": True}
    return build_program(net.done(y), config, stand_ins())


def test_the_lir_has_neuruns_form():
    lines = text.render(small_program()).split("\n")
    assert lines[::3] == [
        "* Permute(NHWC to NCHW)",
        "* Conv2D [acl_like, NCHW]",
        "* Permute(NCHW to NHWC)",
        "* Relu [cpu, NHWC]",
        "* Permute(NHWC to NCHW)",
        "* Tanh [device, NCHW]",
        "* Permute(NCHW to NHWC)",
    ]
    planar = lines[2].removeprefix("  - Output : Output(").removesuffix(")")
    assert lines[1] == "  - Inputs : Input(0)" and lines[4] == f"  - Inputs : IFM({planar}) Kernel(1) Bias(2)"
    assert lines[5].startswith("  - Output : OFM(")


def test_the_description_counts_the_bytes_that_permutes_write():
    description = describe_stage(report_of(small_program()), ())
    first, convolution = description["steps"][:2]
    assert first == {"op": "Permute", "type": "NHWC_TO_NCHW", "from": "cpu", "to": "acl_like", "bytes": 240}
    expected = {"op": "Conv2D", "node": 0, "name": "n0", "backend": "acl_like", "layout": "NCHW", "fused": []}
    assert convolution.items() >= expected.items()
    assert (description["version"], description["permuted_bytes"]) == (1, 240 + 3 * 160)


def test_the_verbose_lir_shows_types_reasons_offsets_and_passes():
    verbose = neurun("dump", DIGITS, "--config", MIXED, "--verbose")
    for part in ("== After lower: ", "ops: Conv2D", "float32[1,16,14,14] at arena offset ", '2 "conv2"', "Arena    : "):
        assert part in verbose
    hostile = explained.render(small_program())
    assert "last\\x1b[2J" in hostile and "\x1b" not in hostile and "in device" in hostile


def test_explain_gives_the_verbose_plan_without_the_passes():
    verbose, plan = (neurun("dump", DIGITS, "--config", MIXED, flag) for flag in ("--verbose", "--explain"))
    assert plan == verbose[verbose.index("== Plan ==") :]
    assert "--explain is for --format lir" in refusal("dump", DIGITS, "--format", "json", "--explain")


def test_a_step_of_several_nodes_shows_its_borders():
    net = Net()
    graph = net.done(net(ops.Softmax(axis=3), net(ops.Tanh(), net.conv(net.input(1, 4, 5, 3), 2))))
    lines = text.render(build_program(graph, {"backends": ["cpu"]})).split("\n")
    assert [line for line in lines if not line.startswith(" ")] == [
        "# Step 0 runs 2 nodes",
        "* Conv2D [cpu, NHWC]",
        "* Tanh [cpu, NHWC]",
        "# End of step 0",
        "* Softmax [cpu, NHWC]",
    ]


def test_json_is_the_sessions_description_and_a_file_name_picks_the_format(tmp_path):
    neurun("dump", DIGITS, "--config", MIXED, "--output", tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text()) == neurun_py.load(DIGITS, MIXED).describe()
    assert "--verbose is for --format lir" in refusal("dump", DIGITS, "--format", "dot", "--verbose")


def test_absorbed_nodes_are_listed_and_open_dimensions_need_no_shape(tmp_path):
    b = OnnxBuilder()
    y = b.Relu(b.Conv(b.input((1, 3, 5, 5), "x", ["n", 3, "h", "w"]), np.ones((4, 3, 3, 3), np.float32)))
    (tmp_path / "m.onnx").write_bytes(b.model(y).SerializeToString())
    assert "float32[n,3,h,w]" in neurun("dump", tmp_path / "m.onnx")
    assert "--shape x=?x3x?x?" in refusal("run", tmp_path / "m.onnx")
    plan = json.loads(neurun("dump", tmp_path / "m.onnx", "--shape", "1x3x5x5", "-f", "json", "-b", "acl_like"))
    assert [(step["op"], step["node"], step["fused"]) for step in plan["steps"]] == [("Conv2D", 0, [1])]
