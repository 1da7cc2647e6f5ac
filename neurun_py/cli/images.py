"""An image file as a model's input."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from neurun_py.errors import InputError, printable
from neurun_py.executable import limits
from neurun_py.executable.specs import TensorSpec

if TYPE_CHECKING:
    from PIL.Image import Image

logger = logging.getLogger("neurun_py")

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Formats that Pillow decodes itself; for some others it would start another program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
SUFFIXES = ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .avif .jp2".split()  # noqa: SIM905
MOST_OVERSHOOT = 1.5  # over white, as sharpening or resampling leaves it
DIMMEST = 16  # an image whose brightest value is this far below white has probably another range, such as 12 bits


@dataclass(frozen=True)
class Pixels:
    """How pixels become values: black and white map to the ends of `range`, then `(value - mean) / std`."""

    range: Sequence[float] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    bgr: bool = False

    @property
    def unscaled(self) -> bool:
        return not (self.range or self.mean or self.std)


def open_upright(path: Path, channels: int = 3) -> "Image":
    """The image as a viewer shows it: turned as its EXIF data says, 8 bits deep, on white where it is transparent."""
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about damaged metadata, which does not touch the pixels
            with _opened(path) as stored:
                image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I") or image.mode == "F":
                image = Image.fromarray(_eight_bits(np.asarray(image), path))
            if image.has_transparency_data and channels != 4:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert(MODES[channels])
    except Image.UnidentifiedImageError:
        raise InputError(f"{printable(str(path))}: it is no .npy, .npz or .wav, nor an image that is known") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{printable(str(path))}: cannot read the image: {printable(str(cause))}") from None


def _opened(path: Path) -> "Image":
    from PIL import Image

    try:
        return Image.open(path, formats=FORMATS[:2])
    except Image.UnidentifiedImageError:
        Image.init()
        return Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])


def _eight_bits(pixels: np.ndarray, path: Path) -> np.ndarray:
    """From 16 or 32 bits. Floats and 32-bit integers do not say what white is, so their brightest value has to."""
    finite = pixels[np.isfinite(pixels)]
    darkest, brightest = float(finite.min(initial=0)), float(finite.max(initial=0))
    if pixels.dtype.itemsize == 2 or path.suffix.lower() in (".png", ".pgm", ".ppm"):
        white = 65535.0
    else:
        usual = (1, 255, 65535, 2**31 - 1)[pixels.dtype.kind != "f" :]
        white = next((each for each in usual if brightest <= each * MOST_OVERSHOOT), brightest)
    if 0 < brightest <= white / DIMMEST or darkest < white * (1 - MOST_OVERSHOOT):
        logger.warning(
            f"{printable(str(path))}: its values, from {darkest:g} to {brightest:g}, are read with 0 as black and "
            f"{white:g} as white; for another range, give the input as a .npy file"
        )
    return np.rint(np.nan_to_num(pixels * (255 / white)).clip(0, 255)).astype(np.uint8)


def as_input(path: Path, spec: TensorSpec, pixels: Pixels) -> np.ndarray:
    """The image, stretched to the input's size where that is fixed, in the input's order and type."""
    from PIL.Image import Resampling

    axes = _axes(spec)
    if axes is None or spec.dtype.kind not in "fiu":
        open_upright(path)  # a file that is no image at all is the likelier mistake
        takes = f"{spec.dtype}{list(spec.shape)}"
        raise InputError(f'{printable(str(path))}: input "{printable(spec.name)}" takes {takes}, which is no image')
    fixed = {axis: extent for axis, extent in zip(axes, spec.shape, strict=True) if isinstance(extent, int)}
    image = open_upright(path, fixed.get("C", 3 if "C" in axes else 1))
    size = _size(image.size, fixed.get("W"), fixed.get("H"))
    if not 0 < size[0] * size[1] * fixed.get("N", 1) * 16 <= limits.TENSOR_BYTES:
        raise InputError(f'input "{printable(spec.name)}" is empty or too large for an image: {list(spec.shape)}')
    array = np.atleast_3d(np.asarray(image.resize(size, Resampling.BILINEAR)))
    if pixels.bgr and array.shape[2] > 1:
        array = array[..., [2, 1, 0, 3][: array.shape[2]]]
    batch = np.repeat(_values(array, spec, pixels)[None], fixed.get("N", 1), axis=0)
    dropped = [axis for axis in "NHWC" if axis not in axes]
    return batch.transpose(["NHWC".index(axis) for axis in (*dropped, *axes)])[(0,) * len(dropped)]


def _size(own: tuple[int, int], width: int | None, height: int | None) -> tuple[int, int]:
    """Where one side is open, it keeps the image's proportions."""
    scale = width / own[0] if width else height / own[1] if height else 1
    return (
        max(1, round(own[0] * scale)) if width is None else width,
        max(1, round(own[1] * scale)) if height is None else height,
    )


def _axes(spec: TensorSpec) -> str | None:
    """What each axis of an input means, judging by where 1, 3 or 4 channels stand."""
    shape = spec.shape
    if len(shape) == 4:
        return "NHWC" if shape[3] in MODES else "NCHW" if shape[1] in MODES else None
    if len(shape) == 3:
        one_grey = shape[0] == 1 or not isinstance(shape[0], int)
        return "HWC" if shape[2] in MODES else "NHW" if one_grey else "CHW" if shape[0] in MODES else None
    return "HW" if len(shape) == 2 and all(isinstance(extent, int) and extent > 1 for extent in shape) else None


def _values(image: np.ndarray, spec: TensorSpec, pixels: Pixels) -> np.ndarray:
    if pixels.unscaled and spec.dtype == np.int8:
        return (image.astype(np.int16) - 128).astype(np.int8)
    if pixels.unscaled and (not spec.quantization or spec.dtype == np.uint8):
        return image.astype(spec.dtype)
    for option, values in (("--mean", pixels.mean), ("--std", pixels.std)):
        if values and len(values) not in (1, image.shape[2]):
            raise InputError(f"{option} has {len(values)} values, but the input has {image.shape[2]} channels")
    # Means below 1, as most are published, are meant for pixels from 0 to 1.
    fractions = not pixels.unscaled and max(map(abs, [*(pixels.mean or ()), *(pixels.std or ())]), default=2) <= 1
    black, white = pixels.range or (0, 1 if fractions else 255)
    real = (black + image * ((white - black) / 255) - np.array(pixels.mean or 0)) / np.array(pixels.std or 1)
    if spec.dtype.kind == "f":
        return real.astype(spec.dtype)
    if spec.quantization:
        real = real / spec.quantization.scales[0] + spec.quantization.zero_points[0]
    bounds = np.iinfo(spec.dtype)
    if real.min() < bounds.min - 2 or real.max() > bounds.max + 2:
        logger.warning(f'some values of the image lie outside what input "{printable(spec.name)}" can hold')
    return np.rint(real).clip(bounds.min, bounds.max).astype(spec.dtype)
