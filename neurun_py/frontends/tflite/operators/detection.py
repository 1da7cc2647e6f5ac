"""TFLite_Detection_PostProcess, whose options are a FlexBuffer."""

from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.flexbuffer import scalar_options
from neurun_py.frontends.tflite.operators.table import as_real, converts
from neurun_py.ir import Operand
from neurun_py.ir.ops.detection import DetectionPostProcess

_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")
_REALS = ("nms_score_threshold", "nms_iou_threshold", *_SCALES)
_COUNTS = ("num_classes", "max_detections", "max_classes_per_detection", "detections_per_class", "use_regular_nms")
_DEFAULTS = {"detections_per_class": 100, "use_regular_nms": 0}


@converts("custom TFLite_Detection_PostProcess")
def detection_post_process(site: Site) -> list[Operand]:
    settings = scalar_options(site, _COUNTS, _REALS, _DEFAULTS)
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
