"""Find the fastest precision for each layer that keeps a model's outputs within a tolerance of its float ones.

Each layer is rounded alone, which shows what it saves and how far it moves the outputs. Squared errors add up, so at
some price for them each layer has a best choice. The search finds the lowest price at which the whole model passes.
"""

import itertools
import logging
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from neurun_py import timing, wording
from neurun_py.compiler.program import PRECISIONS
from neurun_py.config import Config, Precision
from neurun_py.conformance.difference import deviations
from neurun_py.errors import ConfigError, printable
from neurun_py.executable.ranges import Feed
from neurun_py.session import Session, config_of, inside, reconfigured
from neurun_py.session.visits import visits

logger = logging.getLogger("neurun_py")

# The samples must stay within this share of the tolerance, which leaves room for inputs that are not among them.
MARGIN = 0.8
SAMPLES_FOR_A_LAYER = 3


class Option(NamedTuple):
    precision: Precision
    gain: float  # seconds
    error: float = 0.0  # a mean of squares


@dataclass(frozen=True)
class Chosen:
    config: Config
    layers: int  # that could be narrower
    remarks: Mapping[int, str]  # for those that are


class Judge:
    """Compares the model under other configs with itself in float32."""

    def __init__(self, session: Session, samples: Sequence[Feed], tolerance: float) -> None:
        self.samples, self.tolerance = samples, tolerance
        self.floats = reconfigured(session, replace(config_of(session), precision="f32", precisions={}))
        self.timed = max(samples, key=lambda sample: sum(array.size for array in sample.values()))
        self._expected = [self.floats.run(sample) for sample in samples]

    def _deviations(self, config: Config, count: int | None = None) -> Iterator[np.ndarray]:
        session = reconfigured(self.floats, config)
        for sample, expected in zip(self.samples[:count], self._expected, strict=False):
            for name, actual in session.run(sample).items():
                is_alike = actual.shape == expected[name].shape
                apart = deviations(actual, expected[name]) if is_alike else np.array(math.inf)
                yield apart if actual.dtype.kind in "fc" else np.where(apart, math.inf, 0)

    def largest(self, config: Config) -> float:
        return max((float(apart.max(initial=0)) for apart in self._deviations(config)), default=0.0)

    def passes(self, config: Config) -> bool:
        return all(apart.max(initial=0) <= MARGIN * self.tolerance for apart in self._deviations(config))

    def mean_square(self, config: Config) -> float:
        """It varies far less from input to input than the largest deviation does."""
        return sum(float(np.square(x).mean()) for x in self._deviations(config, SAMPLES_FOR_A_LAYER) if x.size)


def search(judge: Judge, config: Config, seconds: float) -> Chosen:
    """The config's own `precisions` stay. Layers that the samples do not round stay in float32."""
    config = replace(config, precision="f32")
    if not judge.passes(config):
        raise ConfigError(f"{config.origin}: precisions: these alone use up the tolerance of {judge.tolerance:g}")
    # While these live, every trial shares their packed weights.
    sessions = {each: reconfigured(judge.floats, replace(config, precision=each)) for each in PRECISIONS}
    layers, names = _gains(sessions, judge.timed, seconds)

    def best(price: float) -> dict[int, Option]:
        worth = {node: max(own, key=lambda each: each.gain - price * each.error) for node, own in layers.items()}
        return {node: option for node, option in worth.items() if option.precision != "f32"}

    def with_options(options: Mapping[int, Option]) -> Config:
        found: dict[int | str, Precision] = {node: option.precision for node, option in sorted(options.items())}
        return replace(config, precisions={**found, **config.precisions})

    chosen = best(0)
    if not judge.passes(with_options(chosen)):
        for number, (node, own) in enumerate(layers.items(), 1):
            logger.info(f"rounding layer {number} of {len(layers)} alone")
            measured = [x._replace(error=judge.mean_square(with_options({node: x}))) for x in own[1:]]
            own[1:] = [each for each in measured if each.error < math.inf]
        prices = _prices(layers)
        lowest = bisect_left(prices, True, key=lambda price: judge.passes(with_options(best(price))))
        chosen = best(prices[lowest]) if lowest < len(prices) else {}
    remarks = {node: f"{names[node]}: saves {wording.duration(option.gain)}" for node, option in chosen.items()}
    return Chosen(with_options(chosen), len(layers), remarks)


def _prices(layers: Mapping[int, Sequence[Option]]) -> list[float]:
    """Just above each at which some layer changes its choice."""
    pairs = (pair for own in layers.values() for pair in itertools.permutations(own, 2))
    slopes = {(a.gain - b.gain) / (a.error - b.error) for a, b in pairs if a.gain > b.gain and a.error > b.error}
    return [1.000001 * slope for slope in sorted(slopes)]


def _gains(
    sessions: Mapping[Precision, Session], feed: Feed, seconds: float
) -> tuple[dict[int, list[Option]], dict[int, str]]:
    """By the index of each node that some precision makes faster: its options, float32 first, and its description."""
    runs = {precision: visits(inside(session).plans, feed) for precision, session in sessions.items()}
    rounds: dict[Precision, list[dict[int, float]]] = {precision: [] for precision in runs}
    logger.info(f"measuring each layer in {', '.join(runs)}")
    for _ in range(timing.FEWEST_ROUNDS):
        for precision, ran in runs.items():
            times: dict[int, float] = defaultdict(float)
            rounds[precision].append(times)
            for visit in ran:
                profile = timing.profile(visit.profile, seconds / timing.FEWEST_ROUNDS / len(ran))
                for step, time in zip(visit.program.plan.steps, profile, strict=True):
                    for source in step.node.sources[:1]:
                        times[source.index] += time
    layers: dict[int, list[Option]] = {}
    names = {}
    for precision, ran in runs.items():
        steps = [step for visit in ran for step in visit.program.plan.steps if precision in step.method]
        for source, node in {source: step.node for step in steps for source in step.node.sources[:1]}.items():
            before, after = (min(times[source.index] for times in rounds[each]) for each in ("f32", precision))
            if after < before:
                layers.setdefault(source.index, [Option("f32", 0.0)]).append(Option(precision, before - after))
                names[source.index] = node.op.name + f' "{printable(source.name)}"' * bool(source.name)
    return layers, names
