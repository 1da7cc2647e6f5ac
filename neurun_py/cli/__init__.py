"""The `neurun` command. Results go to stdout; progress and errors go to stderr."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from neurun_py import __version__
from neurun_py.cli import console
from neurun_py.errors import NeurunError, needing_packages

# Each is a module of this package, with `declare(parser)` and `execute(arguments) -> exit status`.
# Only the one that is asked for is imported.
COMMANDS = {
    "run": "run a model on one input or on many",
    "dump": "show where each operation runs, as LIR text, JSON, DOT or a page",
    "bench": "time a model, whole or step by step",
    "compare": "find the first operation at which two placements, or two runtimes, part",
    "tune": "measure, and write the fastest placement as a config",
    "warmup": "compile a model into the cache, so that later processes start at once",
    "compile": "write a model as one file that runs with numpy alone",
    "export-c": "write a model as an object and a header for C",
    "cache": "show what the cache holds, or clear it",
    "backends": "list the installed backends",
    "check": "run the conformance cases against a backend",
    "export-tosa": "write a model as TOSA",
}

ERROR = 2  # as argparse's. A command returns 1 for a finding: a difference, or a failed case.
INTERRUPTED = 130
BROKEN_PIPE = 141


def _parser(wanted: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="neurun",
        description="Run a .tflite, .circle, .onnx or .tosa model, or an nnpackage, across several backends.",
        epilog="Try: neurun run sample:digits.tflite --input sample:seven.png",
    )
    parser.add_argument("--version", action="version", version=f"neurun-py {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == wanted:
            module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            module.declare(command)
            command.add_argument("-q", "--quiet", action="store_true", help="show no progress and no notes")
            command.add_argument("--traceback", action="store_true", help="show where an error arose")
            command.set_defaults(execute=module.execute)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        with needing_packages():
            parser = _parser(words[0] if words else None)
        arguments = parser.parse_args(words)
        if "execute" not in arguments:
            parser.print_help(sys.stderr)
            return ERROR
        with console.reporting(arguments.quiet), needing_packages():
            status = arguments.execute(arguments)
            sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        console.error("interrupted")
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Without this, Python complains when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (NeurunError, OSError, MemoryError) as error:
        if "--traceback" in words:
            raise
        console.error("there is not enough memory" if isinstance(error, MemoryError) else str(error))
        return ERROR
