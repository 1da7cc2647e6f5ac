"""Further processes that compile into the kernel cache, since numba keeps to one core.

Nothing waits for them. They take the missing kernels from the last, while their parent starts at the first and looks
in the cache before each. So one that fails, lags or has other code under the same names only saves no time.
"""

import contextlib
import importlib
import io
import marshal
import os
import pickle
import subprocess
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from neurun_py.simd.block import Form

# A process takes as long to start as this many kernels take to compile.
KERNELS_FOR_A_PROCESS = 5
MOST_PROCESSES = 4  # each takes about 150 MB

# At a low priority, so that on a busy machine they take nothing from their parent.
_PROGRAM = """
import gc, os, pickle, sys, threading
gc.disable()
if hasattr(os, "nice"):
    os.nice(10)
forms = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
# The pipe closes when the parent dies, however it does.
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
from neurun_py.simd.cache import machine_code
for form in pickle.loads(forms):
    machine_code([form])
"""


@contextlib.contextmanager
def compiling_elsewhere(forms: Sequence[Form], cores: int) -> Iterator[None]:
    count = min(cores - 1, (os.cpu_count() or 1) - 1, MOST_PROCESSES, len(forms) // KERNELS_FOR_A_PROCESS)
    # In a frozen or embedded interpreter, the executable is the application.
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        count = 0
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, RuntimeError, pickle.PicklingError, AttributeError):
            for number in range(count):
                process = stack.enter_context(_started(forms[::-1][number::count]))
                stack.callback(process.kill)
        yield


def _started(forms: Sequence[Form]) -> subprocess.Popen[bytes]:
    orders = io.BytesIO()
    _FormPickler(orders).dump(forms)
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    # A write that exceeds the pipe's room waits until the process has started.
    threading.Thread(target=_send, args=(process.stdin, orders.getvalue()), daemon=True).start()
    return process


def _send(pipe: Any, orders: bytes) -> None:
    with contextlib.suppress(OSError, ValueError):
        pipe.write(b"%d\n%s" % (len(orders), orders))


class _FormPickler(pickle.Pickler):
    """A static value may be a lambda. Its copy needs the module's own globals to have the same fingerprint."""

    def reducer_override(self, value: Any) -> Any:
        if value is types.FunctionType:
            return type, (_function,)
        if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return _function, (marshal.dumps(value.__code__), value.__module__, value.__defaults__, cells), vars(value)
        return NotImplemented


def _function(code: bytes, module: str, defaults: Any, cells: list[Any]) -> types.FunctionType:
    scope = vars(importlib.import_module(module))
    return types.FunctionType(marshal.loads(code), scope, None, defaults, tuple(map(types.CellType, cells)))
