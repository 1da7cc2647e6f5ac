"""`neurun warmup`: fill the cache, so that a later process, as in a container, starts at once."""

import argparse
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from neurun_py.cli import console, files, inputs, options
from neurun_py.compat.interpreter import Interpreter
from neurun_py.compat.onnx_loading import inferred_outputs
from neurun_py.errors import printable
from neurun_py.ir import Shape
from neurun_py.runtime import chain
from neurun_py.session import Session, inside
from neurun_py.session.loaded import LoadedModel
from neurun_py.session.warming import Ranges, at_end, compile_ranges


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare_model(parser)
    parser.add_argument("more", type=files.located, nargs="*", metavar="MODEL", help="further models")
    inputs.declare(parser)


def execute(arguments: argparse.Namespace) -> int:
    for model in [arguments.model, *arguments.more]:
        arguments.model = model
        started = time.perf_counter()
        ranges = options.ranges_for(model, arguments.shape, arguments.outputs)
        if at_end(ranges, "first") == at_end(ranges, "last"):  # for a service that loads it with these `shapes`
            fixed = argparse.Namespace(**{**vars(arguments), "shape": list(at_end(ranges, "first").items())})
            _run(arguments, options.open_session(fixed), {})
        if ranges:
            _warm_ranges(arguments, ranges)
        console.result(f"{printable(str(arguments.model))}: ready after {time.perf_counter() - started:.1f} s")
    return 0


def _warm_ranges(arguments: argparse.Namespace, ranges: Ranges) -> None:
    session = options.open_session(argparse.Namespace(**{**vars(arguments), "shape": []}))
    loaded = inside(session)
    loaded.checker.shapes(at_end(ranges, "last"))
    given = _inputs(arguments, session, loaded.checker.shapes(at_end(ranges, "first")))
    feed = given.feed(given.files[0] if given.files else None)
    others = {
        name: np.asarray(feed[name], spec.dtype) for name, spec in loaded.plans.specs.items() if name not in ranges
    }
    if not loaded.interface.resizable:
        inferred_outputs(loaded)
    _run(arguments, session, compile_ranges(loaded.plans, ranges, others))


def _inputs(arguments: argparse.Namespace, session: Session, shapes: Mapping[str, Shape]) -> inputs.Inputs:
    return inputs.Inputs(arguments, [replace(spec, shape=shapes.get(spec.name, spec.shape)) for spec in session.inputs])


def _run(arguments: argparse.Namespace, session: Session, shapes: Mapping[str, Shape]) -> None:
    """A real run reaches the later stages as they are for this data."""
    given, loaded = _inputs(arguments, session, shapes), inside(session)
    for feed in map(given.feed, given.files) if given.files else [given.only()]:
        chain.run(loaded.plans, loaded.checked(feed, shapes))
        if loaded.variables and not shapes:  # a stream has plans of its own
            stream = session.stream()
            stream.run(feed)
            stream.run(feed)
        if not (shapes or arguments.outputs):
            _warm_adapter(arguments, loaded, feed)


def _warm_adapter(arguments: argparse.Namespace, loaded: LoadedModel, feed: Mapping[str, np.ndarray]) -> None:
    """The adapters need more of a model than `load` does, and the `Interpreter` has plans of its own."""
    if not loaded.interface.resizable:
        inferred_outputs(loaded)
        return
    interpreter = Interpreter(arguments.model, config=loaded.catalog.compiler.config)
    indices = dict.fromkeys(details["index"] for details in interpreter.get_input_details())
    arrays = dict(zip(indices, loaded.checked(feed).values(), strict=True))
    for index, array in arrays.items():
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in arrays.items():
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    interpreter.invoke()  # by now its variables have values
