"""`neurun run`: a model on one input, or on many."""

import argparse
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from neurun_py.cli import ERROR, console, files, inputs, labels, options, results
from neurun_py.errors import ConfigError, InputError, printable
from neurun_py.executable.records import JSON_VERSION
from neurun_py.files.writing import check_target
from neurun_py.session import Session, inside
from neurun_py.session.report import report_of

logger = logging.getLogger("neurun_py")


def declare(parser: argparse.ArgumentParser) -> None:
    options.declare_model(parser, compiled=True)
    inputs.declare(parser)
    group = parser.add_argument_group("results")
    group.add_argument(
        "-o", "--output", type=files.located, metavar="PATH", help="a .npz or .npy; for many inputs, a folder"
    )
    group.add_argument("--skip-existing", action="store_true", help="leave out inputs whose result is in that folder")
    group.add_argument("--labels", type=files.located, metavar="FILE", help="class names (default: the model's own)")
    group.add_argument("--top", type=options.at_least(1), metavar="K", help="classes to show (default: 5; of many, 1)")
    group.add_argument("--json", action="store_true", help="print a line of JSON for each run")


def execute(arguments: argparse.Namespace) -> int:
    names = labels.read(arguments.labels) if arguments.labels else None
    session = options.open_session(arguments)
    given = inputs.Inputs(arguments, session.inputs)
    if arguments.skip_existing and not (arguments.output and given.many):
        raise ConfigError("--skip-existing needs many inputs and an --output folder")
    runner = _Runner(session, arguments, names, arguments.top or (1 if given.many else 5))
    if given.many:
        return _run_many(runner, given, arguments)
    if arguments.output:
        _check_single_target(arguments.output, session, [arguments.model, *given.paths])
    if not arguments.input and arguments.seed is None and session.inputs:
        logger.info("there is no --input, so the inputs are random, from seed 0")
    summary = runner.run(given.only(), given.files[0] if given.files else None, arguments.output)
    console.result(json.dumps({"version": JSON_VERSION, **summary}) if arguments.json else results.as_text(summary))
    return 0


class _Runner:
    def __init__(self, session: Session, arguments: argparse.Namespace, names: list[str] | None, top: int) -> None:
        self._session = session
        self._labels = labels.parse(session.labels, "the model's labels") if session.labels and not names else names
        self._labels_origin = printable(str(arguments.labels)) if names else None
        self._top = top
        self._reading: results.Reading | None = None

    def run(self, feed: inputs.Feed, source: Path | None, target: Path | None) -> results.Summary:
        try:
            outputs = self._session.run(feed)
        except InputError as error:
            raise InputError(f"{printable(str(source))}: {error}" if source else str(error)) from None
        self._reading = self._reading or results.Reading(
            self._session.outputs, self._labels or (), self._top, self._labels_origin, self._detector(feed)
        )
        summary = self._reading.summarise(outputs)
        if target:
            files.write_arrays(target, outputs)
        return summary

    def _detector(self, feed: Mapping[str, np.ndarray]) -> list[str]:
        """The outputs that are a detector's boxes, classes, scores and count, in that order."""
        loaded = inside(self._session)
        return list(report_of(loaded.plans.choose(loaded.checked(feed))).detections)


def _check_single_target(target: Path, session: Session, sources: Sequence[Path]) -> None:
    check_target(target, *sources)
    if target.suffix.lower() == ".npy" and len(session.outputs) != 1:
        raise ConfigError(f"{printable(str(target))}: a .npy cannot hold {len(session.outputs)} outputs; name a .npz")
    if target.suffix.lower() not in (".npy", ".npz") and (target.is_file() or not target.exists()):
        raise ConfigError(f"{printable(str(target))}: --output writes a .npz or a .npy; for text, use --json")


def _run_many(runner: _Runner, given: inputs.Inputs, arguments: argparse.Namespace) -> int:
    """A file that fails is reported, and does not stop the others."""
    targets = _targets(given.files, arguments.output) if arguments.output else dict.fromkeys(given.files)
    waiting = {path: to for path, to in targets.items() if not (arguments.skip_existing and to and to.exists())}
    if len(waiting) < len(targets):
        logger.info(f"{len(targets) - len(waiting)} of {len(targets)} results are there already")
    progress = console.Progress("inputs", len(waiting))
    failures = 0
    for path, target in waiting.items():
        try:
            summary = runner.run(given.feed(path), path, target)
        except InputError as error:
            if not str(error).startswith(printable(str(path))):
                raise  # not this file's fault, so every other would fail too
            console.error(str(error))
            failures += 1
        else:
            line = f"{printable(str(path))}\t{results.as_line(summary)}"
            console.result(
                json.dumps({"version": JSON_VERSION, "input": str(path), **summary}) if arguments.json else line
            )
        progress.advance()
    if failures:
        console.error(f"{failures} of {len(waiting)} inputs failed")
    return ERROR if failures else 0


def _targets(sources: Sequence[Path], folder: Path) -> dict[Path, Path | None]:
    """`photos/a/b.jpg` gives `folder/a/b.jpg.npz`, so that no two inputs share a result."""
    origin = printable(str(folder))
    if folder.suffix.lower() in (".npz", ".npy") or folder.is_file():
        raise ConfigError(f"{origin}: for many inputs, --output is a folder, which gets a .npz for each")
    absolute = {source: Path(os.path.abspath(source)) for source in sources}
    inside = Path(os.path.abspath(folder))
    # Results of an earlier run, in a folder among the inputs, are no inputs.
    absolute = {source: path for source, path in absolute.items() if not _is_result(path, inside)}
    if not absolute:
        raise ConfigError(f"{origin}: it holds the inputs too; name another folder for the results")
    root = os.path.commonpath([path.parent for path in absolute.values()])
    targets = {source: folder / f"{path.relative_to(root)}.npz" for source, path in absolute.items()}
    try:
        for parent in {target.parent for target in targets.values()}:
            parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"{origin}: cannot make the folder: {error.strerror}") from None
    return {**targets}


def _is_result(path: Path, folder: Path) -> bool:
    return path.is_relative_to(folder) and path.suffix == ".npz" and Path(path.stem).suffix.lower() in inputs.SUFFIXES
