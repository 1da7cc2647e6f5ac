"""The OpenCL devices of this machine. Each has one context in a process, and builds each program once."""

import functools
import os
import threading
import warnings
from collections.abc import Mapping
from typing import Any

from neurun_py.backends.opencl.programs import Source
from neurun_py.errors import ConfigError

try:
    import pyopencl
except ImportError as error:
    cl: Any = None
    _IMPORT_PROBLEM = f"pyopencl cannot be imported ({error}); install neurun-py[opencl]"
else:
    cl = pyopencl

LONGEST_LOG = 2000
FORKED = "OpenCL does not survive a fork; start the process with `spawn`, or use opencl only after the fork"


class DeviceError(Exception):
    """The runtime adds the backend, the model and the node."""


class _Process:
    """A driver's threads and mappings are gone in a forked child, where any call may hang."""

    has_opened = is_forked = False

    @classmethod
    def note_fork(cls) -> None:
        cls.is_forked = cls.has_opened


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Process.note_fork)


def check_process() -> None:
    if _Process.is_forked:
        raise DeviceError(FORKED)


class Device:
    def __init__(self, device: Any) -> None:
        self.device = device
        self.name = f"{device.name.strip()} ({device.platform.name.strip()})"
        is_gpu, is_cpu = device.type & cl.device_type.GPU, device.type & cl.device_type.CPU
        self.kind = "GPU" if is_gpu else "CPU" if is_cpu else "accelerator"
        self.divides_exactly = bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)
        self.largest_buffer: int = device.max_mem_alloc_size
        self.most_argument_bytes: int = device.max_parameter_size
        self._programs: dict[tuple[Source, str], Any] = {}
        self._lock = threading.Lock()

    @property
    def lack(self) -> str | None:
        """What the kernels need and it does not have."""
        device = self.device
        if device.version.split()[1] in ("1.0", "1.1"):
            return f"it has {device.version.strip()}, but 1.2 is needed"
        if not (device.available and device.compiler_available):
            return "it is not available, or has no compiler"
        if not device.endian_little or ("EMBEDDED" in device.profile and "cles_khr_int64" not in device.extensions):
            return "it has no little-endian 64-bit integers"
        return None

    @property
    def takes_parameters_in_memory(self) -> bool:
        """The full profile promises room for the arguments of every kernel. The embedded one promises 256 bytes."""
        return self.most_argument_bytes < 1024

    @functools.cached_property
    def context(self) -> Any:
        return cl.Context([self.device])

    def kernel(self, source: Source, name: str, defines: Mapping[str, int]) -> Any:
        """A new kernel object. pyopencl or the driver keeps built programs on disk."""
        check_process()
        flags = ["-cl-std=CL1.2", "-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * self.divides_exactly]
        defines = {**source.defines, **defines, "DIVIDES_EXACTLY": self.divides_exactly, "IS_CPU": self.kind == "CPU"}
        options = " ".join([*flags, *(f"-D{key}={int(x)}" for key, x in sorted(defines.items()))])
        with self._lock:
            if (source, options) not in self._programs:
                text = source.text_by_pointer if self.takes_parameters_in_memory else source.text
                try:
                    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # remarks on unrolling
                        self._programs[source, options] = cl.Program(self.context, text).build(options)
                except cl.Error as error:
                    log = " ".join(str(error).split())[:LONGEST_LOG]
                    raise DeviceError(f"{self.name} could not build {source.name}: {log}") from None
            kernel = cl.Kernel(self._programs[source, options], name)
        most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.device)
        if most < defines["GROUP"]:
            raise DeviceError(f"{self.name} runs {name} in groups of at most {most}; lower the group or the tile")
        if not self.takes_parameters_in_memory:  # or pyopencl takes 15 us to find the type in each run
            kernel.set_scalar_arg_dtypes([f"V{source.parameter_type(name).itemsize}", *[None] * (kernel.num_args - 1)])
        return kernel


@functools.cache
def devices() -> list[Device]:
    _Process.has_opened = True
    found: list[Device] = []
    for platform in _or_none(cl.get_platforms):
        found += map(Device, _or_none(platform.get_devices))
    return found


def _or_none(query: Any) -> list[Any]:
    """OpenCL reports an empty list as an error."""
    try:
        return list(query())
    except cl.Error:
        return []


def unavailable_reason() -> str | None:
    if cl is None:
        return _IMPORT_PROBLEM
    if _Process.is_forked:
        return FORKED
    return None if devices() else "no OpenCL driver offers a device; install your GPU's, or PoCL for the processor"


def chosen(wanted: str) -> Device:
    """By its index, or by a part of its name. By default the first GPU, or else the first device."""
    found = devices()
    if not wanted:
        return min(found, key=lambda device: (bool(device.lack), device.kind != "GPU"))
    for index, device in enumerate(found):
        if wanted == str(index) or (not wanted.lstrip("-").isdecimal() and wanted.lower() in device.name.lower()):
            return device
    listed = "; ".join(f"{index}: {device.name}" for index, device in enumerate(found))
    raise ConfigError(f"device: there is no device {wanted!r}, only {listed}")
