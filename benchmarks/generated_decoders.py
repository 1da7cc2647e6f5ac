"""Decoders with random weights, in the graphs that ONNX Runtime GenAI's builder writes for the CPU.

Each has the layers of a published model, but only so many that a small machine holds it in two runtimes.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, LONGEST, BLOCK = 16384, 32768, 32
# As checkpoints have them; with all the digits of float32, which no checkpoint has; in blocks.
WEIGHTS = ("bf16", "f32", "int4")


@dataclass(frozen=True)
class Family:
    layers: str  # for each: attention that is `f`ull, `w`indowed or `l`inear
    width: int
    inner: int
    heads: int
    groups: int
    depth: int
    window: int = 0
    experts: int = 0
    chosen: int = 0


FAMILIES = {
    "experts": Family("ffffff", 1024, 512, 16, 8, 64, experts=32, chosen=8),  # Granite 3.1 1B-A400M
    "linear": Family("lllflllf", 1024, 3584, 8, 2, 256),  # Qwen3.5 0.8B
    "windowed": Family("wwwwwf", 1152, 6912, 4, 1, 256, window=512),  # Gemma 3 1B
    "only_windowed": Family("wwwwww", 1152, 6912, 4, 1, 256, window=512),
}
_LINEAR_HEADS, _LINEAR_DEPTH, _TAPS = 16, 128, 4


def _as_bfloat16(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


class _Writer:
    def __init__(self, family: Family, weights: str) -> None:
        self.family, self.weights, self.rng = family, weights, np.random.default_rng(0)
        self.graph = helper.make_graph([], "decoder", [], [])
        ids = self.input("input_ids", ["batch_size", "sequence_length"], TensorProto.INT64)
        mask = self.input("attention_mask", ["batch_size", "total_sequence_length"], TensorProto.INT64)
        last = self.add("Sub", self.add("ReduceSum", mask, np.array([1]), keepdims=0), np.array(1))
        total = self.add("Gather", self.add("Shape", mask), np.array(1))
        self.lengths = [self.add("Cast", x, to=TensorProto.INT32) for x in (last, total)]
        angles = np.arange(LONGEST)[:, None] * 1e4 ** -np.linspace(0, 1, family.depth // 2)
        self.tables = [self.constant(function(angles).astype(np.float32)) for function in (np.cos, np.sin)]

        self.total = self.add("Gather", self.floats(VOCABULARY, family.width), ids)
        x = self.add("SimplifiedLayerNormalization", self.total, np.ones(family.width, np.float32))
        for number, kind in enumerate(family.layers):
            x = self.skip(self.linear_attention(x, number) if kind == "l" else self.attention(x, number, kind == "w"))
            x = self.skip(self.mixture(x) if family.experts else self.perceptron(x))
        self.dense(x, family.width, VOCABULARY)
        self.graph.node[-1].output[0] = "logits"
        self.graph.output.insert(0, helper.make_tensor_value_info("logits", TensorProto.FLOAT, None))

    def input(self, name: str, shape: list[Any], element: int = TensorProto.FLOAT) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def constant(self, array: np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(array, f"c{len(self.graph.initializer)}"))
        return self.graph.initializer[-1].name

    def add(self, kind: str, *inputs: Any, more: tuple[str, ...] = (), **attributes: Any) -> str:
        """The name of the first output. `more` names the others."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        name, domain = f"t{len(self.graph.node)}", "com.microsoft" if kind.startswith(".") else ""
        self.graph.node.append(helper.make_node(kind.lstrip("."), names, [name, *more], domain=domain, **attributes))
        return name

    def state(self, past: str, shape: list[Any]) -> tuple[str, str]:
        present = f"present.{past.split('.', 1)[1]}"
        self.graph.output.append(helper.make_tensor_value_info(present, TensorProto.FLOAT, None))
        return self.input(past, ["batch_size", *shape]), present

    def floats(self, *shape: int) -> np.ndarray:
        values = (self.rng.random(shape, np.float32) - 0.5) * np.float32(3 / shape[-1] ** 0.5)
        return values if self.weights == "f32" else _as_bfloat16(values)

    def blocks(self, *shape: int) -> tuple[np.ndarray, np.ndarray]:
        *outer, depth = shape
        scales = (self.rng.random((*outer, depth // BLOCK), np.float32) - 0.5) * np.float32(0.6 / depth**0.5)
        # The builder's scale is an eighth of a checkpoint's weight.
        return self.rng.integers(0, 256, (*outer, depth // 2), np.uint8), _as_bfloat16(scales)

    def dense(self, x: str, depth: int, channels: int) -> str:
        if self.weights != "int4":
            return self.add("MatMul", x, self.floats(channels, depth).T)
        levels, scales = self.blocks(channels, depth)
        sizes = {"K": depth, "N": channels, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        return self.add(".MatMulNBits", x, levels.reshape(channels, -1, BLOCK // 2), scales, **sizes)

    def skip(self, x: str) -> str:
        before, self.total = self.total, f"{x}.total"
        gain = np.ones(self.family.width, np.float32)
        return self.add(".SkipSimplifiedLayerNormalization", before, x, gain, more=("", "", self.total), epsilon=1e-6)

    def attention(self, x: str, number: int, slides: bool) -> str:
        family = self.family
        shape = [family.groups, "past_sliding_length" if slides else "past_sequence_length", family.depth]
        pasts, presents = zip(
            *[self.state(f"past_key_values.{number}.{n}", shape) for n in ("key", "value")], strict=True
        )
        packed = self.dense(x, family.width, (family.heads + 2 * family.groups) * family.depth)
        settings = {"num_heads": family.heads, "kv_num_heads": family.groups, "do_rotary": 1}
        settings |= {"local_window_size": family.window, "sliding_window_cache": 1} if slides else {}
        y = self.add(
            ".GroupQueryAttention", packed, "", "", *pasts, *self.lengths, *self.tables, more=presents, **settings
        )
        return self.dense(y, family.heads * family.depth, family.width)

    def linear_attention(self, x: str, number: int) -> str:
        width, heads, depth = self.family.width, _LINEAR_HEADS, _LINEAR_DEPTH
        size, ones = heads * depth, np.ones(heads, np.float32)
        packed, gate, a, b = (self.dense(x, width, channels) for channels in (3 * size, size, heads, heads))
        past, present = self.state(f"past.{number}.conv", [3 * size, _TAPS - 1])
        inputs = self.add("Transpose", packed, perm=[0, 2, 1]), self.floats(3 * size, 1, _TAPS), "", past
        packed = self.add(".CausalConvWithState", *inputs, more=(present,), activation="silu")
        keys, values, rate = (f"{packed}.{name}" for name in ("keys", "values", "rate"))
        packed = self.add("Transpose", packed, perm=[0, 2, 1])
        queries = self.add("Split", packed, np.array([size] * 3), more=(keys, values), axis=-1)

        def normalised(y: str) -> str:
            y = self.add("LpNormalization", self.add("Reshape", y, np.array([0, 0, heads, depth])))
            return self.add("Reshape", y, np.array([0, 0, size]))

        queries = self.add("Mul", normalised(queries), np.array(depth**-0.5, np.float32))
        decay = self.add(".LinearAttentionGate", a, ones, ones / -10, b, more=(rate,))
        past, present = self.state(f"past.{number}.recurrent", [heads, depth, depth])
        settings = {"q_num_heads": heads, "kv_num_heads": heads, "update_rule": "gated_delta", "scale": 1.0}
        y = self.add(
            ".LinearAttention", queries, normalised(keys), values, past, decay, rate, more=(present,), **settings
        )
        return self.dense(self.add(".GatedRMSNorm", y, np.ones(depth, np.float32), gate), size, width)

    def perceptron(self, x: str) -> str:
        width, inner = self.family.width, self.family.inner
        gate, linear = (self.dense(x, width, inner) for _ in range(2))
        return self.dense(self.add("Mul", self.add("Mul", gate, self.add("Sigmoid", gate)), linear), inner, width)

    def mixture(self, x: str) -> str:
        family = self.family
        scores = self.add("MatMul", x, self.floats(family.experts, family.width).T)
        inputs: list[Any] = [x, self.add("Reshape", scores, np.array([-1, family.experts]))]
        settings = {"k": family.chosen, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
        for shape in ((2 * family.inner, family.width), (family.width, family.inner)):
            shape = family.experts, *shape
            inputs += self.blocks(*shape) if self.weights == "int4" else [self.floats(*shape)]
            inputs.append(np.zeros(shape[:2], np.float32))
        if self.weights == "int4":
            return self.add(".QMoE", *inputs, expert_weight_bits=4, block_size=BLOCK, **settings)
        return self.add(".MoE", *inputs, **settings)


def save(family: str, weights: str, folder: Path) -> Path:
    path = folder / f"{family}_{weights}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.with_name(f"{path.name}.data").unlink(missing_ok=True)  # onnx would append to it
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(_Writer(FAMILIES[family], weights).graph, opset_imports=opsets, ir_version=10)
        onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return path
