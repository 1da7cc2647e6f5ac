"""Has work done for a target. The compiler's target is fixed at import, so any other gets a process of its own."""

import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neurun_py.config import Config
from neurun_py.errors import BackendError, NeurunError
from neurun_py.executable.targets import Target
from neurun_py.interrupts import imported
from neurun_py.runtime import processor
from neurun_py.session.ranges import Extents

logger = logging.getLogger("neurun_py.compile")


class Order(NamedTuple):
    model: str | os.PathLike[str] | bytes
    config: Config
    shapes: Sequence[tuple[str | None, Extents]]
    outputs: Sequence[str] | None = None
    values: Mapping[str, np.ndarray] = {}
    name: str = ""  # for C
    output: Path | None = None


def carried_out(module: str, order: Order, target: Target) -> Any:
    """What `make(order)` gives in that module of this package."""
    logger.info("compiling for %s", target.name)
    if target == processor.target():
        return imported(f"{__package__}.{module}").make(order)
    environment = {"NEURUN_TARGET": target.name, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env={**os.environ, **environment}) as child:
        assert child.stdin and child.stdout
        try:
            pickle.dump((module, order), child.stdin)
            child.stdin.flush()
            while isinstance(message := pickle.load(child.stdout), logging.LogRecord):
                if logging.getLogger(message.name).isEnabledFor(message.levelno):
                    logging.getLogger(message.name).handle(message)
        except (EOFError, pickle.UnpicklingError, BrokenPipeError):
            raise BackendError(
                f"the process that compiles for {target.name} ended with status {child.wait()}"
            ) from None
        finally:
            child.kill()
    if isinstance(message, NeurunError):
        raise message
    return message


def serve() -> None:
    """The other process. It sends its log, and then its result or its error."""
    import signal
    from logging.handlers import QueueHandler
    from types import SimpleNamespace

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # its parent gets Ctrl-C too, and ends it
    channel, sys.stdout = sys.stdout.buffer, sys.stderr
    module, order = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()

    def send(message: Any) -> None:
        pickle.dump(message, channel)
        channel.flush()

    logging.getLogger("neurun_py").addHandler(QueueHandler(SimpleNamespace(put_nowait=send)))
    logging.getLogger("neurun_py").setLevel(logging.INFO)
    try:
        send(imported(f"{__package__}.{module}").make(order))
    except NeurunError as error:
        send(type(error)(*error.args))


def _end_with_parent() -> None:
    os.read(0, 1)  # the pipe closes when the parent dies, however it does
    os._exit(0)
