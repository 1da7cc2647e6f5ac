"""What a command shows: notes, warnings, errors and progress on stderr, and tables for stdout."""

import io
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

logger = logging.getLogger("neurun_py")

ERASE_LINE = "\r\x1b[K"
SECONDS_BETWEEN_REDRAWS = 0.1
SECONDS_BETWEEN_LOG_LINES = 5.0


def _say(text: str) -> None:
    print(f"{ERASE_LINE if sys.stderr.isatty() else ''}{text}", file=sys.stderr, flush=True)


def error(message: str) -> None:
    _say(f"neurun: error: {message}")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(f"neurun: {'warning: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}")


@contextmanager
def reporting(quiet: bool = False) -> Iterator[None]:
    """Show the library's log, which includes the progress of kernel compilation."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may not fit the terminal's encoding
    handler, level = _Handler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class Progress:
    """A counter: redrawn in place on a terminal, and a line every few seconds in a log."""

    def __init__(self, activity: str, total: int) -> None:
        self._activity, self._total, self._done = activity, total, 0
        self._started = self._shown = time.monotonic()
        self._wanted = total > 1 and logger.isEnabledFor(logging.INFO)
        self._in_place = sys.stderr.isatty()

    def advance(self) -> None:
        self._done += 1
        now = time.monotonic()
        interval = SECONDS_BETWEEN_REDRAWS if self._in_place else SECONDS_BETWEEN_LOG_LINES
        if not self._wanted or (now - self._shown < interval and self._done < self._total):
            return
        self._shown = now
        spent = now - self._started
        counted = f"neurun: {self._activity}: {self._done} of {self._total}"
        if self._done >= self._total:
            _say(f"{counted} in {spent:.1f} s")
            return
        line = f"{counted}, about {spent / self._done * (self._total - self._done):.0f} s left"
        print(f"{ERASE_LINE}{line}" if self._in_place else f"{line}\n", end="", file=sys.stderr, flush=True)


def result(text: str) -> None:
    """Print to stdout, clear of a progress line on the same terminal."""
    if sys.stderr.isatty() and sys.stdout.isatty():
        print(ERASE_LINE, end="", file=sys.stderr, flush=True)
    print(text, flush=True)


def table(rows: Sequence[Sequence[object]], alignments: str) -> str:
    """Columns two spaces apart, each aligned by its `<` or `>`."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True)).rstrip()
        for row in cells
    )
