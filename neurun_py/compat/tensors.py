"""The tensors of one subgraph, addressed by index and kept between calls, as LiteRT's `Interpreter` has them."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from neurun_py.backends.registry import BackendSet
from neurun_py.compat.errors import BadArgument, BadCall
from neurun_py.compiler import check_config
from neurun_py.compiler.program import options_of
from neurun_py.config import Config
from neurun_py.errors import ModelError, NeurunError
from neurun_py.frontends import Binding, ValueNeeded
from neurun_py.ir import Quantization, Shape, TensorSpec, TensorType
from neurun_py.ir.mapped import MappedConstant
from neurun_py.ir.verifier import type_problem
from neurun_py.session import chain
from neurun_py.session.plans import PlanCache
from neurun_py.session.variables import RUNS_BEFORE_RESIDENT, State, VariablePlans, resident_for
from neurun_py.simd import aligned

if TYPE_CHECKING:
    from neurun_py.frontends.tflite import TfliteModel
    from neurun_py.frontends.tflite.file import File
    from neurun_py.frontends.tflite.tensor import FileTensor


@dataclass
class Resources:
    """The resource variables, which all subgraphs of a file share."""

    values: dict[str, np.ndarray] = field(default_factory=dict)
    initialised: set[int] = field(default_factory=set)  # the subgraphs that CALL_ONCE has run
    version: int = 0  # it changes when a variable gets another array


class Tensors:
    def __init__(self, file: "File", index: int, config: Config, resources: Resources, preserve_all: bool) -> None:
        self.origin = file.origin
        self.subgraph = file.subgraphs[index]
        self.file, self._index, self._config, self._preserve_all = file, index, config, preserve_all
        self._shapes = {index: self.subgraph.tensors[index].shape for index in self.subgraph.inputs}
        self._resources = resources
        self._loaded: tuple[TfliteModel, VariablePlans] | None = None
        self._allocated = False
        self._inner_shapes: dict[str, Shape] | None = {}  # those of the latest allocation, or None until asked for
        self._feed: dict[str, np.ndarray] = {}  # inputs and variable tensors
        self._results: dict[str, np.ndarray] = {}
        # Both of those by index, and only the first.
        self._readable: dict[int, np.ndarray] = {}
        self._writable: dict[int, np.ndarray] = {}
        # An invoke as one compiled call on these very arrays, and the version of the resources that it is for.
        self._call: Callable[[], int] | None = None
        self._call_version = -1
        self._repeats = 0  # of invokes that changed no shape

    def resize(self, index: int, extents: Sequence[int], strict: bool) -> None:
        tensor = self._tensor(index)
        if tensor.index not in self._shapes:
            raise BadArgument(f"{self.origin}: {tensor} is not an input")
        if np.ndim(extents) != 1:
            raise BadArgument(f"{self.origin}: {tensor}: a shape is a list of whole numbers, not {extents!r}")
        shape, signature = tuple(map(int, extents)), tensor.shape_signature or tensor.shape
        if problem := type_problem(TensorType(shape, tensor.dtype)):
            raise BadArgument(f"{self.origin}: {tensor}: {problem}")
        if strict and (
            len(shape) != len(signature) or any(n not in (-1, m) for n, m in zip(signature, shape, strict=True))
        ):
            raise BadCall(f"{self.origin}: {tensor}: a strict resize may change only the -1 of {list(signature)}")
        if shape != self._shapes[tensor.index]:
            self._allocated, self._readable, self._writable, self._call_version = False, {}, {}, -1
        self._shapes[tensor.index] = shape

    def allocate(self) -> None:
        if self._allocated:
            return
        model, _ = self._loaded = self._loaded or self._load()
        inputs = {self.subgraph.tensors[index]: shape for index, shape in self._shapes.items()}
        self._feed = model.initial_tensors() | {x.name: np.zeros(shape, x.dtype) for x, shape in inputs.items()}
        self._feed = {name: aligned(array) for name, array in self._feed.items()}
        self._results = {}
        # CALL_ONCE belongs to the first invoke, and another signature may assign a variable before that.
        resources = dict(self._resources.values)
        model.initialise(resources, set(self._resources.initialised))
        plans, feed = self._plans_and_feed(resources)
        try:
            self._results = _zeroed_outputs(plans, feed, model.outputs)
        except ModelError:
            if resources.keys() >= set(model.variables) - self._feed.keys():
                raise
        self._allocated, self._repeats, self._inner_shapes = True, 0, None
        self._index_arrays()

    def reset_variables(self) -> None:
        if self._allocated and self._loaded:
            for name, value in self._loaded[0].initial_tensors().items():
                self._feed[name][...] = value

    def write(self, index: int, value: Any) -> None:
        target = self._writable.get(index) if type(value) is np.ndarray else None
        if target is not None and value.shape == target.shape and value.dtype == target.dtype:
            target[...] = value
            return
        tensor, value = self._tensor(index), np.asarray(value)
        target = self.array(index)
        if tensor.name not in self._feed:
            raise BadArgument(f"{self.origin}: {tensor} is neither an input nor a variable")
        if value.shape != target.shape or value.dtype.newbyteorder("=") != target.dtype:
            expected, given = TensorType(target.shape, target.dtype), TensorType(value.shape, value.dtype)
            raise BadArgument(f"{self.origin}: {tensor} is {expected}, but the value is {given}")
        target[...] = value

    def array(self, index: int) -> np.ndarray:
        if (array := self._readable.get(index)) is not None:
            return array
        tensor = self._tensor(index)
        if not tensor.lack and tensor.constant:
            array = tensor.constant.array()
            return array.copy() if isinstance(tensor.constant, MappedConstant) else array  # the file may change
        advice = (
            "call invoke, or keep it with experimental_preserve_all_tensors"
            if self._allocated
            else "call allocate_tensors"
        )
        raise BadArgument(f"{self.origin}: {tensor} has no value; {advice}")

    def invoke(self) -> None:
        # A call that fails is made again below, where its error is put into words.
        if self._call_version == self._resources.version and self._call and not self._call():
            return
        if not (self._allocated and self._loaded):
            raise BadCall(f"{self.origin}: call allocate_tensors before invoke")
        model, resources = self._loaded[0], self._resources
        before = dict(resources.values)
        model.initialise(resources.values, resources.initialised)
        resources.values |= {name: aligned(x) for name, x in resources.values.items() if x is not before.get(name)}
        plans, feed = self._plans_and_feed(resources.values)
        results = chain.run(plans, feed)
        self._results = {spec.name: results[spec.name] for spec in model.outputs}
        is_steady = True
        for name in results.keys() & model.variables:
            home, value = self._feed if name in self._feed else resources.values, results[name]
            if name in self._feed and value.size == home[name].size:
                is_steady &= value.shape == home[name].shape
                value = value.reshape(home[name].shape)
            if name in home and (home[name].shape, home[name].dtype) == (value.shape, value.dtype):
                home[name][...] = value
            else:
                home[name], is_steady = aligned(value), False
        if any(value is not before.get(name) for name, value in resources.values.items()):
            resources.version += 1
        self._index_arrays()
        self._call_version = -1  # any call refers to the results before these
        self._repeats = self._repeats + 1 if is_steady else 0
        if self._repeats == RUNS_BEFORE_RESIDENT and (resident := resident_for(plans, feed)):
            targets = [*self._results.items(), *[(name, feed[name]) for name in results.keys() & model.variables]]
            self._call, self._call_version, self._repeats = resident.call(feed, targets), resources.version, 0

    def details(self, index: int) -> dict[str, Any]:
        tensor = self._tensor(index)
        result = None if tensor.is_variable else self._results.get(tensor.name)
        shape = self._shapes.get(tensor.index, self._inner_shape(tensor) if result is None else result.shape)
        stated = tensor.stated_quantization or Quantization((), ())
        return {
            "name": tensor.written_name,
            "index": tensor.index,
            "shape": np.array(shape, np.int32),
            "shape_signature": np.array(tensor.shape_signature or shape, np.int32),
            "dtype": tensor.dtype.type,
            "quantization": (*stated.scales, *stated.zero_points) if len(stated.scales) == 1 else (0.0, 0),
            "quantization_parameters": {
                "scales": np.array(stated.scales, np.float32),
                "zero_points": np.array(stated.zero_points, np.int64).astype(np.int32),
                "quantized_dimension": stated.axis or 0,
                "block_size": 0,
            },
            "sparsity_parameters": {},
        }

    def _inner_shape(self, tensor: "FileTensor") -> Shape:
        if self._inner_shapes is None:
            self._inner_shapes = self._inferred_shapes()
        return self._inner_shapes.get(tensor.name, tensor.shape)

    def _inferred_shapes(self) -> dict[str, Shape]:
        """The shapes that follow from resized inputs. Those that depend on data stay as the file has them."""
        from neurun_py.frontends.tflite import TfliteModel

        inputs = [self.subgraph.tensors[index] for index in self._shapes]
        shapes = {tensor.name: self._feed[tensor.name].shape for tensor in inputs}
        if all(shapes[tensor.name] == tensor.shape for tensor in inputs):
            return {}
        try:
            graph = TfliteModel(self.file, self._index, self._inner(), whole=True).build(Binding(shapes))
        except (NeurunError, ValueNeeded):
            return {}
        return {name: operand.shape for name, operand in graph.outputs.items() if name not in graph.counts}

    def _inner(self) -> list[int]:
        tensors = self.subgraph.tensors
        return [index for each in self.subgraph.operators for index in each.outputs if not tensors[index].is_resource]

    def _tensor(self, index: int) -> "FileTensor":
        if not 0 <= operator.index(index) < len(self.subgraph.tensors):
            raise BadArgument(f"{self.origin}: it has no tensor {index}")
        return self.subgraph.tensors[index]

    def _index_arrays(self) -> None:
        self._writable = {self._indices[name]: array for name, array in self._feed.items()}
        self._readable = {self._indices[name]: array for name, array in self._results.items()} | self._writable

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {tensor.name: tensor.index for tensor in self.subgraph.tensors}

    def _plans_and_feed(self, resources: State) -> tuple[PlanCache, State]:
        assert self._loaded
        model, variable_plans = self._loaded
        arrays = resources | self._feed
        plans = variable_plans.holding({name: arrays[name] for name in model.variables if name in arrays})
        return plans, {spec.name: arrays[spec.name] for spec in plans.model.inputs}

    def _load(self) -> tuple["TfliteModel", VariablePlans]:
        from neurun_py.frontends.tflite import TfliteModel

        tensors = self.subgraph.tensors
        selected = [*self.subgraph.outputs, *self._inner()] if self._preserve_all else None
        with_state = partial(TfliteModel, self.file, self._index, selected, whole=True)
        model, backends = with_state({}), BackendSet(options_of(self._config), self._config)
        check_config(self._config, backends)
        model.check_support()
        # Unlike `load`, LiteRT lets a resize change the rank.
        inputs = [replace(tensors[index].spec, shape=shape) for index, shape in self._shapes.items()]
        return model, VariablePlans(with_state, PlanCache(model, self._config, backends), inputs)


def _zeroed_outputs(plans: PlanCache, feed: State, outputs: Sequence[TensorSpec]) -> State:
    """Those whose shapes are known before a run."""
    try:
        chosen = plans.choose(feed, has_values=False)
    except ValueNeeded:
        return {}
    graph = chosen.plan.program.at(chosen.sizes).plan.graph
    operands = {name: operand for name, operand in graph.outputs.items() if name not in graph.counts}
    return {x.name: np.zeros(operands[x.name].shape, x.dtype) for x in outputs if x.name in operands}
