"""Checks of the kernels that both compiled backends share, against the definitions and in a guarded arena."""

import os
from unittest import mock

import numpy as np

from neurun_py.compiler.program import build_program
from neurun_py.runtime.executor import Executor
from support.compare import assert_close, assert_equal
from support.ir_graphs import Net, feed_for, interpret


def guarded_program(graph, backend="cpu", threads=3):
    """The graph as written. Every kernel is cut among the threads, however small it is."""
    with (
        mock.patch.dict(os.environ, NEURUN_GUARD_ARENA="1"),
        mock.patch("neurun_py.kernels.rule.LEAST_SECONDS_FOR_A_THREAD", 1e-12),
    ):
        config = {"backends": [backend], "threads": threads, "optimize": False, "passes": {"fuse_steps": True}}
        return build_program(graph, config)


def check_graph(graph, feed=None, tolerance=1e-5, backend="cpu"):
    """The results are right, and the same to the bit on one thread as on three. Returns the plan's steps."""
    feed = feed_for(graph) if feed is None else feed
    expected = interpret(graph, feed)
    program = guarded_program(graph, backend)
    results = program.run(feed)
    assert_close(results, expected, tolerance)
    alone = Executor(program.executable, "graph", threads=1)
    assert_equal(alone.run({name: np.asarray(feed[name]) for name in program.plan.graph.inputs}, []), results)
    return program.plan.steps


def node_graph(op, *arrays, constant=()):
    """A graph of one node, and its feed. The inputs whose numbers are in `constant` are constants."""
    net = Net()
    inputs = [x if n in constant else net.input(*x.shape, dtype=x.dtype) for n, x in enumerate(arrays)]
    results = net(op, *inputs)
    graph = net.done(*(results if isinstance(results, tuple) else [results]))
    return graph, dict(zip(graph.inputs, [x for n, x in enumerate(arrays) if n not in constant], strict=True))


def check_node(op, *arrays, constant=(), **options):
    return check_graph(*node_graph(op, *arrays, constant=constant), **options)


def values(*shape, dtype=np.float32, seed=0):
    """Floats from -3 to 3, or integers and bools of the whole range."""
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "fc":
        return np.asarray(rng.uniform(-3, 3, shape), dtype)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(rng.integers(least, most, shape, dtype, endpoint=True))
