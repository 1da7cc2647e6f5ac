"""The `opencl` backend. It stands on the contract of plug-ins alone, and on `semantics` for tables made at load."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from neurun_py.backends import Backend, Group, Options, WeightStore
from neurun_py.backends.opencl import driver, elementwise, epilogue, images, lines, movement, products, tiles
from neurun_py.backends.opencl.memory import Pool
from neurun_py.backends.opencl.rules import MOST_BYTES, refusal, rule_for
from neurun_py.backends.opencl.steps import Builder, Step
from neurun_py.errors import ConfigError
from neurun_py.ir import Graph, Node, Operand, Permutation, TensorType, ops
from neurun_py.semantics.domains import faults_of

__all__ = ["OpenclBackend", "elementwise", "images", "lines", "movement", "products"]

# Rough figures for `placement: auto`. `neurun tune` measures instead.
LAUNCH_SECONDS = 1e-5
# For each compute unit. Those of a GPU are not measured, and are what a phone's gives.
MULTIPLIES_PER_SECOND = {"CPU": 3e10, "GPU": 2e10}
BYTES_PER_SECOND = {"CPU": 1e10, "GPU": 3e9}
QUANTIZED_SLOWDOWN = {"CPU": 5, "GPU": 2}


class _Memory(Pool):
    def __init__(self, device: driver.Device, limit: int, sizes: tiles.Tiles) -> None:
        super().__init__(device, limit, sizes.slack)
        self.tiles = sizes
        self.most_bytes = min(MOST_BYTES, device.largest_buffer - sizes.slack)

    def transposer(self, tensor: TensorType, permutation: Permutation) -> Step | None:
        if not 0 < tensor.nbytes <= self.most_bytes:
            return None
        x, y = Operand(0, "", tensor), Operand(1, "", tensor.transposed(permutation))
        b = Builder(self, self.tiles, WeightStore(), [x])
        movement.transposed(b, b.read(x), x.shape, permutation, x.dtype, b.write(y))
        return b.step([y], flushes=False)


class OpenclBackend(Backend):
    """Kernels in OpenCL C, for GPUs and any other device with OpenCL 1.2."""

    name = "opencl"
    memory: _Memory
    option_defaults: ClassVar[Mapping[str, int | str]] = {
        "device": "",
        "memory_limit": 0,
        **dict.fromkeys(("width", "rows", "vectors", "work_group", "map_group"), 0),
    }

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        own = {**self.option_defaults, **options.own}
        self._problem = driver.unavailable_reason()
        if self._problem:
            return
        self._device = device = driver.chosen(own["device"])
        if own["memory_limit"] < 0:
            raise ConfigError("memory_limit: it takes a count of MiB, or 0 for all that the device has")
        if device.lack:
            self._problem = f"{device.name}: {device.lack}"
            return
        self.memory = _Memory(device, own["memory_limit"] << 20, tiles.tiles_for(device, own))

    def unavailable_reason(self) -> str | None:
        return self._problem

    def list_devices(self) -> Sequence[str]:
        return [
            f"{index}: {each.name}: {each.kind}, {each.device.max_compute_units} compute units, "
            f"{each.device.global_mem_size >> 20} MiB{f'; {each.lack}' if each.lack else ''}"
            f"{', the default' * (each is driver.chosen(''))}"
            for index, each in enumerate(driver.devices())
        ]

    def option_choices(self) -> Mapping[str, Sequence[int]]:
        return tiles.choices(self._device)

    def teardown(self) -> None:
        if not self._problem:
            self.memory.close()

    def refusal(self, node: Node) -> str | None:
        if reason := refusal(node):
            return reason
        tensors = (x.type.nbytes for x in (*node.inputs, *node.outputs))
        if (nbytes := max(products.packed_bytes(node, self.memory.tiles), *tensors)) > self.memory.most_bytes:
            return f"it needs a buffer of {nbytes} bytes, and the device's largest has {self.memory.most_bytes}"
        return None

    def cost(self, node: Node) -> float:
        op, x, size = node.op, node.inputs[0], node.outputs[0].type.size
        if isinstance(op, ops.Reshape | ops.Identity):
            return LAUNCH_SECONDS / 3
        multiplies = 0
        if isinstance(op, ops.Convolution | ops.FullyConnected):
            multiplies = size * node.inputs[1].type.size // node.inputs[2].type.size
        elif isinstance(op, ops.BatchMatMul):
            multiplies = size * x.shape[-2 if op.transpose_lhs else -1]
        elif isinstance(op, ops.Pooling):
            multiplies = size * math.prod(op.window)
        touched = node.outputs if isinstance(op, ops.Indexing | ops.Slice) else (*node.inputs, *node.outputs)
        kind = "CPU" if self._device.kind == "CPU" else "GPU"
        seconds = (
            multiplies / MULTIPLIES_PER_SECOND[kind] + 4 * sum(x.type.size for x in touched) / BYTES_PER_SECOND[kind]
        )
        slowdown = QUANTIZED_SLOWDOWN[kind] if x.quantization else 1
        # A processor runs a group as a loop on one core, so there a part of a group is no slower than a whole one.
        groups = max(lines.work_groups(node, self.memory.tiles), kind == "CPU")
        return LAUNCH_SECONDS + slowdown * seconds / min(int(self._device.device.max_compute_units), groups)

    def absorbs(self, producer: Node, consumer: Node) -> bool:
        return bool(self._tail(producer, {consumer}))

    def partition(self, graph: Graph, nodes: Sequence[Node]) -> list[list[Node]]:
        groups, free = [], set(nodes)
        for node in nodes:
            if node in free:
                groups.append([node, *self._tail(node, free)])
                free.difference_update(groups[-1])
        return groups

    def compile(self, group: Group, weights: WeightStore) -> Step:
        head, *tail = group.nodes
        rule = rule_for(head)
        assert not isinstance(rule, str), rule
        b = Builder(self.memory, self.memory.tiles, weights, group.inputs)
        rule.build(b, head.op, head, tail)
        # The host is about to do other things, or to wait.
        leaves = any(isinstance(user.op, ops.Permute) for x in group.outputs for user in x.consumers)
        return b.step(group.outputs, flushes=leaves)

    def _tail(self, head: Node, free: set[Node]) -> list[Node]:
        rule = rule_for(head)
        fuses = self.options.fuse_steps and not isinstance(rule, str) and rule.has_epilogue
        return epilogue.following(head, lambda node: node in free and not faults_of(node)) if fuses else []
