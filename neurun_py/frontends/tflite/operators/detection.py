"""TFLite_Detection_PostProcess, whose options are a FlexBuffer."""

from typing import Any

import numpy as np

from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.table import as_real, converts
from neurun_py.ir import Operand
from neurun_py.ir.ops import InvalidOperation
from neurun_py.ir.ops.detection import DetectionPostProcess

_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")
_REALS = ("nms_score_threshold", "nms_iou_threshold", *_SCALES)
_COUNTS = ("num_classes", "max_detections", "max_classes_per_detection", "detections_per_class", "use_regular_nms")
_DEFAULTS = {"detections_per_class": 100, "use_regular_nms": 0}


def _settings(data: bytes) -> dict[str, Any]:
    """Only scalars are read, so nothing nested in the buffer can keep us busy."""
    from flatbuffers import flexbuffers

    settings: dict[str, Any] = dict(_DEFAULTS)
    try:
        entries = flexbuffers.GetRoot(data).AsMap
        for key in (*_REALS, *_COUNTS):
            try:
                entry = entries[key]
            except KeyError:
                continue
            if entry.IsNumeric or entry.IsBool:
                settings[key] = float(np.float32(entry.AsFloat)) if key in _REALS else entry.AsInt
    except Exception:  # the FlexBuffer reader checks nothing, and fails in many ways
        raise InvalidOperation("its options are damaged") from None
    if missing := [key for key in (*_REALS, *_COUNTS) if key not in settings]:
        raise InvalidOperation(f"its options lack {', '.join(missing)}")
    return settings


@converts("custom TFLite_Detection_PostProcess")
def detection_post_process(site: Site) -> list[Operand]:
    settings = _settings(site.operator.custom_options)
    y, x, height, width = (settings[key] for key in _SCALES)
    op = DetectionPostProcess(
        classes=settings["num_classes"],
        scales=(y, x, height, width),
        score_threshold=settings["nms_score_threshold"],
        iou_threshold=settings["nms_iou_threshold"],
        detections=settings["max_detections"],
        classes_per_detection=settings["max_classes_per_detection"],
        detections_per_class=settings["detections_per_class"] if settings["use_regular_nms"] else None,
    )
    return site.results(op, *[as_real(site, operand) for operand in site.inputs()])
