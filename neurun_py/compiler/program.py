"""A graph, made ready to run."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from neurun_py.backends import Options, WeightStore
from neurun_py.backends.registry import BackendSet
from neurun_py.building import collection_paused
from neurun_py.compiler import BACKEND_SWITCHES, Lowered, compile_graph
from neurun_py.compiler.linking import link
from neurun_py.compiler.plan import Plan, make_plan
from neurun_py.config import Config, ConfigLike, Precision
from neurun_py.errors import ConfigError
from neurun_py.executable.ranges import Feed
from neurun_py.executable.records import Executable
from neurun_py.ir import Graph
from neurun_py.ir.symbolic import Sizes, substituted
from neurun_py.kernels.matmul.lists import MULTIPLIES_BYTES
from neurun_py.runtime.cores import default_threads
from neurun_py.runtime.executor import Executor
from neurun_py.simd.bfloat import HAS_BFLOAT16

# Those that the target has instructions for.
_HAS: dict[Precision, bool] = {"f32": True, "bf16": HAS_BFLOAT16, "int8": MULTIPLIES_BYTES}
PRECISIONS = tuple(filter(_HAS.get, _HAS))


class Program:
    """The compiler's view of an executable. Sessions run the executable; tools that hold a graph may run this."""

    def __init__(self, lowered: Lowered, plan: Plan, backends: BackendSet) -> None:
        self.lowered = lowered
        self.plan = plan
        self.backends = backends

    @cached_property
    def executable(self) -> Executable:
        with collection_paused():
            return link(self.plan)

    @cached_property
    def executor(self) -> Executor:
        return Executor(self.executable, self.plan.graph.origin, self.plan.threads)

    def at(self, sizes: Sizes | None) -> "Program":
        """The program as it stands for one set of shapes, with plain numbers throughout. It runs on those alone."""
        return self if sizes is None else _ProgramAt(self, sizes)

    def run(self, feed: Feed, sizes: Sizes | None = None) -> dict[str, np.ndarray]:
        """Run on inputs that are known to be right. `Session.run` is the door that checks them."""
        arrays = {name: np.asarray(feed[name]) for name in self.plan.graph.inputs}
        results = None if sizes else self.executor.repeat(arrays)
        return self.executor.run(arrays, self._in_order(sizes)) if results is None else results

    def profile(self, feed: Feed, repeats: int, sizes: Sizes | None = None, waits: bool = True) -> list[float]:
        """The seconds that each of the plan's steps takes. Without `waits`, the seconds for which it holds the host."""
        return self.executor.profile(feed, self._in_order(sizes), repeats, waits)

    def _in_order(self, sizes: Sizes | None) -> list[Any]:
        if not self.plan.range:
            return []
        if not (sizes and self.plan.range.holds(sizes)):  # kernels check no bounds
            raise ValueError(f"{self.plan.graph.origin}: the plan does not serve these shapes")
        return [sizes[place] for place in self.plan.range.trace.inputs]


class _ProgramAt(Program):
    def __init__(self, program: Program, sizes: Sizes) -> None:
        assert program.plan.graph.trace
        plan, value_of = program.plan.at(sizes), program.plan.graph.trace.evaluator(sizes)
        super().__init__(substituted(replace(program.lowered, graph=plan.graph), value_of), plan, program.backends)
        self._open, self._sizes = program, sizes

    def run(self, feed: Feed, sizes: Sizes | None = None) -> dict[str, np.ndarray]:
        return self._open.run(feed, self._sizes)

    def profile(self, feed: Feed, repeats: int, sizes: Sizes | None = None, waits: bool = True) -> list[float]:
        return self._open.profile(feed, repeats, self._sizes, waits)


def options_of(config: Config) -> Options:
    for key, wanted in (("precision", [config.precision]), ("precisions", config.precisions.values())):
        if lacking := [each for each in wanted if each not in PRECISIONS]:
            raise ConfigError(f"{config.origin}: {key}: this processor has no {lacking[0]} instructions; use f32")
    switches = {name: config.enabled(name) for name in BACKEND_SWITCHES}
    return Options(threads=config.threads or default_threads(), precision=config.precision, own={}, **switches)


def build_program(
    graph: Graph,
    config: ConfigLike = None,
    backends: BackendSet | None = None,
    weights: WeightStore | None = None,
    observe: Callable[[str, Graph, str], None] | None = None,
    rebuild: Callable[[], Graph] | None = None,
) -> Program:
    """Lower and plan a graph, which is changed in place. Programs that are given one `weights` share its arrays."""
    settings = Config.of(config)
    backends = backends or BackendSet(options_of(settings), settings)
    lowered = compile_graph(graph, settings, backends, observe, rebuild=rebuild)
    return Program(lowered, make_plan(lowered.graph, backends, backends.options, weights or WeightStore()), backends)
