"""`neurun export-c`: a model as an object and a header, which need only the C library."""

import argparse
import re

from neurun_py import wording
from neurun_py.cli import compile, console, files, options
from neurun_py.errors import ConfigError, printable
from neurun_py.files.writing import replacing
from neurun_py.shipping import NATIVE, target_named
from neurun_py.shipping.orders import carried_out


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare_model(parser)
    compile.declare_values(parser)
    parser.add_argument("-o", "--output", type=files.located, default=".", metavar="FOLDER", help="default: here")
    parser.add_argument("--name", default="model", help="of the files, and before each name in C (default: model)")
    parser.add_argument("--target", default=NATIVE, metavar="NAME", help=compile.TARGETS_HELP)


def execute(arguments: argparse.Namespace) -> int:
    name, folder = arguments.name, arguments.output
    if not re.fullmatch(r"[A-Za-z]\w{0,99}", name, re.ASCII):
        raise ConfigError(f"--name: it takes letters, digits and underscores, a letter first, not {printable(name)!r}")
    order, target = compile.order_from(arguments), target_named(arguments.target)
    if order.config.threads not in (None, 1):
        raise ConfigError(f"{order.config.origin}: threads: an object for C runs on one thread")
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{printable(str(folder))}: it is not a folder")
    header, code = carried_out("c_export", order._replace(name=name), target)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / f"{name}.h") as first, replacing(folder / f"{name}.o") as second:
        first.write(header.encode())
        second.write(code)
    console.result(f"{printable(str(folder / name))}.h and .o: {target.name} ({wording.size(len(code))})")
    return 0
