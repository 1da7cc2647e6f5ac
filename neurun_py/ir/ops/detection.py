"""The last stage of an SSD detector."""

from neurun_py.ir.ops.base import OrderSensitive, operation, require
from neurun_py.ir.tensor import FLOAT32, TensorType


@operation
class DetectionPostProcess(OrderSensitive):
    """Decode a box for each anchor, and keep the best of those that overlap.

    `Encodings` is [1, anchors, 4 or more], `Scores` [1, anchors, classes] with perhaps a background column in front,
    and `Anchors` [anchors, 4] as (y, x, height, width). The outputs are the boxes as (top, left, bottom, right),
    their classes and their scores, all filled up with zeros, and the count of detections.
    """

    classes: int
    scales: tuple[float, float, float, float]  # the divisors of an encoding's y, x, height and width
    score_threshold: float
    iou_threshold: float
    detections: int
    classes_per_detection: int = 1
    # Where set, each class is suppressed apart and keeps this many. Otherwise a box competes by its best class.
    detections_per_class: int | None = None

    roles = ("Encodings", "Scores", "Anchors")

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        encodings, scores, anchors = inputs
        require(all(tensor.dtype == FLOAT32 for tensor in inputs), "it needs float32")
        require(anchors.shape[1:] == (4,), "its anchors are not rows of four")
        rows = (1, anchors.shape[0])
        require(encodings.shape[:-1] == rows and encodings.shape[2] >= 4, "it needs one image, and a box an anchor")
        require(scores.shape[:-1] == rows and scores.shape[2] - self.classes in (0, 1), "its scores do not fit")
        per_class = 1 if self.detections_per_class is None else self.detections_per_class
        counts = (self.classes, self.detections, self.classes_per_detection, per_class)
        require(all(0 < count < 1 << 31 for count in counts), "one of its counts is not positive, or is too large")
        require(0 < self.iou_threshold <= 1, "its overlap threshold is not between 0 and 1")
        slots = self.detections * self.classes_per_detection
        return [TensorType(shape, FLOAT32) for shape in ((1, slots, 4), (1, slots), (1, slots), (1,))]
