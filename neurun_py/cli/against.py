"""`neurun compare --against`: a model here and on ONNX Runtime or LiteRT."""

import statistics
import time
from collections.abc import Callable, Sequence

from neurun_py import timing, wording
from neurun_py.conformance.difference import difference, largest_deviation
from neurun_py.conformance.peers import PEERS, Arrays, Peer
from neurun_py.errors import NeurunError, printable
from neurun_py.session import Session, inside

ROUNDS, TURN_SECONDS = 3, 0.1
PAUSE_SECONDS = 0.05  # a runtime's threads spin for a while after a run, and would take a core from the other


def report(session: Session, feed: Arrays, against: str, name: str, tolerance: float) -> tuple[list[str], bool]:
    """The lines, and whether an output differs."""
    loaded = inside(session)
    peer = PEERS[against](loaded.catalog.compiler.files, loaded.model, feed, loaded.catalog.threads)
    ours = session.run(feed)
    with peer.blamed():
        run = peer.usual()
        usual, exact = run(), peer.exact()
    theirs = exact or usual
    problems = {output: difference(array, theirs[output], tolerance) for output, array in ours.items()}
    lines = [f"{name} against {peer.name}" + ("'s reference kernels" if exact else "")]
    lines += [f'output "{printable(output)}": {problem or "agrees"}' for output, problem in problems.items()]
    differs, within = any(problems.values()), f"within {largest_deviation(ours, theirs):.2g}"
    try:
        count, parting = _parting(session, peer, feed, tolerance)
    except NeurunError as error:
        lines += [] if differs else [f"The outputs agree {within}."]
        lines.append(f"Inner tensors could not be compared: {str(error).removeprefix(f'{loaded.origin}: ')}")
    else:
        if parting:
            lines += [] if differs else [f"The outputs agree {within}, but an inner tensor does not."]
            lines += [*parting, f'  The manual lists known cases under "Where we differ from {peer.name}".']
        elif differs:
            lines.append("No single node differs, so a step that one of the two runtimes fuses does.")
        else:
            lines.append(f"All {count} tensors agree; the outputs {within}.")
    for output, array in ours.items():
        if exact and (problem := difference(array, usual[output], tolerance)):
            lines.append(f'Against its default kernels, output "{printable(output)}": {problem}')
    with peer.blamed():
        own, other = _seconds([lambda: session.run(feed), run])
    threads = wording.counted(loaded.catalog.threads, "thread")
    lines.append(
        f"A run takes {wording.duration(own)} on neurun-py and {wording.duration(other)} on {peer.name} with its "
        f"defaults, a ratio of {own / other:.2f} ({threads})."
    )
    return lines, differs


def _parting(session: Session, peer: Peer, feed: Arrays, tolerance: float) -> tuple[int, list[str]]:
    """How many tensors were compared, and the lines on the first that differs."""
    loaded = inside(session)
    if not (makers := loaded.model.makers()):
        return 0, []
    with peer.blamed():
        theirs = peer.tensors(makers)
    exposed = Session(loaded.catalog, loaded.shapes, list(makers))
    ours = exposed.run({spec.name: feed[spec.name] for spec in exposed.inputs})
    for tensor, node in makers.items():
        if problem := difference(ours[tensor], theirs[tensor], tolerance):
            return len(makers), [f"They part at {node}.", f'  tensor "{printable(tensor)}": {problem}']
    return len(makers), []


def _seconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples, strict=True):
            time.sleep(PAUSE_SECONDS)
            times += timing.interleaved([call], TURN_SECONDS)[0]
    return list(map(statistics.median, samples))
