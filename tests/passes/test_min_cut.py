import itertools

import numpy as np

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
