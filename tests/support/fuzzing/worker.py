"""Loads and runs cases in another process, under a memory cap, a CPU-time limit and a guarded arena."""

import faulthandler
import logging
import multiprocessing
import os
import resource
import signal
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import neurun_py
from support.fuzzing.case import CONFIG, MODEL

MEMORY_BYTES = 2 << 30
CPU_SECONDS = 60  # for one case, the compilation of its kernels included
IDLE_SECONDS = 600  # for a case that hangs without computing
LARGEST_NOISE = 1 << 18
RAN, REFUSED, FAILED = "ran", "refused", "failed"


class Outcome(NamedTuple):
    kind: str
    detail: str = ""


def _feed(specs, suitable):
    rng, feed = np.random.default_rng(0), {}
    for spec in specs:
        shape = tuple(extent if isinstance(extent, int) else 2 for extent in spec.shape)
        given = suitable.get(spec.name)
        if given is not None and (given.shape, given.dtype) == (shape, spec.dtype):
            feed[spec.name] = given
        elif np.prod([max(extent, 1) for extent in shape], dtype=object) > LARGEST_NOISE:
            feed[spec.name] = np.broadcast_to(np.ones((), spec.dtype), shape)
        else:
            noise = rng.integers(-2, 4, shape) if spec.dtype.kind in "iu" else rng.uniform(-3, 3, shape)
            feed[spec.name] = np.asarray(noise).astype(spec.dtype)
    return feed


def attempt(case):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        case.write(folder)
        try:
            session = neurun_py.load(folder / MODEL, folder / CONFIG if CONFIG in case.files else case.config)
            session.run(_feed(session.inputs, case.feed))
            shown = session.lir()
        except neurun_py.NeurunError as error:
            # A BackendError may only wrap a lack of memory. Anything else is a fault of a built-in backend.
            if isinstance(error, neurun_py.BackendError) and not isinstance(error.__cause__, MemoryError):
                raise
            kind, shown = REFUSED, str(error)
        else:
            kind = RAN
    assert shown.replace("\n", "").isprintable(), f"control characters in {shown[:300]!r}"
    return Outcome(kind)


def _serve(connection, action, cpu_seconds, log):
    os.environ["NEURUN_GUARD_ARENA"] = "1"
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    logging.disable(logging.WARNING)
    warnings.simplefilter("error", RuntimeWarning)  # numpy would print it
    with open(log, "w") as traces:
        faulthandler.enable(traces)
        faulthandler.register(signal.SIGPROF, traces, chain=True)
        while True:
            case = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            try:
                outcome = action(case)
            except Exception:
                outcome = Outcome(FAILED, traceback.format_exc())
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send(outcome)


class Worker:
    """`worker(case)` is the outcome of `action(case)`. A process that dies is a failure, and is replaced."""

    def __init__(self, action=attempt, cpu_seconds=CPU_SECONDS):
        self._arguments = action, cpu_seconds
        self._process = None

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "traces")
        return self

    def __exit__(self, *_):
        self._stop()
        self._folder.cleanup()

    def __call__(self, case):
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, *self._arguments, self._log), daemon=True)
            self._process.start()
            theirs.close()
        self._connection.send(case)
        try:
            if self._connection.poll(IDLE_SECONDS):
                return self._connection.recv()
            ending = "it hung"
        except (EOFError, ConnectionError):
            self._process.join()
            status = self._process.exitcode
            ending = f"it ended with {signal.Signals(-status).name if status < 0 else status}"
        self._stop()
        return Outcome(FAILED, f"{self._log.read_text()}\n{ending}")

    def _stop(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._process = None
