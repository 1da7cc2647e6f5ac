"""Random numbers. With a seed they are LiteRT's, which makes them from the words of the generator Philox."""

import math

import numpy as np

from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.table import converts
from neurun_py.frontends.tflite.variables import generator_of, seeds_of
from neurun_py.ir import Operand, Shape, ops
from neurun_py.ir.arithmetic import Span, ceil_div, round_up
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import FLOAT32, FLOAT64

_NO_SEED = -1
_LEAST_FRACTION = 1e-7  # of which a logarithm is taken


def _words(site: Site, counters: int, skipped: int) -> Operand | None:
    """[4, counters], if the operator has a seed. Its next draw begins `skipped` counters further on."""
    name, node = generator_of(site.importer.file, site.subgraph, site.operator), site.emitter
    if not name:
        return None
    states = site.importer.variables.values
    first = states.get(name) or node.constant(0)
    states[name] = node.emit(ops.Add(), first, skipped)
    key, stream = seeds_of(site.operator)
    return node.emit(ops.Philox(key=key, stream=stream), node.emit(ops.Add(), node.positions((counters,), 0), first))


def _fractions(site: Site, words: Operand, dtype: np.dtype) -> Operand:
    """From [0, 1): as many of the lowest bits as the type's mantissa has."""
    node, bits = site.emitter, np.finfo(dtype).nmant
    return node.emit(ops.Mul(), node.cast(node.emit(ops.BitwiseAnd(), words, (1 << bits) - 1), dtype), 2.0**-bits)


def _first(site: Site, values: Operand, shape: Shape) -> Operand:
    node = site.emitter
    return node.reshape(node.slice(node.reshape(values, (values.type.size,)), {0: Span(0, math.prod(shape))}), shape)


def _unseeded(site: Site, op: ops.Random) -> Operand:
    return site.emitter.emit(op, site.emitter.constant(_NO_SEED))


@converts("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def random(site: Site) -> Operand:
    shape, node, is_uniform = site.sizes(0), site.emitter, site.operator.kind == "RANDOM_UNIFORM"
    require(all(extent >= 0 for extent in shape), "its shape is negative")
    counters = ceil_div(math.prod(shape), 4)
    if not (words := _words(site, counters, counters)):
        return _unseeded(site, (ops.RandomUniform if is_uniform else ops.RandomNormal)(shape=shape))
    fractions = _fractions(site, words, FLOAT32)
    if is_uniform:
        return _first(site, node.transpose(fractions, (1, 0)), shape)
    # Box and Muller's method turns each pair of fractions into a pair of normal values.
    sizes, turns = (node.pick(node.reshape(fractions, (2, 2, counters)), 1, member) for member in (0, 1))
    logarithms = node.emit(ops.Log(), node.emit(ops.Maximum(), sizes, _LEAST_FRACTION))
    radii, angles = node.emit(ops.Sqrt(), node.emit(ops.Mul(), logarithms, -2)), node.emit(ops.Mul(), turns, math.tau)
    pairs = node.stack([node.emit(ops.Mul(), node.emit(op, angles), radii) for op in (ops.Sin(), ops.Cos())])
    return _first(site, node.transpose(pairs, (2, 1, 0)), shape)


@converts("MULTINOMIAL")
def multinomial(site: Site) -> Operand:
    logits, (samples,), node = site.input(), site.sizes(1, 1), site.emitter
    require(logits.type.rank == 2 and samples >= 0, "its logits are no matrix, or its count is negative")
    shape, counters = (logits.shape[0], samples), ceil_div(logits.shape[0] * samples, 2)
    if words := _words(site, counters, 512 * shape[0] * round_up(samples, 4)):
        pairs = node.reshape(node.cast(words, np.dtype(np.uint64)), (2, 2, counters))
        joined = node.emit(
            ops.BitwiseOr(), node.emit(ops.ShiftLeft(), node.pick(pairs, 1, 0), 32), node.pick(pairs, 1, 1)
        )
        draws = _first(site, node.transpose(_fractions(site, joined, FLOAT64), (1, 0)), shape)
    else:
        draws = _unseeded(site, ops.RandomUniform(shape=shape, dtype=FLOAT64))
    return site.result(ops.Multinomial(dtype=site.output_tensor().dtype), logits, draws)
