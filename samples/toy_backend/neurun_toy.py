"""A complete backend for an imaginary accelerator. numpy stands in for the device and its driver."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from neurun_py.backends import Backend, Group, Memory, WeightStore
from neurun_py.ir import Graph, Layout, Node, ops

LAUNCH_SECONDS = 2e-5
SECONDS_PER_MULTIPLY = 2e-10


@dataclass(frozen=True)
class DeviceBuffer:
    """A handle to device memory. The runtime passes it from step to step, and never looks inside."""

    storage: bytes
    shape: tuple[int, ...]


def store(array: np.ndarray) -> DeviceBuffer:
    return DeviceBuffer(np.asarray(array, np.float32).tobytes(), array.shape)


def fetch(buffer: DeviceBuffer) -> np.ndarray:
    return np.frombuffer(buffer.storage, np.float32).reshape(buffer.shape)


class DeviceMemory(Memory):
    """Its name is not the host's, so the runtime puts a Permute(Copy) at each border, which calls these two."""

    name = "toy_device"

    def copy_in(self, array: np.ndarray) -> DeviceBuffer:
        return store(array)

    def copy_out(self, handle: DeviceBuffer) -> np.ndarray:
        return fetch(handle)


def windows(op: Any, x: np.ndarray, window: Sequence[int], fill: float) -> np.ndarray:
    """[batch, row, column, channel, window row, window column]"""
    top, bottom, left, right = op.padding
    padded = np.pad(x, ((0, 0), (top, bottom), (left, right), (0, 0)), constant_values=fill)
    return sliding_window_view(padded, window, axis=(1, 2))[:, :: op.stride[0], :: op.stride[1]]


def convolve(op: ops.Conv2D, x: np.ndarray, kernel: np.ndarray, bias: np.ndarray) -> np.ndarray:
    total = np.tensordot(windows(op, x, kernel.shape[1:3], 0), kernel, axes=((3, 4, 5), (3, 1, 2)))
    return np.clip(total + bias, *op.clamp)


def max_pool(op: ops.MaxPool2D, x: np.ndarray) -> np.ndarray:
    return np.clip(windows(op, x, op.window, -np.inf).max(axis=(4, 5)), *op.clamp)


# The device's kernels. Each takes the operation, which holds the attributes, and then the inputs.
KERNELS: dict[type[ops.Op], Callable[..., np.ndarray]] = {
    ops.Conv2D: convolve,
    ops.MaxPool2D: max_pool,
    ops.FullyConnected: lambda op, x, weights, bias: np.clip(x @ weights.T + bias, *op.clamp),
    ops.Add: lambda op, lhs, rhs: np.clip(lhs + rhs, *op.clamp),
    ops.Mul: lambda op, lhs, rhs: np.clip(lhs * rhs, *op.clamp),
    ops.Relu: lambda op, x: np.clip(x, op.low, op.high),
    ops.Tanh: lambda op, x: np.tanh(x),
}
ACTIVATIONS = (ops.Relu, ops.Tanh)


class ToyBackend(Backend):
    """A sample plug-in: an imaginary accelerator with memory of its own."""

    name = "toy"
    layouts = (Layout.NHWC,)
    memory = DeviceMemory()

    def refusal(self, node: Node) -> str | None:
        """Users read these words, in errors and in the verbose LIR."""
        if type(node.op) not in KERNELS:
            return f"it has no {node.op.name}"
        if any(operand.dtype != np.float32 for operand in (*node.inputs, *node.outputs)):
            return "it takes only float32"
        if getattr(node.op, "dilation", (1, 1)) != (1, 1) or getattr(node.op, "groups", 1) != 1:
            return "it takes no dilation and no groups"
        return None

    def cost(self, node: Node) -> float:
        """`placement: auto` weighs this against the other backends and the copies."""
        multiplies = node.output.type.size
        if isinstance(node.op, ops.Conv2D | ops.FullyConnected):
            weights = node.inputs[1]
            multiplies *= weights.type.size // weights.shape[0]
        return LAUNCH_SECONDS + SECONDS_PER_MULTIPLY * multiplies

    def absorbs(self, producer: Node, consumer: Node) -> bool:
        """An activation runs in the same launch as the operation before it."""
        return isinstance(consumer.op, ACTIVATIONS) and producer.output.sole_consumer is consumer

    def partition(self, graph: Graph, nodes: Sequence[Node]) -> list[list[Node]]:
        groups: list[list[Node]] = []
        for node in nodes:
            if self.options.fuse_steps and groups and self.absorbs(groups[-1][-1], node):
                groups[-1].append(node)
            else:
                groups.append([node])
        return groups

    def compile(self, group: Group, weights: WeightStore) -> Callable[..., list[DeviceBuffer]]:
        """Constants go to the device once, here. The step keeps no state, since threads may share it."""
        constants = {x: store(x.data) for node in group.nodes for x in node.inputs if x.constant}

        def launch(*handles: DeviceBuffer) -> list[DeviceBuffer]:
            buffers = constants | dict(zip(group.inputs, handles, strict=True))
            for node in group.nodes:
                arrays = [fetch(buffers[operand]) for operand in node.inputs]
                buffers[node.output] = store(KERNELS[type(node.op)](node.op, *arrays))
            return [buffers[operand] for operand in group.outputs]

        return launch
