"""Find the objects in a photo with an SSD detector, and write the picture with their boxes.

The model is a .tflite that ends in TFLite_Detection_PostProcess, such as TensorFlow's SSD MobileNet for COCO.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

import neurun_py

COLOURS = ("#00e5ff", "#ffd600", "#76ff03", "#ff80ab", "#ffab40", "#b388ff")


def detect(session: neurun_py.Session, photo: Image.Image, threshold: float) -> list[tuple[int, float, np.ndarray]]:
    """Each object's class, score and box. A box is (top, left, bottom, right), in fractions of the photo."""
    spec = session.inputs[0]
    pixels = np.asarray(photo.resize((spec.shape[2], spec.shape[1]), Image.Resampling.BILINEAR))[None]
    if spec.dtype != np.uint8:
        pixels = (pixels - 128.0).astype(np.int8) if spec.dtype == np.int8 else pixels / 127.5 - 1
    outputs = [values[0] for values in session.run(pixels).values()]
    # Converters order the outputs in one of two ways.
    boxes, classes, scores, count = outputs if outputs[0].ndim == 2 else [outputs[i] for i in (1, 3, 0, 2)]
    return [(int(classes[i]), float(scores[i]), boxes[i]) for i in range(int(count)) if scores[i] >= threshold]


def draw(photo: Image.Image, box: np.ndarray, caption: str, colour: str) -> None:
    top, left, bottom, right = (box.clip(0, 1) * (photo.height, photo.width, photo.height, photo.width)).tolist()
    pen, size = ImageDraw.Draw(photo), max(12, min(photo.size) // 28)
    font, corner = ImageFont.load_default(size), (left + size / 4, top + size / 4)
    pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=size // 5)
    pen.rectangle((left, top, *(edge + size / 4 for edge in pen.textbbox(corner, caption, font)[2:])), fill=colour)
    pen.text(corner, caption, "black", font)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("photo", type=Path)
    parser.add_argument("-o", "--output", type=Path, help="default: PHOTO's name with _boxes.png, in this folder")
    parser.add_argument("--threshold", type=float, default=0.5, help="the least score to show (default: 0.5)")
    parser.add_argument("--config", type=Path)
    arguments = parser.parse_args()

    session = neurun_py.load(arguments.model, config=arguments.config)
    if len(session.outputs) != 4 or [len(spec.shape) for spec in session.inputs] != [4]:
        sys.exit(f"error: {arguments.model} is no SSD detector, which turns one image into four outputs")
    with Image.open(arguments.photo) as stored:
        photo = ImageOps.exif_transpose(stored).convert("RGB")
    for kind, score, box in detect(session, photo, arguments.threshold):
        name = session.labels[kind] if kind < len(session.labels) else f"class {kind}"
        print(f"{name!r} {score:.2f}")
        draw(photo, box, f"{name} {score:.2f}", COLOURS[kind % len(COLOURS)])
    output = arguments.output or Path(f"{arguments.photo.stem}_boxes.png")
    photo.save(output)
    print(f"wrote {output}")


if __name__ == "__main__":
    try:
        main()
    except (neurun_py.NeurunError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
