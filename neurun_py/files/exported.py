"""PyTorch's `ExportedProgram` as a model: an ONNX graph, which the cache may keep, and weights in memory.

A module is no file of the user's, so none of its weights reach the disk, as with a model that is given as bytes.
"""

import contextlib
import ctypes
import functools
import logging
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram

from neurun_py.cache import folder, release, stamps
from neurun_py.cache.snapshots import Snapshot
from neurun_py.errors import UnsupportedError, printable
from neurun_py.files.model_files import ModelFiles

_SCOPES = "pkg.torch.onnx.name_scopes"
# The meaning of any other function may change while its name stays.
_STABLE_OPERATORS = {"aten", "prims", "higher_order"}
_STABLE_MODULES = {"torch", "_operator", "operator", "math", "builtins", "neurun_py"}


class Converted(NamedTuple):
    graph: bytes  # an ONNX model, in which the weights are inputs
    mutated: list[str]  # the inputs and weights that the program writes to


def read(program: ExportedProgram, may_cache: bool) -> ModelFiles:
    origin = "the exported program"
    everything = {**program.state_dict, **program.constants}
    weights = {name: tensor for name, tensor in everything.items() if isinstance(tensor, torch.Tensor)}
    check_devices(program.graph_module, "val", origin)
    shelf = Shelf(
        program.graph_module, "val", [str(program.graph_signature), str(program.range_constraints)], may_cache
    )
    converted = next((Converted(*entry) for entry in shelf.entries()), None)
    if converted is None:
        converted = convert(program, weights, origin)
        shelf.add(*converted)
    if converted.mutated:
        raise UnsupportedError(
            f'{origin}: it writes to "{printable(converted.mutated[0])}", but a session keeps no such state; '
            'return the new value instead, or use torch.compile(backend="neurun")'
        )
    copies = {name: memory_of(x.detach().clone(memory_format=torch.contiguous_format)) for name, x in weights.items()}
    return with_weights(converted.graph, copies, origin)


def convert(program: ExportedProgram, weights: Collection[str], origin: str) -> Converted:
    """`weights` become inputs before the exporter's optimiser runs, so that it folds none of their values."""
    _check_inference(program, origin)
    with exporting(origin):
        exported = torch.onnx.export(program, optimize=False, verbose=False)
        assert exported and exported.exported_program
        graph, signature = exported.model.graph, exported.exported_program.graph_signature
        for name in [name for name in graph.initializers if name in weights]:
            value = graph.initializers.pop(name)
            value.const_value = None
            graph.inputs.append(value)
        exported.optimize()
        for node in graph.all_nodes():  # the rest quotes the user's source, and is most of the graph's size
            for key in node.metadata_props.keys() - {_SCOPES}:
                del node.metadata_props[key]
        written = signature.user_inputs_to_mutate, signature.buffers_to_mutate, signature.parameters_to_mutate
        return Converted(exported.model_proto.SerializeToString(), [name for x in written for name in x.values()])


def with_weights(graph: bytes, weights: Mapping[str, memoryview], origin: str) -> ModelFiles:
    """The model in which these inputs are constants. It keeps their memory, which must not change."""
    import onnx

    model, data = onnx.ModelProto.FromString(graph), {}
    for info in [info for info in model.graph.input if info.name in weights]:
        declared = info.type.tensor_type
        tensor = model.graph.initializer.add(name=info.name, data_type=declared.elem_type)
        tensor.dims.extend(dim.dim_value for dim in declared.shape.dim)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=info.name)
        data[info.name] = Snapshot(weights[info.name])  # type: ignore[arg-type]
        model.graph.input.remove(info)
    files = ModelFiles(Snapshot(model.SerializeToString()), origin)
    files.data_files = data
    return files


def memory_of(tensor: torch.Tensor, keep: bool = True) -> memoryview:
    """From its first element to its last. Unlike `Tensor.numpy`, this copies no lazy clone and locks no size."""
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    nbytes = span * tensor.itemsize if tensor.numel() else 0
    memory: Any = (ctypes.c_ubyte * nbytes).from_address(tensor.const_data_ptr())
    memory.owner = tensor if keep else None
    return memoryview(memory).cast("B").toreadonly() if nbytes else memoryview(b"")


@contextlib.contextmanager
def exporting(origin: str) -> Iterator[None]:
    """Silences the exporter's notes on its own affairs, and gives its errors in one line."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # they have no other base
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, ModuleNotFoundError) and cause.name == "onnxscript":
            raise UnsupportedError(f"{origin}: it needs onnxscript; install neurun-py[torch]") from None
        reason = printable(str(cause).strip().partition("\n")[0])
        raise UnsupportedError(f"{origin}: PyTorch cannot export it to ONNX: {reason}") from error
    finally:
        logger.setLevel(level)


def nodes_of(module: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    """Those of its branches and loops too."""
    return (node for each in module.modules() if isinstance(each, torch.fx.GraphModule) for node in each.graph.nodes)


def check_devices(module: torch.fx.GraphModule, example: str, origin: str) -> None:
    """`example` is the key under which a node has its example value."""
    for node in nodes_of(module):
        if isinstance(tensor := node.meta.get(example), torch.Tensor) and tensor.device.type != "cpu":
            raise UnsupportedError(
                f'{origin}: the tensor "{printable(node.name)}" is on the device {tensor.device}, but neurun-py takes '
                "tensors on the CPU; call .cpu() on the module and its inputs"
            )


def _check_inference(program: ExportedProgram, origin: str) -> None:
    for node in nodes_of(program.graph_module):
        if isinstance(node.target, torch._ops.OpOverload):
            given = dict(zip((x.name for x in node.target._schema.arguments), node.args, strict=False)) | node.kwargs
            # A batch norm without running statistics, or a dropout of nothing, is the same in both modes.
            matters = all(given.get(name, True) for name in ("running_mean", "p", "dropout"))
            if (matters and (given.get("train") or given.get("training"))) or given.get("dropout_p"):
                path = _module_paths(node)[-1:]
                place = f' in "{printable(path[0])}"' if any(path) else ""
                raise UnsupportedError(
                    f"{origin}: {node.target.__name__.partition('.')[0]}{place} is in training mode, but neurun-py "
                    "only runs inference; call .eval() on the module"
                )


def _module_paths(node: torch.fx.Node) -> list[str]:
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()]


class Shelf:
    """The conversions of one graph in the cache. `facts` are all that decides them beside its code and its inputs."""

    def __init__(self, module: torch.fx.GraphModule, example: str, facts: Any, may_cache: bool) -> None:
        self._home: str | None = None
        nodes = list(nodes_of(module))
        if may_cache and all(map(_is_stable, nodes)) and release.digest():
            code = [each.code for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
            inputs = [_described(node.meta.get(example)) for node in nodes if node.op == "placeholder"]
            versions = release.digest(), torch.__version__, _exporter_versions(), str(torch.get_default_dtype())
            name = stamps.digest(versions, code, inputs, list(map(_module_paths, nodes)), facts)
            self._home = folder.among_models(f"{folder.GRAPH}{name}")

    def entries(self) -> Iterator[tuple[Any, ...]]:
        """Each is a graph, and the plain values that were added with it."""
        if home := self._home:
            for name in folder.names_in(home):
                if name.endswith(".fact") and (entry := folder.read(os.path.join(home, name))):
                    yield entry[0].tobytes(), *entry[1]

    def add(self, graph: bytes, *values: Any) -> None:
        if self._home and release.is_unchanged():
            folder.write(
                os.path.join(self._home, f"{stamps.digest(values)}.fact"), (np.frombuffer(graph, np.uint8), values)
            )
            folder.trim_if_due()


def _is_stable(node: torch.fx.Node) -> bool:
    if node.op == "get_attr":  # a tensor's value is not in the code
        return isinstance(getattr(node.graph.owning_module, str(node.target), None), torch.fx.GraphModule)
    if node.op != "call_function":
        return node.op != "call_module"
    if operator := re.match(r"torch\._?ops\.(\w+)", getattr(node.target, "__module__", None) or ""):
        return operator[1] in _STABLE_OPERATORS
    return str(getattr(node.target, "__module__", "")).partition(".")[0] in _STABLE_MODULES


def _described(value: Any) -> str:
    return str((value.dtype, value.shape, value.stride()) if isinstance(value, torch.Tensor) else value)


@functools.cache
def _exporter_versions() -> list[str]:
    """Without importing the exporter, which takes seconds."""
    return [found.version for name in ("onnxscript", "onnx-ir") for found in metadata.distributions(name=name)]
