"""The outputs that a stream feeds back as inputs, what those start from, and the inputs that follow from a cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from neurun_py.errors import ConfigError, printable
from neurun_py.ir import TensorSpec
from neurun_py.session.loaded import LoadedModel

PRESENT, PAST = "present.", "past_key_values."
TOKENS = "input_ids"
DERIVED = MASK, POSITIONS, HAS_PAST = "attention_mask", "position_ids", "use_cache_branch"


@dataclass(frozen=True)
class Pair:
    output: TensorSpec
    input: TensorSpec
    is_cache: bool  # paired by the usual names of a key-value cache

    def first_value(self, extents: Mapping[str, int], batch: int) -> np.ndarray:
        """Zeros. `extents` are the named dimensions of the caller's inputs."""
        shape = []
        for axis, extent in enumerate(self.input.shape):
            if isinstance(extent, int) or extent in extents:
                shape.append(extents[extent] if isinstance(extent, str) else extent)
            elif self.is_cache:
                shape.append(0 if axis else batch)
            else:
                grows = extent is not None and self.output.shape[axis : axis + 1] != (extent,)
                shape.append(0 if grows else batch)
        zero = self.input.quantization.zero_points[0] if self.input.quantization else 0
        return np.full(shape, zero, self.input.dtype)  # type: ignore[arg-type]


def pairs_of(loaded: LoadedModel, feedback: Mapping[str, str] | None) -> list[Pair]:
    where = f"{loaded.model.origin}: feedback"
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
    for spec in loaded.model.inputs:
        source = PRESENT + spec.name.removeprefix(PAST)
        if spec.name.startswith(PAST) and source in outputs:
            pairs.setdefault(spec.name, Pair(outputs[source], spec, source not in feedback))
    declared = {spec.name: spec.shape for spec in loaded.model.inputs}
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
    shapes = [(spec.shape, shape_of(given[spec.name])) for spec in loaded.model.inputs if spec.name in given]
    extents = {name: size for pair in shapes for name, size in zip(*pair, strict=False) if isinstance(name, str)}
    batch = next((shape[0] for _, shape in shapes if shape), 1)
    return {pair.input.name: pair.first_value(extents, batch) for pair in pairs}


def decoder_inputs(
    loaded: LoadedModel, pairs: list[Pair], feed: Mapping[str, Any], earlier_mask: np.ndarray | None
) -> dict[str, np.ndarray]:
    """The mask, the positions and the flag that a decoder takes, where `feed` leaves them out."""
    wanted = {spec.name: spec for spec in loaded.inputs if spec.name not in feed}
    cache = next((shape_of(feed[p.input.name]) for p in pairs if p.is_cache and ".encoder." not in p.input.name), ())
    tokens = shape_of(feed.get(TOKENS))
    if len(tokens) != 2 and any(spec.name == TOKENS and len(spec.shape or ()) == 2 for spec in loaded.inputs):
        tokens = 1, 1  # so that the check of the inputs blames the tokens, and does not ask for a mask
    if not (len(cache) > 2 and len(tokens) == 2):
        return {}
    (batch, length), past = tokens, cache[-2]
    mask = np.empty((batch, past + length), np.int64)
    mask[...] = 1
    if shape_of(feed.get(MASK)) == mask.shape:
        mask = np.asarray(feed[MASK]) != 0
    elif earlier_mask is not None and earlier_mask.shape == (batch, past):
        mask[:, :past] = earlier_mask
    # After a token's pass over the weights, each function of numpy's must come from main memory again.
    values = {MASK: mask}
    if POSITIONS in wanted:
        values[POSITIONS] = np.maximum(mask.cumsum(1)[:, past:] - 1, 0)
    if HAS_PAST in wanted:
        values[HAS_PAST] = np.array([past > 0])
    return {name: value.astype(wanted[name].dtype, copy=False) for name, value in values.items() if name in wanted}
