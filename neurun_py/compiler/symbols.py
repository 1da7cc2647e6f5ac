"""From a feed to the symbols of a trace.

Sizes fall into a few classes, and each class has a typical size on which choices of algorithm rest. So a plan follows
from the shapes alone, and the same input gives the same bits whatever ran before.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from neurun_py.executable.ranges import fixed_sizes
from neurun_py.executable.records import Place
from neurun_py.frontends import Binding
from neurun_py.ir import TensorSpec
from neurun_py.ir.symbolic import Dim, Real, Sizes, Trace, equal

LARGEST = 1 << 32
# The least size of each class, and its typical size. 0 and 1 change a graph, so they stay plain numbers.
_CLASSES = ((2, 320), (4096, 1 << 15))
_BATCH_CLASSES = ((2, 4), (64, 1024))  # for the first of several axes
_MOST_NAMESAKES = 4  # the distinct sizes of one name that a further one is compared with


def sizes_at(places: Iterable[Any], feed: Mapping[str, np.ndarray]) -> Sizes:
    return {p: feed[p[0]].item(p[1]) if p[2] else feed[p[0]].shape[p[1]] for p in places}  # quicker than by name


class Symbols:
    """A binding for a feed. With `exact`, its numbers are plain, and the trace only records them."""

    def __init__(
        self,
        specs: Mapping[str, TensorSpec],
        feed: Mapping[str, np.ndarray],
        exact: bool,
        has_values: bool = True,
        in_one_class: bool = False,
    ) -> None:
        self.trace, self.is_open, self.has_values = Trace(), False, has_values
        self._exact, self._feed, self._in_one_class = exact, feed, in_one_class
        self._by_label: dict[str, list[int]] = {}
        self._values: dict[str, np.ndarray] = {}
        shapes = {name: self._shape(name, specs.get(name), array.shape) for name, array in feed.items()}
        self.binding = Binding(shapes, self._values, {name: array.dtype for name, array in feed.items()})

    def bind_value(self, name: str) -> None:
        array = self._feed[name]
        for extent in self.binding.shapes[name]:
            int(extent)  # each element is an input of the trace, so their number must not change
        label = name if name.isidentifier() else f"({name})"
        numbers = [
            self._number(Place(name, index, True), f"{label}[{index}]" if array.size > 1 else label, value, _CLASSES)
            for index, value in enumerate(array.ravel().tolist())
        ]
        self._values[name] = np.array(numbers, object).reshape(array.shape)

    def _shape(self, name: str, spec: TensorSpec | None, shape: tuple[int, ...]) -> tuple[int, ...]:
        labels = spec.shape if spec and len(spec.shape) == len(shape) else (None,) * len(shape)
        extents = list(shape)
        for axis in [axis for axis, size in enumerate(fixed_sizes(spec, shape)) if size is None]:
            label = str(labels[axis]) if isinstance(labels[axis], str) and labels[axis] != "?" else ""
            text = f"{name}.{axis}" if not label else label if label.replace(".", "_").isidentifier() else f"({label})"
            extents[axis] = self._number(Place(name, axis), text, shape[axis], _classes_of(axis, len(shape)))
            if label:
                # Dimensions of one name should be equal, though nothing holds a caller to that.
                namesakes = self._by_label.setdefault(label, [])
                if not any(equal(extents[axis], other) for other in namesakes[:_MOST_NAMESAKES]):
                    namesakes.append(extents[axis])
        return tuple(extents)

    def _number(self, place: Place, name: str, value: Any, classes: tuple[tuple[int, int], ...]) -> Any:
        if isinstance(value, float):
            real = Real(
                self.trace, self.trace.add_input(place, name, value, 1.0, (-math.inf, math.inf), place.is_value)
            )
            self.is_open |= not self._exact
            return float(real) if self._exact else real
        if self._exact or not 1 < abs(value) <= LARGEST:
            self.trace.add_input(place, name, value, value, (value, value), place.is_value)
            return value
        classes = _CLASSES[:1] if self._in_one_class else classes
        bounds = [*(least for least, _ in classes), LARGEST + 1]
        index = sum(least <= abs(value) for least in bounds) - 1
        low, high, usual = bounds[index], bounds[index + 1] - 1, classes[index][1]
        low, high, usual = (low, high, usual) if value > 0 else (-high, -low, -usual)
        self.is_open = True
        return Dim(self.trace, self.trace.add_input(place, name, value, usual, (low, high), place.is_value))


def _classes_of(axis: int, rank: int) -> tuple[tuple[int, int], ...]:
    return _BATCH_CLASSES if axis == 0 and rank > 1 else _CLASSES
