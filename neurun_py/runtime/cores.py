"""How many threads a session uses where nobody says."""

import contextlib
import ctypes
import math
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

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

    def read(name: str) -> str:
        try:
            with open(f"{devices}/{name}", "rb", buffering=0) as file:
                return file.read().decode().strip()
        except OSError:
            return ""

    quick = allowed & _listed(read("cpu_core/cpus")) or allowed  # only Intel's hybrids have this file
    if len(quick) <= _MOST_UNEQUAL_CPUS:
        capacities = {cpu: int(read(f"system/cpu/cpu{cpu}/cpu_capacity") or 0) for cpu in quick}
        quick = {cpu for cpu in quick if capacities[cpu] >= _LEAST_CAPACITY * max(capacities.values())}
    count, left = 0, set(quick)
    while left and count < MOST_DEFAULT_THREADS:
        left -= _listed(read(f"system/cpu/cpu{left.pop()}/topology/thread_siblings_list"))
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


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """The limits, in cores, of this process's control group and those above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for folder in (mount / level for mount in _mounts(root, controllers) for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota / period


def _mounts(root: Path, controllers: str) -> set[Path]:
    """In version 1 the folder is named after its controllers, in any order, and may have links to it."""
    base = root / "sys/fs/cgroup"
    if not controllers:
        return {base}
    return {folder.resolve() for folder in base.glob("*cpu*") if "cpu" in folder.name.split(",")}
