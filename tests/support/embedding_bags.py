"""An EmbeddingBag as the loops that PyTorch's two exporters write."""

import numpy as np
from onnx import TensorProto, helper

from support.onnx_builder import OnnxBuilder


def embedding_bag(reduction, appends, weighted=False, table=(50, 20), indices=60, bags=20, padding=None, order=1):
    """The builder and its output. With `appends` the loop grows a sequence, as the default exporter's does.

    Only that exporter takes a `padding` index. With an `order` of -1, the states of its inner loop are swapped.
    """
    b = OnnxBuilder(18)
    offsets = np.sort([0, 0, *b.rng.integers(0, indices, bags - 2)])
    ids, offsets = b.input(b.rng.integers(0, table[0], indices), "ids", ["n"]), b.input(offsets, "offsets", ["bags"])
    weights = b.input((indices,), "weights", ["n"]) if weighted else None
    bounds, table = b.Concat(offsets, b.Shape(ids), axis=0), b.constant(b.noise(*table))
    body = OnnxBuilder(prefix="body")
    number, going = body.input(np.int64(0), "number"), body.input(np.True_, "going")
    if not appends:
        start, end = (body.Unsqueeze(body.Gather(x, number), [0]) for x in (bounds, b.Slice(bounds, [1], [1 << 62])))
        rows = body.Gather(table, body.Slice(ids, start, end, [0]))
        rows = body.Mul(rows, body.Unsqueeze(body.Slice(weights, start, end, [0]), [1])) if weighted else rows
        graph = body.graph(body.Identity(going), body.node(reduction, rows, [0], keepdims=0))
        return b, b.Loop(b.Size(offsets), True, body=graph)

    count = b.Size(offsets)
    rows = b.Mul(b.Gather(table, ids), b.Unsqueeze(weights or b.Expand(1.0, b.Shape(ids)), [1]))
    body.inputs.append(helper.make_tensor_sequence_value_info("results", TensorProto.FLOAT, None))
    counter = body.input(np.int64(0), "counter")
    empty, full = OnnxBuilder(prefix="empty"), OnnxBuilder(prefix="full")
    if padding is None:
        place = body.Reshape(counter, [-1])
        after = body.Add(place, body.CastLike(1, place))
        start, end = body.Slice(bounds, place, after), body.Slice(bounds, after, body.Add(place, 2))
        is_empty, members = body.Equal(start, end), full.Slice(rows, start, end)
    else:
        start, end = body.Gather(bounds, counter), body.Gather(bounds, body.Add(counter, 1))
        listing, states = _listing(ids, end, padding, order), [start, np.zeros(0, np.int64)][::order]
        _, places = body.Loop(None, body.Less(start, end), *states, body=listing, outputs=2)[::order]
        is_empty, members = body.Equal(body.Size(places), 0), full.Gather(rows, places)
    row = body.If(
        is_empty,
        then_branch=empty.graph(empty.Identity(np.zeros((1, b.initializers[0].dims[1]), np.float32))),
        else_branch=full.graph(full.node(reduction, members, [0])),
    )
    following = body.Add(counter, 1)
    graph = body.graph(body.Less(following, count), body.SequenceInsert("results", row), following)
    results, _ = b.Loop(None, b.Less(0, count), b.SequenceEmpty(), 0, body=graph, outputs=2)
    return b, b.ConcatFromSequence(results, axis=0)


def _listing(ids, end, padding, order):
    """The body of a loop that lists the places up to `end` whose index is not the padding."""
    b, adding, skipping = (OnnxBuilder(prefix=name) for name in ("listing", "adding", "skipping"))
    b.input(np.int64(0), "step"), b.input(np.True_, "more")
    place, places = b.input(np.int64(0), "place"), b.input(np.zeros(0, np.int64), "places", [None])
    longer = b.If(
        b.Not(b.Equal(b.Gather(ids, place), padding)),
        then_branch=adding.graph(adding.Concat(places, adding.Reshape(place, [-1]), axis=0)),
        else_branch=skipping.graph(skipping.Identity(places)),
    )
    following = b.Add(place, 1)
    b.inputs[2:] = b.inputs[2:][::order]
    return b.graph(b.Less(following, end), *[following, longer][::order])
