"""The kinds of processor that code is made for. The host counts as the best of these that it can run.

So a plan follows from a target's name, whatever else a processor has or a virtual machine reports.
"""

from collections.abc import Iterable
from typing import TypeVar

from neurun_py.executable.tuples import Record

X86, ARM = "x86-64", "aarch64"


class Processor(Record):
    architecture: str
    features: frozenset[str]  # LLVM's names, of those that kernels are written for
    vendor: str = ""  # "amd" or "apple", where that changes a choice


class Target(Record):
    name: str  # as C compilers spell it
    needs: Processor
    tuning: str  # the processor whose timings LLVM schedules for
    l1_bytes: int  # for data
    l2_bytes: int  # one core's share


def _x86(name: str, features: str, tuning: str, l1: int, l2: int, vendor: str = "") -> Target:
    return Target(name, Processor(X86, frozenset(features.split()), vendor), tuning, l1 << 10, l2 << 10)


def _arm(name: str, features: str, tuning: str, l1: int, l2: int, vendor: str = "") -> Target:
    return Target(name, Processor(ARM, frozenset(features.split()), vendor), tuning, l1 << 10, l2 << 10)


_V2 = "ssse3 sse4.1"
_V3 = f"{_V2} avx f16c fma avx2"
_V4 = f"{_V3} avx512f avx512bw avx512dq avx512vl"
_V4_WHOLE = f"{_V4} avx512vnni avx512vbmi avx512bf16"

TARGETS = {
    target.name: target
    for target in (
        _x86("x86-64", "", "generic", 32, 256),
        _x86("x86-64-v2", _V2, "generic", 32, 256),
        _x86("sandybridge", f"{_V2} avx", "sandybridge", 32, 256),
        _x86("x86-64-v3", _V3, "generic", 32, 512),
        _x86("znver3", _V3, "znver3", 32, 512, "amd"),
        _x86("alderlake", f"{_V3} avxvnni", "alderlake", 48, 1280),
        _x86("x86-64-v4", _V4, "skylake-avx512", 32, 1024),
        _x86("cascadelake", f"{_V4} avx512vnni", "cascadelake", 32, 1024),
        _x86("cooperlake", f"{_V4} avx512vnni avx512bf16", "cooperlake", 32, 1024),
        _x86("icelake-server", f"{_V4} avx512vnni avx512vbmi", "icelake-server", 48, 1280),
        _x86("sapphirerapids", _V4_WHOLE, "sapphirerapids", 48, 2048),
        _x86("znver4", _V4_WHOLE, "znver4", 32, 1024, "amd"),
        _x86("znver5", f"{_V4_WHOLE} avxvnni", "znver5", 48, 1024, "amd"),
        _arm("armv8-a", "", "generic", 32, 256),
        _arm("armv8.2-a", "dotprod", "generic", 64, 512),
        _arm("armv8.6-a", "dotprod bf16 i8mm", "generic", 64, 1024),
        _arm("apple-m1", "dotprod", "apple-m1", 128, 2048, "apple"),
        _arm("apple-m2", "dotprod bf16 i8mm", "apple-m2", 128, 2048, "apple"),
    )
}

_Key = TypeVar("_Key")


def can_run(host: Processor, needs: Processor) -> bool:
    return host.architecture == needs.architecture and host.features >= needs.features


def best_for(host: Processor, choices: Iterable[tuple[_Key, Processor]]) -> _Key | None:
    """Of the choices that the host can run, the one with the most features, and of those one for its vendor."""
    fitting = [(key, needs) for key, needs in choices if can_run(host, needs)]
    if not fitting:
        return None
    return max(fitting, key=lambda item: (len(item[1].features), item[1].vendor == host.vendor))[0]
