"""Arm's reference model, kept in a child process because a graph that it dislikes can crash it."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from neurun_py.backends.tosa_ref import child
from neurun_py.errors import printable

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_EXIT_SECONDS = 2
_QUOTED_CHARACTERS = 400
_VERSION_NOTICE = "WARNING: Different TOSA spec"  # printed for every graph of version 1.0


class ReferenceModelFailure(Exception):
    """What the reference model did instead of answering."""


class _Child:
    """One process, and the means to talk to it."""

    def __init__(self, threads: int) -> None:
        self._owner = os.getpid()
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (it lives as long as the process)
        self._channel, their_channel = socket.socketpair()
        self._lifeline, their_lifeline = socket.socketpair()
        self._channel.settimeout(_TICK_SECONDS)
        self._ticks_left = 0.0
        with their_channel, their_lifeline:
            descriptors = (their_channel.fileno(), their_lifeline.fileno())
            self.process = subprocess.Popen(
                [sys.executable, "-P", child.__file__, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=descriptors,
                # With no PATH, a crash finds no debugger to start.
                env={
                    **os.environ,
                    "PATH": os.devnull,
                    "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                    "OMP_NUM_THREADS": str(threads),
                },
                start_new_session=True,
            )

    def ask(self, request: bytes, seconds: float) -> bytearray:
        """Raises TimeoutError or ConnectionError. Time counts in ticks, so a suspended parent sees no hang."""
        self._ticks_left = seconds / _TICK_SECONDS
        self._output.truncate(0)
        self._transfer(self._channel.send, child.LENGTH.pack(len(request)) + request)
        header = bytearray(child.LENGTH.size)
        self._transfer(self._channel.recv_into, header)
        answer = bytearray(*child.LENGTH.unpack(header))
        self._transfer(self._channel.recv_into, answer)
        return answer

    def _transfer(self, move: Callable[[memoryview], int], buffer: bytes | bytearray) -> None:
        rest = memoryview(buffer)
        while rest:
            try:
                count = move(rest)
            except TimeoutError:
                self._ticks_left -= 1
                if self._ticks_left <= 0:
                    raise
            else:
                if not count:
                    raise ConnectionError
                rest = rest[count:]

    def last_words(self) -> str:
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").splitlines()
        words = " ".join(word for line in lines if not line.startswith(_VERSION_NOTICE) for word in line.split())
        return f"; it said: {printable(words[-_QUOTED_CHARACTERS:])}" if words else ""

    def fate(self) -> str:
        try:
            status = self.process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        return f"ended on signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"

    def stop(self) -> None:
        """End it and whatever it started. After a fork, only let go of it."""
        if os.getpid() == self._owner:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        else:
            self.process.returncode = 0
        for resource in (self._channel, self._lifeline, self._output):
            resource.close()


class ReferenceModel:
    """Runs one graph at a time. The child starts on first use, and again after a failure."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        self._child: _Child | None = None
        self._stop: Callable[[], object] = lambda: None
        self._lock = threading.Lock()
        _instances.add(self)

    def run(self, graph: bytes, inputs: Sequence[np.ndarray], seconds: float) -> list[bytes]:
        """The bytes of each output."""
        request = pickle.dumps((graph, list(inputs)), pickle.HIGHEST_PROTOCOL)
        with self._lock:
            running = self._running()
            try:
                outputs, failure = pickle.loads(running.ask(request, seconds))
                if failure:
                    raise ReferenceModelFailure(f"refused the graph or its values with {failure}{running.last_words()}")
            except TimeoutError:
                self._let_go()
                raise ReferenceModelFailure(f"gave no answer in {seconds:.3g} s and was stopped") from None
            except ConnectionError:
                fate = running.fate() + running.last_words()
                self._let_go()
                raise ReferenceModelFailure(fate) from None
            except BaseException:
                # After an interrupt, an answer may still be on its way.
                self._let_go()
                raise
        return outputs

    def _running(self) -> _Child:
        if self._child and self._child.process.poll() is not None:
            log.warning("the TOSA reference model %s between runs; starting it again", self._child.fate())
            self._let_go()
        if not self._child:
            try:
                self._child = _Child(self._threads)
            except OSError as error:
                raise ReferenceModelFailure(f"could not be started: {error}") from None
            self._stop = weakref.finalize(self, self._child.stop)
        return self._child

    def _let_go(self) -> None:
        self._child = None
        self._stop()


_instances: weakref.WeakSet[ReferenceModel] = weakref.WeakSet()


def _after_fork() -> None:
    for instance in _instances:
        instance._lock = threading.Lock()
        instance._let_go()


os.register_at_fork(after_in_child=_after_fork)
