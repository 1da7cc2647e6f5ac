"""The runtimes that expected values come from. A model is a path or bytes."""

from collections.abc import Mapping

import numpy as np
import pytest


def litert_interpreter(model, kernels="reference", all_tensors=False):
    """`kernels` is `reference` (the definition of quantised results), `builtin` or `xnnpack`."""
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    resolvers = {
        "reference": litert.OpResolverType.BUILTIN_REF,
        "builtin": litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        "xnnpack": litert.OpResolverType.AUTO,
    }
    return litert.Interpreter(
        **({"model_content": model} if isinstance(model, bytes) else {"model_path": str(model)}),
        num_threads=1,
        experimental_op_resolver_type=resolvers[kernels],
        experimental_preserve_all_tensors=all_tensors,
    )


def run_litert(model, feed, kernels="reference", all_tensors=False):
    """The outputs by name, or with `all_tensors` the result of every operator, in the file's order.

    `feed` is a dict, or the array of the only input. Inputs are resized to fit it.
    """
    interpreter = litert_interpreter(model, kernels, all_tensors)
    inputs = interpreter.get_input_details()
    feed = feed if isinstance(feed, Mapping) else {inputs[0]["name"]: feed}
    for details in inputs:
        if tuple(details["shape"]) != feed[details["name"]].shape:
            interpreter.resize_tensor_input(details["index"], feed[details["name"]].shape)
    interpreter.allocate_tensors()
    for details in inputs:
        interpreter.set_tensor(details["index"], feed[details["name"]])
    interpreter.invoke()
    if not all_tensors:
        return {each["name"]: interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()}
    names = {each["index"]: each["name"] for each in interpreter.get_tensor_details()}
    results = [int(index) for operator in interpreter._get_ops_details() for index in operator["outputs"]]
    return {names[index]: interpreter.get_tensor(index) for index in results}


def onnxruntime_session(model):
    """With no graph optimisation. A ModelProto serves as a model too."""
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if hasattr(model, "SerializeToString"):
        model = model.SerializeToString()
    return ort.InferenceSession(model if isinstance(model, bytes) else str(model), options, ["CPUExecutionProvider"])


def run_onnxruntime(model, feed, outputs=None):
    """The outputs by name. A session of `onnxruntime_session` serves as a model too."""
    session = model if hasattr(model, "get_outputs") else onnxruntime_session(model)
    feed = feed if isinstance(feed, Mapping) else {session.get_inputs()[0].name: feed}
    names = outputs or [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(feed)), strict=True))


def random_feed(specs, seed=0):
    """Noise for each TensorSpec: floats from -1 to 1, and integers over their whole range."""
    rng = np.random.default_rng(seed)
    feed = {}
    for spec in specs:
        shape = tuple(extent if isinstance(extent, int) else 1 for extent in spec.shape)
        if spec.dtype.kind in "iu":
            bounds = np.iinfo(spec.dtype)
            feed[spec.name] = rng.integers(bounds.min, bounds.max, shape, spec.dtype, endpoint=True)
        else:
            noise = rng.uniform(-1, 1, shape)
            feed[spec.name] = np.asarray(noise > 0 if spec.dtype.kind == "b" else noise, spec.dtype)
    return feed


def invoke(interpreter, feed, tensors=None):
    """One step of an allocated interpreter, ours or LiteRT's: its outputs, or `tensors`, a dict of indices by name."""
    for details, array in zip(interpreter.get_input_details(), feed.values(), strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    tensors = tensors or {each["name"]: each["index"] for each in interpreter.get_output_details()}
    return {name: interpreter.get_tensor(index) for name, index in tensors.items()}
