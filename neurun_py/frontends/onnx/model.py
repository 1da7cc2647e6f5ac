"""A parsed ONNX file as a `Model`."""

import copy
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from neurun_py.errors import ConfigError, ModelError, NeurunError, printable
from neurun_py.frontends.model import Binding, Model, Stage, ValueNeeded
from neurun_py.frontends.onnx import tensors
from neurun_py.frontends.onnx.buffers import buffers_of
from neurun_py.frontends.onnx.converters.random import first_state, generators
from neurun_py.frontends.onnx.file import FileGraph, FileNode
from neurun_py.frontends.onnx.messages import pb
from neurun_py.frontends.onnx.ordering import all_sources, pruned
from neurun_py.frontends.onnx.parser import ModelFile, declared_element, declared_spec
from neurun_py.frontends.onnx.parts import OnnxPart
from neurun_py.frontends.onnx.qdq import with_integer_nodes
from neurun_py.frontends.onnx.routing import with_routed_products
from neurun_py.frontends.onnx.survey import refused_nodes
from neurun_py.frontends.onnx.wire import parse_without_weights
from neurun_py.frontends.stages import Fixed, unknown
from neurun_py.frontends.unsupported import MissingFeatures
from neurun_py.ir import Constant, Shape, Source, TensorSpec, TensorType


class OnnxModel(Model):
    def __init__(self, file: ModelFile, selected: Sequence[str] | None = None) -> None:
        self._file = file
        self._graph = pruned(file.graph, file.graph.outputs if selected is None else selected)
        if self._graph.captures:
            name = printable(self._graph.captures[0])
            raise ModelError(f'{file.origin}: the tensor "{name}" is used, but nothing defines it')
        if selected is not None:
            needed = {*selected, *(name for node in self._graph.nodes for name in node.needs)}
            self._graph = replace(self._graph, inputs=tuple(name for name in self._graph.inputs if name in needed))
        self._graph = with_integer_nodes(with_routed_products(self._graph))
        self.origin = file.origin
        self.metadata = file.metadata
        self.header = file.header
        specs, buffers = (declared_spec(name, file.types[name]) for name in self._graph.inputs), buffers_of(self._graph)
        self.inputs = tuple(replace(x, is_buffer=x.name in buffers, window_room=buffers.get(x.name, 0)) for x in specs)
        self.any_rank = frozenset(name for name in self._graph.inputs if not _has_shape(file.types[name]))
        self.outputs = tuple(declared_spec(name, file.types.get(name)) for name in self._graph.outputs)
        self.overridable = tuple(declared_spec(name, file.types[name]) for name in file.overridable)
        self._generators = generators(self._graph)
        self.variables = tuple(self._generators.values())

    def initial_state(self, shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
        return {name: first_state(node) for node, name in self._generators.items()}

    def with_state(self, state: Mapping[str, np.ndarray]) -> "OnnxModel":
        model = copy.copy(self)
        held = [TensorSpec(name, (), state[name].dtype) for name in self.variables if name in state]
        model.inputs = (*self.inputs[: len(self._graph.inputs)], *held)
        model.carried = self.variables
        return model

    def overriding(self, names: Collection[str]) -> "OnnxModel":
        file, graph = self._file, self._file.graph
        constants = {name: tensor for name, tensor in graph.tensors.items() if name not in names}
        inputs = (*graph.inputs, *(name for name in file.overridable if name in names))
        return OnnxModel(replace(file, graph=replace(graph, tensors=constants, inputs=inputs), overridable=()))

    def select(self, outputs: Sequence[str]) -> "OnnxModel":
        graph = self._file.graph
        known = {*graph.inputs, *graph.tensors, *(name for node in graph.nodes for name in node.outputs if name)}
        for name in outputs:
            if name not in known:
                raise ConfigError(f'{self.origin}: outputs: the model has no tensor "{printable(name)}"')
        inferred = {} if self._file.types.keys() >= set(outputs) else _inferred_types(self._file.data)
        model = OnnxModel(replace(self._file, types={**inferred, **self._file.types}), outputs)
        model._complete_outputs()
        return model

    def makers(self) -> dict[str, str]:
        read = {*self._graph.outputs, *(name for node in self._graph.nodes for name in node.needs)}
        in_file = {name for node in self._file.graph.nodes for name in node.outputs}
        return {y: str(node) for node in self._graph.nodes for y in node.outputs if y in read and y in in_file}

    def inferred_outputs(self) -> tuple[TensorSpec, ...]:
        """The outputs, with the types and sizes that ONNX's shape inference adds to those that the file declares."""
        inferred = _inferred_types(self._file.data)
        specs = [
            declared_spec(x.name, inferred[x.name]) if declared_element(inferred.get(x.name)) else x
            for x in self.outputs
        ]
        # It makes up a name for each size that it cannot tell.
        made_up = {n for spec in specs for n in spec.shape if str(n).startswith("unk__")}
        made_up -= {n for spec in (*self.inputs, *self.outputs) for n in spec.shape}
        return tuple(replace(spec, shape=tuple(None if n in made_up else n for n in spec.shape)) for spec in specs)

    def check_support(self) -> None:
        self._missing.raise_any()

    @functools.cached_property
    def _missing(self) -> MissingFeatures:
        missing = MissingFeatures(self.origin, _describe_missing, multiline=True)
        self._survey_signature(missing)
        _survey_nodes(self._graph, missing)
        self._survey_converters(missing)
        return missing

    def first_stage(self, binding: Binding) -> Stage:
        elements = {name: declared_element(self._file.types.get(name)) for name in self._graph.outputs}
        declared = {name: tensors.DTYPES[each] for name, each in elements.items() if each in tensors.DTYPES}
        given = {spec.name for spec in self.inputs}
        seeds = {name: x for name, x in self.initial_state({}).items() if name not in given}
        part = OnnxPart(
            origin=self.origin,
            nodes=self._graph.nodes,
            inputs=self.inputs,
            outputs=(*self.outputs, *map(unknown, self.carried)),
            every_source=self.sources,
            variable_names=frozenset(self.variables),
            fixed={name: Fixed(TensorType((), x.dtype), Constant.of(x)) for name, x in seeds.items()},
            folded=self._graph.folded,
            graph=self._graph,
            generators=self._generators,
            output_types=declared,
        )
        return part.first_stage(binding)

    @functools.cached_property
    def sources(self) -> list[Source]:
        sources = [*self._graph.folded, *(source for node in self._graph.nodes for source in all_sources(node))]
        return sorted(set(sources), key=lambda source: source.index)

    def _complete_outputs(self) -> None:
        """Where ONNX cannot infer an inner tensor's type, an import at any shape shows its element type and rank."""
        if all(_has_shape(self._file.types.get(spec.name)) for spec in self.outputs):
            return
        shapes = {spec.name: tuple(n if isinstance(n, int) else 32 for n in spec.shape) for spec in self.inputs}
        fixed = all(shapes[spec.name] == spec.shape for spec in self.inputs)
        try:
            built = self.build(Binding(shapes))
        except (NeurunError, ValueNeeded):
            return
        self.outputs = tuple(
            TensorSpec(
                spec.name, x.shape if fixed and spec.name not in built.counts else (None,) * len(x.shape), x.dtype
            )
            if (x := built.outputs.get(spec.name))
            else spec
            for spec in self.outputs
        )

    def _survey_converters(self, missing: MissingFeatures) -> None:
        """ONNX's shape inference is slow to import, so it serves only to complete a list that has an entry."""
        specs = {spec.name: spec for spec in self.inputs if spec.name not in self.any_rank}
        inputs = [specs.get(name) for name in self._graph.inputs]
        if missing.places() or refused_nodes(self.origin, self._graph, inputs, {}):
            types = _inferred_types(self._file.data)
            inferred = {name: declared_spec(name, each) for name, each in types.items() if _has_shape(each)}
            known = {str(place) for place in missing.places()}
            for node, cause in refused_nodes(self.origin, self._graph, inputs, inferred):
                if str(node) not in known:
                    missing.add(cause, node, group=node.kind)

    def _survey_signature(self, missing: MissingFeatures) -> None:
        for role, names in (("input", self._graph.inputs), ("output", self._graph.outputs)):
            for name in names:
                declared = self._file.types.get(name, pb.TypeProto())
                element, place = declared_element(declared), f'{role} "{printable(name)}"'
                if declared.WhichOneof("value") not in (None, "tensor_type"):
                    missing.add("only tensors are supported", place, group=place)
                elif element not in tensors.DTYPES and (element or role == "input"):
                    missing.add(tensors.why_lacking(element), place, group=place)


def _survey_nodes(main: FileGraph, missing: MissingFeatures) -> None:
    """The branches of an If may hold unsupported operators until they are taken."""
    rare = {name: x for graph in main.walk() for name, x in graph.tensors.items() if x.element not in tensors.DTYPES}
    for node in (node for graph in main.walk(branches=False) for node in graph.nodes):
        missing.add(node.lacking, node, group=node.kind)
    for node in (node for graph in main.walk() for node in graph.nodes if rare):
        for element in {rare[name].element for name in node.inputs if name in rare}:
            dequantizes = node.kind.endswith(("DequantizeLinear", "GatherBlockQuantized"))
            if element not in tensors.WIDENED or (element in tensors.NIBBLES and not dequantizes):
                missing.add(tensors.why_lacking(element), node, group=node.kind)


def _describe_missing(cause: str, places: list[FileNode | str]) -> str:
    first, *rest = places
    return f"{first}: {cause}" + (f" (and {len(rest)} more like it)" if rest else "")


def _has_shape(declared: pb.TypeProto | None) -> bool:
    return declared is not None and declared.tensor_type.HasField("shape")


def _inferred_types(data: bytes) -> dict[str, pb.TypeProto]:
    from onnx import checker, shape_inference

    try:
        graph = shape_inference.infer_shapes(parse_without_weights(data)[0].SerializeToString()).graph
    except (shape_inference.InferenceError, checker.ValidationError, RuntimeError, ValueError):
        return {}
    infos = (*graph.value_info, *graph.output)
    return {tensors.text(info.name): pb.TypeProto.FromString(info.type.SerializeToString()) for info in infos}
