"""Small decoders with random weights, as each kind of exporter writes them, and a loop that generates with them."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from support.onnx_builder import OnnxBuilder

MS = "com.microsoft."
STYLES = ("written", "merged_heads", "standard", "multi_head", "grouped")


def as_bfloat16(values):
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


@dataclass
class Decoder:
    style: str = "written"
    layers: int = 2
    heads: int = 4
    groups: int = 2
    depth: int = 16
    vocabulary: int = 50
    bits: int = 0  # of MatMulNBits, or 0 for MatMul
    accuracy_level: int = 0
    rounded: object = np.asarray  # what the weights are passed through

    def __post_init__(self):
        self.groups = self.heads if self.style in ("merged_heads", "multi_head") else self.groups
        self.width = self.heads * self.depth

    def model(self):
        b = self.b = OnnxBuilder(opset=23 if self.style == "standard" else 18)
        ids = b.input(np.zeros((1, 1), np.int64), "input_ids", ["batch", "new"])
        self.mask = b.input(np.zeros((1, 1), np.int64), "attention_mask", ["batch", "total"])
        if self.style != "grouped":
            self.positions = b.input(np.zeros((1, 1), np.int64), "position_ids", ["batch", "new"])
        angles = np.arange(512)[:, None] * 100.0 ** -np.linspace(0, 1, self.depth // 2)
        self.tables = [b.constant(function(angles).astype(np.float32)) for function in (np.cos, np.sin)]
        table = self.rounded(b.noise(self.vocabulary, self.width))
        x, outputs = b.Gather(table, ids), []
        for layer in range(self.layers):
            names, cache = [f"{layer}.{part}" for part in ("key", "value")], ["batch", self.groups, "past", self.depth]
            pasts = [b.input((1, self.groups, 0, self.depth), f"past_key_values.{name}", cache) for name in names]
            normal = self._norm(x)
            parts = [self._linear(normal, heads * self.depth) for heads in (self.heads, self.groups, self.groups)]
            attended, *presents = getattr(self, f"_{self.style}")(*parts, *pasts)
            outputs += [b.named(x, f"present.{name}") for x, name in zip(presents, names, strict=True)]
            x = b.Add(x, self._linear(attended, self.width))
            gate, up = (self._linear(self._norm(x), self.width) for _ in range(2))
            x = b.Add(x, self._linear(b.Mul(b.Mul(gate, b.Sigmoid(gate)), up), self.width))
        return b.model(b.named(b.MatMul(self._norm(x), table.T.copy()), "logits"), *outputs)

    def _norm(self, x):
        b, scale = self.b, self.b.noise(self.width)
        if self.style == "grouped":
            return b.node(MS + "SkipSimplifiedLayerNormalization", x, x, scale, epsilon=1e-5)
        spread = b.Sqrt(b.Add(b.ReduceMean(b.Pow(x, 2.0), [-1]), 1e-5))
        return b.Mul(scale, b.Mul(x, b.Div(1.0, spread)))

    def _linear(self, x, channels):
        b = self.b
        if not self.bits:
            return b.MatMul(x, self.rounded(b.noise(self.width, channels) * np.float32(3 / self.width**0.5)))
        levels = b.noise(channels, self.width // 32, 4 * self.bits, dtype=np.uint8)
        scales = b.noise(channels, self.width // 32) * np.float32(0.5 ** (self.bits + 1))
        settings = {"K": self.width, "N": channels, "bits": self.bits, "accuracy_level": self.accuracy_level}
        return b.node(MS + "MatMulNBits", x, levels, scales, block_size=32, **settings)

    def _split(self, x):
        return self.b.Transpose(self.b.Reshape(x, [0, 0, -1, self.depth]), perm=[0, 2, 1, 3])

    def _joined(self, x):
        return self.b.Reshape(self.b.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])

    def _size(self, x, axis):
        return self.b.Gather(self.b.Shape(x), [axis])

    def _visible(self, past):
        b = self.b
        start, total = (b.Squeeze(size) for size in (self._size(past, 2), self._size(self.mask, 1)))
        causal = b.LessOrEqual(b.Range(0, total, 1), b.Unsqueeze(b.Range(start, total, 1), [1]))
        return b.And(causal, b.Unsqueeze(b.Cast(self.mask, to=TensorProto.BOOL), [1, 2]))

    def _written(self, queries, keys, values, past_keys, past_values):
        b, half = self.b, self.depth // 2
        cos, sin = (b.Unsqueeze(b.Gather(b.Concat(x, x, axis=1), self.positions), [1]) for x in self.tables)

        def rotated(x):
            swapped = b.Concat(b.Neg(b.Slice(x, [half], [self.depth], [3])), b.Slice(x, [0], [half], [3]), axis=3)
            return b.Add(b.Mul(x, cos), b.Mul(swapped, sin))

        def repeated(x):
            spread = b.Expand(b.Unsqueeze(x, [2]), [1, 1, self.heads // self.groups, 1, 1])
            return b.Reshape(spread, [0, self.heads, -1, self.depth])

        keys = b.Concat(past_keys, rotated(self._split(keys)), axis=2)
        values, factor = b.Concat(past_values, self._split(values), axis=2), self.depth**-0.25
        flipped = b.Mul(b.Transpose(repeated(keys), perm=[0, 1, 3, 2]), factor)
        scores = b.MatMul(b.Mul(rotated(self._split(queries)), factor), flipped)
        weights = b.Softmax(b.Add(scores, b.Where(self._visible(past_keys), 0.0, -np.inf)), axis=-1)
        return self._joined(b.MatMul(b.Where(b.IsNaN(weights), 0.0, weights), repeated(values))), keys, values

    def _merged_heads(self, queries, keys, values, past_keys, past_values):
        """The batch and the heads share an axis, the scores are capped, and Where masks them."""
        b = self.b
        batch, count = self._size(queries, 0), self._size(queries, 1)
        merged = b.Concat(b.Mul(batch, self.heads), [-1, self.depth], axis=0)
        keys, values = (b.Concat(a, self._split(x), axis=2) for a, x in ((past_keys, keys), (past_values, values)))
        scores = b.MatMul(b.Reshape(self._split(queries), merged), b.Transpose(b.Reshape(keys, merged), perm=[0, 2, 1]))
        scores = b.Reshape(scores, b.Concat(batch, [self.heads], count, [-1], axis=0))
        scores = b.Where(self._visible(past_keys), b.Mul(b.Tanh(b.Div(scores, 20.0)), 5.0), np.finfo(np.float32).min)
        scores = b.Reshape(scores, b.Concat(b.Mul(batch, self.heads), count, [-1], axis=0))
        result = b.MatMul(b.Softmax(scores, axis=-1), b.Reshape(values, merged))
        return self._joined(b.Reshape(result, b.Concat(batch, [self.heads, -1, self.depth], axis=0))), keys, values

    def _standard(self, queries, keys, values, *pasts):
        b = self.b
        queries, keys = (b.RotaryEmbedding(self._split(x), *self.tables, self.positions) for x in (queries, keys))
        result, *presents = b.Attention(queries, keys, self._split(values), self._visible(pasts[0]), *pasts, outputs=3)
        return self._joined(result), *presents

    def _multi_head(self, queries, keys, values, *pasts):
        b = self.b
        queries, keys = (b.node(MS + "RotaryEmbedding", x, self.positions, *self.tables) for x in (queries, keys))
        inputs = queries, keys, values, None, b.Cast(self.mask, to=TensorProto.INT32), None, *pasts
        return b.node(MS + "MultiHeadAttention", *inputs, outputs=3, num_heads=self.heads, unidirectional=1)

    def _grouped(self, queries, keys, values, *pasts):
        b = self.b
        last = b.Cast(b.Sub(b.ReduceSum(self.mask, [1], keepdims=0), 1), to=TensorProto.INT32)
        total = b.Cast(b.Gather(b.Shape(self.mask), 1), to=TensorProto.INT32)
        settings = {"num_heads": self.heads, "kv_num_heads": self.groups, "do_rotary": 1}
        inputs = queries, keys, values, *pasts, last, total, *self.tables
        return b.node(MS + "GroupQueryAttention", *inputs, outputs=3, **settings)

    def steps(self, run, prompt, counts):
        """Each run's feed and results. After the prompt come further tokens, so many at a time."""
        rng, ids, mask = np.random.default_rng(1), np.asarray(prompt), np.zeros((len(prompt), 0), np.int64)
        names = [f"{layer}.{part}" for layer in range(self.layers) for part in ("key", "value")]
        results = {f"present.{name}": np.zeros((len(ids), self.groups, 0, self.depth), np.float32) for name in names}
        for count in [*counts, 0]:
            mask = np.concatenate([mask, ids != 0], axis=1)  # token 0 is padding
            feed = {"input_ids": ids, "attention_mask": mask}
            if self.style != "grouped":
                feed["position_ids"] = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -ids.shape[1] :]
            feed |= {f"past_key_values.{name}": results[f"present.{name}"] for name in names}
            results = run(feed)
            yield feed, results
            ids = rng.integers(1, self.vocabulary, (len(ids), count))
