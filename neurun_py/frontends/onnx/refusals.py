"""The forms of supported operators that we lack, where a node alone shows them, so that one error can list them all."""

import re
from collections.abc import Mapping
from typing import Any

from neurun_py.errors import printable
from neurun_py.frontends.onnx.tensors import BFLOAT16, DTYPES, why_lacking
from neurun_py.frontends.unsupported import STRINGS

_ON_STRINGS = re.compile("String|Regex|Tokenizer")
_LACKING_ACTIVATIONS = ("affine", "scaledtanh", "softsign", "thresholdedrelu")

# The only values of some attributes that are taken. Most others describe what one kind of device does.
_MIXTURE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("use_sparse_mixer", "swiglu_limit_after_activation"), (0,)),
    "activation_type": ("relu", "gelu", "silu", "identity", "swiglu"),
}
_BITS: dict[str, Any] = dict.fromkeys(
    (f"{layer}expert_weight_bits" for layer in ("", "fc1_", "fc2_", "fc3_")), (4, 2, 8)
)
_PROJECTED: dict[str, Any] = dict.fromkeys(("do_rotary", "past_present_share_buffer"), (0,))
_ONLY: dict[str, dict[str, tuple[Any, ...]]] = {
    "com.microsoft.Attention": _PROJECTED,
    "com.microsoft.QAttention": _PROJECTED,
    "com.microsoft.CausalConvWithState": {
        **dict.fromkeys(("state_window", "state_length", "state_update_capacity"), (0,)),
        **dict.fromkeys(("input_channels", "input_channel_offset"), (0,)),
        "ndim": (1,),
        "state_channels_last": (-1,),
    },
    "com.microsoft.GatedDeltaNet": {"state_update_capacity": (0,)},
    "com.microsoft.LinearAttention": {"state_window": (0,)},
    "com.microsoft.MatMulNBits": {"weight_prepacked": (0,)},
    "com.microsoft.MoE": _MIXTURE,
    "com.microsoft.QMoE": _MIXTURE | _BITS | {"quant_type": ("int",), "weights_prepacked": (-1, 0)},
}


def why_unknown(kind: str) -> str:
    """For an operator that has no converter."""
    if kind.startswith("ai.onnx.ml.TreeEnsemble"):
        return "decision trees are not supported; run the model in ONNX Runtime, or in the library that trained it"
    return f"the operator is not supported{STRINGS if _ON_STRINGS.search(kind) else ''}"


def lacking_form(kind: str, attributes: Mapping[str, Any]) -> str | None:
    for element in map(attributes.get, ("to", "dtype")):
        if isinstance(element, int) and element and element not in DTYPES and (kind, element) != ("Cast", BFLOAT16):
            return why_lacking(element)
    for name, taken in _ONLY.get(kind, {}).items():
        if attributes.get(name, taken[0]) not in taken:
            return f"{name} = {printable(str(attributes[name]))} is not supported"
    for name in attributes.get("activations", ()) if kind in ("LSTM", "GRU", "RNN") else ():
        if name.lower() in _LACKING_ACTIVATIONS:
            return f"the activation {printable(name)} is not supported"
    return None
