import numpy as np
import pytest

from neurun_py.ir import ops
from support.shared import seeds
from support.shared_kernels import check_node, values


@pytest.mark.parametrize("seed", seeds(12))
def test_detections_with_tied_scores(seed):
    rng = np.random.default_rng(seed)
    anchors, classes = int(rng.choice([3, 200])), 21
    op = ops.DetectionPostProcess(
        classes=classes,
        scales=(10, 10, 5, 5),
        score_threshold=rng.choice([-1, 0.5, 0.96, 2]).item(),
        iou_threshold=rng.choice([0.1, 0.6]).item(),
        detections=int(rng.choice([5, 300])),
        classes_per_detection=int(rng.choice([1, 3, 30])),
        detections_per_class=[None, None, 2, 100][seed % 4],
    )
    scores = np.round(rng.random((1, anchors, classes + seed % 3 % 2), np.float32), 2)
    boxes = rng.uniform(0.1, 0.6, (anchors, 4)).astype(np.float32)
    check_node(op, values(1, anchors, 4 + seed % 2, seed=seed), scores, boxes, constant=(2,), tolerance=1e-6)
