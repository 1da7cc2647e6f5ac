"""An executable: one stage of a model, for one range of shapes and one target.

Whatever depends on the shapes is a slot of its `Formulas`, for a fixed shape too.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from neurun_py.errors import BackendError
from neurun_py.executable.controls import Control
from neurun_py.executable.formulas import Formulas, Table, Text
from neurun_py.executable.interface import Interface
from neurun_py.executable.specs import Quantization
from neurun_py.executable.targets import Processor
from neurun_py.executable.tuples import Record

JSON_VERSION = 1  # of all JSON that shows a plan or a run

Slot = int
Sizes = Sequence[Any]  # a number for each of an executable's `places`
Value = TypeVar("Value")


class Lazy(Generic[Value]):
    """A part that is compiled, written out or decoded only once somebody asks."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self._made: list[Value] = []

    def get(self) -> Value:
        if not self._made:
            self._made.append(self._make())
        return self._made[0]


class Input(Record):
    """What a feed must have under a name."""

    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]  # None is open


class Place(Record):
    """Where a feed holds a number: in an input's shape, or among its values."""

    input: str
    position: int
    is_value: bool = False


class Range(Record):
    """The feeds that an executable serves."""

    inputs: tuple[Input, ...]
    places: tuple[Place, ...]  # of the first slots
    by_value: tuple[str, ...]  # the inputs whose values matter
    guards: Formulas
    holds: Slot  # of `guards`: 1 within the range


class View(Record):
    """A tensor in the arena."""

    dtype: np.dtype
    offset: Slot
    shape: tuple[Slot, ...]


class Output(Record):
    name: str
    dtype: np.dtype
    shape: tuple[Slot, ...]
    quantization: Quantization | None = None
    offset: Slot | None = None  # None for a constant, and for one among `Outside.outputs`
    constant: np.ndarray | None = None
    elements: tuple[Slot, ...] | None = None  # where the shapes alone decide them
    # Where the data decides a length: the axis, and the output that tells how much of it counts.
    counted: tuple[int, str] | None = None


class OutputGroup(Record):
    """Outputs of one type that share an array of their own: a decoder's many caches, or else a single one."""

    names: tuple[str, ...]
    dtype: np.dtype
    shape: tuple[Slot, ...]
    are_caches: bool
    pasts: tuple[int, ...]  # the numbers among `Outside.inputs` of those that they could extend in place, or none


class Outside(Record):
    """Tensors that stay outside the arena, since copying them in and out would be much of a run."""

    inputs: tuple[tuple[str, np.dtype], ...]
    outputs: tuple[OutputGroup, ...]


class Words(Record):
    """All parameters. Each field but `template` has two rows: places among the words, and a number for each."""

    template: np.ndarray
    # What each of these numbers stands for is added to its word.
    kernels: np.ndarray  # the address of that one of `Code.kernels`
    arrays: np.ndarray  # the address of that one of `Executable.arrays`, or after the last, of the process's tickets
    pointers: np.ndarray  # 0: the address of the words themselves
    # For each tensor that lies outside, its distance from the arena; after those, for each its spare rows.
    outside: np.ndarray
    # These replace their words.
    slots: np.ndarray  # the slot's value
    tables: np.ndarray  # the address of that one of `Executable.tables`


class Step(Record):
    calls: int  # how many rows it has
    failure: Text = ()  # what a status other than 0 means
    is_callback: bool = False


class Code(Record):
    """Machine code that runs at any address and refers to nothing outside itself. The numbers are offsets into it."""

    needs: Processor
    content: np.ndarray
    kernels: tuple[int, ...]
    # The runtime's own, of `calling`. Only several threads need `help`, and only open shapes `evaluate`.
    run: int
    help: int | None
    evaluate: int | None


class StepFacts(Record):
    """What a profile shows of a step beside its description."""

    title: str
    place: str
    output_shape: tuple[Slot, ...]
    flops: Slot
    moved_bytes: Slot | None  # of a step that only moves data


class Report(Record):
    """What `lir` and `describe` show."""

    inputs: tuple[str, ...]  # a line for each, where there are open dimensions
    lir: str
    steps: str  # JSON
    conditions: tuple[str, ...]
    formulas: Formulas
    arena_bytes: Slot
    facts: tuple[StepFacts, ...]
    detections: tuple[str, ...]  # the outputs that are a detector's boxes, classes, scores and count, if it has those
    explained: str = ""  # the verbose LIR, only in a compiled model


# It returns None or 0, or one more than the number of the call that failed.
Stretch = Callable[[], int | None]


class Callbacks(Protocol):
    """The steps that run in Python, with what they keep in a device's memory during one run."""

    def bind(self, sizes: Sizes) -> None: ...

    def bound(self, step: int, view: Callable[[View], np.ndarray]) -> Stretch: ...

    def wait(self, step: int) -> None:
        """Let the step's device finish it."""

    def release(self) -> None:
        """The run is over."""

    def traced_back(self, error: BackendError, again: Callable[[], Sequence[tuple[int, Stretch]]]) -> BackendError:
        """The error of the step that is at fault. `again` readies a second run, and gives each stretch's first step."""


class PythonSteps(Protocol):
    def __call__(self) -> Callbacks:
        """For one workspace."""

    def serves(self, sizes: Sizes) -> bool:
        """Whether their backends take these sizes, which lie within the guards, as they took the first."""


class Executable(Record):
    formulas: Formulas
    is_open: bool  # whether the first slots are the sizes at `Range.places`
    arena_bytes: Slot
    inputs: Mapping[str, View]  # those that are copied into the arena
    outputs: tuple[Output, ...]
    outside: Outside | None
    steps: tuple[Step, ...]
    threads: int  # the most parts that any call has
    words: Words
    tables: tuple[Table, ...]
    arrays: tuple[np.ndarray, ...]  # packed weights and fixed tables, each aligned and with its slack
    code: Lazy[Code]
    # In an arena for tests: the name, the offset and the size of each block, which has pages of its own.
    guarded_blocks: tuple[tuple[str, Slot, Slot], ...] | None = None
    callbacks: PythonSteps | None = None  # an executable that has any is never stored
    # Its place in a model. A bare graph's has none.
    name: str = ""  # differs from those of the stage's other ranges
    range: Range | None = None
    controls: tuple[Control, ...] = ()  # they run after it
    inner: tuple[Interface, ...] = ()  # their bodies, and the rest of the model
    rest: int | None = None
    sequences: Mapping[str, tuple[str, ...]] = {}  # the outputs that make up each
    why_exact: str = ""  # why it serves one shape where a range was wanted
    warnings: tuple[str, ...] = ()
    report: Lazy[Report] | None = None

    @property
    def is_whole(self) -> bool:
        """Whether its outputs are just the model's."""
        return not (self.inner or self.sequences or any(output.counted for output in self.outputs))
