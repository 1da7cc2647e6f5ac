"""Time `load` on generated ONNX models of 2,000 and 20,000 operations. Linear growth gives a ratio of 10."""

import argparse
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import neurun_py

SIZES = (2_000, 20_000)
# The operations of one block. "x" is the block's input, "w" the weights, and "_" the latest result.
BLOCKS = {
    "residual convolutions": [("Conv", "_w", {}), ("Relu", "_", {}), ("Add", "_x", {}), ("Tanh", "_", {})],
    "transposes": [("Transpose", "_", {"perm": [0, 2, 3, 1]}), ("Abs", "_", {}), ("Add", "_x", {}), ("Neg", "_", {})],
    "activations": [("Relu", "_", {}), ("Tanh", "_", {})],
}


def model(block: list[tuple[str, str, dict]], size: int) -> bytes:
    nodes, names = [], {"_": "image", "w": "weights"}
    while len(nodes) < size:
        names["x"] = names["_"]
        for kind, inputs, attributes in block:
            nodes.append(helper.make_node(kind, [names[key] for key in inputs], [f"t{len(nodes)}"], **attributes))
            names["_"] = nodes[-1].output[0]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 4, 4, 4))] for name in ("image", names["_"])]
    weights = numpy_helper.from_array(np.full((4, 4, 1, 1), 0.1, np.float32), "weights")
    graph = helper.make_graph(nodes, "generated", *ends, [weights])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def load_seconds(data: bytes) -> float:
    started = time.process_time()
    session = neurun_py.load(data)
    seconds = time.process_time() - started
    del session
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the fastest counts")
    rounds = parser.parse_args().rounds
    print(f"| graph | {SIZES[0]:,} operations, s | {SIZES[1]:,} operations, s | ratio |\n|---|--:|--:|--:|")
    for name, block in BLOCKS.items():
        load_seconds(model(block, 10))
        files = [model(block, size) for size in SIZES]
        small, large = np.min([[load_seconds(data) for data in files] for _ in range(rounds)], axis=0)
        print(f"| {name} | {small:.2f} | {large:.2f} | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
