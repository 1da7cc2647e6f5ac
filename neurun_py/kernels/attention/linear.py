"""LinearAttention. The columns of a state never meet, so a few vectors of them take all tokens in the nearest cache."""

from collections.abc import Sequence
from typing import Any

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import is_open
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels.rule import MACS_PER_SECOND, Context, Rule, memory_seconds
from neurun_py.simd import (
    LANES,
    REGISTERS,
    Kernel,
    Pointer,
    Vector,
    ceil_div,
    fma,
    load,
    minimum,
    parameters,
    scratch,
    share,
    static,
    store_partial,
    unrolled,
    zeros,
)

# Of a strip of columns. A single token passes once over the state, which comes quickest from memory in whole rows.
_VECTORS, _VECTORS_FOR_A_TOKEN = REGISTERS // 8, REGISTERS // 4


@parameters
class Recurrence(Kernel):
    queries: Pointer
    keys: Pointer
    values: Pointer
    decay: Pointer | None
    decays_by_row: bool = static()
    rate: Pointer | None
    past: Pointer
    present: Pointer
    states: Pointer | None
    y: Pointer
    batch: int
    count: int  # of the tokens
    heads: int  # of the values
    query_heads: int
    key_heads: int
    depth: int
    width: int = static()
    strip: int = static()  # its columns, in whole vectors
    scale: float
    strips: Pointer  # one for each worker

    def run(self, worker: int, workers: int) -> None:
        heads, depth, size, strips = self.heads, self.depth, self.depth * self.width, ceil_div(self.width, self.strip)
        room, readers = self.strips + worker * depth * self.strip, ceil_div(self.query_heads, heads)
        begin, end = share(self.batch * heads * strips, worker, workers)
        for number in range(begin, end):
            matrix, column = number // strips, number % strips * self.strip
            # A turn is one head of one token.
            first = matrix // heads * self.count * heads + matrix % heads
            last = first + (self.count - 1) * heads
            state, pitch = self.past + (matrix * size + column), self.width + 0 * first
            held, key = _no_totals(self), _key(self, first)
            for row in range(depth):
                held = _recall(self, held, _strip_of(self, state + row * pitch, column), first, key, row)
            for turn in range(first, last + 1, heads):
                target, gap = room, self.strip + 0 * turn
                if turn == last:
                    target, gap = self.present + (matrix * size + column), self.width + 0 * turn
                change, following = _change(self, held, turn, column), min(turn + heads, last)
                key, next_key = _key(self, turn), _key(self, following)
                query = self.queries + turn * self.query_heads // heads * depth
                totals, held = _no_totals(self), _no_totals(self)
                for row in range(depth):
                    vectors = _updated(self, _strip_of(self, state + row * pitch, column), change, turn, key, row)
                    _store_row(self, vectors, target + row * gap, turn * size + row * self.width, column)
                    totals = _added(totals, query[row], vectors)
                    held = _recall(self, held, vectors, following, next_key, row)
                state, pitch, y = target, gap, self.y + (turn * readers * self.width + column)
                _write(self, totals, y, column)
                for reader in range(1, readers):
                    totals = _no_totals(self)
                    for row in range(depth):
                        vectors = _strip_of(self, state + row * pitch, column)
                        totals = _added(totals, query[reader * depth + row], vectors)
                    _write(self, totals, y + reader * self.width, column)


@unrolled
def _key(kernel: Recurrence, turn: Any) -> Pointer:
    return kernel.keys + turn * kernel.key_heads // kernel.heads * kernel.depth


@unrolled
def _no_totals(kernel: Recurrence) -> list[Vector]:
    return [zeros()] * (kernel.strip // LANES)


@unrolled
def _strip_of(kernel: Recurrence, start: Pointer, column: Any) -> list[Vector]:
    """Of a row, whose element `column` is at `start`. Vectors beyond its end repeat its last."""
    last, places = (kernel.width - 1) // LANES * LANES - column, range(0, kernel.strip, LANES)
    return [load(start + (minimum(place, last) if kernel.width % kernel.strip else place)) for place in places]


def _store_strip(kernel: Recurrence, vectors: Sequence[Vector], start: Pointer, column: Any) -> None:
    for number, vector in enumerate(vectors):
        left = kernel.width - column - number * LANES if kernel.width % kernel.strip else LANES
        store_partial(start + number * LANES, vector, left)


@unrolled
def _added(totals: Sequence[Vector], factor: Any, vectors: Sequence[Vector]) -> list[Vector]:
    return [fma(factor, vector, total) for vector, total in zip(vectors, totals, strict=True)]


@unrolled
def _recall(
    kernel: Recurrence, held: Sequence[Vector], vectors: Sequence[Vector], turn: Any, key: Pointer, row: Any
) -> Sequence[Vector]:
    """Add what a row of the state holds for a turn's key. A decay of the whole state is left to `_change`."""
    if kernel.rate is None:
        return held
    is_own = kernel.decay is not None and kernel.decays_by_row
    return _added(held, key[row] * _decay(kernel, turn, row) if is_own else key[row], vectors)


def _decay(kernel: Recurrence, turn: Any, row: Any) -> Any:
    return 1.0 if kernel.decay is None else kernel.decay[turn * kernel.depth + row if kernel.decays_by_row else turn]


@unrolled
def _change(kernel: Recurrence, held: Sequence[Vector], turn: Any, column: Any) -> list[Vector]:
    """What a turn adds to each row of the state, for a key of 1."""
    values = _strip_of(kernel, kernel.values + (turn * kernel.width + column), column)
    if kernel.rate is None:
        return values
    decay = 1.0 if kernel.decays_by_row else _decay(kernel, turn, 0)
    return [(value - old * decay) * kernel.rate[turn] for value, old in zip(values, held, strict=True)]


@unrolled
def _updated(
    kernel: Recurrence, vectors: Sequence[Vector], change: Sequence[Vector], turn: Any, key: Pointer, row: Any
) -> list[Vector]:
    return _added([vector * _decay(kernel, turn, row) for vector in vectors], key[row], change)


@unrolled
def _store_row(kernel: Recurrence, vectors: Sequence[Vector], target: Pointer, place: Any, column: Any) -> None:
    """And at `place` among the states, if those are kept."""
    _store_strip(kernel, vectors, target, column)
    if kernel.states is not None:
        _store_strip(kernel, vectors, kernel.states + (place + column), column)


@unrolled
def _write(kernel: Recurrence, totals: Sequence[Vector], y: Pointer, column: Any) -> None:
    _store_strip(kernel, [total * kernel.scale for total in totals], y, column)


def _refusal(node: Node) -> str | None:
    if node.inputs[0].dtype != FLOAT32:
        return f"it has no {node.op.name} on {node.inputs[0].dtype}"
    return "it takes no empty sequence" if 0 in node.inputs[0].shape else None


def _seconds(node: Node, options: Options | None = None) -> float:
    return memory_seconds(node) + 4 * node.outputs[0].type.size * node.inputs[0].shape[3] / MACS_PER_SECOND


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), address = nodes, context.weights.address
    assert isinstance(node.op, ops.LinearAttention)
    (queries, keys, values, past, decay, rate), (y, present, *states) = node.inputs, node.outputs
    (batch, count, heads, _), depth, width = values.shape, keys.shape[3], int(values.shape[3])
    strip = LANES * min(ceil_div(width, LANES), _VECTORS if is_open(count) or count > 1 else _VECTORS_FOR_A_TOKEN)
    parts = context.parts(_seconds(node), batch * heads * ceil_div(width, strip))
    kernel = Recurrence(
        queries=address(queries),
        keys=address(keys),
        values=address(values),
        decay=address(decay) if decay.type.size else None,
        decays_by_row=decay.shape[3:] not in ((), (1,)),
        rate=address(rate) if rate.type.size else None,
        past=address(past),
        present=buffer(present),
        states=buffer(states[0]) if states else None,
        y=buffer(y),
        batch=batch,
        count=count,
        heads=heads,
        query_heads=queries.shape[2],
        key_heads=keys.shape[2],
        depth=depth,
        width=width,
        strip=strip,
        scale=float(node.op.scale),
        strips=scratch(parts * depth * strip, FLOAT32),
        parts=parts,
    )
    return CompiledStep([kernel], borrows=[past] if width % LANES == 0 and node.inputs.count(past) == 1 else [])


RULE = Rule(operations=(ops.LinearAttention,), build=_build, refusal=_refusal, cost=_seconds, takes_empty=True)
