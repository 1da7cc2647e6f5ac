"""The table of recipes, and the choices that several of them make."""

import functools
from dataclasses import dataclass

import numpy as np

from support.tflite_builder import SAME, VALID, Scale

FLOAT = ("float32",)
BYTES = ("int8", "uint8")
SIGNED = ("int8", "int16")
QUANTIZED = ("int8", "uint8", "int16")
ALL = FLOAT + QUANTIZED


class Unfit(Exception):
    """The recipe does not suit the tensors at hand."""


@dataclass(frozen=True)
class Recipe:
    apply: object
    dtypes: tuple
    weight: float  # how often random graphs draw it


RECIPES = {}


def recipe(*kinds, dtypes=ALL, weight=1.0):
    def register(function):
        for kind in kinds:
            RECIPES[kind] = Recipe(functools.partial(function, kind=kind), dtypes, weight)
        return function

    return register


def need(condition):
    if not condition:
        raise Unfit


def activation(d):
    return {"fusedActivationFunction": d.pick([0, 0, 1, 2, 3])}


def unit_scale(d, span=1, top=False):
    """The fixed parameters of a result from 0 to `span`, or with `top` from `-span` to 0."""
    if not d.quantized:
        return None
    limits = np.iinfo(d.dtype)
    return Scale(2.0**-15) if limits.bits == 16 else Scale(span / 256, limits.max if top else limits.min)


def centred_scale(d):
    return d.quantized and Scale(2.0 ** (1 - 8 * d.dtype.itemsize), 128 if d.dtype.kind == "u" else 0)


def relabelled(d, x):
    """The result of an operator that works on stored values. Now and then the file gives those another meaning."""
    return d.result(d.scale(d.reach(x)) if d.chance(0.2) else x.scale)


def window_options(d, x, window, dilation=(1, 1)):
    fits = all((window[axis] - 1) * dilation[axis] < x.shape[1 + axis] for axis in (0, 1))
    stride = d.pick([(1, 1), (1, 1), (2, 2), (d.between(1, 3), d.between(1, 3))])
    return {"padding": VALID if fits and d.chance(0.4) else SAME, "strideH": stride[0], "strideW": stride[1]}


def random_window(d):
    return d.pick([(1, 1), (3, 3), (3, 3), (5, 5), (2, 2), (d.between(1, 4), d.between(1, 4))])


def random_axis(d, x, extra=0):
    rank = len(x.shape) + extra
    return d.between(-rank, rank - 1)
