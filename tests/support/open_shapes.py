"""Checks of plans that serve a range of shapes."""

import contextlib
import logging
import zlib
from unittest import mock

import numpy as np

from neurun_py import ModelError
from support.compare import assert_close, random_pins
from support.onnx_builder import REFERENCE
from support.peers import run_onnxruntime
from support.random_onnx import open_graph

_ABSURD_SIZES = (-5, 0, 1, 2, 7, 1000, 1 << 40)


def with_typical_sizes(kind, seed=0):
    """A context. Under "absurd", each open value has a typical one at random, whatever its bounds and its parts."""

    def absurd(trace, terms):
        return _ABSURD_SIZES[zlib.crc32(repr((seed, terms)).encode()) % len(_ABSURD_SIZES)]

    return (
        mock.patch("neurun_py.ir.symbolic.Trace.typical_of", absurd) if kind == "absurd" else contextlib.nullcontext()
    )


@contextlib.contextmanager
def no_plan_for_each_shape():
    """Fail where an exception under open shapes has been answered by a plan for each shape, in any stage."""
    logger, handler, causes = logging.getLogger("neurun_py.plans"), logging.Handler(), []
    handler.emit, level = lambda record: causes.append(record.getMessage()), logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    assert causes == []


def config_for(placement, b, seed=0):
    configs = {"mixed": {**random_pins(len(b.nodes), seed), "fallback": True}, "reference": REFERENCE}
    return configs.get(placement, {"backends": [placement, "reference"]})


def check_open_graph(seed, placement, shapes, margins=(0, 0, 0)):
    b, outputs, feed = open_graph(seed, margins=margins)
    session, compared = b.load(*outputs, config=config_for(placement, b, seed), threads=2), 0
    with no_plan_for_each_shape():
        for shape in shapes:
            given, expected = feed(*shape), None
            with contextlib.suppress(Exception):  # the graph need not be valid for every shape
                expected = run_onnxruntime(b.model(*outputs), given)
            if expected and (min(shape) > 7 or _is_defined(session, given)):
                assert_close(session.run(given), expected, label=str(shape))
                compared += 1
    assert compared


def _is_defined(session, feed):
    """ONNX Runtime makes up a result for a window that is larger than its image, and for the mean of nothing."""
    with contextlib.suppress(ModelError):
        results = session.run(feed).values()
        return feed["x"].size or all(np.isfinite(each).all() for each in results)
