"""A cost model whose figures are measured on this machine."""

import functools
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from neurun_py import timing
from neurun_py.backends import Backend, Memory
from neurun_py.backends.registry import blamed_on
from neurun_py.compiler.program import Program, build_program
from neurun_py.config import Config
from neurun_py.dump import facts
from neurun_py.ir import HOST, Graph, Node, TensorType, ops
from neurun_py.ir.layout import NCHW_TO_NHWC, NHWC_TO_NCHW
from neurun_py.lowering.costs import CostModel

SECONDS_FOR_A_PERMUTE = 0.01


class MeasuredCosts(CostModel):
    """Kernels are timed inside whole runs, where the caches are as in use. Permutes are timed when first asked for."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._kernels: dict[Hashable, list[float]] = {}
        self._permutes: dict[TensorType, float] = {}
        self._copies: dict[TensorType, float] = {}
        self._memories: dict[str, Memory] = {}

    def record(self, program: Program, seconds: Sequence[float]) -> None:
        """Take in a profile. The nodes of a fused step share its time in proportion to their estimates."""
        for step, time in zip(program.plan.steps, seconds, strict=True):
            if step.backend:
                estimates = facts.estimates(program, step)
                total = sum(estimates.values())
                for node, estimate in estimates.items():
                    share = estimate / total if total else 1 / len(estimates)
                    self._kernels.setdefault(_identity(node, step.backend), []).append(time * share)
                if (memory := program.backends[step.backend].memory).name != HOST:
                    self._memories[step.backend] = memory

    def measured(self, node: Node, backend: str) -> float | None:
        """None where the backend never ran the node, or only ever absorbed it."""
        times = self._kernels.get(_identity(node, backend))
        return statistics.median(times) if times else None

    def kernel(self, node: Node, backend: Backend) -> float:
        seconds = self.measured(node, backend.name)
        return super().kernel(node, backend) if seconds is None else seconds

    def permute(self, tensor: TensorType) -> float:
        if tensor.rank != 4 or not tensor.size:
            return super().permute(tensor)
        tensor = replace(tensor, quantization=None)
        if tensor not in self._permutes:
            graph = Graph("a permute")
            planar = graph.add(ops.Transpose(permutation=NHWC_TO_NCHW), [graph.add_input("x", tensor)]).output
            graph.set_output("y", graph.add(ops.Transpose(permutation=NCHW_TO_NHWC), [planar]).output)
            program = build_program(graph, Config(optimize=False, threads=self._config.threads))
            timed = functools.partial(program.profile, {"x": np.ones(tensor.shape, tensor.dtype)})
            both_ways = timing.profile(timed, SECONDS_FOR_A_PERMUTE)
            self._permutes[tensor] = sum(both_ways) / 2
        return self._permutes[tensor]

    def copy(self, tensor: TensorType) -> float:
        if tensor not in self._copies:
            array = np.ones(tensor.shape, tensor.dtype)
            trips = [partial(_round_trip, name, memory, array) for name, memory in self._memories.items()]
            times = timing.interleaved(trips, SECONDS_FOR_A_PERMUTE) if trips else []
            self._copies[tensor] = max((statistics.median(each) / 2 for each in times), default=super().copy(tensor))
        return self._copies[tensor]


def _identity(node: Node, backend: str) -> Hashable:
    """What stays the same about a node from one placement to another."""
    return backend, node.sources[:1], node.op.name, node.outputs[0].type.size


def _round_trip(backend: str, memory: Memory, array: np.ndarray) -> None:
    with blamed_on(backend, "failed to copy"):
        handle = memory.copy_in(array)
        memory.copy_out(handle)
        memory.release(handle)
