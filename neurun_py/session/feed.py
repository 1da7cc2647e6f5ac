"""Checking what a caller hands in, shapes and arrays, against a model's inputs."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from neurun_py.errors import InputError, printable
from neurun_py.executable import limits
from neurun_py.executable.interface import Interface
from neurun_py.executable.specs import Shape, TensorSpec, shape_problem


class FeedChecker:
    def __init__(self, interface: Interface, origin: str) -> None:
        """Inputs that the chosen outputs do not need may be given all the same."""
        self._origin, self._resizable, self._any_rank = origin, interface.resizable, frozenset(interface.any_rank)
        self._bounds = interface.bounds
        self._specs = {spec.name: spec for spec in (*interface.inputs, *interface.unused)}

    def shapes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
        if not isinstance(shapes, Mapping):
            raise InputError(f"{self._origin}: shapes: it takes a dict from an input's name to its shape")
        self._refuse_unknown(list(self._specs.values()), shapes)
        checked = {}
        for name, given in shapes.items():
            spec = self._specs[name]
            try:
                shape = checked[name] = tuple(map(operator.index, given))
            except TypeError:
                raise self._error(spec, f"{printable(repr(given))} is no shape") from None
            if min(shape, default=0) < 0:
                raise self._error(spec, f"the shape {list(shape)} has a negative dimension")
            if not (self._resizable and len(shape) == len(spec.shape)):
                self._check_shape(spec, shape)
        return checked

    def values(self, given: Mapping[str, Any], shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
        """Arrays for some of the inputs. A single number fills its input's shape."""
        self._refuse_unknown(list(self._specs.values()), given)
        arrays = {}
        for name, value in given.items():
            spec, array = self._specs[name], np.asarray(value)
            if array.size == 1 and array.dtype.kind in "iub" and spec.dtype.kind in "fb":
                array = array.astype(spec.dtype)
            array = np.full(shapes[name], array.reshape(())) if array.size == 1 and name in shapes else array
            arrays[name] = self._array(spec, array)
        return arrays

    def arrays(self, accepted: Sequence[TensorSpec], feed: Any) -> dict[str, np.ndarray]:
        """An array of the right type for each of the `accepted` inputs, in their order."""
        if not isinstance(feed, Mapping):
            if len(accepted) != 1:
                raise InputError(f"{self._origin}: give a dict with an array for each input: {_names(accepted)}")
            feed = {accepted[0].name: feed}
        self._refuse_unknown(accepted, feed)
        if missing := [spec for spec in accepted if spec.name not in feed]:
            raise InputError(f"{self._origin}: no array was given for {_names(missing)}")
        arrays, passed = {}, None
        for spec in accepted:
            value = feed[spec.name]
            # A decoder's many caches are all alike.
            is_ready = type(value) is np.ndarray and value.dtype == spec.dtype and spec.name not in self._any_rank
            kind = (spec.shape, value.shape, spec.dtype, self._bounds.get(spec.name)) if is_ready else None
            arrays[spec.name] = value if is_ready and kind == passed else self._array(spec, value)
            passed = kind
        return arrays

    def _array(self, spec: TensorSpec, value: Any) -> np.ndarray:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise self._error(spec, f"it is no array: {error}") from None
        except MemoryError:
            raise self._error(spec, "there is not enough memory to make an array of it") from None
        if array.dtype.kind in "biufc":
            self._check_shape(spec, array.shape)
        if array.dtype == spec.dtype and 0 < array.nbytes <= limits.TENSOR_BYTES and array.ndim <= limits.RANK:
            return array
        if problem := shape_problem(array.shape, spec.dtype):
            raise self._error(spec, problem)
        try:
            return self._converted(spec, array)
        except MemoryError:
            raise self._error(spec, f"there is not enough memory to convert it to {spec.dtype}") from None

    def _converted(self, spec: TensorSpec, array: np.ndarray) -> np.ndarray:
        given, wanted = array.dtype, spec.dtype
        if given.kind == wanted.kind and (given.kind in "fc" or given.itemsize == wanted.itemsize):
            with np.errstate(over="ignore"):
                return array.astype(wanted, copy=False)
        # Narrow integers of another type are most likely quantised another way, and would give wrong numbers.
        if given.kind in "iu" and wanted.kind in "iu" and (given.itemsize >= 4 or not spec.quantization):
            converted = array.astype(wanted)
            if not np.array_equal(converted, array):
                raise self._error(spec, f"its values do not fit {wanted}")
            return converted
        advice = "; quantise it with the input's scale and zero point" if spec.quantization else ""
        raise self._error(spec, f"it takes {wanted}, not {given}{advice}")

    def _check_shape(self, spec: TensorSpec, shape: Shape) -> None:
        if (bounds := self._bounds.get(spec.name)) is not None:
            if len(shape) != len(bounds) or not all(
                low <= n <= high for n, (low, high) in zip(shape, bounds, strict=True)
            ):
                served = "x".join(f"{low}..{high}" if low < high else str(low) for low, high in bounds) or "a scalar"
                raise self._error(spec, f"it was compiled for {served}, not for the shape {list(shape)}")
            return
        pairs, is_of_rank = zip(spec.shape, shape, strict=False), len(shape) == len(spec.shape)
        fits = is_of_rank and all(want == got for want, got in pairs if isinstance(want, int))
        if not fits and spec.name not in self._any_rank:
            declared = ", ".join("?" if extent is None else printable(str(extent)) for extent in spec.shape)
            advice = "; to resize it, give `shapes` (--shape)" if self._resizable and is_of_rank else ""
            raise self._error(spec, f"it takes the shape [{declared}], not {list(shape)}{advice}")

    def _refuse_unknown(self, listed: Sequence[TensorSpec], given: Mapping[str, Any]) -> None:
        if not given.keys() <= self._specs.keys():
            name = printable(str(next(name for name in given if name not in self._specs)))
            raise InputError(f'{self._origin}: it has no input "{name}"; its inputs are {_names(listed)}')

    def _error(self, spec: TensorSpec, problem: str) -> InputError:
        return InputError(f'{self._origin}: input "{printable(spec.name)}": {problem}')


def _names(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(f'"{printable(spec.name)}"' for spec in specs) or "none"
