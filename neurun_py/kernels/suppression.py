"""Non-maximum suppression. Candidates leave a heap best first, and meet the chosen boxes a vector at a time."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, Shape, ops
from neurun_py.ir.symbolic import smaller
from neurun_py.ir.tensor import FLOAT32, INT32, INT64
from neurun_py.kernels.axes.ranking import rank_key, sink
from neurun_py.kernels.rule import CYCLE, Context, Rule, memory_seconds
from neurun_py.semantics.detection import BAD_OVERLAP, BAD_SIGMA
from neurun_py.simd import (
    LANES,
    Kernel,
    Pointer,
    Vector,
    any_lane,
    elementary,
    iota,
    load,
    maximum,
    minimum,
    parameters,
    round_up,
    routine,
    scratch,
    splat,
    static,
    unrolled,
    where,
)

Box = tuple[Any, Any, Any, Any]  # the low corner, then the high one


# The scores that make a box a candidate: any, those above the threshold, or those that reach it.
Passing = Literal["all", "above", "reaching"]


class Boxes(Protocol):
    def at(self, number: Any) -> Box:
        """A box, counted across the images."""


@parameters
class ListedBoxes:
    values: Pointer
    centred: bool

    def at(self, number: Any) -> Box:
        values = self.values + 4 * number
        pairs = [(values[axis], values[axis + 2]) for axis in (0, 1)]
        low = [where(self.centred != 0, a - b * 0.5, minimum(a, b)) for a, b in pairs]
        high = [where(self.centred != 0, a + b * 0.5, maximum(a, b)) for a, b in pairs]
        return low[0], low[1], high[0], high[1]


@unrolled
def _box_at(boxes: Boxes, number: Any) -> Box:
    return boxes.at(number)


@unrolled
def _choose(chosen: Pointer, number: Any, box: Box) -> None:
    """Chosen boxes lie in blocks of a vector for each side."""
    for side, value in enumerate(box):
        chosen[4 * (number & -LANES) + side * LANES + (number & (LANES - 1))] = value


@unrolled
def _overlaps(chosen: Pointer, first: Any, box: Box) -> Vector:
    """Intersection over union, with the block that begins at chosen box `first`."""
    others = [load(chosen + (4 * first + side * LANES)) for side in range(4)]
    height, width = (minimum(others[n + 2], box[n + 2]) - maximum(others[n], box[n]) for n in (0, 1))
    own, theirs = ((each[2] - each[0]) * (each[3] - each[1]) for each in (box, others))
    shared = height * width
    return where((height > 0) & (width > 0) & (shared > 0), shared / (theirs + own - shared), 0.0)


@unrolled
def _any_above(values: Vector, threshold: Any, count: Any) -> Any:
    return any_lane((values > threshold) & (iota() < minimum(count, LANES)))


@parameters
class Threshold:
    value: Pointer
    passing: Passing = static()


@unrolled
def _passes(threshold: Threshold, scores: Any) -> Any:
    if threshold.passing == "all":
        return (scores == scores) | True
    return scores > threshold.value[0] if threshold.passing == "above" else scores >= threshold.value[0]


@routine
def _candidates(scores: Pointer, count: int, threshold: Threshold, heap: Pointer) -> int:
    """Make a heap with the highest score at its root, and among equals the lowest box. Returns its size."""
    size = 0
    for start in range(0, count, LANES):
        if any_lane(_passes(threshold, load(scores + start))):
            for box in range(start, min(start + LANES, count)):
                heap[2 * size], heap[2 * size + 1] = ~rank_key(scores[box], 1), -box
                size += _passes(threshold, scores[box])
    for place in range(size // 2 - 1, -1, -1):
        sink(heap, size, place, heap[2 * place], heap[2 * place + 1])
    return size


@parameters
class Survivors:
    """For each class of each image, a list of up to `most` boxes, best first."""

    lists: int
    classes: int
    most: int
    indices: Pointer
    lengths: Pointer


@parameters
class Suppress(Kernel):
    """Workers take the lists in turn, since neighbours are often equally busy."""

    boxes: Boxes
    scores: Pointer  # `count` for each list
    count: int
    limit: Pointer
    overlap: Pointer
    threshold: Threshold
    heaps: Pointer
    chosen: Pointer
    survivors: Survivors

    def run(self, worker: int, workers: int) -> int:
        survivors, overlap = self.survivors, self.overlap[0]
        if not 0 <= overlap <= 1:
            return 1
        most = min(survivors.most, self.limit[0])
        heap = self.heaps + worker * 2 * self.count
        chosen = self.chosen + worker * 4 * round_up(survivors.most, LANES)
        for number in range(worker, survivors.lists, workers):
            first_box, found = number // survivors.classes * self.count, 0
            size = _candidates(self.scores + number * self.count, self.count, self.threshold, heap)
            while size and found < most:
                index, size = -heap[1], size - 1
                sink(heap, size, 0, heap[2 * size], heap[2 * size + 1])
                box, first = _box_at(self.boxes, first_box + index), 0
                while first < found and not _any_above(_overlaps(chosen, first, box), overlap, found - first):
                    first += LANES
                if first >= found:
                    _choose(chosen, found, box)
                    survivors.indices[number * survivors.most + found] = index
                    found += 1
            survivors.lengths[number] = found
        return 0


def suppress_kernel(
    boxes: Boxes,
    scores: Pointer,
    shape: Shape,
    *,
    most: int,
    limit: Pointer,
    overlap: Pointer,
    threshold: Threshold,
    parts: int,
) -> Suppress:
    """The scores' `shape` is [images, classes, boxes]. A list has room for `most`, and ends at `limit`."""
    images, classes, count = shape
    lists, most = images * classes, smaller(count, most)
    survivors = Survivors(
        lists=lists, classes=classes, most=most, indices=scratch(lists * most, INT32), lengths=scratch(lists, INT64)
    )
    return Suppress(
        boxes=boxes,
        scores=scores,
        count=count,
        limit=limit,
        overlap=overlap,
        threshold=threshold,
        heaps=scratch(parts * 2 * count, INT64),
        chosen=scratch(parts * 4 * round_up(most, LANES), FLOAT32),
        survivors=survivors,
        parts=parts,
    )


@parameters
class ListSurvivors(Kernel):
    survivors: Survivors
    y: Pointer
    count: Pointer

    def run(self, worker: int, workers: int) -> None:
        found, row = self.survivors, 0
        for number in range(found.lists):
            image, kind = number // found.classes, number % found.classes
            for place in range(number * found.most, number * found.most + found.lengths[number]):
                self.y[3 * row], self.y[3 * row + 1], self.y[3 * row + 2] = image, kind, found.indices[place]
                row += 1
        self.count[0] = row


def _cost(node: Node, options: Options) -> float:
    return memory_seconds(node) + 4 * CYCLE * node.inputs[1].type.size


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), op = nodes, nodes[0].op
    assert isinstance(op, ops.NonMaxSuppression)
    boxes, scores, limit, overlap, threshold = map(context.weights.address, node.inputs)
    shape = node.inputs[1].shape
    suppress = suppress_kernel(
        ListedBoxes(values=boxes, centred=op.centred),
        scores,
        shape,
        most=op.most,
        limit=limit,
        overlap=overlap,
        threshold=Threshold(value=threshold, passing="above" if op.thresholded else "all"),
        parts=context.parts(_cost(node, context.options), shape[0] * shape[1]),
    )
    y, total = map(buffer, node.outputs)
    report = ListSurvivors(survivors=suppress.survivors, y=y, count=total)
    return CompiledStep([suppress, report], failure=BAD_OVERLAP)


@unrolled
def _decays(overlaps: Vector, sigma: Any) -> Vector:
    return elementary.exp(splat(where(sigma > 0, -0.5 / sigma, 0.0)) * overlaps * overlaps)


@parameters
class SuppressSoftly(Kernel):
    """A score is brought up to date when it reaches the top of the heap."""

    boxes: ListedBoxes
    scores: Pointer
    overlap: Pointer
    threshold: Threshold
    sigma: Pointer
    count: int
    most: int
    heap: Pointer
    chosen: Pointer
    latest: Pointer  # each box's score, after it has met the first `met` chosen boxes
    met: Pointer
    indices: Pointer
    kept: Pointer
    found: Pointer

    def run(self, worker: int, workers: int) -> int:
        if self.sigma[0] < 0:
            return 1
        heap, found = self.heap, 0
        size = _candidates(self.scores, self.count, self.threshold, heap)
        for place in range(size):
            self.latest[-heap[2 * place + 1]], self.met[-heap[2 * place + 1]] = self.scores[-heap[2 * place + 1]], 0
        most = min(self.most, size)
        while size and found < most:
            index = -heap[1]
            box, score, stays = _box_at(self.boxes, index), self.latest[index], True
            end, met = found, self.met[index]
            while stays and end > met:
                first = (end - 1) & -LANES
                overlaps = _overlaps(self.chosen, first, box)
                decays = _decays(overlaps, self.sigma[0])
                for lane in range(end - 1 - first, max(met - first, 0) - 1, -1):
                    score *= decays[lane]
                    stays &= overlaps[lane] < self.overlap[0]
                end = first
            if stays and _passes(self.threshold, score):
                self.met[index] = found
                if score == self.latest[index]:
                    _choose(self.chosen, found, box)
                    self.indices[found], self.kept[found] = index, score
                    found += 1
                self.latest[index] = score
                sink(heap, size, 0, ~rank_key(score, 1), -index)
            else:
                size -= 1
                sink(heap, size, 0, heap[2 * size], heap[2 * size + 1])
        for place in range(found, self.most):
            self.indices[place], self.kept[place] = 0, 0
        self.found[0] = found
        return 0


def _build_soft(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), op = nodes, nodes[0].op
    assert isinstance(op, ops.SoftNonMaxSuppression)
    boxes, scores, overlap, threshold, sigma = map(context.weights.address, node.inputs)
    (indices, kept, found), count = map(buffer, node.outputs), node.inputs[1].type.size
    kernel = SuppressSoftly(
        boxes=ListedBoxes(values=boxes, centred=False),
        scores=scores,
        overlap=overlap,
        threshold=Threshold(value=threshold, passing="above"),
        sigma=sigma,
        count=count,
        most=op.most,
        heap=scratch(2 * count, INT64),
        chosen=scratch(4 * round_up(smaller(count, op.most), LANES), FLOAT32),
        latest=scratch(count, FLOAT32),
        met=scratch(count, INT64),
        indices=indices,
        kept=kept,
        found=found,
    )
    return CompiledStep([kernel], failure=BAD_SIGMA)


RULES = tuple(
    Rule(operations=(kind,), build=build, refusal=lambda node: None, cost=_cost, takes_empty=True)
    for kind, build in ((ops.NonMaxSuppression, _build), (ops.SoftNonMaxSuppression, _build_soft))
)
