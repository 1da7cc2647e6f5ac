"""`neurun warmup`: fill the cache, so that a later process, as in a container, starts at once."""

import argparse
import logging
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from neurun_py.cli import console, files, inputs, options
from neurun_py.compat.interpreter import Interpreter
from neurun_py.compat.onnx_loading import inferred_outputs
from neurun_py.errors import printable
from neurun_py.executable.interface import Variant
from neurun_py.executable.specs import Shape
from neurun_py.executable.targets import can_run
from neurun_py.runtime import chain, processor
from neurun_py.session import Session, inside
from neurun_py.session.cached import open_catalog
from neurun_py.session.ranges import Ranges, at_end, completed
from neurun_py.session.warming import Coverage, with_decoder_inputs, with_empty_caches

logger = logging.getLogger("neurun_py")


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare_model(parser)
    parser.add_argument("more", type=files.located, nargs="*", metavar="MODEL", help="further models")
    inputs.declare(parser)


def execute(arguments: argparse.Namespace) -> int:
    for model in [arguments.model, *arguments.more]:
        arguments.model, started = model, time.perf_counter()
        catalog = open_catalog(model, options.config_from(arguments.config, arguments.backend), arguments.threads)
        outputs = options.outputs_from(arguments)
        ranges = completed(arguments.shape, catalog.interface(Variant(outputs)).accepted, catalog.origin)
        if ranges and at_end(ranges, 0) == at_end(ranges, 1):  # for a service that loads it with these `shapes`
            _warm(arguments, Session(catalog, at_end(ranges, 0), outputs), {})
        _warm(arguments, Session(catalog, None, outputs), ranges)
        for cause in catalog.why_unstored():
            logger.warning(f"{catalog.origin}: {cause}, so only its kernels are stored, and each process plans again")
        console.result(f"{printable(str(model))}: ready after {time.perf_counter() - started:.1f} s")
    return 0


def _warm(arguments: argparse.Namespace, session: Session, ranges: Ranges) -> None:
    loaded = inside(session)
    loaded.checker.shapes(at_end(ranges, 1))
    ranges = with_decoder_inputs(loaded, ranges)
    given = _inputs(arguments, session, at_end(ranges, 0))
    feed = loaded.checked(given.feed(given.files[0] if given.files else None), ranges)
    coverage = Coverage(loaded, {name: array for name, array in feed.items() if name not in given.random})
    whole = {name: ranges.get(name, array.shape) for name, array in feed.items()}
    plans = coverage.cover(whole)
    if ranges and (first := with_empty_caches(loaded, whole)) != whole:
        plans = coverage.cover(first)
    for plan in plans:
        plan.executable.code.get()
    if not loaded.interface.resizable:
        inferred_outputs(loaded)  # for `InferenceSession.get_outputs`
    if can_run(processor.host(), processor.target().needs):
        assert coverage.example
        _run(arguments, session, {name: coverage.example[name].shape for name in ranges})


def _inputs(arguments: argparse.Namespace, session: Session, shapes: Mapping[str, Shape]) -> inputs.Inputs:
    return inputs.Inputs(arguments, [replace(spec, shape=shapes.get(spec.name, spec.shape)) for spec in session.inputs])


def _run(arguments: argparse.Namespace, session: Session, shapes: Mapping[str, Shape]) -> None:
    """A real run reaches the later stages as they are for this data."""
    given, loaded = _inputs(arguments, session, shapes), inside(session)
    for feed in map(given.feed, given.files) if given.files else [given.only()]:
        chain.run(loaded.plans, checked := loaded.checked(feed, shapes))
        if loaded.interface.resizable and not (shapes or arguments.outputs):
            _invoke(arguments, checked)


def _invoke(arguments: argparse.Namespace, feed: Mapping[str, np.ndarray]) -> None:
    """The `Interpreter` has plans of its own."""
    config = options.config_from(arguments.config, arguments.backend)
    interpreter = Interpreter(arguments.model, num_threads=arguments.threads, config=config)
    indices = dict.fromkeys(details["index"] for details in interpreter.get_input_details())
    arrays = dict(zip(indices, feed.values(), strict=True))
    for index, array in arrays.items():
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in arrays.items():
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    interpreter.invoke()  # by now its variables have values
