"""Pooling, resizing and moving pixels."""

from support.tflite_recipes.base import (
    BYTES,
    FLOAT,
    activation,
    need,
    random_window,
    recipe,
    relabelled,
    window_options,
)


@recipe("L2_POOL_2D", dtypes=FLOAT, weight=0.7)
@recipe("MAX_POOL_2D", "AVERAGE_POOL_2D", weight=2.5)
def pool(d, kind):
    x = d.source([4])
    window = x.shape[1:3] if d.chance(0.15) else random_window(d)
    options = window_options(d, x, window) | activation(d)
    return d.op(kind, x, out=relabelled(d, x), filterHeight=window[0], filterWidth=window[1], **options)


@recipe("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", weight=1.5)
def resize(d, kind):
    x, aligned, centred = d.source([4]), d.chance(0.4), d.chance(0.5)
    need(kind != "RESIZE_BILINEAR" or not (aligned and centred))
    size = [2 * n for n in x.shape[1:3]] if d.chance(0.3) else [d.between(1, 20), d.between(1, 20)]
    return d.op(kind, x, size, out=relabelled(d, x), alignCorners=aligned, halfPixelCenters=centred)


@recipe("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", dtypes=FLOAT + BYTES)
def depth_and_space(d, kind):
    x = d.source([4])
    extents = x.shape[1:3] if kind == "SPACE_TO_DEPTH" else x.shape[3:]
    block = d.pick([n for n in (2, 3, 4) if all(e % n ** (3 - len(extents)) == 0 for e in extents)])
    return d.op(kind, x, blockSize=block, exact=True)


@recipe("SPACE_TO_BATCH_ND", weight=0.4)
def space_to_batch_and_back(d, kind):
    x = d.source([3, 4])
    block = [d.between(1, 3) for _ in x.shape[2:]]
    before = [d.between(0, 2) for _ in block]
    pads = [[low, -(n + low) % step] for low, n, step in zip(before, x.shape[1:], block, strict=False)]
    batched = d.op(kind, x, block, pads, exact=True)
    crops = [[d.between(0, low), d.between(0, high)] for low, high in pads]
    return [batched, d.op("BATCH_TO_SPACE_ND", batched, block, crops, exact=True)]
