"""From the arguments of an `InferenceSession` to a neurun-py session."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from neurun_py.cache.snapshots import Snapshot
from neurun_py.compat import installation, native_options
from neurun_py.compat.environment import PROVIDER
from neurun_py.compat.errors import also, invalid_argument
from neurun_py.compat.session_options import GraphOptimizationLevel, ModelEdits, entries_by_key
from neurun_py.config import Config
from neurun_py.errors import ModelError, UnsupportedError, printable
from neurun_py.executable.specs import TensorSpec
from neurun_py.files import FROM_BYTES, ModelFiles, folders_of, open_model
from neurun_py.session import Session
from neurun_py.session.cached import CachedCatalog
from neurun_py.session.loaded import LoadedModel

if TYPE_CHECKING:
    import onnx

Source = str | os.PathLike[str] | bytes


def load(source: Source, config: Config, edits: ModelEdits | None) -> Session:
    try:
        files = _edited(source, edits) if edits else open_model(source, config.cache)
        return Session(CachedCatalog(files, files.configured(config)))
    except UnsupportedError as error:
        raise also(error, "NotImplemented", "InvalidGraph", "Fail") from None
    except ModelError as error:
        is_missing = isinstance(source, str | os.PathLike) and not os.path.exists(source)
        kinds = ["NoSuchFile"] if is_missing else ["InvalidProtobuf", "InvalidGraph", "InvalidArgument", "Fail"]
        raise also(error, *kinds) from None


def inferred_outputs(loaded: LoadedModel) -> Sequence[TensorSpec]:
    """The outputs, with what ONNX's shape inference adds."""

    def infer() -> Sequence[TensorSpec]:
        return loaded.model.inferred_outputs() if hasattr(loaded.model, "inferred_outputs") else loaded.model.outputs

    return loaded.catalog.fact(["inferred outputs"], infer)


def edits_of(options: Any, source: Source) -> ModelEdits | None:
    """What session options change in this model."""
    if not native_options.is_native(options):
        return getattr(options, "_edits", None)
    try:
        graph = _parsed(source).graph
    except ModelError:
        return None  # the reader takes other formats too, and has the better words for a bad file
    names = sorted({dim.dim_param for dim in _open_dims(graph)} - {""})
    denotations = sorted({dim.denotation.lower() for dim in _open_dims(graph)} - {""})
    dims = [{"dim_param": name} for name in names] + [{"denotation": name} for name in denotations]
    try:
        extents, arrays = native_options.overrides(options, dims, dict(_weights(graph)))
    except Exception as error:  # ONNX Runtime's errors have no other base
        raise invalid_argument(
            f"{origin_of(source)}: cannot read ONNX Runtime's own SessionOptions, so use those of neurun_py.compat: "
            + printable(str(error))
        ) from None
    by_name = {name: n for name, n in zip(names, extents, strict=False) if n is not None}
    by_denotation = {name: n for name, n in zip(denotations, extents[len(names) :], strict=True) if n is not None}
    return ModelEdits(by_name, by_denotation, arrays)


def _edited(source: Source, edits: ModelEdits) -> ModelFiles:
    import onnx

    # The file may be incomplete without the edits, so it cannot go through the reader first.
    proto, origin = _parsed(source), origin_of(source)
    for dim in _open_dims(proto.graph):
        extent = edits.by_name.get(dim.dim_param, edits.by_denotation.get(dim.denotation.lower()))
        if extent is not None:
            dim.dim_value = extent
    for name, tensor in _weights(proto.graph):
        if (array := edits.initializers.get(name)) is not None:
            given = onnx.numpy_helper.from_array(array, name)
            if (given.data_type, given.dims) != (tensor.data_type, tensor.dims):
                raise invalid_argument(f'{origin}: initializer "{printable(name)}" has another type or shape')
            tensor.CopyFrom(given)
    folders = folders_of(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else (None, None)
    return ModelFiles(Snapshot(proto.SerializeToString()), origin, *folders)


def origin_of(source: Source) -> str:
    return printable(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else FROM_BYTES


def _parsed(source: Source) -> "onnx.ModelProto":
    import onnx
    from google.protobuf.message import DecodeError

    try:
        if isinstance(source, str | os.PathLike):
            return onnx.load(source, format="protobuf", load_external_data=False)
        return onnx.ModelProto.FromString(source)
    except (OSError, DecodeError, TypeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(f"{origin_of(source)}: cannot read it as ONNX: {reason}") from None


def _open_dims(graph: "onnx.GraphProto") -> list["onnx.TensorShapeProto.Dimension"]:
    shapes = (info.type.tensor_type.shape for info in (*graph.input, *graph.output))
    return [dim for shape in shapes for dim in shape.dim if not dim.HasField("dim_value")]


def _weights(graph: "onnx.GraphProto") -> Iterator[tuple[str, "onnx.TensorProto"]]:
    """All that ONNX Runtime takes for initializers: Constant nodes too, and those of branches and loops."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Constant" and node.output and attribute.HasField("t"):
                yield node.output[0], attribute.t
            elif attribute.HasField("g"):
                yield from _weights(attribute.g)


def write_optimised(source: Source, options: Any, disabled_optimizers: Any) -> bool:
    """Have ONNX Runtime write `optimized_model_filepath`, which is how its tools optimise. False if it is not there."""
    real = installation.displaced("onnxruntime")
    if not real:
        return False
    theirs = real["SessionOptions"]()
    theirs.optimized_model_filepath = os.fspath(options.optimized_model_filepath)
    theirs.log_severity_level = options.log_severity_level
    # Higher levels write operators in ONNX Runtime's private layouts, which could not be loaded here again.
    level = min(int(options.graph_optimization_level), GraphOptimizationLevel.ORT_ENABLE_EXTENDED)
    theirs.graph_optimization_level = real["GraphOptimizationLevel"](int(level))
    for key, value in entries_by_key(options).items():
        theirs.add_session_config_entry(key, value)
    session_class = real["InferenceSession"]
    session_class.__init__(
        object.__new__(session_class), source, theirs, [PROVIDER], disabled_optimizers=disabled_optimizers
    )
    return True
