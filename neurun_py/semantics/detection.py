"""Box decoding and non-maximum suppression. Among equal scores, the lower class and then the lower anchor win."""

import numpy as np

from neurun_py.ir.ops.detection import DetectionPostProcess
from neurun_py.semantics.registry import defines

Detection = tuple[int, int]  # anchor, class


def _decoded(op: DetectionPostProcess, encodings: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    offsets = encodings[:, :4].astype(np.float64) / op.scales
    centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
    halves = (0.5 * np.exp(offsets[:, 2:]) * anchors[:, 2:]).astype(np.float32)
    return np.concatenate([centres - halves, centres + halves], 1)


def _overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union, in float32."""
    area, areas = (box[2:] - box[:2]).prod(), (others[:, 2:] - others[:, :2]).prod(1)
    shared = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0).prod(1)
    return np.where((area > 0) & (areas > 0), shared / (area + areas - shared), 0)


def _survivors(op: DetectionPostProcess, boxes: np.ndarray, scores: np.ndarray, most: int) -> list[int]:
    candidates = np.flatnonzero(scores >= op.score_threshold)
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    kept: list[int] = []
    while candidates.size and len(kept) < most:
        best, rest = candidates[0], candidates[1:]
        kept.append(int(best))
        candidates = rest[~(_overlaps(boxes[best], boxes[rest]) > op.iou_threshold)]
    return kept


def _by_class(op: DetectionPostProcess, boxes: np.ndarray, scores: np.ndarray, most: int) -> list[list[Detection]]:
    found = [(anchor, kind) for kind in range(op.classes) for anchor in _survivors(op, boxes, scores[:, kind], most)]
    return [[detection] for detection in sorted(found, key=lambda detection: -scores[detection])[: op.detections]]


def _by_best_class(op: DetectionPostProcess, boxes: np.ndarray, scores: np.ndarray) -> list[list[Detection]]:
    return [
        [(anchor, kind) for kind in np.argsort(-scores[anchor], kind="stable")[: op.classes_per_detection]]
        for anchor in _survivors(op, boxes, scores.max(1), op.detections)
    ]


@defines(DetectionPostProcess)
def detect(
    op: DetectionPostProcess, encodings: np.ndarray, scores: np.ndarray, anchors: np.ndarray
) -> list[np.ndarray]:
    boxes, scores = _decoded(op, encodings[0], anchors), scores[0, :, -op.classes :]
    if op.detections_per_class is None:
        found, spacing = _by_best_class(op, boxes, scores), op.classes_per_detection
    else:
        found, spacing = _by_class(op, boxes, scores, op.detections_per_class), 1
    slots = np.zeros((1, op.detections * op.classes_per_detection, 6), np.float32)
    for place, detections in enumerate(found):
        for slot, (anchor, kind) in enumerate(detections, place * spacing):
            slots[0, slot] = (*boxes[anchor], kind, scores[anchor, kind])
    return [slots[..., :4], slots[..., 4], slots[..., 5], np.array([len(found)])]
