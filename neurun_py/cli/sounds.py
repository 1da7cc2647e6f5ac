"""A .wav file as a model's input. Python's own `wave` reads neither floats nor, before 3.12, most 24-bit files."""

import logging
import math
import struct
from pathlib import Path

import numpy as np

from neurun_py.errors import InputError, printable
from neurun_py.executable import limits
from neurun_py.executable.specs import TensorSpec

logger = logging.getLogger("neurun_py")

SUFFIXES = (".wav",)
PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE
SAMPLE_BYTES = {PCM: (1, 2, 3, 4), FLOAT: (4, 8)}
UNKNOWN_LENGTH = 0x7FFF_F000  # from here on, a length is what a recorder writes to a pipe, where it cannot go back


def is_wav(path: Path) -> bool:
    with path.open("rb") as stream:
        start = stream.read(12)
    return start[:4] + start[8:] == b"RIFFWAVE" or path.suffix.lower() in SUFFIXES


def read(path: Path) -> tuple[np.ndarray, int]:
    """The samples from -1 to 1, by time and channel, and their rate."""
    origin, chunks = printable(str(path)), _chunks(path)
    header, data = chunks.get(b"fmt ", b""), chunks.get(b"data")
    if len(header) < 16 or data is None:
        raise InputError(f"{origin}: it is not a whole .wav file")
    coding, channels, rate, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", header)
    if coding == EXTENSIBLE and len(header) >= 26:
        (coding,) = struct.unpack_from("<H", header, 24)
    width = (bits + 7) // 8
    if width not in SAMPLE_BYTES.get(coding, ()):
        raise InputError(f"{origin}: it has {bits}-bit samples in coding {coding}; only PCM and floats are read")
    if not (channels and rate) or frame_bytes != channels * width:
        raise InputError(
            f"{origin}: its header is damaged: {channels} channels, {rate} Hz, {frame_bytes} bytes a frame"
        )
    if len(data) < frame_bytes:
        raise InputError(f"{origin}: it holds no samples")
    raw = np.frombuffer(data, np.uint8, len(data) // frame_bytes * frame_bytes).reshape(-1, width)
    if coding == FLOAT:
        samples = raw.view(f"<f{width}").astype(np.float64)
    elif width == 1:
        samples = raw / 128 - 1
    else:
        samples = np.pad(raw, ((0, 0), (4 - width, 0))).view("<i4") / 2**31
    if not np.isfinite(samples).all():
        raise InputError(f"{origin}: some of its samples are not finite")
    return samples.reshape(-1, channels), rate


def _chunks(path: Path) -> dict[bytes, memoryview]:
    if path.stat().st_size * 8 > limits.TENSOR_BYTES:
        raise InputError(f"{printable(str(path))}: it is larger than the limit of {limits.TENSOR_BYTES // 8} bytes")
    content, position = memoryview(path.read_bytes()), 12
    chunks: dict[bytes, memoryview] = {}
    while content[:4] == b"RIFF" and position + 8 <= len(content) and not chunks.keys() >= {b"fmt ", b"data"}:
        name, length = struct.unpack_from("<4sI", content, position)
        chunks[name] = content[position + 8 : position + 8 + length]
        if name == b"data" and len(chunks[name]) < length < UNKNOWN_LENGTH:
            raise InputError(f"{printable(str(path))}: it is cut short, after {len(chunks[name])} of {length} bytes")
        position += 8 + length + length % 2
    return chunks


def as_input(path: Path, spec: TensorSpec, rate: int | None) -> tuple[np.ndarray, int]:
    """The sound in the input's shape and type, at `rate` if that is given, and the file's own rate."""
    origin, name = printable(str(path)), printable(spec.name)
    samples, own_rate = read(path)
    time = _time_axis(spec)
    if time is None or not (spec.dtype.kind == "f" or spec.quantization or spec.dtype == np.int16):
        raise InputError(f'{origin}: input "{name}" takes {spec.dtype}{list(spec.shape)}, which is no waveform')
    shape = [extent if isinstance(extent, int) else 1 for extent in spec.shape]
    stereo = next((axis for axis, extent in enumerate(shape) if axis != time and extent == 2), None)
    if stereo is None or samples.shape[1] != 2:
        samples = samples.mean(axis=1, keepdims=True).repeat(1 if stereo is None else 2, axis=1)
    count = max(1, round(len(samples) * (rate or own_rate) / own_rate))
    if not isinstance(spec.shape[time], int):
        shape[time] = count
    if max(count, shape[time]) * samples.shape[1] * 8 > limits.TENSOR_BYTES:
        raise InputError(f"{origin}: {max(count, shape[time])} samples are too many for one input")
    samples = _resampled(samples, count)
    if count > shape[time]:
        logger.warning(f'{origin}: input "{name}" takes only the first {shape[time]} of its {count} samples')
    samples = np.pad(samples[: shape[time]], ((0, max(0, shape[time] - count)), (0, 0)))
    ordered = samples.T if stereo is not None and stereo < time else samples
    return _values(ordered, spec).reshape(shape), own_rate


def _time_axis(spec: TensorSpec) -> int | None:
    """The last open axis but for a batch, or else the longest. Beside it there may be only two channels."""
    sizes = [extent if isinstance(extent, int) else 1 for extent in spec.shape]
    if not sizes or 0 in sizes:
        return None
    is_open = [axis for axis, extent in enumerate(spec.shape) if not isinstance(extent, int)]
    time = is_open[-1] if is_open and (is_open[-1] or max(sizes) <= 2) else sizes.index(max(sizes))
    return time if math.prod(sizes) // sizes[time] <= 2 else None


def _resampled(samples: np.ndarray, count: int) -> np.ndarray:
    """Through the spectrum, so that nothing above half the new rate folds back."""
    if count == len(samples):
        return samples
    return np.fft.irfft(np.fft.rfft(samples, axis=0), count, axis=0) * (count / len(samples))


def _values(samples: np.ndarray, spec: TensorSpec) -> np.ndarray:
    if spec.dtype.kind == "f":
        return samples.astype(spec.dtype, order="C")
    scale, zero = (spec.quantization.scales[0], spec.quantization.zero_points[0]) if spec.quantization else (2**-15, 0)
    bounds = np.iinfo(spec.dtype)
    return np.rint(samples / scale + zero).clip(bounds.min, bounds.max).astype(spec.dtype, order="C")
