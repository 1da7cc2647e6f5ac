"""`neurun tune`: measure, and write the fastest placement as an ordinary config."""

import argparse
import logging
from dataclasses import replace

from neurun_py import tuning, wording
from neurun_py.cli import console, files, inputs, options
from neurun_py.config import model_digest
from neurun_py.config.writing import as_yaml
from neurun_py.errors import printable
from neurun_py.session import config_of, inside
from neurun_py.session.visits import visits

logger = logging.getLogger("neurun_py")


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare_model(parser)
    inputs.declare(parser)
    parser.add_argument("-o", "--output", type=files.located, metavar="FILE", help="the config (default: stdout)")
    parser.add_argument(
        "--seconds", type=options.at_least(0, float), default=1.0, metavar="S", help="for each measurement (default: 1)"
    )


def execute(arguments: argparse.Namespace) -> int:
    config = options.config_from(arguments.config, arguments.backend)
    if config.tuned_for:
        logger.info(f"{config.origin} was tuned before, so its pins by index are measured afresh")
        config = replace(config, tuned_for=None, nodes={k: v for k, v in config.nodes.items() if isinstance(k, str)})
    session = options.open_session(arguments, config)
    feed = inputs.one_feed(arguments, session, arguments.output)
    stages = [tuning.Workload(each.imported, each.feed, each.count) for each in visits(inside(session).plans, feed)]
    tuned = tuning.tune(stages, config_of(session), arguments.seconds)

    winner = tuned.winner
    rows = [[printable(c.title), wording.duration(c.seconds), "<- chosen" * (c is winner)] for c in tuned.contenders]
    race = console.table(rows, "<><")
    shapes = ", ".join(f"{name} {wording.shape(array.shape)}" for name, array in feed.items())
    heading = [
        f"Written by `neurun tune` for {arguments.model.name}, with {shapes or 'no inputs'}, "
        f"on {wording.counted(winner.programs[0].plan.threads, 'thread')}.",
        "The median time of a run on that machine:",
        *(f"  {line}" for line in race.split("\n")),
    ]
    chosen = replace(winner.config, tuned_for=model_digest(arguments.model))
    files.write_text(arguments.output, as_yaml(chosen, heading, tuned.remarks))
    if arguments.output:
        console.result(f"{race}\nwrote {printable(str(arguments.output))}")
    return 0
