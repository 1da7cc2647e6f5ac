"""Models as `onnxruntime.quantization` writes them."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from support.shared import large_model, shared_path

PHOTOS = ("grace_hopper.jpg", "cat.jpg")


def imagenet_input(photo):
    """One of the shared photos as the ResNets take it."""
    image = ImageOps.fit(Image.open(shared_path(f"inputs/{photo}")).convert("RGB"), (224, 224))
    pixels = (np.asarray(image) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def quantize_static(source, target, feeds, form="QDQ", activations="QUInt8", weights="QInt8", **options):
    """`form` is QDQ or QOperator, and `feeds` are the inputs to calibrate on."""
    tool = pytest.importorskip("onnxruntime.quantization")
    remaining = iter(feeds)

    class Reader(tool.CalibrationDataReader):
        def get_next(self):
            return next(remaining, None)

    types = {"activation_type": tool.QuantType[activations], "weight_type": tool.QuantType[weights]}
    tool.quantize_static(source, target, Reader(), tool.QuantFormat[form], **types, **options)
    return target


def quantize_dynamic(source, target, weights="QInt8", **options):
    tool = pytest.importorskip("onnxruntime.quantization")
    tool.quantize_dynamic(source, target, weight_type=tool.QuantType[weights], **options)
    return target


def quantized_resnet18(target):
    """ResNet-18 with its batch norms folded, uint8 activations, and int8 weights with a scale for each channel."""
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    ort.InferenceSession(str(large_model("resnet18.onnx")), options, ["CPUExecutionProvider"])
    feeds = [{"image": imagenet_input(photo)} for photo in PHOTOS]
    return quantize_static(target, target, feeds, per_channel=True)
