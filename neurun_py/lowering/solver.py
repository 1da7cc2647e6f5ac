"""Choose one label for each variable, at the least total of their own costs and of penalties that they share."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from neurun_py.passes.min_cut import Charge, cheapest_labels

# The search's time budget, about a second, is counted in states so that every machine gives the same plan.
STATE_BUDGET = 300_000
BEAM_WIDTH = 32
MOST_MIXED = 2  # penalties that punish both labels; each doubles the cuts

_Trail: TypeAlias = "tuple[int, _Trail] | None"  # the labels so far, the latest first
_States: TypeAlias = dict[int, tuple[int, _Trail]]


class Penalty(NamedTuple):
    """`weight` is paid once if any of the variables takes one of the labels listed for it."""

    weight: int
    triggers: dict[int, set[int]]

    @property
    def labels(self) -> set[int]:
        return set().union(*self.triggers.values())


class Solution(NamedTuple):
    labels: list[int]
    is_optimal: bool


def solve(costs: Sequence[Sequence[int]], penalties: Sequence[Penalty], budget: int = STATE_BUDGET) -> Solution:
    """`costs[variable][label]`. A trigger lists some of its variable's labels, never none or all."""
    mixed = [penalty for penalty in penalties if len(penalty.labels) > 1]
    if len(mixed) > MOST_MIXED or any(len(own) > 2 for own in costs):
        return _search(costs, penalties, budget)
    return Solution(min(_cuts(costs, penalties, mixed), key=lambda labels: _total(costs, penalties, labels)), True)


def _cuts(costs: Sequence[Sequence[int]], penalties: Sequence[Penalty], mixed: list[Penalty]) -> Iterator[list[int]]:
    """With two labels, and penalties that each punish just one of them, the problem is a minimum cut.

    A `mixed` penalty is either paid, and then plays no part, or avoided by all of its variables. Both are tried.
    """
    charges = [Charge(abs(own[-1] - own[0]), own[-1] > own[0], (variable,)) for variable, own in enumerate(costs)]
    for penalty in penalties:
        if penalty not in mixed:
            charges.append(Charge(penalty.weight, 1 in penalty.labels, tuple(penalty.triggers)))
    too_much = 1 + sum(map(max, costs)) + sum(penalty.weight for penalty in penalties)
    for avoids in itertools.product((False, True), repeat=len(mixed)):
        triggers = [item for penalty in itertools.compress(mixed, avoids) for item in penalty.triggers.items()]
        bans = [Charge(too_much, 1 in labels, (variable,)) for variable, labels in triggers]
        yield [int(label) for label in cheapest_labels(len(costs), [*charges, *bans])]


def _total(costs: Sequence[Sequence[int]], penalties: Sequence[Penalty], labels: Sequence[int]) -> int:
    paid = [weight for weight, triggers in penalties if any(labels[each] in own for each, own in triggers.items())]
    return sum(own[label] for own, label in zip(costs, labels, strict=True)) + sum(paid)


def _search(costs: Sequence[Sequence[int]], penalties: Sequence[Penalty], budget: int) -> Solution:
    """Dynamic programming in running order. A state is the set of paid penalties that later variables could trigger."""
    touching: list[list[int]] = [[] for _ in costs]
    for index, penalty in enumerate(penalties):
        for variable in penalty.triggers:
            touching[variable].append(index)
    last = [max(penalty.triggers) for penalty in penalties]
    bits: dict[int, int] = {}  # of the open penalties
    in_use, is_optimal = 0, True
    states: _States = {0: (0, None)}
    for variable, own in enumerate(costs):
        closing = 0
        triggered: list[list[tuple[int, int]]] = [[] for _ in own]
        for index in touching[variable]:
            if index not in bits:
                bits[index] = ~in_use & (in_use + 1)
                in_use |= bits[index]
            for label in penalties[index].triggers[variable]:
                triggered[label].append((bits[index], penalties[index].weight))
            if last[index] == variable:
                closing |= bits.pop(index)
        in_use &= ~closing
        states = _advance(states, own, triggered, closing)
        if len(states) > BEAM_WIDTH:
            budget -= len(states)
            if budget > 0:
                states = _undominated(states, [(bit, penalties[index].weight) for index, bit in bits.items()])
            else:
                states = dict(heapq.nsmallest(BEAM_WIDTH, states.items(), key=lambda item: item[1][0]))
                is_optimal = False
    ((_, trail),) = states.values()
    labels = []
    while trail:
        label, trail = trail
        labels.append(label)
    return Solution(labels[::-1], is_optimal)


def _advance(states: _States, own: Sequence[int], triggered: list[list[tuple[int, int]]], closing: int) -> _States:
    following: _States = {}
    for paid, (total, trail) in states.items():
        for label, penalties in enumerate(triggered):
            state, cost = paid, total + own[label]
            for bit, weight in penalties:
                if not state & bit:
                    state |= bit
                    cost += weight
            state &= ~closing
            if state not in following or cost < following[state][0]:
                following[state] = (cost, (label, trail))
    return following


def _undominated(states: _States, open_penalties: list[tuple[int, int]]) -> _States:
    """Without the states that trail the cheapest by more than all that they have paid ahead of it."""
    best = min(states, key=lambda state: states[state][0])
    unpaid = [(bit, weight) for bit, weight in open_penalties if not best & bit]
    return {
        state: entry
        for state, entry in states.items()
        if entry[0] <= states[best][0] + sum([weight for bit, weight in unpaid if state & bit])
    }
