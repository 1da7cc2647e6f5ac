"""Attention, its caches, its linear form, and the rotation of queries and keys by their positions."""

import math
from typing import ClassVar

from neurun_py.ir.ops.base import OrderSensitive, broadcast, operation, require, require_same_dtype
from neurun_py.ir.tensor import INT8, INT32, INT64, TensorType


@operation
class Rotary(OrderSensitive):
    """Turn pairs among the first `width` elements of the last axis: (a, b) becomes (a cos - b sin, b cos + a sin).

    A pair is two neighbours if `interleaved`, and else lies half the width apart. The tables have a value for each
    pair or, if not interleaved, for each element. Their other axes broadcast to the input.
    """

    width: int
    interleaved: bool = False

    roles = ("Input", "Cos", "Sin")

    def infer(self, *inputs: TensorType) -> TensorType:
        x, cos, sin = inputs
        require_same_dtype(*inputs)
        require(x.dtype.kind == "f" and x.rank and cos.rank, "it needs floats of rank 1 or above")
        require(0 < self.width <= x.shape[-1] and self.width % 2 == 0, f"it cannot turn {self.width} values of {x}")
        widths = (self.width // 2, self.width)[: 1 if self.interleaved else 2]
        fits = cos.shape == sin.shape and cos.shape[-1] in widths
        require(fits and broadcast(x.shape[:-1], cos.shape[:-1]) == x.shape[:-1], f"{cos} and {sin} do not fit {x}")
        return x


@operation
class Attention(OrderSensitive):
    """`softmax(scale * queries @ keys.T + bias) @ values`, on tensors of [batch, heads, positions, depth].

    Keys and values may have fewer heads, each for a group of adjacent heads of queries, and may be int8. The bias
    broadcasts to [batch, heads, queries, keys]. `Last` has, for each of the batch, the position of the last key that
    counts. `Sinks` has, for each head, one more score, whose weight goes to no value. Either may be empty.
    """

    scale: float
    softcap: float = 0.0  # unless 0, a score becomes `softcap * tanh(score / softcap)` before the bias
    fill: float = 0.0  # unless 0, a bias of this value takes the place of its score
    nan_as_zero: bool = False  # for the weights of a query that may see no key
    causal: bool = False  # the queries have the positions of the last keys, and see none beyond their own
    window: int = 0  # unless 0, a causal query sees only so many positions

    roles: ClassVar[tuple[str, ...]] = ("Query", "Key", "Value", "Bias", "Last", "Sinks")

    def infer(self, *inputs: TensorType) -> TensorType | list[TensorType]:
        return self._attended(*inputs, length=inputs[1].shape[2] if inputs[1].rank == 4 else 0)

    def _attended(self, *inputs: TensorType, length: int) -> TensorType:
        queries, keys, values, bias, last, sinks = inputs
        require_same_dtype(queries, bias, sinks, *(() if keys.dtype == values.dtype == INT8 else (keys, values)))
        require(queries.dtype.kind == "f" and all(x.rank == 4 for x in inputs[:4]), "it needs floats of rank 4")
        require(math.isfinite(self.scale) and 0 <= self.softcap < math.inf, "its scale or its softcap is out of range")
        require(self.window == 0 or (self.window > 0 and self.causal), "its window is negative, or it is not causal")
        (batch, heads, count, depth), groups = queries.shape, keys.shape[1]
        fits = keys.shape[::3] == (batch, depth) and groups > 0 and heads % groups == 0
        require(fits, f"its keys {keys} do not fit its queries {queries}")
        require(values.shape[:3] == keys.shape[:3], f"its values {values} do not fit its keys {keys}")
        scores = (batch, heads, count, length)
        require(broadcast(scores, bias.shape) == scores, f"its bias {bias} does not fit scores of {list(scores)}")
        require(sinks.shape in ((0,), (heads,)), f"its sinks {sinks} are not one for each head")
        _require_positions(last, batch)
        return queries.with_shape((batch, heads, count, values.shape[3]))


@operation
class CachedAttention(Attention):
    """Attention over a cache of `length` positions, whose keys and values are its second and third output.

    The cache is the past up to where the new keys and values start, then those, then zeros. They end at `Last` or,
    where that is empty, start at the end of the past. Unless it is empty, `Evicted` says for each of the batch how
    many positions are first dropped from the start of the past.
    """

    length: int

    roles = (*Attention.roles, "PastKey", "PastValue", "Evicted")

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        queries, keys, values, _, last, _, past_keys, past_values, evicted = inputs
        result = self._attended(*inputs[:6], length=self.length)
        require_same_dtype(keys, past_keys, past_values)
        (batch, groups, count, _), past = keys.shape, past_keys.shape[2] if past_keys.rank == 4 else 0
        for old, new in ((past_keys, keys), (past_values, values)):
            require(old.shape == (batch, groups, past, new.shape[3]), f"its past {old} does not fit {new}")
        _require_positions(evicted, batch)
        needed = count if last.size else past + count
        require(self.length >= needed, f"a cache of {self.length} positions does not hold {needed}")
        require(not self.causal or queries.shape[2] == count, "it is causal, but lacks a new key for each query")
        return [result, *[x.with_shape((batch, groups, self.length, x.shape[3])) for x in (keys, values)]]


def _require_positions(positions: TensorType, batch: int) -> None:
    fits = positions.dtype == INT32 and positions.shape in ((0,), (batch,))
    require(fits, f"{positions} is not an int32 for each of the batch")


@operation
class TensorScatter(OrderSensitive):
    """A copy of a cache, in which the update is written along `axis`, from a start for each index of the first axis.

    Positions beyond the end wrap around if it is `circular`, and are otherwise an InputError at run time.
    """

    axis: int
    circular: bool = False

    roles = ("Cache", "Update", "Starts")

    def infer(self, *inputs: TensorType) -> TensorType:
        (cache, update, starts), axis = inputs, self.axis
        require_same_dtype(cache, update)
        require(0 < axis < cache.rank == update.rank, f"it cannot write {update} along axis {axis} of {cache}")
        fits = update.shape == (*cache.shape[:axis], update.shape[axis], *cache.shape[axis + 1 :])
        require(fits and update.shape[axis] <= cache.shape[axis], f"its update {update} does not fit {cache}")
        fits = starts.dtype in (INT32, INT64) and starts.shape == cache.shape[:1]
        require(fits, f"{starts} is not an integer for each of the batch")
        return cache


@operation
class LinearAttention(OrderSensitive):
    """Token by token, `state = decay * state + outer(key, value)`, and the result is `scale * query @ state`.

    Queries, keys and values are [batch, tokens, heads, depth], and the state has a matrix for each head of values.
    Adjacent heads share a head of whichever has fewer. The decay has a factor for each head or for each row of its
    state. With a rate for each head, the value first becomes `rate * (value - key @ (decay * state))`: the delta rule.
    Either gate may be empty. The second output is the last state.
    """

    scale: float
    keeps_states: bool = False  # for a third output, with the state after each token

    roles = ("Query", "Key", "Value", "State", "Decay", "Rate")

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        queries, keys, values, state, decay, rate = inputs
        require_same_dtype(*inputs)
        require(queries.dtype.kind == "f" and all(x.rank == 4 for x in inputs[:4]), "it needs floats of rank 4")
        (batch, count, heads, width), (_, _, readers, depth) = values.shape, queries.shape
        fits = queries.shape[:2] == keys.shape[:2] == (batch, count) and keys.shape[3] == depth
        require(fits and 0 not in (*state.shape[1:], readers, keys.shape[2]), "its inputs differ in size, or are empty")
        require(state.shape == (batch, heads, depth, width), f"its state {state} does not fit its keys and values")
        shares = heads % keys.shape[2] == 0 and max(heads, readers) % min(heads, readers) == 0
        require(shares, "its counts of heads do not divide each other")
        gate = batch, count, heads
        require(decay.shape in ((0,), (*gate, 1), (*gate, depth)), f"its decay {decay} does not fit its keys")
        require(rate.shape in ((0,), gate), f"its rate {rate} does not fit its values")
        states = [state.with_shape((batch, count, *state.shape[1:]))] * self.keeps_states
        return [values.with_shape((batch, count, max(heads, readers), width)), state, *states]
