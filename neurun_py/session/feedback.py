"""The outputs that a stream feeds back as inputs, what those start from, and the inputs that follow from a cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from neurun_py.errors import ConfigError, InputError, printable
from neurun_py.executable.specs import TensorSpec
from neurun_py.session.loaded import LoadedModel

# How the names of a decoder's state begin, as an input and as an output.
PREFIXES = {
    "past_key_values.": "present.",
    "past.": "present.",
    "past_conv.": "present_conv.",
    "past_recurrent.": "present_recurrent.",
}
TOKENS = {"input_ids": 2, "inputs_embeds": 3}  # with their ranks
DERIVED = MASK, POSITIONS, HAS_PAST = "attention_mask", "position_ids", "use_cache_branch"


@dataclass(frozen=True)
class Pair:
    output: TensorSpec
    input: TensorSpec
    is_cache: bool  # paired by the usual names of a decoder's state

    @cached_property
    def has_positions(self) -> bool:
        """Whether it has a row for each of the decoder's own positions."""
        return self.is_cache and not any(word in self.input.name for word in (".encoder.", "conv", "recurrent", "ssm"))

    def first_value(self, extents: Mapping[str, int], batch: int, bounds: Sequence[tuple[int, int]] = ()) -> np.ndarray:
        """Zeros. `extents` are the named dimensions of the caller's inputs, and `bounds` a compiled model's."""
        shape = []
        for axis, extent in enumerate(self.input.shape):
            if isinstance(extent, int) or extent in extents:
                shape.append(extents[extent] if isinstance(extent, str) else extent)
            elif axis and bounds and bounds[axis][0] == bounds[axis][1]:
                shape.append(bounds[axis][0])
            elif self.is_cache:
                shape.append(0 if axis else batch)
            else:
                grows = extent is not None and self.output.shape[axis : axis + 1] != (extent,)
                shape.append(0 if grows else batch)
        zero = self.input.quantization.zero_points[0] if self.input.quantization else 0
        return np.full(shape, zero, self.input.dtype)  # type: ignore[arg-type]


def pairs_of(loaded: LoadedModel, feedback: Mapping[str, str] | None) -> list[Pair]:
    where = f"{loaded.origin}: feedback"
    feedback = {} if feedback is None else feedback
    if not isinstance(feedback, Mapping) or not all(
        isinstance(name, str) for pair in feedback.items() for name in pair
    ):
        raise ConfigError(f"{where}: it takes a dict from an output's name to an input's")
    outputs, inputs = ({spec.name: spec for spec in specs} for specs in (loaded.outputs, loaded.inputs))
    pairs: dict[str, Pair] = {}
    for source, target in feedback.items():
        for kind, name, known in (("output", source, outputs), ("input", target, inputs)):
            if name not in known:
                listed = ", ".join(f'"{printable(each)}"' for each in known) or "none"
                raise ConfigError(f'{where}: it has no {kind} "{printable(name)}"; its {kind}s are {listed}')
        if target in pairs:
            raise ConfigError(f'{where}: two outputs are fed to "{printable(target)}"')
        pairs[target] = Pair(outputs[source], inputs[target], False)
    for spec in loaded.interface.inputs:
        for past, present in PREFIXES.items():
            if spec.name.startswith(past) and (source := present + spec.name.removeprefix(past)) in outputs:
                pairs.setdefault(spec.name, Pair(outputs[source], spec, source not in feedback))
    declared = {spec.name: spec.shape for spec in loaded.interface.inputs}
    for pair in pairs.values():
        if problem := _misfit(pair, declared[pair.input.name]):
            source, target = printable(pair.output.name), printable(pair.input.name)
            raise ConfigError(f'{where}: the output "{source}" cannot be fed to "{target}": {problem}')
    return list(pairs.values())


def _misfit(pair: Pair, declared: tuple[Any, ...]) -> str | None:
    given, wanted = pair.output, pair.input
    if given.dtype != wanted.dtype:
        return f"it is {given.dtype}, not {wanted.dtype}"
    if given.quantization != wanted.quantization:
        return "they are quantised differently"
    if given.shape and wanted.shape:  # a file need not declare a shape
        axes = zip(given.shape, wanted.shape, declared, strict=False)
        differs = any(axis[0] != axis[1] and all(isinstance(extent, int) for extent in axis) for axis in axes)
        if differs or len(given.shape) != len(wanted.shape):
            return f"its shape is {printable(str(list(given.shape)))}, not {printable(str(list(wanted.shape)))}"
    return None


def shape_of(value: Any) -> tuple[int, ...]:
    """What is no array gets its error where the inputs are checked."""
    try:
        return value.shape if type(value) is np.ndarray else np.shape(value)
    except (ValueError, TypeError, RuntimeError):
        return ()


def first_values(loaded: LoadedModel, pairs: list[Pair], given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    shapes = [(spec.shape, shape_of(given[spec.name])) for spec in loaded.interface.inputs if spec.name in given]
    extents = {name: size for pair in shapes for name, size in zip(*pair, strict=False) if isinstance(name, str)}
    batch = next((shape[0] for _, shape in shapes if shape), 1)
    bounds = loaded.interface.bounds
    return {pair.input.name: pair.first_value(extents, batch, bounds.get(pair.input.name, ())) for pair in pairs}


def decoder_inputs(
    loaded: LoadedModel,
    pairs: list[Pair],
    given: Mapping[str, Any],
    state: Mapping[str, Any],
    earlier: np.ndarray | None,
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """The mask, the positions and the flag that a decoder takes, where `given` leaves them out.

    `earlier` and the second result are the mask of all positions so far. A cache may hold fewer rows, or more.
    """
    specs = {spec.name: spec for spec in loaded.inputs}
    wanted = {name: specs[name] for name in DERIVED if name in specs and name not in given}
    tokens = _batch_and_length(specs, given)
    if not tokens or not any(pair.is_cache for pair in pairs):
        return {}, None
    (batch, length), caches = tokens, [pair.input for pair in pairs if pair.has_positions]
    caches = [spec for spec in caches if not spec.window_room] or caches
    cache = max(caches, key=lambda spec: _rows(given.get(spec.name, state[spec.name])), default=None)
    past = given.get(cache.name, state[cache.name]) if cache else None
    rows, width = _rows(past), specs[MASK].shape[-1:] if MASK in specs else ()
    # Such a mask covers the whole of a static cache, and is 0 for the rows that are still to be written.
    is_static = cache is not None and width != (None,) and width == cache.shape[-2:-1]
    is_buffer = cache is None or is_static or cache.is_buffer

    if cache and cache.name in given:
        count = _used(np.any(past, axis=-1)) if is_buffer and rows else rows
        if count and cache.window_room and wanted and MASK not in given:
            problem = f'a sliding cache does not tell how many tokens it has seen; give "{MASK}" with it'
            raise InputError(f'{loaded.origin}: input "{printable(cache.name)}": {problem}')
        if earlier is None or earlier.shape != (batch, count):
            earlier = np.ones((batch, count), bool)
    elif earlier is None:
        earlier = np.zeros((batch, 0 if is_buffer else rows), bool)
    elif len(earlier) != batch:  # the model refuses it, unless it has no use for its past
        earlier = np.ones((batch, earlier.shape[1]), bool)
    count = earlier.shape[1] if is_buffer else max(earlier.shape[1], rows)
    # After a token's pass over the weights, each function of numpy's must come from main memory again.
    whole = np.empty((batch, count + length), bool)
    whole[...] = True
    whole[:, count - earlier.shape[1] : count] = earlier
    if len(shape := shape_of(given.get(MASK))) == 2 and shape[0] == batch and shape[1] >= length:
        mask = np.asarray(given[MASK]) != 0
        if is_static:
            whole = mask[:, : max(_used(mask), length)]
        else:
            whole = mask if is_buffer or shape[1] > count + length else np.hstack([whole[:, : -shape[1]], mask])

    values, count = {}, whole.shape[1] - length
    if MASK in wanted and is_static:
        values[MASK] = np.pad(whole, ((0, 0), (0, max(rows - whole.shape[1], 0))))[:, :rows]
    elif MASK in wanted:
        values[MASK] = whole if is_buffer else whole[:, count - rows :]
    if POSITIONS in wanted:
        values[POSITIONS] = np.maximum(whole.cumsum(1)[:, count:] - 1, 0)
        if len(declared := wanted[POSITIONS].shape) == 3:  # time, height and width, which are alike for text
            values[POSITIONS] = np.stack([values[POSITIONS]] * (declared[0] if isinstance(declared[0], int) else 3))
    if HAS_PAST in wanted:
        values[HAS_PAST] = np.array([count > 0])
    return {name: value.astype(wanted[name].dtype) for name, value in values.items()}, whole


def is_one_token(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and _batch_and_length({}, inputs)[1:] == (1,)


def _batch_and_length(specs: Mapping[str, TensorSpec], given: Mapping[str, Any]) -> tuple[int, ...]:
    """Of a decoder's new tokens. Other models have none."""
    for name, rank in TOKENS.items():
        if len(shape := shape_of(given.get(name))) == rank:
            return shape[:2]
        if name in specs and len(specs[name].shape) == rank:
            return 1, 1  # so that the check of the inputs blames the tokens, and does not ask for a mask
    return ()


def _rows(cache: Any) -> int:
    shape = shape_of(cache)
    return shape[-2] if len(shape) > 2 else 0


def _used(flags: np.ndarray) -> int:
    """The length of the last axis, less the places at its end where no flag is set."""
    return int(np.flatnonzero(flags.any(axis=tuple(range(flags.ndim - 1)))).max(initial=-1)) + 1
