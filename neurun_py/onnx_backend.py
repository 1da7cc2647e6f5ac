"""ONNX's standard backend interface. The module itself can be handed to `onnx.backend.test.BackendTest`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from neurun_py import frontends
from neurun_py.config import ConfigLike
from neurun_py.errors import ConfigError, InputError, UnsupportedError
from neurun_py.session import Session, load

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# ONNX's test runner passes a case's tolerances on to `prepare`.
_RUNNER_OPTIONS = frozenset({"rtol", "atol"})


class _PreparedModel(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Inputs are a list in the model's order, a dict by name, or one array. Outputs go by position or by name."""
        _refuse(options)
        names = [spec.name for spec in self.session.inputs]
        if isinstance(inputs, list | tuple):
            if len(inputs) != len(names):
                raise InputError(f"the model takes {len(names)} inputs, but {len(inputs)} were given")
            inputs = dict(zip(names, inputs, strict=True))
        results = self.session.run(inputs)
        outputs = [spec.name for spec in self.session.outputs]
        record: Any = base.namedtupledict("Outputs", outputs)
        return record(*[results[name] for name in outputs])


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether the model has only operators and types that are supported, as far as that shows without shapes."""
    try:
        frontends.read(model.SerializeToString()).check_support()
    except UnsupportedError:
        return False
    return supports_device(device)


def prepare(
    model: onnx.ModelProto, device: str = "CPU", *, config: ConfigLike = None, **options: Any
) -> base.BackendRep:
    """Load a model. `config` is that of `neurun_py.load`."""
    _refuse(options)
    if not supports_device(device):
        raise UnsupportedError(f"the device {device} is not supported; the only one is CPU")
    return _PreparedModel(load(model.SerializeToString(), config))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: Any = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node. Its outputs' types are inferred, so `outputs_info` is not needed."""
    names = [name for name in node.input if name]
    if len(inputs) != len(set(names) if isinstance(inputs, Mapping) else names):
        raise InputError(f"the node takes {len(names)} inputs, but {len(inputs)} were given")
    given = inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs, strict=True)
    feed = {name: np.asarray(value) for name, value in given}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())
    model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
    return run_model(onnx.shape_inference.infer_shapes(model), feed, device, **options)


def _refuse(options: Mapping[str, Any]) -> None:
    if unknown := sorted(options.keys() - _RUNNER_OPTIONS):
        raise ConfigError(f"unknown options: {', '.join(unknown)}")
