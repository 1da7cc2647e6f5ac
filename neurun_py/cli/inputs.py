"""The inputs of a run, from the command line: .npy, .npz, images, sounds, numbers or a seed."""

import argparse
import contextlib
import glob
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from neurun_py.cli import images, sounds
from neurun_py.cli.files import located
from neurun_py.cli.options import at_least
from neurun_py.errors import InputError, printable
from neurun_py.executable import limits
from neurun_py.executable.specs import Shape, TensorSpec
from neurun_py.files.writing import check_target
from neurun_py.session import Session, inside

logger = logging.getLogger("neurun_py")

Feed = dict[str, np.ndarray]
SUFFIXES = (".npy", ".npz", *images.SUFFIXES, *sounds.SUFFIXES)
NPY_MAGIC, NPZ_MAGIC = b"\x93NUMPY", b"PK"


def declare(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inputs")
    group.add_argument(
        "-i",
        "--input",
        action="extend",
        nargs="+",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy, a .npz of inputs by name, an image, a .wav, a folder of these, or NAME=NUMBER",
    )
    group.add_argument("--seed", type=at_least(0), metavar="N", help="make the inputs that are not given at random")
    number = at_least(-math.inf, float)
    group.add_argument(
        "--range", type=number, nargs=2, metavar=("BLACK", "WHITE"), help="the values of pixels (default: 0 255)"
    )
    group.add_argument("--mean", type=number, nargs="+", metavar="M", help="then subtract this, by channel")
    group.add_argument("--std", type=at_least(1e-9, float), nargs="+", metavar="S", help="then divide by this")
    group.add_argument("--bgr", action="store_true", help="give an image's channels as blue, green, red")
    group.add_argument(
        "--rate", type=at_least(1), metavar="HZ", help="resample a .wav to the rate that the model expects"
    )


class Inputs:
    """The runs that the options ask for. `files` has one entry for each run, or none where there is just one."""

    def __init__(self, arguments: argparse.Namespace, specs: Sequence[TensorSpec]) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self._pixels = images.Pixels(arguments.range, arguments.mean, arguments.std, arguments.bgr)
        self._seed = arguments.seed if arguments.input else arguments.seed or 0
        self._common: Feed = {}
        self._rate = arguments.rate
        self._saw_image = False
        self._sound_rates: set[int] = set()
        self.files: list[Path] = []
        self.many = False
        self.random: set[str] = set()  # the inputs that have been made from the seed
        self.paths: list[Path] = []  # of all files that are read
        for argument in arguments.input:
            self._add(argument)
        self.paths += self.files
        open_names = [name for name in self._specs if name not in self._common]
        if len(self.files) == len(open_names) > 1 and not self.many and not any(map(_is_npz, self.files)):
            for name, path in zip(open_names, self.files, strict=True):
                self._common |= self._read(path, [name])
            self.files = []
        self.many = self.many or len(self.files) > 1

    def _add(self, argument: str) -> None:
        names = [name for name in self._specs if argument.startswith(f"{name}=")]
        if not names:
            self._add_files(argument)
            return
        name = max(names, key=len)
        if name in self._common:
            raise InputError(f'--input gives "{printable(name)}" twice')
        value = argument[len(name) + 1 :]
        if os.path.isdir(located(value)):
            self._add_files(value)
        elif not os.path.exists(located(value)) and (filled := _filled(self._specs[name], value)) is not None:
            self._common[name] = filled
        else:
            self.paths.append(located(value))
            self._common |= self._read(located(value), [name])

    def _add_files(self, argument: str) -> None:
        path = located(argument)
        if os.path.isdir(path):
            inside = (file for file in path.rglob("*") if file.suffix.lower() in SUFFIXES and file.is_file())
            found = sorted(file for file in inside if not any(p.startswith(".") for p in file.relative_to(path).parts))
            if not found:
                raise InputError(f"{printable(argument)}: the folder holds no image, .wav, .npy or .npz")
        elif os.path.exists(path):
            self.files.append(path)
            return
        elif not (found := sorted(map(Path, glob.glob(argument, recursive=True)))):  # Windows leaves globs to us
            name, equals, _ = argument.partition("=")
            problem = f'the model has no input "{name}"; it has {self._names()}' if equals else "there is no such file"
            raise InputError(printable(f"{argument}: {problem}"))
        self.files += found
        self.many = True

    def _names(self) -> str:
        return ", ".join(f'"{printable(name)}"' for name in self._specs) or "none"

    def only(self) -> Feed:
        """The feed of a command that makes one run."""
        if len(self.files) > 1:
            raise InputError(f"this command takes the inputs of one run, but --input gives {len(self.files)}")
        return self.feed(self.files[0] if self.files else None)

    def feed(self, path: Path | None) -> Feed:
        feed = dict(self._common)
        if path:
            feed |= self._read(path, [name for name in self._specs if name not in feed])
        if self._pixels != images.Pixels() and not self._saw_image:
            raise InputError("--range, --mean, --std and --bgr are for images, but no input is one")
        if self._rate and not self._sound_rates:
            raise InputError("--rate is for a .wav, but no input is one")
        if missing := [name for name in self._specs if name not in feed]:
            if self._seed is None:
                name = printable(missing[0])
                raise InputError(f'input "{name}" is not given; add --input {name}=FILE, or --seed N for random values')
            rng = np.random.default_rng(self._seed)
            self.random.update(missing)
            feed |= {name: _random(self._specs[name], rng, feed, self._specs) for name in missing}
        return feed

    def _read(self, path: Path, names: Sequence[str]) -> Feed:
        """The file's values for some or all of these inputs."""
        origin = printable(str(path))
        if not names:
            raise InputError(f"{origin}: no input is left for it; the model has {self._names()}")
        arrays = _arrays(path)
        if isinstance(arrays, dict):
            if len(names) == 1 and (names[0] in arrays or len(arrays) == 1) and self._takes_alone(names[0], arrays):
                return {names[0]: arrays.get(names[0], next(iter(arrays.values())))}
            if list(arrays) == [f"arr_{index}" for index in range(len(names))]:  # np.savez(file, a, b)
                return dict(zip(names, arrays.values(), strict=True))
            if stray := [key for key in arrays if key not in names]:
                problem = (
                    "is also given by name" if stray[0] in self._specs else f"is no input; they are {self._names()}"
                )
                raise InputError(f'{origin}: its array "{printable(stray[0])}" {problem}')
            return arrays
        if len(names) > 1:
            raise InputError(f"{origin}: say which input it is for, as NAME=FILE; the model has {self._names()}")
        if arrays is None:
            arrays = (self._sound if sounds.is_wav(path) else self._image)(path, self._specs[names[0]])
        return {names[0]: arrays}

    def _takes_alone(self, name: str, arrays: Feed) -> bool:
        """Whether no array of a .npz is meant for another input."""
        return not any(key in self._specs and key != name for key in arrays)

    def _sound(self, path: Path, spec: TensorSpec) -> np.ndarray:
        array, rate = sounds.as_input(path, spec, self._rate)
        if not self._rate and rate not in self._sound_rates:
            logger.info(f"samples go in at the file's {rate} Hz; if the model expects another rate, give --rate")
        self._sound_rates.add(rate)
        return array

    def _image(self, path: Path, spec: TensorSpec) -> np.ndarray:
        array = images.as_input(path, spec, self._pixels)
        if not self._saw_image and self._pixels.unscaled and spec.dtype.kind == "f":
            logger.info("pixels go in as 0 to 255; if the model expects others, give --range 0 1 or --range -1 1")
        self._saw_image = True
        return array


def one_feed(arguments: argparse.Namespace, session: Session, target: Path | None = None) -> Feed:
    """The checked inputs of a command that looks at one plan, which becomes the session's current one.

    `target` is the file that the command will write.
    """
    given = Inputs(arguments, session.inputs)
    if target:
        check_target(target, arguments.model, *given.paths)
    feed = inside(session).checked(given.only())
    chosen = inside(session).plans.choose(feed)
    for name in map(printable, given.random.intersection(chosen.plan.by_value)):
        logger.warning(f'the value of "{name}" decides the plan, but is random; give it with --input {name}=VALUE')
    return feed


def samples(arguments: argparse.Namespace, session: Session, target: Path | None = None) -> list[Feed]:
    """The checked inputs of every run that --input gives."""
    given = Inputs(arguments, session.inputs)
    if target:
        check_target(target, arguments.model, *given.paths)
    return [inside(session).checked(feed) for feed in (map(given.feed, given.files) if given.files else [given.only()])]


def number_or_array(argument: str) -> np.ndarray:
    """A number, or a .npy."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return np.array(kind(argument))
    if not isinstance(array := _arrays(located(argument)), np.ndarray):
        raise InputError(f"{printable(argument)}: it is neither a number nor a .npy")
    return array


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _arrays(path: Path) -> np.ndarray | Feed | None:
    """What a .npy or .npz holds, or None for any other file."""
    origin = printable(str(path))
    try:
        with open(path, "rb") as stream:
            if not stream.read(len(NPY_MAGIC)).startswith((NPY_MAGIC, NPZ_MAGIC)):
                return None
            stream.seek(0)
            loaded = np.load(stream, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else {key: np.asarray(loaded[key]) for key in loaded.files}
    except Exception as error:  # numpy's header parser, zipfile and zlib each have errors of their own
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{origin}: cannot read it: {printable(str(cause))}") from None


def _shape(spec: TensorSpec, known: dict[str, int]) -> Shape:
    """An input's shape, where an open batch counts as 1."""
    shape = []
    for axis, extent in enumerate(spec.shape):
        if not isinstance(extent, int):
            if axis and extent not in known and not str(extent).lower().startswith("batch"):
                dimensions = "x".join(str(n) if isinstance(n, int) else "?" for n in spec.shape)
                name = printable(spec.name)
                raise InputError(f'input "{name}" has open dimensions; give them with --shape {name}={dimensions}')
            extent = known.get(extent or "", 1)
        shape.append(extent)
    if math.prod(filter(None, shape)) * spec.dtype.itemsize > limits.TENSOR_BYTES:
        raise InputError(f'input "{printable(spec.name)}" is larger than the limit of {limits.TENSOR_BYTES} bytes')
    return tuple(shape)


def _filled(spec: TensorSpec, text: str) -> np.ndarray | None:
    """An input with one value throughout, or None where the text is no number."""
    try:
        value = float({"true": 1, "false": 0}.get(text.lower(), text))
    except ValueError:
        return None
    with np.errstate(all="ignore"):
        stored = np.array(value).astype(spec.dtype)
    if spec.dtype.kind in "biu" and stored != value:
        raise InputError(f'input "{printable(spec.name)}" takes {spec.dtype}, which cannot hold {printable(text)}')
    return np.full(_shape(spec, {}), stored)


def _random(spec: TensorSpec, rng: np.random.Generator, given: Feed, specs: dict[str, TensorSpec]) -> np.ndarray:
    pairs = (pair for name, array in given.items() for pair in zip(specs[name].shape, array.shape, strict=False))
    shape = _shape(spec, {label: extent for label, extent in pairs if isinstance(label, str)})
    if spec.dtype.kind in "fc":
        return np.asarray(rng.random(shape, np.float32) * 2 - 1, spec.dtype)
    if spec.dtype.kind != "b" and (spec.quantization or spec.dtype.itemsize == 1):
        return rng.integers(np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max, shape, spec.dtype, endpoint=True)
    return rng.integers(0, 2, shape).astype(spec.dtype)  # valid as token ids, masks and indices
