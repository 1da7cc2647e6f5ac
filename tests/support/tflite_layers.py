"""Operands of TFLite operators that have many."""

import numpy as np


def lstm_inputs(builder, batch, depth, units, coupled=False, peepholes=False, projection=None):
    """The 17 weights of one direction, with None for those that are absent, and its two variables."""
    rng, width = np.random.default_rng(len(builder.graph.tensors)), projection or units

    def noise(*shape):
        return rng.uniform(-1, 1, shape).astype(np.float32)

    def gates(count, *shape):
        return [None if coupled and gate == 0 else noise(*shape) for gate in range(count)]

    weights = [
        *gates(4, units, depth),
        *gates(4, units, width),
        *(gates(3, units) if peepholes else [None] * 3),
        *gates(4, units),
        *([noise(width, units), noise(width)] if projection else [None] * 2),
    ]
    return weights, [builder.variable((batch, width)), builder.variable((batch, units))]
