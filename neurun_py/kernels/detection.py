"""DetectionPostProcess. Only the boxes that the suppression looks at are decoded."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from neurun_py.contract import CompiledStep, Options, buffer
from neurun_py.ir import Node, ops
from neurun_py.ir.tensor import FLOAT32, FLOAT64, INT64
from neurun_py.kernels.axes.lines import Fold, element, lines_of
from neurun_py.kernels.axes.ranking import rank_best
from neurun_py.kernels.axes.reduction import Reduce, parts_for
from neurun_py.kernels.functions import greater_of
from neurun_py.kernels.movement.copy import Region, fill_kernel
from neurun_py.kernels.rule import CYCLE, Context, Rule, memory_seconds
from neurun_py.kernels.suppression import Box, Survivors, Threshold, suppress_kernel
from neurun_py.kernels.transpose import transpose_kernel
from neurun_py.simd import (
    Kernel,
    Pointer,
    Vector,
    aligned,
    convert,
    elementary,
    join,
    load,
    parameters,
    scratch,
    store,
    table,
    take,
    unrolled,
    where,
)


@parameters
class EncodedBoxes:
    encodings: Pointer
    pitch: int
    anchors: Pointer
    scales: Pointer

    def at(self, number: Any) -> Box:
        corners = _decoded(self, number)
        return corners[0], corners[1], corners[2], corners[3]


@unrolled
def _decoded(boxes: EncodedBoxes, anchor: Any) -> Vector:
    offsets = convert(load(boxes.encodings + anchor * boxes.pitch, 4), FLOAT64) / load(boxes.scales, 4)
    centre, size = (load(boxes.anchors + (4 * anchor + first), 2) for first in (0, 2))
    centre = convert(take(offsets, 0, 2) * convert(size, FLOAT64) + convert(centre, FLOAT64), FLOAT32)
    half = elementary.exp(convert(take(offsets, 2, 2), FLOAT32)) * size * 0.5
    return join([centre - half, centre + half])


@parameters
class Report(Kernel):
    """Write the best of all survivors over outputs that hold zeros."""

    survivors: Survivors
    encoded: EncodedBoxes
    list_scores: Pointer  # [lists, anchors]
    anchors: int
    survivor_scores: Pointer  # NaN for a place that is not used
    class_scores: Pointer
    score_pitch: int
    background: int
    class_count: int
    by_class: bool  # else a box is reported with its `best_classes`
    best_classes: int
    spacing: int
    most: int
    heap: Pointer
    class_heap: Pointer
    boxes: Pointer
    classes: Pointer
    scores: Pointer
    count: Pointer

    def run(self, worker: int, workers: int) -> None:
        found = self.survivors
        for number in range(found.lists):
            for place in range(number * found.most, number * found.most + found.lengths[number]):
                self.survivor_scores[place] = self.list_scores[number * self.anchors + found.indices[place]]
        rank_best(self.survivor_scores, 1, found.lists * found.most, self.most, 1, self.heap)
        for rank in range(self.most):
            place = self.heap[2 * rank + 1]
            if self.survivor_scores[place] != self.survivor_scores[place]:
                break
            anchor = convert(found.indices[place], INT64)
            scores = self.class_scores + (anchor * self.score_pitch + self.background)
            if self.by_class:
                self.class_heap[1] = place // found.most
            else:
                rank_best(scores, 1, self.class_count, self.best_classes, 1, self.class_heap)
            for choice in range(self.best_classes):
                slot, kind = rank * self.spacing + choice, self.class_heap[2 * choice + 1]
                store(self.boxes + 4 * slot, _decoded(self.encoded, anchor))
                self.classes[slot], self.scores[slot] = kind, scores[kind]
            self.count[0] = rank + 1


def _foreground(x: Vector, given: None, position: Any) -> Vector:
    return where(position() > 0, x, -math.inf)


def _cost(node: Node, options: Options) -> float:
    assert isinstance(node.op, ops.DetectionPostProcess)
    return memory_seconds(node) + 27.5 * CYCLE * node.inputs[2].shape[0] * (
        node.op.classes if node.op.detections_per_class else 1
    )


def _list_scores(node: Node, by_class: bool, background: int, context: Context) -> tuple[Kernel, Pointer]:
    """The scores that boxes compete by, and the kernel that writes them: a row for each class, or one of the best."""
    class_scores, (_, count, columns) = context.weights.address(node.inputs[1]), node.inputs[1].shape
    if by_class:
        rows = scratch(columns * count, FLOAT32)
        foreground = replace(rows, offset=background * count * FLOAT32.itemsize)
        return transpose_kernel(class_scores, rows, (count, columns), (1, 0), context), foreground
    best = Fold(combine=greater_of, neutral=-math.inf, term=_foreground if background else element)
    lines, row = lines_of((count, columns), 1, FLOAT32.itemsize), scratch(count, FLOAT32)
    parts = parts_for(lines, FLOAT32.itemsize, context)
    return Reduce(x=class_scores, y=row, lines=lines, fold=best, divisor=None, parts=parts), row


def _build(nodes: Sequence[Node], context: Context) -> CompiledStep:
    (node,), op = nodes, nodes[0].op
    assert isinstance(op, ops.DetectionPostProcess)
    encodings, class_scores, anchors = map(context.weights.address, node.inputs)
    _, count, columns = node.inputs[1].shape
    by_class, background = op.detections_per_class is not None, columns - op.classes
    lists, most = op.classes if by_class else 1, op.detections_per_class or op.detections
    scales = aligned(np.array(op.scales, FLOAT64))
    encoded = EncodedBoxes(encodings=encodings, pitch=node.inputs[0].shape[2], anchors=anchors, scales=scales)
    scoring, list_scores = _list_scores(node, by_class, background, context)
    suppress = suppress_kernel(
        encoded,
        list_scores,
        (1, lists, count),
        most=most,
        limit=table([most]),
        overlap=aligned(np.array(op.iou_threshold, FLOAT32)),
        threshold=Threshold(value=aligned(np.array(op.score_threshold, FLOAT32)), passing="reaching"),
        parts=context.parts(_cost(node, context.options), lists),
    )
    places = lists * suppress.survivors.most
    survivor_scores, outputs = scratch(places, FLOAT32), [buffer(operand) for operand in node.outputs]
    fills = [(math.nan, survivor_scores, places), *[(0, buffer(y), y.type.size) for y in node.outputs]]
    filling = [fill_kernel(np.array(v, FLOAT32), Region(y, 0, (1,)), (size,), context) for v, y, size in fills]
    report = Report(
        survivors=suppress.survivors,
        encoded=encoded,
        list_scores=list_scores,
        anchors=count,
        survivor_scores=survivor_scores,
        class_scores=class_scores,
        score_pitch=columns,
        background=background,
        class_count=op.classes,
        by_class=by_class,
        best_classes=1 if by_class else min(op.classes_per_detection, op.classes),
        spacing=1 if by_class else op.classes_per_detection,
        most=min(op.detections, places),
        heap=scratch(2 * places, INT64),
        class_heap=scratch(2 * op.classes, INT64),
        boxes=outputs[0],
        classes=outputs[1],
        scores=outputs[2],
        count=outputs[3],
    )
    return CompiledStep([*filling, scoring, suppress, report])


RULES = (Rule(operations=(ops.DetectionPostProcess,), build=_build, cost=_cost),)
