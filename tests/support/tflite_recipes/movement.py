"""Operators that move values."""

import numpy as np

from support.tflite_recipes.base import (
    BYTES,
    FLOAT,
    need,
    random_axis,
    recipe,
    relabelled,
)


@recipe("CONCATENATION", weight=3)
def concatenation(d, kind):
    x = d.source()
    axis, parts = random_axis(d, x), [x]
    rescales = d.dtype.kind == "u" and d.chance(0.5)
    for _ in range(d.between(1, 2)):
        shape = list(x.shape)
        shape[axis] = d.between(1, 5)
        alike = [y for y in d.pool if y.shape == x.shape and (rescales or y.scale == x.scale)]
        parts.append(d.pick(alike) if d.chance(0.5) else d.operand(tuple(shape), None if rescales else x.scale))
    out = d.result(d.scale(d.reach(x)) if rescales else x.scale)
    return d.op(kind, *parts[:: d.pick([1, -1])], out=out, axis=axis, exact=True)


@recipe("SPLIT", "SPLIT_V", weight=0.8)
def split(d, kind):
    x = d.source([1, 2, 3, 4])
    axis = random_axis(d, x)
    extent = x.shape[axis]
    count = d.pick([n for n in (2, 3) if extent % n == 0]) if kind == "SPLIT" else 2
    need(extent > 1)
    first = d.between(1, extent - 1)
    inputs = (np.int32(axis), x) if kind == "SPLIT" else (x, [first, d.pick([-1, extent - first])], np.int32(axis))
    return d.op(kind, *inputs, out=[d.result(x.scale) for _ in range(count)], numSplits=count, exact=True)


@recipe("PACK", weight=0.6)
def pack(d, kind):
    x = d.source([1, 2, 3, 4])
    return d.op(kind, x, d.operand(x.shape, x.scale), x, axis=random_axis(d, x, 1), valuesCount=3, exact=True)


@recipe("UNPACK", weight=0.6)
def unpack(d, kind):
    x = d.source([2, 3, 4, 5])
    axis = random_axis(d, x)
    need(x.shape[axis] <= 4)
    return d.op(
        kind, x, out=[d.result(x.scale) for _ in range(x.shape[axis])], axis=axis, num=x.shape[axis], exact=True
    )


@recipe("SLICE")
def plain_slice(d, kind):
    x = d.source()
    starts = [d.between(0, n // 2) * d.chance(0.5) for n in x.shape]
    sizes = [d.pick([-1, d.between(1, n - start)]) for n, start in zip(x.shape, starts, strict=True)]
    return d.op(kind, x, starts, sizes, out=relabelled(d, x), exact=True)


@recipe("STRIDED_SLICE", weight=1.5)
def strided_slice(d, kind):
    x = d.source([1, 2, 3, 4])
    rank = len(x.shape)
    steps = [d.pick([1, 1, 1, 2, 3, -1, -2]) for _ in x.shape]
    bounds = [
        sorted(d.rng.integers(-1, n + 2, 2).tolist())[:: 1 if s > 0 else -1]
        for n, s in zip(x.shape, steps, strict=True)
    ]
    masks = {"beginMask": d.between(0, 15) % (1 << rank), "endMask": d.between(0, 15) % (1 << rank)}
    special, entry = d.pick([None, None, "shrinkAxisMask", "newAxisMask", "ellipsisMask"]), d.between(0, rank - 1)
    if special:
        masks[special], steps[entry] = 1 << entry, 1
        bounds[entry] = [d.between(-x.shape[entry], x.shape[entry] - 1), 0]
    if special == "ellipsisMask" and entry:
        del bounds[0], steps[0]
        masks = {name: mask >> 1 for name, mask in masks.items()}
    return d.op(kind, x, *np.array(bounds, np.int32).T.copy(), steps, exact=True, **masks)


@recipe("REVERSE_V2", weight=0.3)
def reverse(d, kind):
    x = d.source()
    return d.op(kind, x, [d.between(0, len(x.shape) - 1)], exact=True)


@recipe("PADV2", "MIRROR_PAD", weight=0.7)
@recipe("PAD", weight=2.5)
def pad(d, kind):
    x, mode = d.source([1, 2, 3, 4]), d.between(0, 1)
    spatial = len(x.shape) == 4 and d.chance(0.6)
    most = [0 if spatial and axis in (0, 3) else min(n - 1 + mode, 2) for axis, n in enumerate(x.shape)]
    pads = [[d.between(0, n), d.between(0, n)] for n in most]
    if kind == "MIRROR_PAD":
        return d.op(kind, x, pads, mode=mode, exact=True)
    return d.op(kind, x, pads, *[d.constant(d.noise(1), x.scale) for _ in range(kind == "PADV2")], exact=True)


@recipe("RESHAPE", weight=2)
def reshape(d, kind):
    x = d.source()
    shape = d.rng.permutation(x.shape).tolist()
    shape = d.pick([shape, [*shape[2:], -1], [1, -1, *shape[3:]], [*shape[:2], 1, -1][-4:]])
    return d.op(kind, x, shape, out=relabelled(d, x), exact=True)


@recipe("SQUEEZE", "EXPAND_DIMS", weight=0.4)
def unit_axes(d, kind):
    x = d.source([1, 2, 3, 4])
    if kind == "EXPAND_DIMS":
        return d.op(kind, x, np.int32(random_axis(d, x, 1)), exact=True)
    axis = d.pick([axis for axis, n in enumerate(x.shape) if n == 1])
    return d.op(kind, x, squeezeDims=d.pick([[], [axis], [axis - len(x.shape)]]), exact=True)


@recipe("TRANSPOSE", weight=2.5)
def transpose(d, kind):
    x = d.source([2, 3, 4, 5])
    layouts = [[0, 3, 1, 2], [0, 2, 3, 1]] * (len(x.shape) == 4)
    permutation = d.pick([*layouts, d.rng.permutation(len(x.shape)).tolist()])
    return d.op(kind, x, permutation, out=relabelled(d, x), exact=True)


@recipe("TILE", "BROADCAST_TO", dtypes=FLOAT + BYTES, weight=0.4)
def repeat(d, kind):
    x = d.source([1, 2, 3, 4])
    if kind == "TILE":
        return d.op(kind, x, [d.pick([1, 1, 2, 3]) for _ in x.shape], exact=True)
    return d.op(kind, x, [2] * d.between(0, 1) + [3 if n == 1 else n for n in x.shape], exact=True)


@recipe("GATHER")
def gather(d, kind):
    x = d.source([1, 2, 3, 4])
    axis = d.between(0, len(x.shape) - 1)
    batch = d.between(0, min(axis, 1))
    shape = (*x.shape[:batch], *d.pick([(), (3,), (3,), (2, 2)]))
    indices = np.asarray(d.rng.integers(0, x.shape[axis], shape, d.pick([np.int32, np.int64])))
    return d.op(kind, x, (d.input if d.chance(0.5) else d.constant)(indices), axis=axis, batchDims=batch, exact=True)


@recipe("GATHER_ND", weight=0.5)
def gather_nd(d, kind):
    x = d.source([2, 3, 4])
    extents = x.shape[: d.between(1, len(x.shape))]
    return d.op(kind, x, d.input(d.rng.integers(0, extents, (2, 3, len(extents)), np.int32)), exact=True)


@recipe("SCATTER_ND", "DYNAMIC_UPDATE_SLICE", dtypes=FLOAT, weight=0.2)
def update(d, kind):
    x = d.source([2, 3, 4])
    if kind == "SCATTER_ND":
        indices = d.input(d.rng.integers(0, 4, (x.shape[0], 1), np.int32))
        return d.op(kind, indices, x, [4, *x.shape[1:]], out=d.result())
    patch = d.operand(tuple(d.pick([n, d.between(1, n)]) for n in x.shape))
    return d.op(kind, x, patch, [d.between(-1, n) for n in x.shape], exact=True)
