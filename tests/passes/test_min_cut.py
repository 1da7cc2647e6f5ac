import itertools

import numpy as np

from neurun_py.passes import min_cut
from neurun_py.passes.min_cut import Charge, cheapest_labels
from support.shared import seeds


def total(charges, labels):
    return sum(weight for weight, label, variables in charges if any(labels[v] == label for v in variables))


def test_equals_brute_force_and_sets_the_fewest_labels():
    for seed in seeds(300):
        rng = np.random.default_rng(seed)
        count = int(rng.integers(1, 8))
        charges = [
            Charge(int(rng.integers(5)), bool(rng.integers(2)), rng.permutation(count)[: rng.integers(1, 5)].tolist())
            for _ in range(rng.integers(16))
        ]
        best = min(itertools.product((False, True), repeat=count), key=lambda each: (total(charges, each), sum(each)))
        assert cheapest_labels(count, charges) == list(best), f"seed {seed}"


def test_cuts_a_long_chain_at_its_narrowest():
    count, narrowest = 20_000, 12_345
    charges = [Charge(1000, False, [0]), Charge(1000, True, [count - 1])]
    for index in range(count - 1):
        charges += [Charge(5 if index == narrowest else 9, label, [index, index + 1]) for label in (False, True)]
    assert cheapest_labels(count, charges) == [index <= narrowest for index in range(count)]


def test_excess_that_is_cut_off_does_not_cost_a_round_each(monkeypatch):
    """Each pair along the chain has more to give than its own link lets out."""
    pairs, rounds, push = 500, [], min_cut._Network._push
    monkeypatch.setattr(min_cut._Network, "_push", lambda *arguments: rounds.append(push(*arguments)))
    charges = [Charge(10**6, False, [0])]
    for pair in range(pairs):
        spine, first, second, following = range(3 * pair, 3 * pair + 4)
        links = [(10**5, spine, following), (1, spine, first), (50, first, second)]
        charges += [Charge(weight, label, ends) for weight, *ends in links for label in (False, True)]
        charges.append(Charge(20, True, [second]))
    assert cheapest_labels(3 * pairs + 1, charges) == [index % 3 == 0 for index in range(3 * pairs + 1)]
    assert len(rounds) < 20
