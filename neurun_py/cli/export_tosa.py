"""`neurun export-tosa`: write a model as a TOSA 1.0 flatbuffer."""

import argparse
from pathlib import Path

from neurun_py.cli import console, options
from neurun_py.config import Config
from neurun_py.errors import InputError, UnsupportedError, printable
from neurun_py.files.writing import check_target, replacing
from neurun_py.session import inside
from neurun_py.tosa.export import export


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare_model(parser, placement=False)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the .tosa file to write")


def execute(arguments: argparse.Namespace) -> int:
    check_target(arguments.output, arguments.model)
    # Lowering for this backend optimises the graph, and gives the reason for each node that has no mapping.
    session = options.open_session(arguments, Config(backends=["tosa_ref"], origin="export-tosa"))
    loaded = inside(session)
    if not loaded.is_bound:
        raise InputError(f"{loaded.origin}: open dimensions of its inputs decide its plan; give --shape")
    if not ((chosen := loaded.sections()[0].chosen) and chosen.plan.is_whole and not chosen.plan.by_value):
        cause = "a shape, a branch or a loop in it depends on data, which a TOSA export cannot hold"
        raise UnsupportedError(f"{loaded.origin}: {cause}; --outputs cuts the model before that")
    data = export(loaded.current().lowered.graph)
    with replacing(arguments.output) as stream:
        stream.write(data)
    console.result(f"{printable(str(arguments.output))}: TOSA 1.0, {len(data):,} bytes")
    return 0
