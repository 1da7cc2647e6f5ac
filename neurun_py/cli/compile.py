"""`neurun compile`: a model as one file that runs with numpy alone."""

import argparse
from dataclasses import replace

from neurun_py import wording
from neurun_py.cli import console, files, inputs, options
from neurun_py.errors import ConfigError, printable
from neurun_py.executable.targets import TARGETS
from neurun_py.shipping import NATIVE, write_compiled
from neurun_py.shipping.orders import Order

TARGETS_HELP = f"{NATIVE} (the default), {', '.join(TARGETS)}"


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare_model(parser)
    declare_values(parser)
    parser.add_argument(
        "-o", "--output", type=files.located, metavar="FILE", help="default: the model's name, as .neurun, here"
    )
    parser.add_argument("--target", action="append", metavar="NAME", help=f"once for each: {TARGETS_HELP}")


def declare_values(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME=VALUE",
        help="an input that is a setting, such as an axis: a number or a .npy",
    )


def order_from(arguments: argparse.Namespace) -> Order:
    config = options.config_from(arguments.config, arguments.backend)
    config = replace(config, threads=arguments.threads) if arguments.threads else config
    values = {}
    for given in arguments.input:
        name, _, value = given.rpartition("=")
        if not name:
            raise ConfigError(f"--input takes NAME=VALUE here, not {printable(given)}")
        values[name] = inputs.number_or_array(value)
    return Order(arguments.model, config, arguments.shape, options.outputs_from(arguments), values)


def execute(arguments: argparse.Namespace) -> int:
    path = arguments.output or files.located(f"{arguments.model.absolute().stem}.neurun")
    builds = write_compiled(order_from(arguments), path, arguments.target or [NATIVE])
    sizes = ", ".join(f"{build.target} ({wording.size(build.nbytes)})" for build in builds)
    console.result(f"{printable(str(path))}: {sizes}")
    return 0
