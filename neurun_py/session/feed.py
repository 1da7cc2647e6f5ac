"""Checking what a caller hands in, shapes and arrays, against a model's inputs."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from neurun_py.errors import InputError, printable
from neurun_py.executable import limits
from neurun_py.frontends import Model
from neurun_py.ir import Shape, TensorSpec, TensorType
from neurun_py.ir.verifier import type_problem


def checked_shapes(model: Model, shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    if not isinstance(shapes, Mapping):
        raise InputError(f"{model.origin}: shapes: it takes a dict from an input's name to its shape")
    specs = {spec.name: spec for spec in model.inputs}
    _refuse_unknown(model.origin, model.inputs, shapes)
    checked = {}
    for name, given in shapes.items():
        try:
            shape = checked[name] = tuple(map(operator.index, given))
        except TypeError:
            raise _error(model.origin, specs[name], f"{printable(repr(given))} is no shape") from None
        if min(shape, default=0) < 0:
            raise _error(model.origin, specs[name], f"the shape {list(shape)} has a negative dimension")
        if not (model.resizable and len(shape) == len(specs[name].shape)):
            _check_shape(model, specs[name], shape)
    return checked


def checked_arrays(model: Model, accepted: Sequence[TensorSpec], unused: Sequence[str], feed: Any) -> list[np.ndarray]:
    """An array of the right type for each of the `accepted` inputs, in their order. `unused` ones may be given."""
    if not isinstance(feed, Mapping):
        if len(accepted) != 1:
            raise InputError(f"{model.origin}: give a dict with an array for each input: {_names(accepted)}")
        feed = {accepted[0].name: feed}
    _refuse_unknown(model.origin, accepted, feed, unused)
    if missing := [spec for spec in accepted if spec.name not in feed]:
        raise InputError(f"{model.origin}: no array was given for {_names(missing)}")
    arrays, passed = [], None
    for spec in accepted:
        value = feed[spec.name]
        # A decoder's many caches are all alike.
        is_ready = type(value) is np.ndarray and value.dtype == spec.dtype and spec.name not in model.any_rank
        kind = (spec.shape, value.shape, spec.dtype) if is_ready else None
        arrays.append(value if is_ready and kind == passed else _checked_array(model, spec, value))
        passed = kind
    return arrays


def _checked_array(model: Model, spec: TensorSpec, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise _error(model.origin, spec, f"it is no array: {error}") from None
    except MemoryError:
        raise _error(model.origin, spec, "there is not enough memory to make an array of it") from None
    if array.dtype.kind in "biufc":
        _check_shape(model, spec, array.shape)
    if array.dtype == spec.dtype and 0 < array.nbytes <= limits.TENSOR_BYTES and array.ndim <= limits.RANK:
        return array
    if problem := type_problem(TensorType(array.shape, spec.dtype)):
        raise _error(model.origin, spec, problem)
    try:
        return _converted(model.origin, spec, array)
    except MemoryError:
        raise _error(model.origin, spec, f"there is not enough memory to convert it to {spec.dtype}") from None


def _converted(origin: str, spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    given, wanted = array.dtype, spec.dtype
    if given.kind == wanted.kind and (given.kind in "fc" or given.itemsize == wanted.itemsize):
        with np.errstate(over="ignore"):
            return array.astype(wanted, copy=False)
    # Narrow integers of another type are most likely quantised another way, and would give wrong numbers.
    if given.kind in "iu" and wanted.kind in "iu" and (given.itemsize >= 4 or not spec.quantization):
        converted = array.astype(wanted)
        if not np.array_equal(converted, array):
            raise _error(origin, spec, f"its values do not fit {wanted}")
        return converted
    advice = "; quantise it with the input's scale and zero point" if spec.quantization else ""
    raise _error(origin, spec, f"it takes {wanted}, not {given}{advice}")


def _check_shape(model: Model, spec: TensorSpec, shape: Shape) -> None:
    pairs = zip(spec.shape, shape, strict=False)
    fits = len(shape) == len(spec.shape) and all(want == got for want, got in pairs if isinstance(want, int))
    if not fits and spec.name not in model.any_rank:
        declared = ", ".join("?" if extent is None else printable(str(extent)) for extent in spec.shape)
        advice = "; to resize it, give `shapes` (--shape)" if model.resizable and len(shape) == len(spec.shape) else ""
        raise _error(model.origin, spec, f"it takes the shape [{declared}], not {list(shape)}{advice}")


def _refuse_unknown(
    origin: str, specs: Sequence[TensorSpec], given: Mapping[str, Any], also: Sequence[str] = ()
) -> None:
    known = {*also, *(spec.name for spec in specs)}
    for name in given:
        if name not in known:
            raise InputError(f'{origin}: it has no input "{printable(str(name))}"; its inputs are {_names(specs)}')


def _names(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(f'"{printable(spec.name)}"' for spec in specs) or "none"


def _error(origin: str, spec: TensorSpec, problem: str) -> InputError:
    return InputError(f'{origin}: input "{printable(spec.name)}": {problem}')
