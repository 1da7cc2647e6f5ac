"""Cuts a model into stages, for every format.

A stage takes each node that needs no result of a run. A node with bodies that cannot be written out in place becomes a
control, which runs after the stage, and what must wait longer is the rest. Bodies and the rest are `Part`s, which are
cut in the same way once their inputs are known. All values go from one to the other by name.

A body's plans are cached by its index in `Stage.inner`, and those of the rest by its `name`. So the order of the nodes
alone must decide that of the parts and of their inputs. Sets here serve only to test membership.
"""

import contextlib
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from neurun_py.errors import ModelError, UnsupportedError, printable
from neurun_py.executable import encoding
from neurun_py.executable.controls import Body, Control, Loop, item_name
from neurun_py.frontends.known import NotKnown
from neurun_py.frontends.model import Binding, Model, Stage
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Constant, Graph, Operand, Source, TensorSpec, TensorType
from neurun_py.ir.ops import InvalidOperation
from neurun_py.ir.symbolic import deciding, is_open, settled
from neurun_py.ir.tensor import FLOAT32
from neurun_py.ir.verifier import type_problem

# A short loop is unrolled, which lets the passes see through it.
MOST_UNROLLED = 16
MOST_UNROLLED_NODES = 1024  # which bounds the time to load loops within loops

NodeT = TypeVar("NodeT")  # a node of the file


@dataclass(frozen=True)
class Counted:
    """A result whose length depends on the data: the first `count` along an axis of one with room for the most.

    It ends a stage. The next one gets it as an input of an open length.
    """

    padded: Operand
    axis: int
    count: Operand  # one integer


# A sequence of tensors is a list. None is an input or an output that was left out.
Value = Operand | Counted | list[Operand] | None


class Tensors(Protocol):
    """The values that an importer has so far, by name. Asking for a weight of the file adds that weight."""

    def __contains__(self, name: str, /) -> bool: ...
    def __getitem__(self, name: str, /) -> Value: ...
    def __setitem__(self, name: str, value: Any, /) -> None: ...


@dataclass
class Variables:
    """What nodes read and assign beside their tensors, as it stands at the node that is being imported.

    Between stages, a variable to which nothing has been assigned goes as an empty sequence.
    """

    values: dict[str, Operand] = field(default_factory=dict)
    handles: dict[Operand, str] = field(default_factory=dict)  # the operands that stand for a variable


class Fixed(NamedTuple):
    """An operand that needs no run, apart from its graph: a constant, or the handle of a variable."""

    type: TensorType
    constant: Constant | None
    variable: str | None = None


# How an inner model gets a value: as an input, with no run, or as one that was left out.
Argument = TensorSpec | Fixed | None


@dataclass(eq=False, kw_only=True)
class Part(Model, Generic[NodeT]):
    """Nodes of a file as a model: all of them, those that a stage has left, or a body. A format adds their context."""

    origin: str
    nodes: Sequence[NodeT]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]  # only their names count
    every_source: Sequence[Source]  # of the whole model
    variable_names: Collection[str]  # of the whole model; see `Variables`
    fixed: Mapping[str, Fixed | None] = field(default_factory=dict)  # None is an argument that was left out
    folded: Sequence[Source] = ()  # nodes of the file that belong here, but are not among `nodes`
    is_first: bool = True  # of the whole model
    left_of: Sequence[NodeT] = ()  # for the rest: all nodes of the model or the body that it belongs to
    name: str = ""

    def first_stage(self, binding: Binding) -> Stage:
        try:
            return self.cutter(binding).cut()
        except Unsupported as error:
            raise UnsupportedError(f"{self.origin}: {error}") from None
        except InvalidOperation as error:
            raise ModelError(f"{self.origin}: {error}") from None

    @abstractmethod
    def cutter(self, binding: Binding) -> "Cutter[NodeT]": ...


class Cutter(ABC, Generic[NodeT]):
    """Makes a part's first stage. A format supplies the methods down to `cut`."""

    def __init__(self, part: Part[NodeT], binding: Binding, graph: Graph, tensors: Tensors, variables: Variables):
        self._part, self._binding, self._graph = part, binding, graph
        self._tensors, self._variables = tensors, variables
        self._given: dict[str, Value] = {}
        self._sequences: dict[str, list[str]] = {}
        self._inner: list[Model] = []
        self._controls: list[Control] = []
        self._left: list[NodeT] = []  # those of the controls, and those that wait
        self._waiting: list[NodeT] = []

    @abstractmethod
    def needs(self, node: NodeT) -> Iterable[str]:
        """The tensors and variables that a node reads, in its bodies too."""

    @abstractmethod
    def gives(self, node: NodeT) -> Iterable[str]:
        """The tensors and variables that a node may write."""

    @abstractmethod
    def add(self, node: NodeT) -> Iterable[str]:
        """Import a node and return its `Counted` outputs, or raise `NotKnown`."""

    @abstractmethod
    def control(self, node: NodeT) -> Control | None:
        """What runs a node that `add` could not import, if that node has bodies. `body` makes those."""

    @abstractmethod
    def title(self, node: NodeT) -> str: ...

    @abstractmethod
    def sources(self, node: NodeT) -> Iterable[Source]: ...

    @abstractmethod
    def context(self) -> dict[str, Any]:
        """Those fields of the part that importing changes, as they now stand."""

    def received(self, name: str, operand: Operand) -> Operand:
        """An input of the graph, as the nodes read it."""
        return operand

    def finished(self, name: str, value: Value) -> Value:
        """A value as the output of this name."""
        return value

    def needs_finishing(self, name: str) -> bool:
        """Whether `finished` would change an output that a control gives."""
        return False

    def declared(self, name: str) -> TensorSpec:
        """Of a tensor that a control gives."""
        return unknown(name)

    def cut(self) -> Stage:
        part, graph = self._part, self._graph
        self._receive()
        self.import_nodes()
        if self._waiting and len(self._waiting) == len(part.nodes):
            raise Unsupported(f"{self.title(self._waiting[0])}: a setting of it depends on the data")
        by_controls = {name for control in self._controls for name in _results_of(control)}
        by_rest = {name for node in self._waiting for name in self.gives(node)}
        by_rest.update(filter(self.needs_finishing, by_controls))
        outputs = [spec.name for spec in part.outputs]
        rest = self._rest([name for name in outputs if name in by_rest], by_controls)
        for name in outputs:
            if name not in by_controls and name not in by_rest:
                self._give(name)
        stage = Stage(graph, self._controls, self._inner, rest, self._sequences)
        _drop_unused(graph, inputs=not (stage.is_whole and part.is_first))
        self._account_for_nodes()
        return stage

    def _add_deciding(self, node: NodeT) -> Iterable[str]:
        """A node may be valid only where an open dimension equals another number, which then becomes a guard."""
        before = dict(self._variables.values)
        try:
            return self.add(node)
        except ModelError as error:
            if not (self._binding.values or is_open(tuple(self._binding.shapes.values()))):
                raise
            self._variables.values = before
            with deciding(), contextlib.suppress(ModelError):
                return self.add(node)
            raise error

    def import_nodes(self) -> None:
        late: set[str] = set()  # what no node of this stage can read
        for node in self._part.nodes:
            control = None
            if not late or late.isdisjoint(self.needs(node)):
                before = dict(self._variables.values)
                try:
                    late.update(self._add_deciding(node))
                    continue
                except NotKnown:
                    self._variables.values = before
                    control = self.control(node)
            late.update(self.gives(node))
            self._left.append(node)
            if control:
                self._controls.append(control)
                self._hand_on(_operands_of(control))
            else:
                self._waiting.append(node)

    def body(
        self,
        role: str,
        callee: Part[NodeT],
        arguments: Sequence[tuple[str, Argument]],
        results: Sequence[str],
        captures: Iterable[str] = (),
        assigns: Sequence[str] = (),
    ) -> Body:
        """Make `callee` an inner model. The control passes it every argument that is not `Fixed`.

        `captures` are this stage's tensors and variables that it reads, and `assigns` the variables that it writes.
        """
        # A variable may change from pass to pass, even if it holds a constant now.
        shared = {name: self._argument(name, self._part.variable_names) for name in (*captures, *assigns)}
        inputs = tuple(name for name, x in shared.items() if isinstance(x, TensorSpec))
        self._hand_on(inputs)
        own = replace(callee, left_of=(), name="")
        self._inner.append(_as_inner(own, dict(arguments) | shared, [*filter(None, results), *assigns]))
        passed = tuple(name for name, x in arguments if not isinstance(x, Fixed))
        return Body(role, len(self._inner) - 1, passed, tuple(results), inputs, tuple(assigns))

    def spec(self, name: str) -> TensorSpec:
        """A value as an input of an inner model. Open dimensions that are equal get one name."""
        if not self._has(name):
            return self.declared(name)
        value = self._value(name)
        if value is None or isinstance(value, list):
            return unknown(name)
        operand = value.padded if isinstance(value, Counted) else value
        shape = [str(extent) if is_open(extent) else extent for extent in settled(operand.shape)]
        if isinstance(value, Counted):
            sources = value.count.producer.sources if value.count.producer else ()
            shape[value.axis] = f"count{sources[0].index if sources else ''}"
        return TensorSpec(name, tuple(shape), operand.dtype, operand.quantization)

    def fixed(self, value: Value) -> Fixed | None:
        if isinstance(value, Operand) and (value.constant or value in self._variables.handles):
            return Fixed(value.type, value.constant, self._variables.handles.get(value))
        return None

    def _has(self, name: str) -> bool:
        return name in self._part.variable_names or name in self._tensors

    def _value(self, name: str) -> Value:
        return self._variables.values.get(name, []) if name in self._part.variable_names else self._tensors[name]

    def _define(self, name: str, value: Value) -> None:
        if name not in self._part.variable_names:
            self._tensors[name] = value
        elif isinstance(value, Operand):
            self._variables.values[name] = value

    def _receive(self) -> None:
        for name, fixed in self._part.fixed.items():
            operand = self._graph.new_operand(fixed.type, name, fixed.constant) if fixed else None
            if operand and fixed and fixed.variable:
                self._variables.handles[operand] = fixed.variable
            self._define(name, operand)
        shapes = self._binding.shapes
        for spec in self._part.inputs:
            if spec.name in shapes:
                self._given[spec.name] = self._input(spec.name, spec)
            else:
                items = itertools.takewhile(shapes.__contains__, (item_name(spec.name, n) for n in itertools.count()))
                self._given[spec.name] = [self._input(item, spec) for item in items]
            self._define(spec.name, self._given[spec.name])

    def _input(self, name: str, spec: TensorSpec) -> Operand:
        dtype = self._binding.dtypes.get(name, spec.dtype)
        given = TensorType(tuple(self._binding.shapes[name]), dtype, spec.quantization if dtype == spec.dtype else None)
        if problem := type_problem(given):
            raise InvalidOperation(f'input "{printable(name)}": {problem}')
        return self.received(name, self._graph.add_input(name, given))

    def _give(self, name: str) -> None:
        if name not in self._part.variable_names:
            self._export(name, self.finished(name, self._value(name)))
        # The model's caller still has a variable that the run has left alone.
        elif not self._part.is_first or self._variables.values.get(name) is not self._given.get(name):
            self._export(name, self._value(name))

    def _hand_on(self, names: Iterable[str]) -> None:
        """See that the arrays hold these values, as they are now, once the stage has run."""
        for name in names:
            if (value := self._value(name)) is not self._given.get(name):
                self._export(name, value)

    def _export(self, name: str, value: Value) -> None:
        graph = self._graph
        if isinstance(value, list):
            self._sequences[name] = [item_name(name, index) for index in range(len(value))]
            for item, operand in zip(self._sequences[name], value, strict=True):
                graph.set_output(item, operand)
        elif isinstance(value, Counted):
            graph.counts[name] = value.axis, f"{name}\0count"
            graph.set_output(f"{name}\0count", value.count)
            graph.set_output(name, value.padded)
        elif value:
            graph.set_output(name, value)

    def _argument(self, name: str, changing: Collection[str]) -> Argument:
        if name in changing:
            return self.spec(name)
        value = self._value(name)
        return None if value is None else self.fixed(value) or self.spec(name)

    def _rest(self, outputs: Sequence[str], by_controls: Collection[str]) -> int | None:
        if not outputs:
            return None
        needs = (*(name for node in self._waiting for name in self.needs(node)), *outputs)
        shared = {name: self._argument(name, by_controls) for name in needs if name in by_controls or self._has(name)}
        self._hand_on(name for name, x in shared.items() if isinstance(x, TensorSpec) and name not in by_controls)
        part = replace(self._part, nodes=self._waiting, folded=(), left_of=self._part.left_of or self._part.nodes)
        rest = _as_inner(replace(part, **self.context()), shared, outputs)
        self._inner.append(replace(rest, name=self._name_of(rest)))
        return len(self._inner) - 1

    def _name_of(self, rest: Part[NodeT]) -> str:
        """A digest of all that tells it from any other rest of these nodes. Plans that leave the same one share it."""
        waiting = set(map(id, rest.nodes))
        positions = [position for position, node in enumerate(rest.left_of) if id(node) in waiting]
        computed = {name for node in rest.left_of for name in self.gives(node)} | set(rest.variable_names)

        def described(name: str, x: Fixed | None) -> Any:
            if x is None:
                return name
            # Any other constant is a weight of the file, or an argument of the body.
            value = x.constant.array() if x.constant and name in computed else None
            return TensorSpec(name, x.type.shape, x.type.dtype, x.type.quantization), x.variable, value

        fixed = list(itertools.starmap(described, rest.fixed.items()))
        digest = hashlib.sha256()
        for piece in encoding.encode([positions, rest.inputs, rest.outputs, fixed, self.context()], merges=True):
            digest.update(piece)
        return digest.hexdigest()[:32]

    def _account_for_nodes(self) -> None:
        """Note where the model's nodes are that the graph lacks."""
        part, graph = self._part, self._graph
        own = {*part.folded, *(source for node in part.nodes for source in self.sources(node))}
        own.difference_update(source for node in self._left for source in self.sources(node))
        used = {source for node in graph.nodes for source in node.sources}
        graph.folded = [source for source in part.every_source if source in own and source not in used]
        graph.elsewhere = [source for source in part.every_source if source not in own]


def _as_inner(part: Part[NodeT], arguments: Mapping[str, Argument], results: Iterable[str]) -> Part[NodeT]:
    inputs = tuple(replace(x, name=name) for name, x in arguments.items() if isinstance(x, TensorSpec))
    fixed = {name: x for name, x in arguments.items() if not isinstance(x, TensorSpec)}
    outputs = tuple(map(unknown, dict.fromkeys(results)))
    return replace(part, inputs=inputs, outputs=outputs, fixed=fixed, is_first=False)


def unknown(name: str) -> TensorSpec:
    """Of a value about which nothing is known until it comes."""
    return TensorSpec(name, (), FLOAT32)


def _operands_of(control: Control) -> Iterable[str]:
    return filter(None, (*control.inputs, control.condition, control.trip_count if isinstance(control, Loop) else ""))


def _results_of(control: Control) -> Iterable[str]:
    return filter(None, (*control.outputs, *(name for body in control.bodies for name in body.assigns)))


def _drop_unused(graph: Graph, inputs: bool) -> None:
    """Drop the nodes that only served to find a shape, and perhaps the inputs that only a later stage reads."""
    for node in reversed(graph.nodes):
        if not any(operand.consumers or operand.output_names for operand in node.outputs):
            graph.remove(node)
    if inputs:
        graph.inputs = {name: x for name, x in graph.inputs.items() if x.consumers or x.output_names}
