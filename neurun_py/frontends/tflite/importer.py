"""Walks a subgraph's operators, and gives each to its converter as a `Site`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from neurun_py.errors import InputError, ModelError, NeurunError
from neurun_py.executable import limits
from neurun_py.frontends.emitter import Emitter
from neurun_py.frontends.known import KnownValues, NotKnown, pinned
from neurun_py.frontends.model import ValueNeeded
from neurun_py.frontends.stages import Counted, Variables
from neurun_py.frontends.tflite.file import ABSENT, File, FileOperator, Subgraph
from neurun_py.frontends.tflite.support import describe_missing
from neurun_py.frontends.tflite.tensor import FileTensor
from neurun_py.frontends.tflite.variables import reached
from neurun_py.frontends.unsupported import MissingFeatures, Unsupported
from neurun_py.ir import Graph, Operand, Shape, Source, TensorType, ops
from neurun_py.ir.graph import describe_node
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.symbolic import equal, is_open
from neurun_py.semantics.folding import check_possible

Value = Operand | Counted
Converter = Callable[["Site"], Operand | Sequence[Value]]

DEEPEST_CALL = 16
MOST_INLINED_OPERATORS = 100_000


class Caller(NamedTuple):
    """An operator of the main subgraph. Those of the subgraphs that it calls count as parts of it."""

    kind: str
    source: Source


def source_of(subgraph: Subgraph, operator: FileOperator) -> Source:
    return Source(operator.index, subgraph.tensors[operator.outputs[0]].written_name if operator.outputs else "")


@dataclass
class Resources(Variables):
    """The resource variables, and what has initialised them."""

    initialised: set[int] = field(default_factory=set)  # the subgraphs that CALL_ONCE has run
    carried: bool = False  # whether other runs may have come before


class Importer:
    def __init__(
        self,
        file: File,
        graph: Graph,
        converters: Mapping[str, Converter],
        bound_values: Mapping[str, np.ndarray],
        variables: Resources,
        callers: Sequence[Caller] = (),
    ) -> None:
        self.file = file
        self.graph = graph
        self.variables = variables
        self.known = KnownValues(graph, bound_values)
        self._converters = converters
        self._missing = MissingFeatures(file.origin, describe_missing)
        self._callers = list(callers)
        self._inlined = 0

    def add(self, subgraph: Subgraph, operator: FileOperator, values: dict[int, Value]) -> None:
        """Import an operator. `values` holds the tensors by index."""
        with self.blaming(subgraph, operator):
            initialised = set(self.variables.initialised)
            try:
                self._convert_operator(Site(self, subgraph, operator, values, self.source(subgraph, operator)))
            except NotKnown:
                self.variables.initialised = initialised  # the operator is left for later
                raise
            return
        # Go on with what the file declares, so that one error lists all that is lacking.
        values.update({index: self.graph.new_operand(subgraph.tensors[index].type) for index in operator.outputs})

    @contextlib.contextmanager
    def blaming(self, subgraph: Subgraph, operator: FileOperator) -> Iterator[None]:
        """Name the operator in an error. What is `Unsupported` is only noted, for `raise_missing`."""
        try:
            yield
        except Unsupported as feature:
            self._missing.add(str(feature), f"node {self.source(subgraph, operator).index}")
        except (InvalidOperation, InputError) as error:
            self.raise_missing()
            raise ModelError(f"{self.file.origin}: {self.title(subgraph, operator)}: {error}") from None
        except ValueNeeded:
            self.raise_missing()
            raise

    def raise_missing(self) -> None:
        self._missing.raise_any()

    def look_for_more(self, main: Subgraph, operators: Sequence[FileOperator], missing: MissingFeatures) -> None:
        """Add what only converters can tell to `missing`. Each form is tried once, on its declared types."""
        known, lacks = missing.places(), dict[str, str]()
        for caller in operators:
            if (place := f"node {caller.index}") not in known:
                for subgraph, operator in reached(self.file, main, [caller]):
                    if (form := _form_of(subgraph, operator)) not in lacks:
                        lacks[form] = self._lack_of(subgraph, operator)
                    missing.add(lacks[form], place)

    def _lack_of(self, subgraph: Subgraph, operator: FileOperator) -> str:
        """An operator that cannot be tried by itself has nothing to add, and a user's code sees real shapes only."""
        tensors = [subgraph.tensors[index] for index in operator.inputs if index != ABSENT]
        if operator.is_custom or operator.key not in self._converters or any(x.is_resource for x in tensors):
            return ""
        self._inlined = 0
        with contextlib.suppress(InvalidOperation, NeurunError, NotKnown, ValueNeeded):
            values: dict[int, Value] = {x.index: self.graph.new_operand(x.type) for x in tensors if x.constant is None}
            try:
                self._convert_operator(Site(self, subgraph, operator, values, source_of(subgraph, operator)))
            except Unsupported as feature:
                return str(feature)
        return ""

    def caller(self, subgraph: Subgraph, operator: FileOperator) -> Caller:
        return self._callers[0] if self._callers else Caller(operator.kind, source_of(subgraph, operator))

    def source(self, subgraph: Subgraph, operator: FileOperator) -> Source:
        return self.caller(subgraph, operator).source

    def title(self, subgraph: Subgraph, operator: FileOperator) -> str:
        kind, source = self.caller(subgraph, operator)
        return describe_node(kind, [source])

    def callee(self, index: int, arguments: int) -> Subgraph:
        require(0 <= index < len(self.file.subgraphs), f"it calls subgraph {index}, which is missing")
        require(len(self._callers) < DEEPEST_CALL, f"its subgraphs call each other more than {DEEPEST_CALL} deep")
        subgraph = self.file.subgraphs[index]
        require(arguments == len(subgraph.inputs), f"subgraph {index} takes {len(subgraph.inputs)} inputs")
        return subgraph

    def inline(self, caller: "Site", index: int, inputs: Sequence[Operand]) -> list[Operand]:
        """Add the operators of another subgraph, as parts of the node that calls it."""
        subgraph = self.callee(index, len(inputs))
        self._inlined += 1 + len(subgraph.operators)
        if self._inlined > MOST_INLINED_OPERATORS:
            raise Unsupported(f"subgraphs that unroll to more than {MOST_INLINED_OPERATORS} operators")
        values: dict[int, Value] = {
            index: caller.passed(x, subgraph.tensors[index]) for index, x in zip(subgraph.inputs, inputs, strict=True)
        }
        self._callers.append(self.caller(caller.subgraph, caller.operator))
        try:
            for operator in subgraph.operators:
                self._convert_operator(Site(self, subgraph, operator, values, caller.source))
            return [self.value(subgraph.tensors[output], values) for output in subgraph.outputs]
        finally:
            self._callers.pop()

    def value(self, tensor: FileTensor, values: dict[int, Value]) -> Operand:
        if tensor.index not in values:
            if tensor.constant is None:
                raise InvalidOperation(f"{tensor} has no data, and no earlier node computes it")
            values[tensor.index] = self.named(self.graph.new_operand(tensor.type, constant=tensor.constant), tensor)
        if isinstance(value := values[tensor.index], Counted):
            raise NotKnown  # a stage cannot end within a node
        return value

    def handle(self, variable: str) -> Operand:
        result = self.graph.new_operand(TensorType((), np.dtype(object)))
        self.variables.handles[result] = variable
        return result

    def _convert_operator(self, site: "Site") -> None:
        _check_scales(site)
        with np.errstate(all="ignore"):
            converted = self._converters[site.operator.key](site)
        results = [converted] if isinstance(converted, Operand) else converted
        outputs = site.operator.outputs
        require(len(results) == len(outputs), f"it has {len(outputs)} outputs, but gives {len(results)}")
        require(len(self.graph) <= limits.NODES, f"it takes the model past the limit of {limits.NODES} nodes")
        for index, value in zip(outputs, results, strict=True):
            tensor, result = site.subgraph.tensors[index], value.padded if isinstance(value, Counted) else value
            if index in site.values:
                raise InvalidOperation(f"it writes to {tensor}, which already has a value")
            if result.dtype != tensor.dtype:
                raise InvalidOperation(f"its output is declared {tensor.dtype}, but its inputs give {result.dtype}")
            if not result.name:
                self.named(result, tensor)
            site.values[index] = value

    def named(self, operand: Operand, tensor: FileTensor) -> Operand:
        if not self._callers:
            operand.index, operand.name = tensor.index, tensor.name
        return operand


@dataclass
class Site:
    """One operator of the file, with the means to express it in the IR."""

    importer: Importer
    subgraph: Subgraph
    operator: FileOperator
    values: dict[int, Value]
    source: Source

    @property
    def emitter(self) -> Emitter:
        """For an operator that takes many steps."""
        return Emitter(self.importer.graph, self.importer.known, [self.source])

    def option(self, name: str, default: Any = 0) -> Any:
        return self.operator.options.get(name, default)

    def has_input(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] != ABSENT

    def input_tensor(self, position: int) -> FileTensor:
        if not self.has_input(position):
            raise InvalidOperation(f"its input {position} is missing")
        return self.subgraph.tensors[self.operator.inputs[position]]

    def output_tensor(self, position: int = 0) -> FileTensor:
        if position >= len(self.operator.outputs):
            raise InvalidOperation(f"its output {position} is missing")
        return self.subgraph.tensors[self.operator.outputs[position]]

    def input(self, position: int = 0) -> Operand:
        return self.importer.value(self.input_tensor(position), self.values)

    def inputs(self) -> list[Operand]:
        """All inputs, of which there is at least one."""
        return [self.input(position) for position in range(len(self.operator.inputs) or 1)]

    def known(self, operand: Operand) -> np.ndarray:
        """A value that the plan must know. Where it comes from data, each value gets a plan of its own."""
        return pinned(self.importer.known.of(operand), operand.dtype)

    def sizes(self, position: int, count: int | None = None) -> tuple[int, ...]:
        """The elements of an input that decides a shape. They may be open."""
        operand = self.input(position)
        fits = operand.type.size <= 1 << 16 if count is None else equal(operand.type.size, count)
        if operand.dtype.kind != "i" or not fits:
            raise InvalidOperation(f"its input {position} is {operand.type}, but must be {count or 'a few'} integers")
        return tuple(self.importer.known.of(operand).ravel().tolist())

    def integers(self, position: int, count: int | None = None) -> tuple[int, ...]:
        """As `sizes`, but plain: for axes and other settings."""
        return tuple(map(int, self.sizes(position, count)))

    def constant(self, value: Any, dtype: np.dtype | None = None) -> Operand:
        """Numbers as an operand. Where some are open, it is no constant."""
        if dtype is not None and is_open(value):
            return self.importer.known.operand(value, dtype, [self.source])
        return self.importer.graph.add_constant(np.asarray(value, dtype))

    def add(self, op: ops.Op, *inputs: Operand, like: TensorType | None = None, implied: bool = False) -> Operand:
        """An inner step. Its result has the inferred type, or the elements of `like`."""
        (result,) = self._emit(op, inputs, [like], implied)
        return result

    def result(self, op: ops.Op, *inputs: Operand) -> Operand:
        """The step that gives the elements of the operator's output."""
        return self.add(op, *inputs, like=self.output_tensor().type)

    def results(self, op: ops.Op, *inputs: Operand) -> list[Operand]:
        return self._emit(op, inputs, [self.subgraph.tensors[index].type for index in self.operator.outputs], False)

    def steps(self, op: ops.Op, *inputs: Operand, like: Sequence[TensorType | None] | None = None) -> list[Operand]:
        """An inner step with several results."""
        return self._emit(op, inputs, like, False)

    def reshape(self, x: Operand, shape: Shape) -> Operand:
        """An adapter around the operator's own step, where one is needed."""
        return x if x.shape == shape else self.add(ops.Reshape(shape=shape), x, implied=True)

    def passed(self, x: Operand, tensor: FileTensor) -> Operand:
        """`x` as a tensor that is given its stored values."""
        held = tensor.holding(x.type)
        return x if held == x.type else self.add(ops.Cast(dtype=x.dtype), x, like=held)

    def _emit(
        self, op: ops.Op, inputs: Sequence[Operand], declared: Sequence[TensorType | None] | None, implied: bool
    ) -> list[Operand]:
        types = op.result_types([operand.type for operand in inputs])
        if declared is not None:
            require(len(types) == len(declared), f"it has {len(declared)} outputs, but gives {len(types)}")
            types = [_merged(op, inferred, like) for inferred, like in zip(types, declared, strict=True)]
        for tensor in types:
            check_possible(tensor)
        folded = self.importer.known.folded(op, inputs, types, [self.source])
        return folded or list(
            self.importer.graph.add(op, inputs, types, sources=[self.source], implied=implied).outputs
        )


def _form_of(subgraph: Subgraph, operator: FileOperator) -> str:
    """All that a converter's refusal can depend on."""
    indices = (*operator.inputs, *operator.outputs, *operator.intermediates)
    tensors = [None if index == ABSENT else subgraph.tensors[index] for index in indices]
    types = [x and (x.type_name, len(x.shape), not x.stated_quantization, x.blocks and x.blocks[1:]) for x in tensors]
    return f"{operator.key} {operator.options} {types}"


def _check_scales(site: Site) -> None:
    """Weights may have a scale of 0, as a pruned channel does, or below. Integer arithmetic divides by the others."""
    operator = site.operator
    for index in (*(() if operator.kind == "DEQUANTIZE" else operator.inputs), *operator.outputs):
        tensor = site.subgraph.tensors[index]
        if index != ABSENT and not tensor.stored.size and tensor.type.quantization:
            for scale in tensor.type.quantization.scales:
                if scale == 0 or (scale < 0 and not (operator.kind == "QUANTIZE" and site.input().dtype.kind == "f")):
                    raise InvalidOperation(f"{tensor}: its scale {scale} is not a positive number")


def _merged(op: ops.Op, inferred: TensorType, declared: TensorType | None) -> TensorType:
    """TFLite works shapes out anew, and takes the elements as the file declares them."""
    if declared is None:
        return inferred
    rescales = getattr(op, "rescale", None) is not None and declared.dtype.kind in "iu"
    if declared.dtype != inferred.dtype and not rescales:
        raise InvalidOperation(f"its output is declared {declared.dtype}, but its inputs give {inferred.dtype}")
    return replace(declared, shape=inferred.shape)
