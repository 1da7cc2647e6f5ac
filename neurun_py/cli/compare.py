"""`neurun compare`: the first operation at which two placements, or two runtimes, part."""

import argparse
from typing import Any

from neurun_py.cli import against, console, inputs, options
from neurun_py.config import Config
from neurun_py.conformance.divergence import compare
from neurun_py.conformance.peers import PEERS
from neurun_py.errors import ConfigError, printable
from neurun_py.session import config_of, inside
from neurun_py.session.visits import visits

# What a placement is held against where no second one is given: every operation as the file has it, in numpy.
REFERENCE = Config(backends=["reference"], optimize=False, origin="reference")


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare_model(parser, placement=False)
    group = parser.add_argument_group("placements", "Give two, or one to compare with `reference`, or none.")
    side: dict[str, Any] = {"dest": "sides", "action": "extend", "nargs": "+", "default": []}
    group.add_argument("-c", "--config", type=lambda f: (f, None), metavar="FILE", help=options.CONFIG_HELP, **side)
    group.add_argument("-b", "--backend", type=lambda name: (None, name), metavar="NAME", help="one backend", **side)
    group.add_argument("--against", choices=PEERS, help="compare one placement with this runtime, and time both")
    inputs.declare(parser)
    options.declare_tolerance(parser)


def execute(arguments: argparse.Namespace) -> int:
    if len(arguments.sides) > 2:
        raise ConfigError(f"compare takes two placements, not {len(arguments.sides)}")
    sides = [(printable(file or backend), options.config_from(file, backend)) for file, backend in arguments.sides]
    names, configs = zip(*[*(sides or [("default", Config())]), (REFERENCE.origin, REFERENCE)][:2], strict=True)
    if arguments.against:
        return _against_peer(arguments, names[0], configs[0])
    sessions = [options.open_session(arguments, config) for config in configs]
    session = sessions[0]
    feed = inputs.one_feed(arguments, session)
    stages = [(each.imported, each.feed) for each in visits(inside(session).plans, feed, last_too=True)]
    results = [each.run(feed) for each in sessions]
    found = compare(stages, results, [config_of(s) for s in sessions], arguments.tolerance)
    lines = [f"{names[0]} against {names[1]}"]
    lines += [f'output "{printable(name)}": {problem or "agrees"}' for name, problem in found.outputs.items()]
    differs = any(found.outputs.values())
    if parting := found.parting:
        fused = ", and only when it is fused" if parting.only_when_fused else ""
        lines += [
            f"They part at {parting.node}{fused}.",
            f'  tensor "{printable(parting.tensor)}": {parting.difference}',
        ]
        lines += [f"  {name}: {printable(place)}" for name, place in zip(names, parting.places, strict=True)]
    elif differs:
        lines.append("No single operation differs, so a pass or a fused step does: switch those off under `passes`.")
    else:
        lines.append(f"All {found.tensors} tensors agree; the outputs within {found.largest_deviation:.2g}.")
    console.result("\n".join(lines))
    return 1 if differs or parting else 0


def _against_peer(arguments: argparse.Namespace, name: str, config: Config) -> int:
    if len(arguments.sides) > 1 or arguments.outputs:
        raise ConfigError("--against compares the whole model under one placement; give no second, and no --outputs")
    session = options.open_session(arguments, config)
    feed = inputs.one_feed(arguments, session)
    lines, differs = against.report(session, feed, arguments.against, name, arguments.tolerance)
    console.result("\n".join(lines))
    return int(differs)
