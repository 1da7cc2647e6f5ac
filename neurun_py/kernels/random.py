"""Random numbers. Each lane runs the generator of `semantics.random` from a place of its own, in strides."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import FLOAT32, FLOAT64, INT64
from neurun_py.kernels.rule import CYCLE, STEP_SECONDS, Context, Rule
from neurun_py.runtime.tickets import TICKETS
from neurun_py.semantics.random import MODULUS, MULTIPLIER, NO_FINITE_LOGIT, philox_rounds
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    absolute,
    aligned,
    convert,
    elementary,
    fold_lanes,
    iota,
    load,
    local,
    maximum,
    minimum,
    parameters,
    routine,
    scratch,
    share,
    splat,
    sqrt,
    store,
    store_partial,
    unrolled,
    vector_of,
    where,
)
from neurun_py.simd.control import acquire, raise_to

_COUNTERS = LANES // 2  # of 64 bits, in a vector


@unrolled
def _scrambled(ticket: Any) -> Any:
    """SplitMix64's mix, so that consecutive tickets give unrelated seeds."""
    bits = convert(ticket, np.uint64) * 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> shift)) * factor
    return convert(bits >> 1, INT64)


@routine
def _first_state(seed: int, tickets: Pointer) -> int:
    while seed < 0:
        ticket = acquire(tickets) + 1
        if raise_to(tickets, ticket):
            seed = _scrambled(ticket)
    return max(seed % MODULUS, 1)


@routine
def _next_state(given: int, steps: int) -> int:
    if given < 0:
        return given
    state, factor = max(given % MODULUS, 1), MULTIPLIER
    while steps:
        if steps & 1:
            state = state * factor % MODULUS
        factor, steps = factor * factor % MODULUS, steps >> 1
    return state


def _times(states: Vector, factors: Any) -> Vector:
    """The product modulo 2 ** 31 - 1, which is the sum of its two digits in base 2 ** 31."""
    product = convert(states, np.uint64) * factors
    total = convert(product & MODULUS, np.uint32) + convert(product >> 31, np.uint32)
    return minimum(total, total - MODULUS)


@unrolled
def _spread(state: Any, each: int) -> Vector:
    """The states of lanes that take `each` in turn, before they take the first."""
    factors = vector_of([pow(MULTIPLIER, lane * each, MODULUS) for lane in range(LANES)], np.uint64)
    return _times(splat(convert(state, np.uint32)), factors)


@unrolled
def _advanced(states: Vector, steps: int) -> Vector:
    return _times(states, pow(MULTIPLIER, steps, MODULUS))


def _fraction(states: Vector, first: int, dtype: np.dtype) -> Vector:
    digits = [convert(convert(_advanced(states, first + n), np.int32) - 1, dtype) for n in range(dtype.itemsize // 4)]
    base = float(MODULUS - 1)
    fraction = digits[0] / base if dtype == FLOAT32 else (digits[0] + digits[1] * base) / (base * base)
    return minimum(fraction, 1 - float(np.finfo(dtype).epsneg))


@parameters
class Draw(Kernel):
    """Values of a standard distribution, times `scale`, plus `offset`."""

    state: Pointer
    tickets: Pointer
    y: Pointer
    next_state: Pointer
    count: int
    scale: Pointer
    offset: Pointer


@unrolled
def _steps_of_a_value(y: Pointer) -> int:
    return y.dtype.itemsize // 4


@unrolled
def _first_lanes(state: Any, y: Pointer) -> Vector:
    return _spread(state, _steps_of_a_value(y))


@unrolled
def _uniform(kernel: Draw, states: Vector) -> tuple[Vector, Vector]:
    """The values, and the next states."""
    dtype = kernel.y.dtype
    values = _fraction(states, 1, dtype) * kernel.scale[0] + kernel.offset[0]
    return values, _advanced(states, LANES * dtype.itemsize // 4)


@parameters
class DrawUniform(Draw):
    def run(self, worker: int, workers: int) -> None:
        states = _first_lanes(_first_state(self.state[0], self.tickets), self.y)
        for done in range(0, self.count, LANES):
            values, states = _uniform(self, states)
            store_partial(self.y + done, values, self.count - done)
        self.next_state[0] = _next_state(self.state[0], self.count * _steps_of_a_value(self.y))


@unrolled
def _polar(kernel: Draw, states: Vector) -> tuple[Pointer, Pointer, Pointer, Vector]:
    """Two normal values for each lane, how many of them count, and the next states."""
    x, y = (_fraction(states, first, FLOAT32) * 2.0 - 1.0 for first in (1, 2))
    square = x * x + y * y
    factor = sqrt(elementary.log(square) * -2.0 / square)
    first, second, kept = local(LANES), local(LANES), local(LANES, np.int32)
    for place, coordinate in ((first, y), (second, x)):
        store(place, coordinate * factor * kernel.scale[0] + kernel.offset[0])
    store(kept, convert((square > 0) & (square <= 1), np.int32) * 2)
    return first, second, kept, _advanced(states, 2 * LANES)


@parameters
class DrawNormal(Draw):
    def run(self, worker: int, workers: int) -> None:
        states = _spread(_first_state(self.state[0], self.tickets), 2)
        done = tries = 0
        while done < self.count:
            first, second, kept, states = _polar(self, states)
            # A rejected pair is written too, and then overwritten, which spares a branch that cannot be predicted.
            for lane in range(LANES):
                if done < self.count:
                    self.y[done] = first[lane]
                    tries += 1
                if done + 1 < self.count:
                    self.y[done + 1] = second[lane]
                done += kept[lane]
        self.next_state[0] = _next_state(self.state[0], 2 * tries)


def _draw_cost(node: Node, options: Options) -> float:
    return STEP_SECONDS + (6 if isinstance(node.op, ops.RandomNormal) else 2) * CYCLE * node.outputs[0].type.size


def _build_draw(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), op = nodes, nodes[0].op
    assert isinstance(op, ops.RandomUniform | ops.RandomNormal)
    kind, scale, offset = (
        (DrawUniform, op.high - op.low, op.low)
        if isinstance(op, ops.RandomUniform)
        else (DrawNormal, op.deviation, op.mean)
    )
    kernel = kind(
        state=context.weights.address(node.inputs[0]),
        tickets=TICKETS,
        y=buffer(node.outputs[0]),
        next_state=buffer(node.outputs[1]),
        count=node.outputs[0].type.size,
        scale=aligned(np.array([scale], op.dtype)),
        offset=aligned(np.array([offset], op.dtype)),
    )
    return CompiledStep([kernel])


def _draw_refusal(node: Node) -> str | None:
    is_wide = isinstance(node.op, ops.RandomNormal) and node.op.dtype == FLOAT64
    return "it has no RandomNormal on float64" if is_wide else None


@unrolled
def _finite(logits: Pointer, count: Any) -> Vector:
    values = load(logits)
    return where((absolute(values) < math.inf) & (iota() < minimum(count, LANES)), values, -math.inf)


@unrolled
def _highest(values: Vector) -> Any:
    return fold_lanes(values, maximum)


@unrolled
def _weights(logits: Vector, peak: Any) -> Vector:
    return convert(elementary.exp(logits - peak), FLOAT64)


@parameters
class ChooseClasses(Kernel):
    logits: Pointer
    draws: Pointer
    y: Pointer
    rows: int
    classes: int
    samples: int
    totals: Pointer

    def run(self, worker: int, workers: int) -> int:
        totals = self.totals + worker * self.classes
        first, last = share(self.rows, worker, workers)
        for row in range(first, last):
            logits = self.logits + row * self.classes
            peaks = _finite(logits, self.classes)
            for done in range(LANES, self.classes, LANES):
                peaks = maximum(peaks, _finite(logits + done, self.classes - done))
            peak = _highest(peaks)
            if peak == -math.inf:
                return 1
            for done in range(0, self.classes, LANES):
                left = self.classes - done
                store_partial(totals + done, _weights(_finite(logits + done, left), peak), left)
            for index in range(1, self.classes):
                totals[index] += totals[index - 1]
            for place in range(row * self.samples, (row + 1) * self.samples):
                target, low, high = self.draws[place] * totals[self.classes - 1], 0, self.classes - 1
                while low < high:
                    middle = (low + high) >> 1
                    low, high = (low, middle) if totals[middle] > target else (middle + 1, high)
                self.y[place] = low
        return 0


def _choice_cost(node: Node, options: Options) -> float:
    return STEP_SECONDS + 6 * CYCLE * node.inputs[0].type.size + 40 * CYCLE * node.output.type.size


def _build_choice(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,) = nodes
    logits, draws = map(context.weights.address, node.inputs)
    rows, classes = node.inputs[0].shape
    parts = context.parts(_choice_cost(node, context.options), rows)
    kernel = ChooseClasses(
        logits=logits,
        draws=draws,
        y=buffer(node.output),
        rows=rows,
        classes=classes,
        samples=node.output.shape[1],
        totals=scratch(parts * classes, FLOAT64),
        parts=parts,
    )
    return CompiledStep([kernel], failure=NO_FINITE_LOGIT)


def _choice_refusal(node: Node) -> str | None:
    return None if node.inputs[0].dtype == FLOAT32 else f"it has no Multinomial on {node.inputs[0].dtype}"


@unrolled
def _encrypt(kernel: "Philox", first: Any) -> None:
    inputs = load(kernel.counters + first, _COUNTERS), splat(kernel.stream, _COUNTERS), splat(kernel.key, _COUNTERS)
    for row, words in enumerate(philox_rounds(*[convert(x, np.uint64) for x in inputs])):
        store_partial(kernel.y + (row * kernel.count + first), convert(words, np.uint32), kernel.count - first)


@parameters
class Philox(Kernel):
    counters: Pointer
    y: Pointer
    count: int
    key: int
    stream: int

    def run(self, worker: int, workers: int) -> None:
        for first in range(0, self.count, _COUNTERS):
            _encrypt(self, first)


def _build_philox(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), op = nodes, nodes[0].op
    assert isinstance(op, ops.Philox)
    counters, count = context.weights.address(node.inputs[0]), node.output.shape[1]
    return CompiledStep([Philox(counters=counters, y=buffer(node.output), count=count, key=op.key, stream=op.stream)])


RULES = (
    Rule(operations=(ops.Philox,), build=_build_philox, refusal=lambda node: None),
    Rule(operations=(ops.Random,), build=_build_draw, refusal=_draw_refusal, cost=_draw_cost),
    Rule(operations=(ops.Multinomial,), build=_build_choice, refusal=_choice_refusal, cost=_choice_cost),
)
