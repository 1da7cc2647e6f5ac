"""Whether a feed lies in an executable's range."""

import itertools
from collections.abc import Mapping

from neurun_py.executable.formulas import Formulas
from neurun_py.executable.ranges import Feed
from neurun_py.executable.records import Range, Sizes
from neurun_py.executable.specs import TensorSpec
from neurun_py.runtime.loader import Loaded
from neurun_py.runtime.routines import Evaluator


class RangeTest:
    """For one thread at a time. A decoder has it look at some sixty inputs for each token, so all is done in bulk."""

    def __init__(self, served: Range, specs: Mapping[str, TensorSpec]) -> None:
        self._served = served
        self._guards: Formulas | Evaluator = served.guards
        self._names = [each.name for each in served.inputs]
        self._dtypes = [each.dtype for each in served.inputs]
        self._ranks = [len(each.shape) for each in served.inputs]
        # The feed's numbers are all extents in a row, and then the values of the inputs that are bound by value.
        extents = [extent for each in served.inputs for extent in each.shape]
        self._fixed_at = [number for number, extent in enumerate(extents) if extent is not None]
        self._fixed = [extents[number] for number in self._fixed_at]
        starts = dict(zip(self._names, itertools.accumulate(self._ranks, initial=0), strict=False))
        self._values = [place for place in served.places if place.is_value]
        after_extents = itertools.count(len(extents))
        self._sizes_at = [next(after_extents) if p.is_value else starts[p.input] + p.position for p in served.places]
        # An open size that equals the declared one gets a plan of its own.
        self._declared = [
            (starts[name] + axis, declared)
            for name, _, shape in served.inputs
            if name in specs and len(specs[name].shape) == len(shape)
            for axis, declared in enumerate(specs[name].shape)
            if shape[axis] is None and type(declared) is int
        ]

    def use_machine_code(self, loaded: Loaded) -> None:
        if self._guards is self._served.guards and loaded.entries.evaluate is not None:
            self._guards = Evaluator(self._served.guards, loaded.code, loaded.entries.evaluate)

    def sizes_of(self, feed: Feed) -> Sizes | None:
        """None for a feed outside the range."""
        arrays = list(feed.values())
        if list(feed) != self._names or [array.dtype for array in arrays] != self._dtypes:
            return None
        shapes = [array.shape for array in arrays]
        if list(map(len, shapes)) != self._ranks:
            return None
        numbers = list(itertools.chain.from_iterable(shapes))
        if list(map(numbers.__getitem__, self._fixed_at)) != self._fixed:
            return None
        for number, declared in self._declared:
            if numbers[number] == declared:
                return None
        try:
            numbers += [feed[name].item(position) for name, position, _ in self._values]
        except IndexError:  # an input that is bound by value has fewer elements
            return None
        sizes = list(map(numbers.__getitem__, self._sizes_at))
        slots = self._guards.evaluate(sizes)
        return sizes if slots is not None and slots.item(self._served.holds) else None
