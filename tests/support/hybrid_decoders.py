"""The shared decoders from ONNX Runtime GenAI's builder, and ONNX Runtime's conversations with them."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from support.shared import shared_path


def in_blocks(matrix):
    """[..., channels, depth] as bytes of two levels, and a scale for each block of 32."""
    blocks = matrix.reshape(*matrix.shape[:-1], -1, 32)
    scales = abs(blocks).max(axis=-1) / 7 + np.float32(1e-9)
    levels = np.uint8(np.rint(blocks / scales[..., None]) + 8)
    return levels[..., ::2] | levels[..., 1::2] << 4, scales


def in_four_bits(model):
    """As the builder's 4-bit export, but its inputs are not rounded, so that both runtimes agree closely."""
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}

    def stored(name, arrays):
        model.graph.initializer.extend(numpy_helper.from_array(x, f"{name}.{n}") for n, x in enumerate(arrays))
        return f"{name}.0", f"{name}.1"

    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights:
            depth, channels = weights[node.input[1]].shape
            node.input[1:] = stored(node.name, in_blocks(weights[node.input[1]].T))
            node.op_type, settings = "MatMulNBits", {"K": depth, "N": channels, "bits": 4}
        elif node.op_type == "MoE":
            inputs = list(node.input[:2])
            for name, bias in (node.input[2:4], node.input[4:6]):
                levels, scales = in_blocks(weights[name])
                inputs += [*stored(name, (levels.reshape(*levels.shape[:2], -1), scales)), bias]
            node.input[:] = inputs
            node.op_type, settings = "QMoE", {"expert_weight_bits": 4}
        else:
            continue
        node.domain = "com.microsoft"
        node.attribute.extend(helper.make_attribute(*each) for each in (settings | {"block_size": 32}).items())
    return model


def conversation(model, settings, turns):
    """ONNX Runtime's feed and results for each run, given the tokens of each."""
    peer, batch, total = pytest.importorskip("onnxruntime").InferenceSession(model), len(turns[0]), 0
    inputs, outputs = ({x.name: x.shape for x in each} for each in (peer.get_inputs(), peer.get_outputs()))
    sizes = {"batch_size": batch, "past_sequence_length": 0, "kv_cache_dim": settings["head_size"]}
    sizes["past_sliding_length"] = settings.get("sliding_window", {}).get("window_size")
    pasts = [name for name in inputs if name.startswith("past")]
    feed = {name: np.zeros([sizes.get(n, n) for n in inputs[name]], np.float32) for name in pasts}
    for ids in turns:
        total += (count := ids.shape[1])
        feed |= {"input_ids": ids, "attention_mask": np.ones((batch, total), np.int64)}
        if "position_ids" in inputs:
            feed["position_ids"] = np.tile(np.arange(total - count, total), (3, batch, 1))
        results = dict(zip(outputs, peer.run(None, feed), strict=True))
        yield feed, results
        feed = {name: results["present." + name.split(".", 1)[1]] for name in pasts}


def exported(family, bits=32):
    folder = shared_path(f"models/decoders/{family}_fp32")
    model, settings = onnx.load(folder / "model.onnx"), json.loads((folder / "genai_config.json").read_text())
    return (in_four_bits(model) if bits == 4 else model).SerializeToString(), settings["model"]["decoder"]
