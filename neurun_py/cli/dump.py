"""`neurun dump`: where each operation runs, and why."""

import argparse
import functools
import json

from neurun_py import timing
from neurun_py.cli import files, inputs, options
from neurun_py.errors import ConfigError
from neurun_py.files.writing import check_target
from neurun_py.interrupts import imported
from neurun_py.session import inside, report, visits

FORMATS = ("lir", "json", "dot", "html")
PROFILE_SECONDS = 0.5


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare_model(parser, compiled=True)
    inputs.declare(parser)
    parser.add_argument("-f", "--format", choices=FORMATS, help="default: as the output's name ends, else lir")
    parser.add_argument("-o", "--output", type=files.located, metavar="FILE", help="default: stdout")
    parser.add_argument("-e", "--explain", action="store_true", help="lir: add names, types, reasons and offsets")
    parser.add_argument("-v", "--verbose", action="store_true", help="lir: add those, and the graph after each pass")
    parser.add_argument("--profile", action="store_true", help="html: show measured times instead of estimates")


def execute(arguments: argparse.Namespace) -> int:
    suffix = arguments.output.suffix.lower()[1:] if arguments.output else None
    form = arguments.format or (suffix if suffix in FORMATS else "lir")
    for option, serves in (("explain", "lir"), ("verbose", "lir"), ("profile", "html")):
        if getattr(arguments, option) and form != serves:
            raise ConfigError(f"--{option} is for --format {serves}, not {form}")
    if arguments.compiled and form in ("dot", "html"):
        raise ConfigError(f"--format {form} needs the model that a compiled file was made from")
    session = options.open_session(arguments)
    loaded = inside(session)
    if arguments.input or arguments.profile or loaded.is_bound or (arguments.compiled and arguments.shape):
        feed = inputs.one_feed(arguments, session, arguments.output)
        # A run shows the later stages as they are for this data. On random data a loop might not end.
        ran = visits.visits(loaded.plans, feed) if arguments.input or arguments.profile else []
    elif arguments.output:
        check_target(arguments.output, arguments.model)

    def html() -> str:
        page = imported("neurun_py.dump.page")
        if not arguments.profile:
            return page.render(visits.joined_sections(loaded.sections()))
        seconds = [time for each in ran for time in timing.profile(each.profile, PROFILE_SECONDS)]
        return page.render(visits.joined_visits(ran), seconds)

    explained = functools.partial(loaded.catalog.explained, with_passes=arguments.verbose)
    renderers = {
        "lir": lambda: report.lir(loaded.sections(), explained if arguments.verbose or arguments.explain else None),
        "json": lambda: json.dumps(session.describe(), indent=1),
        "dot": lambda: imported("neurun_py.dump.dot").render(visits.joined_sections(loaded.sections())),
        "html": html,
    }
    files.write_text(arguments.output, renderers[form]())
    return 0
