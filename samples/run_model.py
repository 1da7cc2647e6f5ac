"""Run a model across both backends, and print its LIR, its answer and its time.

With no arguments, it classifies a drawn 7 with the small CNN that ships in the package.
"""

import argparse
import logging
import sys
import timeit
from importlib.resources import files
from pathlib import Path

import numpy as np

import neurun_py
from neurun_py.cli import inputs, options
from neurun_py.session.ranges import completed

DATA = files("neurun_py") / "data"
# The keys of a YAML config, as a dict: convolutions in NCHW, and the rest in NHWC.
MIXED = {"backends": ["cpu", "acl_like", "reference"], "ops": {"Conv2D": "acl_like"}, "fallback": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", metavar="MODEL", help="default: the digit classifier")
    parser.add_argument("--config", type=Path, metavar="FILE", help="default: Conv2D on acl_like, the rest on cpu")
    parser.add_argument("--verbose", action="store_true", help="add types, reasons, offsets and each pass to the LIR")
    options.declare_shape(parser)
    inputs.declare(parser)  # --input and its companions, as `neurun run` has them
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("neurun_py.compile").setLevel(logging.INFO)  # a first run compiles kernels, and says so

    model = arguments.model or str(DATA / "digits.tflite")
    config = arguments.config or MIXED
    session = neurun_py.load(model, config)
    if arguments.shape:  # one without a name is for the open inputs of its rank
        shapes = completed(arguments.shape, session.inputs, model)
        session = neurun_py.load(model, config, shapes=shapes)
    if not arguments.model and not arguments.input and arguments.seed is None:
        arguments.input = [str(DATA / "seven.png")]
    feed = inputs.Inputs(arguments, session.inputs).only()  # a dict of numpy arrays by input name
    outputs = session.run(feed)

    print(session.lir(verbose=arguments.verbose))
    print(f"\nInput: {', '.join(arguments.input) or 'random values'}")
    for name, values in outputs.items():
        if values.size:
            best = int(np.argmax(values))
            print(f"Answer: output {name!r} of shape {values.shape} is largest at {best} ({values.flat[best]:.4g})")
    seconds = min(timeit.repeat(lambda: session.run(feed), number=1, repeat=20))
    print(f"Time: {seconds * 1e3:.3f} ms (the best of 20 runs)")


if __name__ == "__main__":
    try:
        main()
    except neurun_py.NeurunError as error:
        sys.exit(f"error: {error}")
