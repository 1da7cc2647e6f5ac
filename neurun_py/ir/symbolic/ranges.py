"""The shapes that a plan serves."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from neurun_py.executable.formulas import Formulas, run_on_arrays
from neurun_py.ir.symbolic import spelling
from neurun_py.ir.symbolic.tape import Tape
from neurun_py.ir.symbolic.trace import Trace

# A number for each input of a trace.
Sizes = Mapping[Hashable, Any]


class ShapeRange:
    """The guards of a finished trace, ready to be checked."""

    def __init__(self, trace: Trace) -> None:
        trace.sealed = True
        self.trace = trace
        self._bounds = trace.range()

    @functools.cached_property
    def _checks(self) -> tuple[Formulas, list[tuple[int, float, float]]]:
        """Code, and slots of it with their bounds."""
        tape = Tape(self.trace)
        checks = [(tape.slot_of_terms(terms), *bounds) for terms, bounds in self._bounds.items()]
        return tape.so_far(), checks

    def holds(self, sizes: Sizes) -> bool:
        formulas, checks = self._checks
        slots = formulas.evaluate([sizes[place] for place in self.trace.inputs])
        return slots is not None and all(low <= slots.item(slot) <= high for slot, low, high in checks)

    def holds_for_each(self, sizes: Sizes) -> np.ndarray:
        """For arrays of sizes."""
        formulas, checks = self._checks
        values = list(formulas.initial)
        for slot, place in enumerate(self.trace.inputs):
            size = np.asarray(sizes[place])
            values[slot] = size.astype(np.float64 if size.dtype.kind == "f" else np.int64)
        run_on_arrays(formulas.code, values)
        inside = np.True_
        for slot, low, high in checks:
            value = values[slot].view(np.int64)
            inside = inside & (low <= value) & (value <= high)
        return np.asarray(inside)

    def conditions(self, beyond: int, text_of: spelling.TextOf | None = None) -> list[str]:
        """The guards as text, less the bounds that lie `beyond` any likely size.

        Unless the caller names the variables, the definitions of the short names in them follow.
        """
        spelt = text_of or self.trace.text_of
        found = [spelling.condition_text(terms, *bounds, beyond, spelt) for terms, bounds in self._bounds.items()]
        return [*filter(None, found), *([] if text_of else self.trace.definitions(self._bounds))]
