"""Open dimensions: numbers that a plan is built with, but whose values come with each run.

Importers, passes and rules compute with a `Dim` as with an int. Arithmetic gives another `Dim`. A comparison is
answered for the shapes that the plan is being built for, and leaves a guard in the `Trace`; the guards are the plan's
range. Asking for a real int, as `range(dim)` does, pins the dimension. So code that knows nothing of open dimensions
is still right, and only narrows the range. These keep it wide:

    smaller, larger     `min` and `max` without a guard
    least, divides      what is known to hold over the whole range, without a guard
    @formula            a function without branches, in the operations of `terms`, which each binding evaluates
    from_function       a table whose elements are such a function of their indices
    typical(x)          an estimate, for a choice that is right whichever way it goes
    clamped             an estimate as an int, where any within some bounds is right

A `Tape` turns all of these into `executable.formulas`, which are plain data. A float times a `Dim` is an estimate too,
and no estimate converts to a number: see `estimates`.

`a == b` says whether the two are equal over the whole range, so what follows `!=` must hold for equal values too.
Only 0, 1 and -1 are told apart by a guard. `equal(a, b)` always is.
"""

from neurun_py.ir.symbolic.dim import (
    Dim,
    Real,
    deciding,
    divides,
    equal,
    larger,
    least,
    reaches,
    smaller,
)
from neurun_py.ir.symbolic.formulas import OpenTable, clamped, formula, from_function, search
from neurun_py.ir.symbolic.nested import is_open, settled, substituted, typical
from neurun_py.ir.symbolic.ranges import ShapeRange, Sizes
from neurun_py.ir.symbolic.tape import Tape
from neurun_py.ir.symbolic.trace import Symbolic, Trace, ValueOf, example_of

__all__ = [
    "Dim",
    "OpenTable",
    "Real",
    "ShapeRange",
    "Sizes",
    "Symbolic",
    "Tape",
    "Trace",
    "ValueOf",
    "clamped",
    "deciding",
    "divides",
    "equal",
    "example_of",
    "formula",
    "from_function",
    "is_open",
    "larger",
    "least",
    "reaches",
    "search",
    "settled",
    "smaller",
    "substituted",
    "typical",
]
