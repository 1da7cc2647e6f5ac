"""The tensors of one subgraph, addressed by index and kept between calls, as LiteRT's `Interpreter` has them."""

import operator
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from neurun_py.compat.errors import BadArgument, BadCall
from neurun_py.compat.listing import Listing, Tensor
from neurun_py.errors import ModelError
from neurun_py.executable.interface import Interface, Variant
from neurun_py.executable.specs import Quantization, Shape, TensorSpec, shape_problem, spelled
from neurun_py.runtime import chain
from neurun_py.runtime.binding import Binding
from neurun_py.runtime.plans import Plans
from neurun_py.session.catalog import shaped_outputs
from neurun_py.session.variables import RUNS_BEFORE_OWN_BINDING, State, Variables

_NOTHING: State = {}


class Resources:
    """The resource variables, which all subgraphs of a file share."""

    def __init__(self) -> None:
        self.values: State = {}
        self.initialised: set[int] = set()  # the subgraphs that CALL_ONCE has run
        self.version = 0  # it changes when a variable gets another array


class Tensors:
    def __init__(self, file: Listing, index: int, resources: Resources, preserve_all: bool) -> None:
        self.file, self.origin, self._index, self._preserve_all = file, file.origin, index, preserve_all
        self.inputs, self.outputs, self.count, _ = file.subgraphs[index]
        self._shapes = {index: self._tensor(index).shape for index in self.inputs}
        self._resources = resources
        self._variant = Variant(state=(), subgraph=index)
        self._loaded: tuple[Interface, Variables] | None = None
        self._allocated = False
        self._inner_shapes: dict[str, Shape] | None = {}  # those of the latest allocation, or None until asked for
        self._feed: State = {}  # inputs and variable tensors
        self._results: State = {}
        # Both of those by index, and only the first.
        self._readable: dict[int, np.ndarray] = {}
        self._writable: dict[int, np.ndarray] = {}
        # What runs on these very arrays, and the version of the resources that it is for.
        self._binding: Binding | None = None
        self._binding_version = -1
        self._repeats = 0  # of invokes that changed no shape

    def resize(self, index: int, extents: Sequence[int], strict: bool) -> None:
        tensor = self._tensor(index)
        if tensor.index not in self._shapes:
            raise BadArgument(f"{self.origin}: {tensor} is not an input")
        if np.ndim(extents) != 1:
            raise BadArgument(f"{self.origin}: {tensor}: a shape is a list of whole numbers, not {extents!r}")
        shape, signature = tuple(map(int, extents)), tensor.shape_signature or tensor.shape
        if problem := shape_problem(shape, tensor.dtype):
            raise BadArgument(f"{self.origin}: {tensor}: {problem}")
        if strict and (
            len(shape) != len(signature) or any(n not in (-1, m) for n, m in zip(signature, shape, strict=True))
        ):
            raise BadCall(f"{self.origin}: {tensor}: a strict resize may change only the -1 of {list(signature)}")
        if shape != self._shapes[tensor.index]:
            self._allocated, self._readable, self._writable, self._binding_version = False, {}, {}, -1
        self._shapes[tensor.index] = shape

    def check_support(self) -> None:
        self._load()

    def allocate(self) -> None:
        if self._allocated:
            return
        is_first = not self._loaded
        interface, _ = self._loaded = self._loaded or self._load()
        self._feed = {name: array.copy() for name, array in self.file.initial_tensors(self._variant).items()}
        for index, shape in self._shapes.items():
            self._feed[self._tensor(index).name] = np.zeros(shape, self._tensor(index).dtype)
        self._results = {}
        # CALL_ONCE belongs to the first invoke, and another signature may assign a variable before that.
        resources = dict(self._resources.values)
        self.file.initialise(self._variant, resources, set(self._resources.initialised))
        plans, feed = self._plans_and_feed(resources)
        try:
            if is_first:  # programs often resize before they invoke
                known = self.file.catalog.known_outputs([self._variant, list(feed)], plans, feed)
            else:
                known = shaped_outputs(plans.choose_by_shapes(feed))
            shapes = {name: cast(tuple[int, ...], spec.shape) for name, spec in known.items()}
            self._results = {y.name: np.zeros(shapes[y.name], y.dtype) for y in interface.outputs if y.name in shapes}
        except ModelError:
            if resources.keys() >= set(interface.variables) - self._feed.keys():
                raise
        self._allocated, self._repeats, self._inner_shapes = True, 0, None
        self._index_arrays()

    def reset_variables(self) -> None:
        if self._allocated and self._loaded:
            for name, value in self.file.initial_tensors(self._variant).items():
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
            expected, given = spelled(target.shape, target.dtype), spelled(value.shape, value.dtype)
            raise BadArgument(f"{self.origin}: {tensor} is {expected}, but the value is {given}")
        target[...] = value

    def array(self, index: int) -> np.ndarray:
        if (array := self._readable.get(index)) is not None:
            return array
        tensor = self._tensor(index)
        stored = self.file.parsed(self._index).tensors[index]
        if not stored.lack and stored.constant:
            return stored.constant.array()
        advice = (
            "call invoke, or keep it with experimental_preserve_all_tensors"
            if self._allocated
            else "call allocate_tensors"
        )
        raise BadArgument(f"{self.origin}: {tensor} has no value; {advice}")

    def invoke(self) -> None:
        if self._binding_version == self._resources.version and self._binding:
            self._binding.run(_NOTHING)
            return
        if not (self._allocated and self._loaded):
            raise BadCall(f"{self.origin}: call allocate_tensors before invoke")
        interface, resources = self._loaded[0], self._resources
        before = dict(resources.values)
        self.file.initialise(self._variant, resources.values, resources.initialised)
        plans, feed = self._plans_and_feed(resources.values)
        results = chain.run(plans, feed)
        self._results = {spec.name: results[spec.name] for spec in interface.outputs}
        is_steady = True
        for name in results.keys() & interface.variables:
            home, value = self._feed if name in self._feed else resources.values, results[name]
            if name in self._feed and value.size == home[name].size:
                is_steady &= value.shape == home[name].shape
                value = value.reshape(home[name].shape)
            if name in home and (home[name].shape, home[name].dtype) == (value.shape, value.dtype):
                home[name][...] = value
            else:
                home[name], is_steady = value.copy(), False
        if any(value is not before.get(name) for name, value in resources.values.items()):
            resources.version += 1
        self._index_arrays()
        self._binding_version = -1  # any binding refers to the results before these
        self._repeats = self._repeats + 1 if is_steady else 0
        if self._repeats == RUNS_BEFORE_OWN_BINDING and (binding := plans.own_binding(feed)):
            targets = [*self._results.items(), *[(name, feed[name]) for name in results.keys() & interface.variables]]
            self._binding = binding.keeping(feed, targets, ())
            self._binding_version, self._repeats = resources.version, 0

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

    def _inner_shape(self, tensor: Tensor) -> Shape:
        if self._inner_shapes is None:
            inputs = list(map(self._tensor, self.inputs))
            shapes = {x.name: self._feed[x.name].shape for x in inputs}
            is_resized = any(shapes[x.name] != x.shape for x in inputs)
            self._inner_shapes = self.file.inner_shapes(self._index, shapes) if is_resized else {}
        return self._inner_shapes.get(tensor.name, tensor.shape)

    def _tensor(self, index: int) -> Tensor:
        if not 0 <= operator.index(index) < self.count:
            raise BadArgument(f"{self.origin}: it has no tensor {index}")
        return self.file.tensor(self._index, operator.index(index))

    def _index_arrays(self) -> None:
        indices = self.file.indices(self._index)
        self._writable = {indices[name]: array for name, array in self._feed.items()}
        self._readable = {indices[name]: array for name, array in self._results.items()} | self._writable

    def _plans_and_feed(self, resources: State) -> tuple[Plans, State]:
        assert self._loaded
        interface, variables = self._loaded
        arrays = resources | self._feed
        plans = variables.holding({name: arrays[name] for name in interface.variables if name in arrays})
        return plans, {name: arrays[name] for name in plans.specs}

    def _load(self) -> tuple[Interface, Variables]:
        if self._preserve_all:
            self._variant = self._variant._replace(outputs=self.file.computed_tensors(self._index))
        interface = self.file.catalog.interface(self._variant)
        # Unlike `load`, LiteRT lets a resize change the rank.
        shapes = {self._tensor(index).name: shape for index, shape in self._shapes.items()}
        inputs = [TensorSpec(x.name, shapes[x.name], x.dtype, x.quantization) for x in interface.inputs]
        return interface, Variables(self.file.catalog, self._variant, inputs)
