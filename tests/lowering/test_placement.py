"""Pins, `first`, reasons, refusals and errors."""

import pytest

from neurun_py import BackendError, ConfigError, UnsupportedError
from neurun_py.ir import Layout, ops
from support.ir_graphs import TO_NHWC, Net, compile_checked, only, stand_in, stand_ins
from support.onnx_builder import OnnxBuilder


def chain():
    net = Net()
    x = net.transpose(net.input(1, 2, 3, 4), TO_NHWC, implied=True, name="stem")
    for name, op in (("block1/a", ops.Tanh()), ("block1/b", ops.Tanh()), ("block2/[c]", ops.Abs()), ("7", ops.Neg())):
        x = net(op, x, name=name)
    return net.done(x)


def placed(graph):
    return [node.placement.backend for node in graph.nodes if node.placement]


def picky(*refuses):
    return stand_ins(stand_in("acl_like", Layout.NCHW, refuses))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"allowed": ["acl_like", "cpu"]}, "aaaaa"),
        ({"ops": {"tanh": "acl_like", "Transpose": "acl_like", "Softmax": "device"}}, "caacc"),
        ({"ops": {"Tanh": "acl_like"}, "nodes": {2: "device"}}, "cadcc"),
        ({"nodes": {"block*": "acl_like", "block1/*": "cpu", "block1/b": "device", 1: "reference"}}, "crdac"),
        ({"nodes": {"block2/[c]": "acl_like", "7": "device", "1": "reference"}}, "crcad"),
        ({"nodes": {"*": "acl_like"}}, "caaaa"),
    ],
)
def test_precedence(config, expected):
    graph = chain()
    compile_checked(graph, **config, **only())
    assert "".join(backend[0] for backend in placed(graph)) == expected


def test_reasons_and_refusals_are_recorded():
    graph = chain()
    compile_checked(graph, picky("Abs"), allowed=["acl_like", "cpu"], nodes={1: "cpu"}, **only())
    placements = {node.sources[0].index: node.placement for node in graph.nodes if node.placement}
    assert placements[1].reason == 'pinned by "nodes: 1"'
    assert (placements[3].backend, placements[3].refusals) == ("cpu", (("acl_like", "it has no Abs"),))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"nodes": {9: "cpu", "head*": "cpu"}}, r"no node of net matches 9, 'head\*'"),
        ({"ops": {"Softmax": "gpu"}}, "ops: unknown backend 'gpu'"),
        ({"allowed": ["acl_lik"]}, "did you mean acl_like"),
        ({"passes": {"move_permutes_up": False}}, "did you mean move_permute_up"),
        ({"ops": {"Abs": "acl_like"}}, r'node 3 \(Abs "block2/\[c\]"\): .*it has no Abs.*fallback: true'),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        compile_checked(chain(), picky("Abs"), **config)


def test_fallback_warns_and_places_the_node_elsewhere():
    lowered = compile_checked(graph := chain(), picky("Abs"), ops={"Abs": "acl_like"}, fallback=True)
    assert set(placed(graph)) == {"cpu"}
    assert ["it has no Abs" in message for message in lowered.warnings] == [True]


def test_one_error_lists_all_that_is_unsupported():
    with pytest.raises(UnsupportedError, match=r"(?s)node 1 \(Tanh.* and 1 more.*no Tanh.*node 4 \(Neg.*no Neg"):
        compile_checked(chain(), picky("Tanh", "Neg"), allowed=["acl_like"])


@pytest.mark.parametrize(
    ("config", "warns"),
    [
        ({"allowed": ["acl_like", "reference"]}, True),
        ({"allowed": ["reference", "acl_like"], "placement": "auto"}, True),
        ({"allowed": ["acl_like", "reference"], "ops": {"Abs": "reference"}}, False),
        ({"allowed": ["reference"]}, False),
    ],
)
def test_a_last_resort_is_a_warning_unless_it_was_asked_for(config, warns):
    lowered = compile_checked(chain(), picky("Abs"), **config)
    assert ["node 3" in message and "reference" in message for message in lowered.warnings] == [True] * warns


@pytest.mark.parametrize("member", [{"refusal": lambda *_: 1 / 0}, {"cost": lambda *_: float("nan")}])
def test_a_backend_that_fails_is_named(member):
    with pytest.raises(BackendError, match=r"backend odd .* failed on node \d"):
        compile_checked(chain(), stand_ins(stand_in("odd", **member)), allowed=["odd", "cpu"], placement="auto")


@pytest.mark.parametrize(
    ("pins", "backends", "expected"),
    [
        ({0: "acl_like"}, (), [("acl_like", [0, 1])]),
        ({1: "acl_like"}, (), [("acl_like", [0, 1])]),
        ({0: "acl_like", 1: "acl_like"}, (), [("acl_like", [0, 1])]),
        ({0: "acl_like", 1: "cpu"}, (), [("acl_like", [0]), ("cpu", [1])]),
        ({1: "acl_like"}, ("Conv2D",), [("cpu", [0]), ("acl_like", [1])]),
    ],
)
def test_only_a_pin_that_could_not_be_kept_blocks_a_fusion(pins, backends, expected):
    net = Net()
    graph = net.done(net(ops.Relu(), net.conv(net.input(1, 2, 3, 4))))
    compile_checked(graph, picky(*backends), nodes=pins)
    assert [(n.placement.backend, [s.index for s in n.sources]) for n in graph.nodes if n.placement] == expected


def test_a_fusion_never_drives_an_operation_to_the_last_resort():
    net = Net()
    x = net.input(4)
    graph = net.done(net(ops.Mul(), x, net(ops.Sigmoid(), x)))
    compile_checked(graph, picky("Swish"), allowed=["acl_like", "reference"])
    assert placed(graph) == ["acl_like", "acl_like"]


def test_a_pin_on_a_folded_node_is_noted():
    net = Net()
    graph = net.done(net(ops.Add(), net.input(3), net(ops.Neg(), net.random(3))))
    lowered = compile_checked(graph, nodes={0: "acl_like"})
    assert lowered.notes == ['"nodes: 0" pins node 0 ("n0"), which was folded away']


def test_a_pin_that_matches_nothing_is_refused_before_the_shapes_are_known():
    b = OnnxBuilder()
    x = b.input((1, 3), declared=["batch", 3])
    dead, result = b.Neg(x), b.Abs(x)
    b.check(result, config={"backends": ["reference"], "nodes": {dead: "cpu", 1: "reference"}})
    with pytest.raises(ConfigError, match="matches 2"):
        b.load(result, config={"nodes": {2: "cpu"}})


def test_each_of_two_equal_shape_nodes_takes_its_own_pin():
    b = OnnxBuilder()
    x = b.input((2, 3), "x", ["rows", "columns"])
    shapes = b.Shape(x), b.Shape(x)
    for pinned in shapes:
        session = b.check(*shapes, config={"backends": ["cpu"], "nodes": {pinned: "reference"}})
        backends = [step["backend"] for step in session.describe()["steps"]]
        assert backends == ["reference" if shape == pinned else "cpu" for shape in shapes]
