"""A graph, made ready to run."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from neurun_py.backends import Options, WeightStore
from neurun_py.backends.registry import BackendSet
from neurun_py.compiler import BACKEND_SWITCHES, Lowered, compile_graph
from neurun_py.config import Config, ConfigLike
from neurun_py.errors import ConfigError
from neurun_py.ir import Graph
from neurun_py.ir.symbolic import Sizes, substituted
from neurun_py.runtime.cores import default_threads
from neurun_py.runtime.executor import Executor
from neurun_py.runtime.outside import Caches
from neurun_py.runtime.plan import Plan, make_plan
from neurun_py.simd.bfloat import HAS_BFLOAT16
from neurun_py.simd.building import collection_paused


class Program:
    def __init__(self, lowered: Lowered, plan: Plan, backends: BackendSet) -> None:
        self.lowered = lowered
        self.plan = plan
        self.backends = backends
        self._executor: Executor | None = None

    @property
    def executor(self) -> Executor:
        """Made on first use, so that looking at a plan compiles no kernel."""
        if self._executor is None:
            with collection_paused():
                self._executor = self._executor or Executor(self.plan)
        return self._executor

    @property
    def held_bytes(self) -> int:
        return self._executor.held_bytes if self._executor else 0

    def release_arenas(self) -> None:
        if self._executor:
            self._executor.release_arenas()

    def release_spare_outputs(self) -> None:
        if self._executor:
            self._executor.release_spare_outputs()

    def at(self, sizes: Sizes | None) -> "Program":
        """The program as it stands for one set of shapes, with plain numbers throughout. It runs on those alone."""
        return self if sizes is None else _ProgramAt(self, sizes)

    def run(
        self, feed: Mapping[str, np.ndarray], sizes: Sizes | None = None, caches: Caches | None = None
    ) -> dict[str, np.ndarray]:
        """Run on inputs that are known to be right. `Session.run` is the door that checks them."""
        return self.executor.run([feed[name] for name in self.plan.graph.inputs], sizes, caches)

    def profile(
        self, feed: Mapping[str, np.ndarray], repeats: int, sizes: Sizes | None = None, waits: bool = True
    ) -> list[float]:
        """The seconds that each of the plan's steps takes. Without `waits`, the seconds for which it holds the host."""
        return self.executor.profile([feed[name] for name in self.plan.graph.inputs], repeats, sizes, waits)


class _ProgramAt(Program):
    def __init__(self, program: Program, sizes: Sizes) -> None:
        assert program.plan.graph.trace
        plan, value_of = program.plan.at(sizes), program.plan.graph.trace.evaluator(sizes)
        super().__init__(substituted(replace(program.lowered, graph=plan.graph), value_of), plan, program.backends)
        self._open, self._sizes = program, sizes

    @property
    def executor(self) -> Executor:
        return self._open.executor

    def run(
        self, feed: Mapping[str, np.ndarray], sizes: Sizes | None = None, caches: Caches | None = None
    ) -> dict[str, np.ndarray]:
        return self._open.run(feed, self._sizes, caches)

    def profile(
        self, feed: Mapping[str, np.ndarray], repeats: int, sizes: Sizes | None = None, waits: bool = True
    ) -> list[float]:
        return self._open.profile(feed, repeats, self._sizes, waits)


def options_of(config: Config) -> Options:
    if config.precision == "bf16" and not HAS_BFLOAT16:
        raise ConfigError(f"{config.origin}: precision: this processor has no bf16 instructions; use f32")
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
