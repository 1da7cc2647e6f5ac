"""`neurun tune`: measure, and write the fastest placement and precisions as an ordinary config."""

import argparse
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from neurun_py import tuning, wording
from neurun_py.cli import console, files, inputs, options
from neurun_py.config import Config, model_digest
from neurun_py.config.writing import as_yaml
from neurun_py.errors import InputError, printable
from neurun_py.session import Session, config_of, inside
from neurun_py.session.visits import visits
from neurun_py.tuning import precisions

logger = logging.getLogger("neurun_py")

_ENOUGH_SAMPLES = 5


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare_model(parser)
    inputs.declare(parser)
    parser.add_argument("-o", "--output", type=files.located, metavar="FILE", help="the config (default: stdout)")
    parser.add_argument(
        "--seconds", type=options.at_least(0, float), default=1.0, metavar="S", help="for each measurement (default: 1)"
    )
    parser.add_argument(
        "--tolerance",
        type=options.at_least(0, float),
        metavar="T",
        help="also choose each layer's precision, so that on the samples of --input the outputs stay this close to "
        "those of float32, as a share of max(1, the largest value)",
    )


def _by_name(entries: Mapping[int | str, Any]) -> dict[int | str, Any]:
    return {key: value for key, value in entries.items() if isinstance(key, str)}


def _judge(arguments: argparse.Namespace, session: Session) -> precisions.Judge:
    if not arguments.input:
        raise InputError("--tolerance needs real samples, such as a folder of them, in --input")
    samples = inputs.samples(arguments, session, arguments.output)
    if len(samples) < _ENOUGH_SAMPLES:
        logger.warning(f"with {wording.counted(len(samples), 'sample')}, other inputs may well exceed the tolerance")
    return precisions.Judge(session, samples, arguments.tolerance)


def execute(arguments: argparse.Namespace) -> int:
    config = options.config_from(arguments.config, arguments.backend)
    if config.tuned_for:
        logger.info(f"{config.origin} was tuned before, so its pins by index are measured afresh")
        kept = config.precisions if arguments.tolerance is None else _by_name(config.precisions)
        config = replace(config, tuned_for=None, nodes=_by_name(config.nodes), precisions=kept)
    session = options.open_session(arguments, config)
    judge = None if arguments.tolerance is None else _judge(arguments, session)
    feed = judge.timed if judge else inputs.one_feed(arguments, session, arguments.output)
    found = judge and precisions.search(judge, config_of(session), arguments.seconds)
    stages = [tuning.Workload(each.imported, each.feed, each.count) for each in visits(inside(session).plans, feed)]
    config = found.config if found else config_of(session)
    tuned = tuning.tune(stages, config, arguments.seconds, judge.passes if judge else None)

    winner = tuned.winner
    rows = [[printable(c.title), wording.duration(c.seconds), "<- chosen" * (c is winner)] for c in tuned.contenders]
    race = console.table(rows, "<><")
    shapes = ", ".join(f"{name} {wording.shape(array.shape)}" for name, array in feed.items())
    accuracy = _accuracy(judge, found, winner.config) if judge and found else []
    heading = [
        f"Written by `neurun tune` for {arguments.model.name}, with {shapes or 'no inputs'}, "
        f"on {wording.counted(winner.programs[0].plan.threads, 'thread')}.",
        "The median time of a run on that machine:",
        *(f"  {line}" for line in race.split("\n")),
        *accuracy,
    ]
    chosen = replace(winner.config, tuned_for=model_digest(arguments.model))
    remarks = {"nodes": tuned.remarks, "precisions": found.remarks if found else {}}
    files.write_text(arguments.output, as_yaml(chosen, heading, remarks))
    if arguments.output:
        console.result("\n".join([race, *accuracy, f"wrote {printable(str(arguments.output))}"]))
    return 0


def _accuracy(judge: precisions.Judge, found: precisions.Chosen, config: Config) -> list[str]:
    return [
        f"Narrower than float32: {len(found.remarks)} of the {wording.counted(found.layers, 'layer')} that would gain.",
        f"On {wording.counted(len(judge.samples), 'sample')} the outputs move by up to {judge.largest(config):.2g}, "
        f"within a tolerance of {judge.tolerance:g}.",
    ]
