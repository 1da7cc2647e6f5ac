"""What reading, planning and compiling run under."""

import logging  # noqa: F401 (see the fork hook below)
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from neurun_py.interrupts import without_collection

# A fork waits for it, so that no child inherits a lock of LLVM's, numba's or a cached property's that nobody releases.
# Runs of a finished plan never take it. The hook that is registered last runs first, and this one must run before that
# of `logging`, which takes a lock that the thread it waits for may need.
BUILDING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=BUILDING.acquire, after_in_parent=BUILDING.release, after_in_child=BUILDING.release)


@contextmanager
def collection_paused() -> Iterator[None]:
    with BUILDING, without_collection():
        yield
