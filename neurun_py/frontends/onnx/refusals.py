"""The forms of supported operators that we lack, where a node alone shows them, so that one error can list them all."""

from collections.abc import Mapping, Sequence
from typing import Any

from neurun_py.errors import printable
from neurun_py.frontends.onnx.tensors import BFLOAT16, DTYPES, why_lacking

_LACKING_ACTIVATIONS = ("affine", "scaledtanh", "softsign", "thresholdedrelu")

# An attribute, the values of it that are refused, and why.
_SETTINGS: dict[str, tuple[tuple[str, tuple[Any, ...], str], ...]] = {
    "BatchNormalization": (("training_mode", (1,), "training mode is not supported"),),
    "com.microsoft.FusedMatMul": tuple(
        (name, (1,), "transposed batch dimensions are not supported") for name in ("transBatchA", "transBatchB")
    ),
}
# Why an operator gives no output but its first.
_FURTHER_OUTPUTS = {
    "BatchNormalization": "training mode is not supported",
}


def lacking_form(kind: str, attributes: Mapping[str, Any], outputs: Sequence[str]) -> str | None:
    if kind in _FURTHER_OUTPUTS and any(outputs[1:]):
        return _FURTHER_OUTPUTS[kind]
    for element in map(attributes.get, ("to", "dtype")):
        if isinstance(element, int) and element and element not in DTYPES and (kind, element) != ("Cast", BFLOAT16):
            return why_lacking(element)
    for name, refused, reason in _SETTINGS.get(kind, ()):
        value = attributes.get(name)
        if (bool(value) if isinstance(value, int) else value) in refused:
            return reason or f"{name} = {value} is not supported"
    for name in attributes.get("activations", ()) if kind in ("LSTM", "GRU", "RNN") else ():
        if name.lower() in _LACKING_ACTIVATIONS:
            return f"the activation {printable(name)} is not supported"
    return None
