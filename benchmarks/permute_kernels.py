"""Time permutes between NHWC and NCHW beside a copy of the same bytes, on one thread.

The copy is numpy's, between the same two buffers, less the cost of calling it. The two take turns, and the fastest
turn of each counts.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable

import common
import numpy as np

from neurun_py.compiler.linking import link
from neurun_py.compiler.program import build_program
from neurun_py.ir import Graph, Permutation, Shape, TensorType, ops
from neurun_py.ir.layout import NCHW_TO_NHWC, NHWC_TO_NCHW, permute
from neurun_py.runtime.executor import Executor

KILOBYTES = (64, 256, 1024, 4096)
CHANNELS = (3, 4, 5, 8, 12, 16, 24, 32, 50, 64, 96, 128, 256)
BYTES_IN_A_TURN = 4 << 20


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def ratio_to_copy(shape: Shape, permutation: Permutation, dtype: np.dtype, turns: int) -> float:
    graph = Graph()
    x = graph.add_input("x", TensorType(shape, dtype))
    graph.set_output("y", graph.add(ops.Transpose(permutation=permutation), [x]).output)
    plan = build_program(graph, {"backends": ["cpu"], "threads": 1}).plan
    executable = link(plan, all_in_arena=True)
    _, space = Executor(executable, "permute", 1).bound({}, [])
    source, target = space.view(executable.inputs["x"]), space.view(executable.outputs[0])
    source[...] = np.random.default_rng(0).integers(0, 100, shape)
    repeats = max(2, BYTES_IN_A_TURN // source.nbytes)

    def steps(count: int) -> Callable[[], None]:
        stretch = space.stretch(range(count))

        def action() -> None:
            for _ in range(repeats):
                stretch()

        return action

    steps(1)()
    if not np.array_equal(target, source.transpose(permutation)):
        raise SystemExit(f"the permute {permutation} of {shape} is wrong")

    def copies(count: int) -> Callable[[], None]:
        to, of = target.reshape(-1)[:count], source.reshape(-1)[:count]

        def action() -> None:
            for _ in range(repeats):
                np.copyto(to, of)

        return action

    actions = steps(1), steps(0), copies(source.size), copies(1)
    ours, our_calls, copy, calls = np.min([[seconds(action) for action in actions] for _ in range(turns)], axis=0)
    return float((ours - our_calls) / (copy - calls))


def main() -> None:
    parser = common.parser(__doc__, rounds=30)
    parser.add_argument("--dtype", type=np.dtype, default="float32")
    arguments = parser.parse_args()
    table = common.Table("channels", *map(str, CHANNELS))
    ratios = []
    for kilobytes, to_planes in itertools.product(KILOBYTES, (True, False)):
        for channels in CHANNELS:
            side = math.isqrt(1024 * kilobytes // (channels * arguments.dtype.itemsize))
            shape = permute((1, side, side, channels), (0, 1, 2, 3) if to_planes else NHWC_TO_NCHW)
            ratios.append(
                ratio_to_copy(shape, NHWC_TO_NCHW if to_planes else NCHW_TO_NHWC, arguments.dtype, arguments.rounds)
            )
        table.row(f"{kilobytes} KB to {'NCHW' if to_planes else 'NHWC'}", *ratios[-len(CHANNELS) :])
    print(f"\ngeometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
