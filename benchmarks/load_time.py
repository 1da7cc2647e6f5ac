"""Time `load` on generated ONNX models of two sizes. Linear growth gives the ratio of the sizes.

The fastest of the rounds counts.
"""

import functools
import time

import common
import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper

import neurun_py
from neurun_py.session import inside

# The operations of one block. "x" is the block's input, "w" the weights, and "_" the latest result.
BLOCKS = {
    "residual convolutions": [("Conv", "_w", {}), ("Relu", "_", {}), ("Add", "_x", {}), ("Tanh", "_", {})],
    "transposes": [("Transpose", "_", {"perm": [0, 2, 3, 1]}), ("Abs", "_", {}), ("Add", "_x", {}), ("Neg", "_", {})],
    "activations": [("Relu", "_", {}), ("Tanh", "_", {})],
}


def chain(block: list[tuple[str, str, dict]], size: int) -> bytes:
    nodes, names = [], {"_": "image", "w": "weights"}
    while len(nodes) < size:
        names["x"] = names["_"]
        for kind, inputs, attributes in block:
            nodes.append(helper.make_node(kind, [names[key] for key in inputs], [f"t{len(nodes)}"], **attributes))
            names["_"] = nodes[-1].output[0]
    ends = [[floats(name, 1, 4, 4, 4)] for name in ("image", names["_"])]
    weights = numpy_helper.from_array(np.full((4, 4, 1, 1), 0.1, np.float32), "weights")
    return serialised(helper.make_graph(nodes, "generated", *ends, [weights]))


def floats(name: str, *shape: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def fan(joined: bool, size: int) -> bytes:
    """Branches that are all live at once: as outputs, or until a Concat."""
    nodes = [helper.make_node("LeakyRelu", ["x"], [f"t{number}"], alpha=number / size) for number in range(size)]
    outputs = [floats(node.output[0], 2, 16) for node in nodes]
    if joined:
        nodes.append(helper.make_node("Concat", [each.name for each in outputs], ["y"], axis=1))
        outputs = [floats("y", 2, 16 * size)]
    return serialised(helper.make_graph(nodes, "generated", [floats("x", 2, 16)], outputs))


def scan(steps: int) -> bytes:
    add = helper.make_node("Add", ["state", "item"], ["total"])
    body = helper.make_graph([add], "body", [floats("state", 16), floats("item", 16)], [floats("total", 16)])
    node = helper.make_node("Scan", ["first", "x"], ["y"], body=body, num_scan_inputs=1)
    inputs = [floats("first", 16), floats("x", steps, 16)]
    return serialised(helper.make_graph([node], "generated", inputs, [floats("y", 16)]))


def serialised(graph: GraphProto) -> bytes:
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def load_seconds(data: bytes) -> float:
    started = time.process_time()
    session = neurun_py.load(data)
    inside(session).sections()  # a loop's body is planned when it is first needed
    seconds = time.process_time() - started
    del session
    return seconds


def main() -> None:
    rounds = common.parser(__doc__, rounds=3).parse_args().rounds
    graphs = {name: (functools.partial(chain, block), 2_000, 20_000) for name, block in BLOCKS.items()}
    graphs["outputs"] = functools.partial(fan, False), 300, 3_000
    graphs["branches into a Concat"] = functools.partial(fan, True), 300, 3_000
    graphs["steps of a Scan"] = scan, 40, 4_000
    table = common.Table("graph", "sizes", "small, s", "large, s", "ratio")
    for name, (make, *sizes) in graphs.items():
        load_seconds(make(10))
        files = list(map(make, sizes))
        small, large = np.min([[load_seconds(data) for data in files] for _ in range(rounds)], axis=0)
        table.row(name, f"{sizes[0]:,} and {sizes[1]:,}", f"{small:.3f}", f"{large:.3f}", f"{large / small:.1f}")


if __name__ == "__main__":
    main()
