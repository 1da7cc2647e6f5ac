"""Makes machine code callable. The code refers to nothing outside itself, so loading it is a copy.

On every system it follows the calling convention of Linux.
"""

import ctypes
import functools
import mmap
import platform
import struct
import sys
import weakref
from collections.abc import Callable
from typing import Any

from neurun_py.errors import BackendError

# Of this Python. Windows would name the machine, on which Python may be emulated.
MACHINE = ("arm64" if "ARM64" in sys.version else "amd64") if sys.platform == "win32" else platform.machine()
IS_ARM = MACHINE in ("aarch64", "arm64")
# Calls through this type release the GIL.
_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64)
_COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _READ_EXECUTE = 0x3000, 0x8000, 0x04, 0x20  # of Windows


class LoadedCode:
    """Pages that can be executed and not written. They are given back with the last reference to this."""

    address: int

    def __init__(self, code: bytes) -> None:
        try:
            self._load(bytes(code) or b"\0")
        except OSError as error:
            raise BackendError(f"the system does not let this process run the code of kernels: {error}") from None

    if sys.platform == "win32":

        def _load(self, code: bytes) -> None:
            system, size = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.c_size_t(len(code))
            system.VirtualAlloc.restype = ctypes.c_void_p
            self.address = system.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _READ_WRITE)
            if not self.address:
                raise ctypes.WinError(ctypes.get_last_error())
            start = ctypes.c_void_p(self.address)
            # At exit a helper thread may still be spinning in the code.
            weakref.finalize(self, system.VirtualFree, start, ctypes.c_size_t(0), _RELEASE).atexit = False
            ctypes.memmove(start, code, len(code))
            if not system.VirtualProtect(start, size, _READ_EXECUTE, ctypes.byref(ctypes.c_ulong())):
                raise ctypes.WinError(ctypes.get_last_error())
            system.FlushInstructionCache(ctypes.c_void_p(-1), start, size)

    else:

        def _load(self, code: bytes) -> None:
            self._pages = mmap.mmap(-1, len(code), flags=mmap.MAP_PRIVATE)
            self._pages.write(code)
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
            protect(self.address, len(code), mmap.PROT_READ | mmap.PROT_EXEC)
            start = ctypes.c_void_p(self.address)
            if sys.platform == "darwin":
                c_library().sys_icache_invalidate(start, ctypes.c_size_t(len(code)))
            elif IS_ARM:
                ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](start, ctypes.c_void_p(self.address + len(code)))


@functools.cache
def c_library() -> Any:
    return ctypes.CDLL(None, use_errno=True)


def sysctl(name: bytes) -> int:
    """A number that macOS reports, or 0."""
    value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    c_library().sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def protect(address: int, nbytes: int, access: int) -> None:
    if c_library().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), access):
        raise OSError(ctypes.get_errno(), "the protection of its pages cannot be changed")


def callable_at(function: int, parameters: int, worker: int = 0) -> Callable[[], int]:
    """A kernel that uses no arena, on the parameters at that address. The caller keeps both alive."""
    arguments = [parameters, 0, worker, 1]
    if sys.platform == "win32" and not IS_ARM:
        function, arguments[-1] = _windows_entry().address, function
    # Converting the arguments in each call would be a third of its time.
    return functools.partial(_FUNCTION(function), *map(ctypes.c_void_p.from_param, arguments))


@functools.cache
def _windows_entry() -> LoadedCode:
    """`entry(parameters, arena, worker, kernel)` as Windows calls it. It keeps the registers that Linux would not."""

    def moves(opcode: int) -> bytes:  # movups between xmm6..xmm15 and the stack
        return b"".join(
            b"\x44" * (number >= 8) + bytes([0x0F, opcode, 0x84 | number % 8 << 3, 0x24]) + struct.pack("<i", offset)
            for number, offset in zip(range(6, 16), range(0, 160, 16), strict=True)
        )

    enter = bytes.fromhex("57 56 4881eca8000000")  # push rdi; push rsi; sub rsp, 168
    call = bytes.fromhex("4889cf 4889d6 4c89c2 b901000000 41ffd1")  # rdi, rsi, rdx, ecx = rcx, rdx, r8, 1; call r9
    leave = bytes.fromhex("4881c4a8000000 5e 5f c3")  # add rsp, 168; pop rsi; pop rdi; ret
    return kept_for_ever(LoadedCode(enter + moves(0x11) + call + moves(0x10) + leave))


def kept_for_ever(value: Any) -> Any:
    """For what a helper thread uses, which may still be spinning while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
