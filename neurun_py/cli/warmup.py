"""`neurun warmup`: fill the kernel cache, so that a later process, as in a container, starts at once."""

import argparse
import time

from neurun_py.cli import console, files, inputs, options
from neurun_py.errors import printable


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare_model(parser)
    parser.add_argument("more", type=files.located, nargs="*", metavar="MODEL", help="further models")
    inputs.declare(parser)


def execute(arguments: argparse.Namespace) -> int:
    for model in [arguments.model, *arguments.more]:
        arguments.model = model
        started = time.perf_counter()
        session = options.open_session(arguments)
        given = inputs.Inputs(arguments, session.inputs)
        for feed in map(given.feed, given.files) if given.files else [given.only()]:
            session.run(feed)
        console.result(f"{printable(str(arguments.model))}: ready after {time.perf_counter() - started:.1f} s")
    return 0
