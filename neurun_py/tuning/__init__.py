"""Find the fastest placement by measuring: profile each backend, solve, then race the plans end to end."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from neurun_py import timing, wording
from neurun_py.backends import WeightStore
from neurun_py.backends.registry import BackendSet, blamed_on
from neurun_py.compiler import compile_graph
from neurun_py.compiler.plan import PlannedStep
from neurun_py.compiler.program import Program, build_program, options_of
from neurun_py.config import Config
from neurun_py.dump import facts
from neurun_py.ir import Graph, Node
from neurun_py.lowering.costs import CostModel, GreedyCosts
from neurun_py.lowering.support import DEFAULT_BACKENDS
from neurun_py.passes.values import only_reorders
from neurun_py.tuning import options
from neurun_py.tuning.measured import MeasuredCosts

logger = logging.getLogger("neurun_py")

PROFILE_ROUNDS = 3
# A mixed plan must beat the best single backend by more than the noise of measuring.
MARGIN = 0.02


class Workload(NamedTuple):
    """A stage of the model."""

    imported: Callable[[], Graph]  # gives a new graph each time
    feed: Mapping[str, np.ndarray]
    runs: int = 1  # in one run of the model


@dataclass
class Contender:
    title: str
    config: Config
    programs: list[Program]  # one for each stage
    is_single: bool = False
    seconds: float = 0.0

    @property
    def steps(self) -> list[PlannedStep]:
        return [step for program in self.programs for step in program.plan.steps]


@dataclass(frozen=True)
class Tuned:
    contenders: list[Contender]
    winner: Contender
    remarks: Mapping[int, str]  # by node index: what it is, and its time on each backend


def tune(
    stages: Sequence[Workload], config: Config, seconds: float, accepts: Callable[[Config], bool] | None = None
) -> Tuned:
    """The config's pins stay. Each measurement takes about `seconds`. `accepts` must hold for the given config."""
    given = config
    allowed = tuple(config.backends or DEFAULT_BACKENDS)
    for name in allowed:
        backend = (probed := BackendSet(options_of(config), config))[name]
        with blamed_on(name, "failed to offer its options"):
            choices = backend.option_choices()
        del backend, probed  # a device may allow one user at a time
        config = options.search(config, name, choices, partial(_runner, stages, name), seconds)
    backends, weights = BackendSet(options_of(config), config), WeightStore()
    fast = [name for name in allowed if not backends[name].last_resort] or allowed[:1]

    def contender(title: str, placed: Config, is_single: bool = False) -> Contender:
        return Contender(
            title, placed, [build_program(s.imported(), placed, backends, weights) for s in stages], is_single
        )

    contenders = []
    for name in fast:
        contenders.append(single := contender(f"{name} alone", _preferring(name, config), is_single=True))
        if any(step.backend not in (name, None) for step in single.steps):
            single.title = f"{name} where it can"

    costs = MeasuredCosts(config)
    for turn in range(1, PROFILE_ROUNDS + 1):
        for single in contenders:
            logger.info(f"measuring each operation, round {turn} of {PROFILE_ROUNDS}: {single.title}")
            for program, stage in zip(single.programs, stages, strict=True):
                costs.record(
                    program,
                    timing.profile(partial(program.profile, stage.feed), seconds / PROFILE_ROUNDS / len(stages)),
                )

    logger.info("measuring permutes, and solving")
    auto = replace(config, backends=allowed, placement="auto")
    greedy, solved = (
        {node: name for stage in stages for node, name in _solve(stage.imported(), auto, backends, model).items()}
        for model in (GreedyCosts(costs), costs)
    )
    contenders.append(contender("greedy for each operation", _pinned(auto, greedy)))
    contenders.append(contender("auto, from estimates", auto))
    contenders.append(contender("solved from measurements", _pinned(auto, solved)))

    if accepts:  # a placement decides which convolutions are rounded
        contenders = [each for each in contenders if accepts(each.config)] or [contender("as given", given)]

    logger.info("confirming end to end")
    _race(contenders, stages, seconds)
    winner = min(contenders, key=lambda each: each.seconds * (1 if each.is_single else 1 + MARGIN))
    return Tuned(contenders, winner, {node.sources[0].index: _remark(node, allowed, costs) for node in solved})


def _preferring(backend: str, config: Config) -> Config:
    allowed = config.backends or DEFAULT_BACKENDS
    return replace(config, backends=list(dict.fromkeys([backend, *allowed])), placement="first")


def _runner(stages: Sequence[Workload], backend: str, config: Config) -> Callable[[], None]:
    return partial(_run, [build_program(stage.imported(), _preferring(backend, config)) for stage in stages], stages)


def _solve(graph: Graph, config: Config, backends: BackendSet, costs: CostModel) -> dict[Node, str]:
    """The backend of each node that a pin can reach. A transpose stays free, so that it may still cancel."""
    placed: dict[Node, str] = {}

    def observe(stage: str, lowered: Graph, _: str) -> None:
        if stage == "lower":
            for node in lowered.nodes:
                if node.sources and node.placement and not node.implied and not only_reorders(node):
                    placed[Node(node.op, node.inputs, node.outputs, node.sources)] = node.placement.backend

    compile_graph(graph, config, backends, observe, costs)
    return placed


def _pinned(config: Config, placed: Mapping[Node, str]) -> Config:
    """One node of the file may have become several. Where those differ in backend, no pin can say so."""
    choices: dict[int, set[str]] = {}
    for node, backend in placed.items():
        choices.setdefault(node.sources[0].index, set()).add(backend)
    pins = {index: names.pop() for index, names in sorted(choices.items()) if len(names) == 1}
    return replace(config, nodes={**pins, **config.nodes})  # type: ignore[dict-item]


def _race(contenders: list[Contender], stages: Sequence[Workload], seconds: float) -> None:
    """Contenders with one and the same plan get one and the same time."""
    by_plan: dict[tuple[object, ...], list[Contender]] = {}
    for each in contenders:
        plan = tuple((facts.step_title(s), s.node.sources, facts.place(s.node)) for s in each.steps)
        by_plan.setdefault(plan, []).append(each)
    results = timing.race([partial(_run, same[0].programs, stages) for same in by_plan.values()], seconds)
    for same, result in zip(by_plan.values(), results, strict=True):
        for each in same:
            each.seconds = result


def _run(programs: Sequence[Program], stages: Sequence[Workload]) -> None:
    for program, stage in zip(programs, stages, strict=True):
        for _ in range(stage.runs):
            program.run(stage.feed)


def _remark(node: Node, backends: tuple[str, ...], costs: MeasuredCosts) -> str:
    times = [f"{wording.duration(t)} on {name}" for name in backends if (t := costs.measured(node, name)) is not None]
    name = f' "{node.sources[0].name}"' if node.sources[0].name else ""
    return f"{node.op.name}{name}: {', '.join(times) or 'fused'}"
