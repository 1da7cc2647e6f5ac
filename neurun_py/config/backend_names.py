"""Which backends are installed, as far as that shows without importing one."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "neurun_py.backends"

PIN_PREFIX = "OP_BACKEND_"

BUILT_IN = {
    "cpu": "CpuBackend",
    "acl_like": "AclLikeBackend",
    "reference": "ReferenceBackend",
    "tosa_ref": "TosaRefBackend",
    "opencl": "OpenclBackend",
}


def plug_ins() -> dict[str, list["EntryPoint"]]:
    # Scanning the installed packages is slow, so a session of built-in backends never does.
    from importlib.metadata import entry_points

    found: dict[str, list[EntryPoint]] = {}
    for point in entry_points(group=ENTRY_POINT_GROUP):
        found.setdefault(point.name, []).append(point)
    return found


def places_operations(variable: str) -> bool:
    """Whether it is one of neurun's variables that name backends."""
    return variable == "BACKENDS" or variable.upper().startswith(PIN_PREFIX)


def is_installed(name: str) -> bool:
    return name in BUILT_IN or name in plug_ins()
