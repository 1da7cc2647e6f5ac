"""Time each model on each backend alone, placed greedily, by `auto` and by `neurun tune`.

The model `half_pruned` is generated.
"""

import argparse
import functools
from collections import Counter
from collections.abc import Callable, Mapping

import common
import numpy as np
import runtimes
from models import Case, cases

from neurun_py import frontends, tuning
from neurun_py.compiler.program import Program
from neurun_py.config import Config
from neurun_py.ir import Graph, Operand, Source, TensorType, ops

GENERATED = "half_pruned"
PRUNED_SHARE = 0.9


def half_pruned() -> Graph:
    """Inverted residual blocks with pruned 1x1 convolutions at 56x56, then dense 3x3 convolutions at 14x14 and 7x7."""
    graph, rng = Graph(GENERATED), np.random.default_rng(0)

    def add(op: ops.Op, *inputs: Operand) -> Operand:
        return graph.add(op, inputs, sources=[Source(len(graph), "")]).output

    def convolve(x: Operand, channels: int, size: int, stride: int = 1, pruned: float = 0, depthwise: bool = False):
        shape = (1, size, size, channels) if depthwise else (channels, size, size, x.shape[3])
        kept = rng.random(shape) >= pruned
        weights = rng.normal(size=shape) * kept / np.sqrt(kept.sum() / channels)
        kind = ops.DepthwiseConv2D if depthwise else ops.Conv2D
        op = kind(stride=(stride, stride), padding=(size // 2,) * 4, clamp=(0, 6))
        return add(op, x, *(graph.add_constant(a.astype(np.float32)) for a in (weights, rng.random(channels) / 10)))

    x = convolve(graph.add_input("image", TensorType((1, 112, 112, 3), np.dtype(np.float32))), 64, 3, stride=2)
    for _ in range(6):
        wide = convolve(convolve(x, 128, 1, pruned=PRUNED_SHARE), 128, 3, depthwise=True)
        x = add(ops.Add(), x, convolve(wide, 64, 1, pruned=PRUNED_SHARE))
    x = convolve(add(ops.MaxPool2D(window=(4, 4), stride=(4, 4)), x), 128, 1)
    for channels, stride in ((128, 1), (128, 1), (128, 1), (192, 2), (192, 1), (192, 1)):
        x = convolve(x, channels, 3, stride)
    graph.set_output("features", add(ops.Mean(axes=(1, 2)), x))
    return graph


def importer(case: Case, feed: Mapping[str, np.ndarray]) -> Callable[[], Graph]:
    binding = frontends.Binding({name: array.shape for name, array in feed.items()})
    return functools.partial(frontends.read(case.path).build, binding)


def shares(program: Program) -> str:
    heavy = (ops.Convolution, ops.FullyConnected, ops.BatchMatMul)
    nodes = program.lowered.graph.nodes
    counts = Counter(node.placement.backend for node in nodes if node.placement and isinstance(node.op, heavy))
    return ", ".join(f"{count} {backend}" for backend, count in counts.most_common())


def cells(
    build: Callable[[], Graph], feed: Mapping[str, np.ndarray], threads: int, arguments: argparse.Namespace
) -> list[object]:
    tuned = tuning.tune([tuning.Workload(build, feed)], Config(threads=threads), arguments.seconds)
    cpu, acl_like, greedy, auto, _ = (contender.programs[0] for contender in tuned.contenders)
    # The tuner chose its winner by timing, so the winner is timed afresh like the rest.
    programs = {"cpu": cpu, "acl_like": acl_like, "greedy": greedy, "auto": auto, "tuned": tuned.winner.programs[0]}
    jobs = {title: functools.partial(program.run, feed) for title, program in programs.items()}
    seconds = runtimes.interleaved(jobs, arguments.rounds, 0)
    ratio = seconds["auto"] / min(seconds["cpu"], seconds["acl_like"])
    return [*map(common.milliseconds, seconds.values()), ratio, shares(auto)]


def main() -> None:
    parser = common.parser(__doc__, models=True, threads=[1], rounds=9)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each of the tuner's measurements")
    arguments = parser.parse_args()
    named = [name for name in arguments.models if name != GENERATED]
    feeds = {case: case.feed() for case in (cases(named) if named or not arguments.models else [])}
    models = {case.name: (importer(case, feed), feed) for case, feed in feeds.items()}
    if GENERATED in arguments.models or not arguments.models:
        models[GENERATED] = half_pruned, {"image": np.random.default_rng(0).random((1, 112, 112, 3), np.float32)}
    times = [f"{title}, ms" for title in ("cpu", "acl_like", "greedy", "auto", "tuned")]
    table = common.Table("model", "threads", *times, "auto / better single", "auto's layers")
    for name in list(models):
        build, feed = models.pop(name)
        for threads in arguments.threads:
            table.row(name, threads, *cells(build, feed, threads, arguments))


if __name__ == "__main__":
    main()
