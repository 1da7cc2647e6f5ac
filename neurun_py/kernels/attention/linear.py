"""LinearAttention. The columns of a state never meet, so a few vectors of them take all tokens in the nearest cache."""

from collections.abc import Sequence
from typing import Any

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels.rule import MACS_PER_SECOND, Context, Rule, memory_seconds
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    ceil_div,
    fma,
    load,
    minimum,
    parameters,
    routine,
    scratch,
    share,
    static,
    store,
    store_partial,
    unrolled,
    zeros,
)

_VECTORS = 4  # of a strip of columns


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
    scale: float
    strips: Pointer  # one for each worker

    def run(self, worker: int, workers: int) -> None:
        heads, size, strips = self.heads, self.depth * self.width, ceil_div(self.width, _pitch(self))
        room, readers = self.strips + worker * self.depth * _pitch(self), ceil_div(self.query_heads, heads)
        begin, end = share(self.batch * heads * strips, worker, workers)
        for number in range(begin, end):
            matrix, column = number // strips, number % strips * _pitch(self)
            item, head = matrix // heads, matrix % heads
            past, present = self.past + (matrix * size + column), self.present + (matrix * size + column)
            for token in range(item * self.count, (item + 1) * self.count):
                source, pitch = room, _pitch(self) + 0 * token
                if token == item * self.count:
                    source, pitch = past, self.width + 0 * token
                gate, key = (
                    token * heads + head,
                    self.keys + (token * heads + head) * self.key_heads // heads * self.depth,
                )
                change = _change(self, gate, key, source, pitch, room, column)
                query = self.queries + gate * self.query_heads // heads * self.depth
                y, is_last = self.y + (gate * readers * self.width + column), token == (item + 1) * self.count - 1
                totals = _no_totals(self)
                for row in range(self.depth):
                    totals = _update(totals, room + row * _pitch(self), change, key[row], query[row])
                    if is_last:
                        _copy_row(self, room + row * _pitch(self), present + row * self.width, column)
                    _keep_row(self, room + row * _pitch(self), gate * size + row * self.width, column)
                _write(self, totals, y, column)
                for reader in range(1, readers):
                    totals = _no_totals(self)
                    for row in range(self.depth):
                        totals = _read(totals, room + row * _pitch(self), query[reader * self.depth + row])
                    _write(self, totals, y + reader * self.width, column)


@unrolled
def _pitch(kernel: Recurrence) -> int:
    """The columns of a strip."""
    return min(ceil_div(kernel.width, LANES), _VECTORS) * LANES


@unrolled
def _no_totals(kernel: Recurrence) -> list[Vector]:
    return [zeros()] * (_pitch(kernel) // LANES)


def _strip_of(kernel: Recurrence, start: Pointer, column: Any) -> list[Vector]:
    """Of a row, whose element `column` is at `start`. Vectors beyond its end repeat its last."""
    last = (kernel.width - 1) // LANES * LANES - column
    places = range(0, _pitch(kernel), LANES)
    return [load(start + (minimum(place, last) if kernel.width % _pitch(kernel) else place)) for place in places]


def _store_strip(kernel: Recurrence, vectors: Sequence[Vector], start: Pointer, column: Any) -> None:
    for number, vector in enumerate(vectors):
        left = kernel.width - column - number * LANES if kernel.width % _pitch(kernel) else LANES
        store_partial(start + number * LANES, vector, left)


@unrolled
def _decay(
    kernel: Recurrence,
    held: Sequence[Vector],
    gate: Any,
    key: Pointer,
    row: Any,
    source: Pointer,
    room: Pointer,
    column: Any,
) -> list[Vector]:
    """Bring a row into the room, decayed, and add what it holds for the key."""
    vectors = _strip_of(kernel, source, column)
    if kernel.decay is not None:
        factor = kernel.decay[gate * kernel.depth + row if kernel.decays_by_row else gate]
        vectors = [vector * factor for vector in vectors]
    for number, vector in enumerate(vectors):
        store(room + (row * _pitch(kernel) + number * LANES), vector)
    return [fma(key[row], vector, total) for vector, total in zip(vectors, held, strict=True)]


@unrolled
def _corrected(kernel: Recurrence, held: Sequence[Vector], gate: Any, column: Any) -> list[Vector]:
    values = _strip_of(kernel, kernel.values + (gate * kernel.width + column), column)
    if kernel.rate is None:
        return values
    return [(value - old) * kernel.rate[gate] for value, old in zip(values, held, strict=True)]


@routine
def _change(
    kernel: Recurrence, gate: int, key: Pointer, source: Pointer, pitch: int, room: Pointer, column: int
) -> Any:
    """What the token adds to each row of the state, for a key of 1."""
    held = _no_totals(kernel)
    for row in range(kernel.depth):
        held = _decay(kernel, held, gate, key, row, source + row * pitch, room, column)
    return _corrected(kernel, held, gate, column)


@unrolled
def _update(totals: Sequence[Vector], row: Pointer, change: Sequence[Vector], key: Any, query: Any) -> list[Vector]:
    vectors = [fma(key, vector, load(row + number * LANES)) for number, vector in enumerate(change)]
    for number, vector in enumerate(vectors):
        store(row + number * LANES, vector)
    return [fma(query, vector, total) for vector, total in zip(vectors, totals, strict=True)]


@unrolled
def _read(totals: Sequence[Vector], row: Pointer, query: Any) -> list[Vector]:
    return [fma(query, load(row + number * LANES), total) for number, total in enumerate(totals)]


@unrolled
def _copy_row(kernel: Recurrence, row: Pointer, target: Pointer, column: Any) -> None:
    _store_strip(kernel, [load(row + place) for place in range(0, _pitch(kernel), LANES)], target, column)


@unrolled
def _keep_row(kernel: Recurrence, row: Pointer, place: Any, column: Any) -> None:
    if kernel.states is not None:
        _copy_row(kernel, row, kernel.states + (place + column), column)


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
    parts = context.parts(_seconds(node), batch * heads * ceil_div(width, _VECTORS * LANES))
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
        scale=float(node.op.scale),
        strips=scratch(parts * depth * _VECTORS * LANES, FLOAT32),
        parts=parts,
    )
    return CompiledStep([kernel], borrows=[past] if width % LANES == 0 and node.inputs.count(past) == 1 else [])


RULE = Rule(operations=(ops.LinearAttention,), build=_build, refusal=_refusal, cost=_seconds, takes_empty=True)
