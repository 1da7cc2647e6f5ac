"""What a session knows of a model without reading it."""

from collections.abc import Mapping
from typing import Any

from neurun_py.executable.specs import TensorSpec
from neurun_py.executable.tuples import Record

LOGITS = "logits"


class Variant(Record):
    """Which model is made of a file."""

    outputs: tuple[str, ...] | None = None  # tensors to compute instead of its own outputs
    overridden: tuple[str, ...] = ()  # constants that are inputs instead
    # With a state, variables are further outputs, and these are inputs too: each a name and the name of its type.
    state: tuple[tuple[str, str], ...] | None = None
    subgraph: int | None = None  # of a .tflite, as LiteRT's `Interpreter` runs it
    last_logits: bool = False  # whether the output `LOGITS` is needed only for the last position


class Interface(Record):
    """A model, a body or a later stage, from outside. `frontends.Model` explains the fields."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    carried: tuple[str, ...] = ()
    name: str = ""  # only for a later stage
    # The rest is only for a whole model.
    accepted: tuple[TensorSpec, ...] = ()
    unused: tuple[TensorSpec, ...] = ()  # inputs of the file that the chosen outputs do not need
    overridable: tuple[TensorSpec, ...] = ()
    any_rank: tuple[str, ...] = ()
    resizable: bool = False
    variables: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    metadata: Mapping[str, str] = {}
    header: Mapping[str, Any] = {}
    # Only in a compiled model. For each input: the least and the greatest size of each axis; and one shape within
    # those, or the array itself where its values decide the plan.
    bounds: Mapping[str, tuple[tuple[int, int], ...]] = {}
    example: Mapping[str, Any] = {}
