"""The one word that kernels share across plans: it counts this process's draws without a seed, from a random start."""

import os

import numpy as np

from neurun_py.executable.arrays import aligned

TICKETS = aligned(np.zeros(1, np.int64))


def _renew() -> None:
    TICKETS[0] = int.from_bytes(os.urandom(8)) >> 2


_renew()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
