"""Graphs written straight in the IR, and numpy stand-ins for the backends, for tests of passes and placement."""

import numpy as np

from neurun_py import semantics
from neurun_py.backends import Memory
from neurun_py.backends.reference import ReferenceBackend
from neurun_py.backends.registry import BackendSet
from neurun_py.compiler import compile_graph
from neurun_py.config import Config
from neurun_py.ir import Graph, Layout, Rescale, Source, TensorType, ops
from neurun_py.passes.views import permutation_of
from support.compare import assert_close

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class Net:
    """`net(op, *inputs)` adds node number `n`, named `n<n>`, and returns its result. Arrays become constants."""

    def __init__(self, seed=0):
        self.graph = Graph("net")
        self.rng = np.random.default_rng(seed)

    def __call__(self, op, *inputs, implied=False, name=None, quantization=None):
        operands = [x if hasattr(x, "consumers") else self.graph.add_constant(_float32(x)) for x in inputs]
        source = Source(len(self.graph), name or f"n{len(self.graph)}")
        outputs = self.graph.add(op, operands, sources=[source], implied=implied).outputs
        if quantization:
            outputs[0].type = TensorType(outputs[0].shape, outputs[0].dtype, quantization)
        return outputs if len(outputs) > 1 else outputs[0]

    def input(self, *shape, dtype=np.float32, quantization=None):
        return self.graph.add_input(f"x{len(self.graph.inputs)}", TensorType(shape, np.dtype(dtype), quantization))

    def random(self, *shape):
        return self.rng.uniform(-1, 1, shape).astype(np.float32)

    def conv(self, x, channels=None, size=1, **attributes):
        shape = (channels or x.shape[3], size, size, x.shape[3])
        if not x.quantization:
            return self(ops.Conv2D(**attributes), x, self.random(*shape), self.random(shape[0]))
        op = ops.Conv2D(rescale=Rescale.from_scales([0.01]), **attributes)
        return self(op, x, self.rng.integers(-99, 99, shape, np.int8), self.rng.integers(-99, 99, shape[0], np.int32))

    def dense(self, x, channels):
        return self(ops.FullyConnected(), x, self.random(channels, x.shape[-1]), self.random(channels))

    def transpose(self, x, permutation, **options):
        return self(ops.Transpose(permutation=tuple(permutation)), x, **options)

    def reshape(self, x, *shape):
        return self(ops.Reshape(shape=shape), x)

    def done(self, *outputs):
        for index, operand in enumerate(outputs):
            self.graph.set_output(f"y{index}", operand)
        return self.graph


def _float32(value):
    return value if isinstance(value, np.ndarray) else np.asarray(value, np.float32)


def stand_in(name, layout=Layout.NHWC, refuses=(), memory=None, **members):
    """A backend that computes in numpy. `refuses` lists operation names."""

    def refusal(self, node):
        return f"it has no {node.op.name}" if node.op.name in refuses else None

    members = {"name": name, "layouts": (layout,), "last_resort": False, "refusal": refusal, **members}
    if memory:
        members["memory"] = type("DeviceMemory", (Memory,), {"name": memory})()
    return type("StandIn", (ReferenceBackend,), members)


def stand_ins(*kinds):
    """`cpu`, `acl_like`, and `device` with memory of its own. `kinds` add to those or replace them."""
    backends = BackendSet()
    usual = stand_in("cpu"), stand_in("acl_like", Layout.NCHW), stand_in("device", Layout.NCHW, memory="device")
    for kind in (*usual, *kinds):
        backends.add(kind(backends.options))
    return backends


def feed_for(graph, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: (rng.uniform(-2, 2, x.shape) if x.dtype.kind == "f" else rng.integers(-128, 128, x.shape)).astype(x.dtype)
        for name, x in graph.inputs.items()
    }


def interpret(graph, feed):
    """Run a graph, lowered or not, by the definitions of its operations."""
    values = {graph.inputs[name]: array for name, array in feed.items()}

    def read(operand):
        array = operand.data if operand.constant else values[operand]
        assert (array.shape, array.dtype) == (operand.shape, operand.dtype)
        return array

    for node in graph.nodes:
        arrays = [read(operand) for operand in node.inputs]
        if isinstance(node.op, ops.Permute):
            values[node.output] = arrays[0].transpose(permutation_of(node))
        else:
            values.update(zip(node.outputs, semantics.evaluate(node, arrays), strict=True))
    return {name: read(operand) for name, operand in graph.outputs.items()}


def compile_checked(graph, backends=None, tolerance=1e-5, **config):
    """Compile a graph, by default on `cpu`, and check that it still gives the same results."""
    feed = feed_for(graph)
    expected = interpret(graph, feed)
    config = Config(**{"backends": config.pop("allowed", ["cpu"]), **config})
    lowered = compile_graph(graph, config, backends or stand_ins())
    assert_close(interpret(graph, feed), expected, tolerance)
    return lowered


def only(*passes):
    """The config keys that run these passes and no other."""
    return {"optimize": False, "passes": dict.fromkeys(passes, True)}


def listing(graph):
    """The operations in running order, with each PermuteNode as its type."""
    return [node.op.type.value if isinstance(node.op, ops.Permute) else node.op.name for node in graph.nodes]
