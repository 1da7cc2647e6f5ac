"""Plans for every shape in some ranges, found without running any: for the cache, and for a compiled model."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from neurun_py.compiler.symbols import LARGEST, sizes_at
from neurun_py.errors import ConfigError, UnfitInputError, printable
from neurun_py.executable.ranges import Feed, fixed_sizes
from neurun_py.ir.symbolic import ShapeRange, Trace, polynomial
from neurun_py.runtime import chain
from neurun_py.runtime.plans import Plan, placeholder
from neurun_py.session.exploring import Explorer
from neurun_py.session.feedback import MASK, POSITIONS, TOKENS, first_values, is_one_token, pairs_of
from neurun_py.session.loaded import LoadedModel
from neurun_py.session.ranges import Extents, Ranges, Sweep, at_end, bounds_of, is_fixed

logger = logging.getLogger("neurun_py.compile")

MOST_SHAPES = 1 << 22  # of more, the ends and evenly spaced sizes of each sweep stand for all
MOST_TRIES = 2000  # of shapes and values that no plan so far serves
MOST_VALUES = 150  # that are tried for the inputs that decide a plan
_SIZES_AT_EACH_END = 64
DEFAULT_PAST = 4095  # positions in a decoder's cache


class Total(NamedTuple):
    """The width of a decoder's mask: its past and its new tokens."""

    past: int | Sweep
    new: int | Sweep


def with_decoder_inputs(loaded: LoadedModel, ranges: Ranges) -> Ranges:
    """The ranges, with those of a decoder's caches, mask and positions, which follow from that of its tokens."""
    caches = [pair for pair in pairs_of(loaded, None) if pair.is_cache]
    tokens = next((ranges[name] for name in TOKENS if name in ranges), None)
    if not (caches and tokens and len(tokens) > 1):
        return ranges
    (batch, new, *_), specs, whole = tokens, loaded.plans.specs, dict(ranges)
    growing = [pair.input.name for pair in caches if pair.has_positions and not pair.input.window_room]
    lengths = [ranges[name][-2] for name in growing if name in ranges]
    longest = bounds_of(ranges[MASK][-1])[1] - bounds_of(new)[0] if MASK in ranges else DEFAULT_PAST
    past = Sweep(0, max((bounds_of(length)[1] for length in lengths), default=longest))  # a stream starts from 0
    if MASK in specs and len(specs[MASK].shape) == 2 and MASK not in ranges:
        width = specs[MASK].shape[1]
        whole[MASK] = (
            batch,
            width if isinstance(width, int) else Sweep(bounds_of(new)[0], past.last + bounds_of(new)[1]),
        )
    if POSITIONS in specs and POSITIONS not in ranges:
        whole[POSITIONS] = (*[n if isinstance(n, int) else 3 for n in specs[POSITIONS].shape[:-2]], batch, new)
    pairs = (
        pair for name, shape in ranges.items() if name in specs for pair in zip(specs[name].shape, shape, strict=False)
    )
    named: dict[Any, Any] = {label: extent for label, extent in pairs if isinstance(label, str)}
    presents = functools.cache(functools.partial(_first_presents, loaded, dict(whole)))
    sliding = functools.cache(Sweep)  # the caches of one window move together
    for pair in caches:
        declared, room = pair.input.shape, pair.input.window_room
        shape: list[Any] = [*ranges.get(pair.input.name, ())] or [named.get(n, n) for n in declared]
        if pair.has_positions and len(shape) > 2:
            if not isinstance(declared[-2], int) and not isinstance(shape[-2], int):
                given = shape[-2].last if isinstance(shape[-2], Sweep) else 0
                shape[-2] = sliding(0, max(room, given)) if room else past
            if isinstance(shape[-1], str | None) and pair.output.name in presents():
                shape[-1] = presents()[pair.output.name].shape[-1]
        shape[0] = shape[0] if isinstance(shape[0], int | Sweep) else batch
        if all(isinstance(extent, int | Sweep) for extent in shape):
            whole[pair.input.name] = tuple(shape)
    return whole


def with_empty_caches(loaded: LoadedModel, ranges: Ranges) -> Ranges:
    """The ranges of a stream's first run. Its caches are empty along the depth too, where the file leaves that open."""
    caches = [pair for pair in pairs_of(loaded, None) if pair.has_positions and pair.input.shape]
    tokens = next((ranges[name] for name in TOKENS if name in ranges), (1,))
    return {**ranges} | {
        pair.input.name: (tokens[0], *pair.first_value({}, 1).shape[1:])
        for pair in caches
        if not isinstance(pair.input.shape[-1], int)
    }


def _first_presents(loaded: LoadedModel, ranges: Ranges) -> Feed:
    """Placeholders for the results of a stream's first run; none where an input's shape is unknown."""
    specs = loaded.plans.specs
    shapes = {name: spec.shape for name, spec in specs.items() if is_fixed(spec.shape)} | at_end(ranges, 0)
    feed = {name: placeholder(shapes[name], specs[name].dtype) for name in specs if name in shapes}  # type: ignore[arg-type]
    feed = first_values(loaded, pairs_of(loaded, None), feed) | feed
    return chain.Sketch(takes_latest=False).model(loaded.plans, feed, ()) if feed.keys() == specs.keys() else {}


class Coverage:
    """It plans the first shape that has no plan, strikes out all that this serves, and so on."""

    def __init__(self, loaded: LoadedModel, values: Feed) -> None:
        """`values` are those of inputs that decide a plan. Without one, an input's values are tried as sizes are."""
        self._loaded, self._given = loaded, values
        self._explorer = Explorer(loaded)
        self._explored: set[str] = set()
        self._tries = itertools.count(1)
        self._errors: list[UnfitInputError] = []
        self.example: Feed | None = None  # the first feed that the model fits
        self.needs_values: set[str] = set()  # the inputs of which each value needs a plan of its own

    def cover(self, ranges: Ranges) -> list[Plan]:
        """`ranges` has every input. Shapes that the model does not fit are passed over, unless all are such."""
        waiting: list[Feed] = [self._given]
        seen = set()
        for values in waiting:
            for layout in self._layouts(ranges):
                for other in self._cover_grid(_Grid(layout), values):
                    key = repr({name: array.tolist() for name, array in sorted(other.items())})
                    if key not in seen:
                        seen.add(key)
                        waiting.append(other)
            if len(waiting) > MOST_VALUES:
                self.needs_values.update(name for each in waiting for name in each if name not in self._given)
                break
        if not self.example:
            raise self._errors[0]
        if not self._loaded.has_logits or self._loaded.variant.last_logits:
            return self._explorer.plans
        return self._explorer.plans + Coverage(self._loaded.with_last_logits(), self._given).cover(ranges)

    def _layouts(self, ranges: Ranges) -> Iterator[Mapping[str, Any]]:
        """Most decoders take only the one width of a mask that goes with their past and their tokens."""
        caches = [pair.input for pair in pairs_of(self._loaded, None) if pair.has_positions]
        tokens = next((ranges[name] for name in TOKENS if name in ranges), ())
        pasts = [ranges[spec.name][-2] for spec in caches if len(ranges[spec.name]) > 2 and not spec.window_room]
        has_total = pasts and len(tokens) > 1 and MASK in ranges and isinstance(width := ranges[MASK][-1], Sweep)
        if has_total and width not in pasts:
            yield {**ranges, MASK: (*ranges[MASK][:-1], Total(pasts[0], tokens[1]))}
            if not any(spec.is_buffer for spec in caches):
                return
        yield ranges

    def _cover_grid(self, grid: "_Grid", values: Feed) -> Iterator[Feed]:
        """It gives the values that lie just outside the ranges of the plans that it finds."""
        plans, waiting = self._loaded.plans, np.ones(grid.shape, bool)

        def feed_at(index: int) -> dict[str, np.ndarray]:
            shapes = grid.shapes_at(index)
            return {
                name: values[name]
                if name in values and values[name].shape == shapes[name]
                else placeholder(shapes[name], spec.dtype)
                for name, spec in plans.specs.items()
            }

        while waiting.any():
            feed, plan = feed_at(first := int(waiting.argmax())), None
            if next(self._tries) > MOST_TRIES:
                raise ConfigError(f"{plans.origin}: these ranges need more than {MOST_TRIES} plans; narrow them")
            try:
                if self._loaded.variant.last_logits and is_one_token(feed):
                    served: Any = ShapeRange(Trace())  # a stream takes the plain plans for these
                else:
                    plan = plans.choose(feed).plan
                    served = plan.compiled.get().range
                self.example = self.example or feed
            except UnfitInputError as error:
                served = error.shapes
                self._errors.append(error)
            inside = waiting & grid.served(served, plans.specs, feed)
            inside.flat[first] = True
            waiting &= ~inside
            if plan and plan.executable.name not in self._explored:
                self._explored.add(plan.executable.name)
                shapes = ", ".join("x".join(map(str, shape)) for shape in dict.fromkeys(x.shape for x in feed.values()))
                logger.info("planned range %d, from %s", len(self._explored), printable(shapes))
                self._explorer.explore(plan, feed_at, np.flatnonzero(inside))
            yield from self._other_values(served, feed, values)

    def _other_values(self, served: ShapeRange, feed: Feed, values: Feed) -> Iterator[Feed]:
        trace = served.trace
        places: Any = [place for place in trace.inputs if place.is_value and place.input not in self._given]  # type: ignore[attr-defined]
        for place in places:
            dtype, variable = feed[place.input].dtype, polynomial.variable(trace.inputs[place])
            if place in trace.pinned_values or dtype.kind == "f":
                self.needs_values.add(place.input)
                continue
            low, high = trace.range()[variable]
            least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            for number in (low - 1, high + 1):
                if max(least, -LARGEST) <= number <= min(most, LARGEST):
                    array = np.array(feed[place.input])
                    array.flat[place.position] = number
                    yield {**values, place.input: array}


class _Grid:
    """All shapes of some ranges, with an axis for each sweep."""

    def __init__(self, ranges: Mapping[str, Extents | tuple[Any, ...]]) -> None:
        self._ranges = ranges
        extents = [n for shape in ranges.values() for each in shape for n in (each if type(each) is Total else [each])]
        sweeps = list(dict.fromkeys(extent for extent in extents if isinstance(extent, Sweep)))
        strides, ends = dict.fromkeys(sweeps, 1), _SIZES_AT_EACH_END if len(sweeps) < 4 else _SIZES_AT_EACH_END // 4
        while math.prod(counts := [len(_sizes(each, strides[each], ends)) for each in sweeps]) > MOST_SHAPES:
            longest = sweeps[int(np.argmax(counts))]
            if strides[longest] > longest.last:
                raise ConfigError("--shape: the ranges have too many dimensions that move on their own")
            strides[longest] *= 2
        self.shape = tuple(counts)
        self._axes = dict(zip(sweeps, np.ix_(*[_sizes(each, strides[each], ends) for each in sweeps]), strict=True))

    def shapes_at(self, index: int) -> dict[str, tuple[int, ...]]:
        def size(extent: Any) -> int:
            return int(np.broadcast_to(self._sizes(extent), self.shape).flat[index])

        sizes = {extent: size(extent) for extent in {n for shape in self._ranges.values() for n in shape}}
        return {name: tuple(map(sizes.__getitem__, shape)) for name, shape in self._ranges.items()}

    def served(self, shapes: ShapeRange, specs: Mapping[str, Any], feed: Feed) -> np.ndarray:
        """Which shapes have this feed's signature, and lie in the range."""
        sizes, conditions = dict(sizes_at(shapes.trace.inputs, feed)), set()
        for name, spec in specs.items():
            shape = feed[name].shape
            for axis, (extent, fixed) in enumerate(zip(self._ranges[name], fixed_sizes(spec, shape), strict=True)):
                if not isinstance(extent, int):
                    declared = spec.shape[axis] if len(spec.shape) == len(shape) else None
                    conditions.add((extent, fixed, declared if isinstance(declared, int) else -1))
                    sizes[name, axis, False] = self._sizes(extent)
        alike = shapes.holds_for_each(sizes)
        for extent, fixed, declared in conditions:
            own = self._sizes(extent)
            alike = alike & ((own > 1) & (own != declared) if fixed is None else own == fixed)
        return alike

    def _sizes(self, extent: Any) -> Any:
        if type(extent) is Total:
            return self._sizes(extent.past) + self._sizes(extent.new)
        return self._axes[extent] if isinstance(extent, Sweep) else extent


def _sizes(sweep: Sweep, stride: int, at_each_end: int) -> np.ndarray:
    first, stop = sweep.first, sweep.last + 1
    if (stop - first) // stride > MOST_SHAPES:
        return np.broadcast_to(0, MOST_SHAPES + 1)  # only its length is looked at
    ends = np.arange(first, min(first + at_each_end, stop)), np.arange(max(stop - at_each_end, first), stop)
    return np.unique(np.concatenate([*ends, np.arange(first + -first % stride, stop, stride)]))
