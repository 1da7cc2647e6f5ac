"""Branches, loops and calls that the data steers. They run between two stages, and name the arrays that they use."""

from neurun_py.executable.specs import TensorSpec
from neurun_py.executable.tuples import Record


class Body(Record):
    """An inner model of a stage, with the names that the control's values have in that model."""

    role: str  # "then", "else", "body" or "condition"
    model: int  # its index among the stage's inner models
    arguments: tuple[str, ...]
    results: tuple[str, ...]
    captures: tuple[str, ...] = ()  # its other inputs, which are arrays of the stage under the same names
    assigns: tuple[str, ...] = ()  # those of the captures that it gives too: variables, which each pass replaces


class Branch(Record):
    """It runs the first body if the condition holds, and else the second. Without a condition it is a call."""

    title: str  # names the node
    inputs: tuple[str, ...]  # an empty name is a value left out, here and in `outputs`
    outputs: tuple[str, ...]
    bodies: tuple[Body, ...]
    condition: str = ""


class Scanned(Record):
    axis: int = 0
    direction: int = 1  # or -1


class Loop(Record):
    """The last body takes the states and a slice of each scanned input. It gives the states and the rows to collect.

    A body before that one takes the states, and tells before each pass whether to go on.
    """

    title: str  # names the node
    inputs: tuple[str, ...]  # the first states, then the scanned inputs
    outputs: tuple[str, ...]  # the last states, then the collected rows
    bodies: tuple[Body, ...]
    scanned: tuple[Scanned, ...] = ()
    collected: tuple[Scanned, ...] = ()
    declared_rows: tuple[TensorSpec, ...] = ()  # one for each of `collected`, for a loop that makes no pass
    # ONNX's Loop: the body takes the pass's number and the condition first, and gives the condition first.
    is_counted: bool = False
    number_shape: tuple[int, ...] = ()
    trip_count: str = ""
    condition: str = ""


Control = Branch | Loop


def item_name(sequence: str, index: int) -> str:
    """The input or output that stands for one tensor of a sequence."""
    return f"{sequence}\0{index}"
