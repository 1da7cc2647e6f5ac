"""What is saved where only one row of a result is read: an encoder's first, or the last of a prompt's logits.

NEURUN_LARGE_MODELS names the folder with `minilm.onnx`, and NEURUN_SEQUENCE_MODELS that with the SmolLM2 exports.
"""

import functools
from collections.abc import Callable

import common
import numpy as np
import onnx
from generation import MODELS, SMOLLM
from models import cases
from runtimes import PAUSE_SECONDS, interleaved

import neurun_py

PROMPT_TOKENS = 512
Jobs = dict[str, Callable[[], object]]


def encoder(threads: int) -> Jobs:
    case = min(cases(["minilm"]), key=lambda each: len(each.name))
    model, feed = onnx.load(case.path), case.feed()
    graph = model.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "row"))
    graph.node.append(onnx.helper.make_node("Gather", [graph.output[0].name, "row"], ["first"], axis=1))
    graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("first", onnx.TensorProto.FLOAT, None))
    models = {"all": case.path, "one": model.SerializeToString()}
    return {name: functools.partial(neurun_py.load(each, threads=threads).run, feed) for name, each in models.items()}


def decoder(name: str, threads: int) -> Jobs:
    session = neurun_py.load(MODELS / SMOLLM[name], threads=threads)
    prompt = {"input_ids": np.random.default_rng(0).integers(100, 9000, (1, PROMPT_TOKENS))}
    return {"all": lambda: session.stream().run(prompt), "one": lambda: session.stream(last_logits=True).run(prompt)}


CASES = {"minilm": encoder} | {f"smollm_{name}": functools.partial(decoder, name) for name in SMOLLM}


def main() -> None:
    arguments = common.parser(__doc__, CASES, threads=[1, 2], rounds=5).parse_args()
    table = common.Table("model", "threads", "all rows, ms", "one row, ms", "ratio")
    for name in arguments.names:
        for threads in arguments.threads:
            seconds = interleaved(CASES[name](threads), arguments.rounds, PAUSE_SECONDS)
            table.row(name, threads, *map(common.milliseconds, seconds.values()), seconds["one"] / seconds["all"])


if __name__ == "__main__":
    main()
