"""Builds ONNX models for tests, and checks them against ONNX Runtime."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import neurun_py
from support.compare import assert_close
from support.peers import run_onnxruntime

REFERENCE = {"backends": ["reference"]}


class OnnxBuilder:
    """`b.Conv(x, weights, strides=[2, 2])` adds a node and returns its output's name. Arrays become weights."""

    def __init__(self, opset=17, seed=0, prefix="t"):
        self.opset = opset
        self.rng = np.random.default_rng(seed)
        self.feed = {}
        self.nodes, self.inputs, self.initializers, self.functions = [], [], [], []
        self._prefix = prefix

    def noise(self, *shape, dtype=np.float32):
        if np.dtype(dtype).kind in "iu":
            return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        return np.asarray(self.rng.uniform(-1, 1, shape), dtype)

    def input(self, value, name=None, declared=None):
        """`value` is what the input is fed, or a shape for float noise. `declared` is its shape in the file."""
        value = self.noise(*value) if isinstance(value, tuple) else np.asarray(value)
        name = name or f"input{len(self.inputs)}"
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element, value.shape if declared is None else declared))
        self.feed[name] = value
        return name

    def constant(self, value):
        """Python's floats become float32, and its integers int64."""
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, f"{self._prefix}c{len(self.initializers)}"))
        return self.initializers[-1].name

    def node(self, kind, *inputs, outputs=1, **attributes):
        """None leaves an input out. With a count of `outputs` above 1, the result is a list."""
        names = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in inputs]
        name = f"{self._prefix}{len(self.nodes)}"
        results = [f"{name}.{index}" for index in range(outputs)] if outputs > 1 else [name]
        domain, _, op_type = kind.rpartition(".")
        self.nodes.append(helper.make_node(op_type, names, results, name, domain=domain, **attributes))
        return results if outputs > 1 else name

    def typed(self, x):
        """A float output whose type ONNX Runtime cannot infer."""
        return helper.make_tensor_value_info(x, TensorProto.FLOAT, None)

    def named(self, x, name, element=TensorProto.FLOAT):
        """An output of that name."""
        self.nodes.append(helper.make_node("Identity", [x], [name]))
        return helper.make_tensor_value_info(name, element, None)

    def __getattr__(self, kind):
        if not kind[0].isupper():
            raise AttributeError(kind)
        return lambda *inputs, **attributes: self.node(kind, *inputs, **attributes)

    def graph(self, *outputs):
        """An output is a name, or a ValueInfoProto where its type is to be declared."""
        declared = [helper.make_empty_tensor_value_info(x) if isinstance(x, str) else x for x in outputs]
        return helper.make_graph(self.nodes, "graph", self.inputs, declared, self.initializers)

    def model(self, *outputs):
        domains = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        opsets = [helper.make_opsetid(domain, version) for domain, version in domains.items()]
        return helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=10, functions=self.functions)

    def load(self, *outputs, config=REFERENCE, **options):
        return neurun_py.load(self.model(*outputs).SerializeToString(), config, **options)

    def check(self, *outputs, config=REFERENCE, tolerance=1e-5):
        """Compare with ONNX Runtime on the feed, and return the session."""
        session = self.load(*outputs, config=config)
        assert_close(session.run(self.feed), run_onnxruntime(self.model(*outputs), self.feed), tolerance)
        return session


def compiled(*backends):
    """A config under which no step can fall back to `reference`."""
    return {"backends": list(backends or ["cpu"]), "fallback": False, "threads": 2}


def operations(session):
    """The operations of a session's steps, without those that only reorder data."""
    return [step["op"] for step in session.describe()["steps"] if step["op"] not in ("Transpose", "Permute", "Reshape")]
