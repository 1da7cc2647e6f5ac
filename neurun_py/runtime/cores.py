"""How many threads a session uses where nobody says."""

import contextlib
import ctypes
import itertools
import math
import os
import struct
import sys
from collections.abc import Iterator

from neurun_py.runtime.code import sysctl

# Beyond this, layers of a few hundred microseconds lose more to traffic between caches than they gain.
MOST_DEFAULT_THREADS = 8
_LEAST_CAPACITY = 0.6  # of a performance core, beside the machine's best: a phone has three kinds
_MOST_UNEQUAL_CPUS = 32  # a larger machine is a server, and a file for each of its CPUs would be slow to read


def default_threads() -> int:
    cores = performance_cores() or os.cpu_count() or 1
    return max(1, min(cores, MOST_DEFAULT_THREADS, *[math.floor(quota) for quota in cpu_quotas()]))


def performance_cores() -> int:
    """The physical cores of the quickest kind that this process may use, or 0 where the system does not say."""
    if sys.platform == "win32":
        classes = efficiency_classes(_windows_cores())
        return classes.count(max(classes, default=0))
    if sys.platform == "darwin":
        return sysctl(b"hw.perflevel0.physicalcpu") or sysctl(b"hw.physicalcpu")
    return linux_cores(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0


def linux_cores(allowed: set[int], devices: str = "/sys/devices") -> int:
    """It stops counting at `MOST_DEFAULT_THREADS`."""
    quick = allowed & _listed(_read(f"{devices}/cpu_core/cpus")) or allowed  # only Intel's hybrids have this file
    if len(quick) <= _MOST_UNEQUAL_CPUS:
        capacities = {cpu: int(_read(f"{devices}/system/cpu/cpu{cpu}/cpu_capacity") or 0) for cpu in quick}
        quick = {cpu for cpu in quick if capacities[cpu] >= _LEAST_CAPACITY * max(capacities.values())}
    count, left = 0, set(quick)
    while left and count < MOST_DEFAULT_THREADS:
        left -= _listed(_read(f"{devices}/system/cpu/cpu{left.pop()}/topology/thread_siblings_list"))
        count += 1
    return count


def _listed(text: str) -> set[int]:
    """The numbers of a list such as `0-3,8`."""
    ranges = [item.split("-") for item in text.split(",") if item]
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}


def _windows_cores() -> bytes:
    ask, size = ctypes.CDLL("kernel32").GetLogicalProcessorInformationEx, ctypes.c_uint32(0)
    ask(0, None, ctypes.byref(size))  # relation 0 is that of a core's processors
    records = ctypes.create_string_buffer(size.value)
    return records.raw if ask(0, records, ctypes.byref(size)) else b""


def efficiency_classes(records: bytes) -> list[int]:
    """Of each core, from Windows's SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX records. The higher, the quicker."""
    classes = []
    while records:
        _, size, _, efficiency = struct.unpack_from("<IIBB", records)
        classes.append(efficiency)
        records = records[size:]
    return classes


def cpu_quotas(root: str = "") -> Iterator[float]:
    """The limits, in cores, of this process's control group and those above it."""
    for _, controllers, path in (line.split(":", 2) for line in _read(f"{root}/proc/self/cgroup").splitlines()):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        levels = list(itertools.accumulate(f"{part}/" for part in path.rstrip("/").split("/")))
        for folder in (mount + level for mount in _mounts(f"{root}/sys/fs/cgroup", controllers) for level in levels):
            with contextlib.suppress(ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join(_read(folder + name) for name in names).split())
                if quota > 0:
                    yield quota / period


def _mounts(base: str, controllers: str) -> set[str]:
    """In version 1 the folder is named after its controllers, in any order, and may have links to it."""
    if not controllers:
        return {base}
    with contextlib.suppress(OSError):
        return {os.path.realpath(f"{base}/{name}") for name in os.listdir(base) if "cpu" in name.split(",")}
    return set()


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""
