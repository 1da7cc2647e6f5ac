import itertools

import numpy as np
import pytest

from neurun_py.lowering.solver import MOST_MIXED, Penalty, solve


@pytest.mark.parametrize("mixed", range(MOST_MIXED + 2))
def test_no_choice_of_two_labels_is_cheaper(mixed):
    rng, count = np.random.default_rng(mixed), 7
    for _ in range(30):
        costs, penalties = rng.integers(0, 20, (count, 2)).tolist(), []
        for number in range(8):
            variables, label = rng.choice(count, 3, replace=False).tolist(), int(rng.integers(2))
            labels = [{label}, {label}, {1 - label if number < mixed else label}]
            penalties.append(Penalty(int(rng.integers(1, 30)), dict(zip(variables, labels, strict=True))))
        totals = {
            labels: sum(own[label] for own, label in zip(costs, labels, strict=True))
            + sum(weight for weight, triggers in penalties if any(labels[n] in triggers[n] for n in triggers))
            for labels in itertools.product((0, 1), repeat=count)
        }
        labels, is_optimal = solve(costs, penalties)
        assert is_optimal and totals[tuple(labels)] == min(totals.values())
