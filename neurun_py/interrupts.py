"""Holds Ctrl-C back during the few steps that cannot be repeated once they are cut short."""

import gc
import importlib
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType

from neurun_py.errors import needing_packages


@contextmanager
def signals_deferred() -> Iterator[None]:
    """For imports and numba's own set-up, which an exception from a handler, such as Ctrl-C's, leaves half done."""
    if threading.current_thread() is not threading.main_thread():
        yield  # handlers run in the main thread only
        return
    handlers = {int(n): handler for n in signal.valid_signals() if callable(handler := signal.getsignal(n))}
    arrived: dict[int, FrameType | None] = {}
    try:
        for number in handlers:
            signal.signal(number, arrived.__setitem__)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for arrival, frame in arrived.items():
            handlers[arrival](arrival, frame)


def imported(name: str) -> ModuleType:
    """A module that is imported on first use. An interrupted import of a package can spoil every later one."""
    if name in sys.modules:
        return importlib.import_module(name)  # it waits for another thread's import
    with signals_deferred(), needing_packages(), without_collection():
        return importlib.import_module(name)


@contextmanager
def without_collection() -> Iterator[None]:
    """For work that makes many objects which all stay alive: each collection would walk them in vain."""
    was_enabled = gc.isenabled()
    if was_enabled:  # else another thread may enable it in between, and nobody would again
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
