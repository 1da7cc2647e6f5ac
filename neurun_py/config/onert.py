"""The settings of neurun and its successor onert, translated to our keys."""

import logging
from collections.abc import Mapping
from typing import Any

from neurun_py.config import schema
from neurun_py.config.backend_names import PIN_PREFIX, is_installed, places_operations
from neurun_py.config.operation_names import operations_named, pinnable, spellings
from neurun_py.errors import ConfigError, printable

logger = logging.getLogger("neurun_py")

_BACKENDS = {"acl_cl": "acl_like", "acl_neon": "acl_like"}
_HONOURED = ("BACKENDS", "EXECUTOR", "NUM_THREADS", "OP_BACKEND_ALLOPS", "OP_BACKEND_MAP")
# onert's other variables, which are reported when the environment has them.
_NOT_HONOURED = (
    *("ACL_LAYOUT", "CPU_MEMORY_PLANNER", "FP16_ENABLE", "GRAPH_DOT_DUMP", "MINMAX_DUMP", "ONERT_LOG_ENABLE"),
    *("PROFILING_MODE", "RUY_THREADS", "TRACE_FILEPATH", "TRACING_MODE", "USE_MMAPED_DATA", "USE_SCHEDULER"),
    *("WORKSPACE_DIR", "XNNPACK_THREADS", "ENABLE_LOG", "INTERNAL_OUTPUT_ALLOC"),
)
# onert's operation types that are folded at load here, written as other operations, or not read at all.
_WITHOUT_COUNTERPART = (
    *("AddN", "Attention", "BatchToSpaceND", "BCQFullyConnected", "BCQGather", "Bulk", "ConvertFp16ToFp32"),
    *("ConvertFp32ToFp16", "DynamicUpdateSlice", "Einsum", "EmbeddingLookup", "Fill", "HashtableLookup"),
    *("If", "Loss", "MatrixBandPart", "OneHot", "Permute", "Range", "Rank", "Reverse", "RoPE", "Shape"),
    *("SpaceToBatchND", "StatelessRandomUniform", "While"),
)


def is_setting(variable: str) -> bool:
    return places_operations(variable) or variable in _HONOURED or variable in _NOT_HONOURED


def translate(settings: Mapping[str, str], origin: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Our keys, and the settings that went into them. Each of the others gets a warning."""
    honoured = _honoured(settings, origin)
    keys: dict[str, Any] = {}
    typed = {}
    for key, value in honoured.items():
        try:
            if key == "BACKENDS":
                keys["backends"] = _installed(tuple(dict.fromkeys(map(_backend, _items(value)))), origin)
            elif key == "NUM_THREADS":
                keys["threads"] = None if value == "-1" else schema.KEYS["threads"](value)
            elif key == "OP_BACKEND_MAP":
                keys["nodes"] = _node_pins(value)
            elif key != "OP_BACKEND_ALLOPS":
                typed[key.removeprefix(PIN_PREFIX)] = _backend(value)
        except schema.Invalid as problem:
            raise ConfigError(f"{origin}: {key}: {problem}") from None
    blanket = dict.fromkeys(pinnable(), _backend(every)) if (every := honoured.get("OP_BACKEND_ALLOPS")) else {}
    keys["ops"] = blanket | schema.check({"ops": typed}, origin)["ops"]
    return keys, honoured


def _honoured(settings: Mapping[str, str], origin: str) -> dict[str, str]:
    """The settings that have an effect, under one spelling each."""
    honoured: dict[str, str] = {}
    for given, value in settings.items():
        key, value = given.upper(), value.strip()
        if key.startswith(PIN_PREFIX) and key not in _HONOURED:
            operation = given[len(PIN_PREFIX) :]
            if not (names := operations_named(operation)):
                if operation.upper() in map(str.upper, _WITHOUT_COUNTERPART):
                    if value:
                        logger.warning(f"{origin}: {given} is not honoured: no operation here has that type")
                    continue
                hint = schema.suggestion(operation, [*spellings(), "ALLOPS", "MAP"])
                raise ConfigError(f"{origin}: {printable(given)}: unknown operation type{hint}")
            key = PIN_PREFIX + (names[0] if len(names) == 1 else operation.upper())
        if not value or (key, value.lower()) == ("EXECUTOR", "linear"):
            continue
        if key == "EXECUTOR":
            if value.lower() not in ("dataflow", "parallel"):
                raise ConfigError(f"{origin}: {key}: it takes Linear, Dataflow or Parallel, not {schema.shown(value)}")
            logger.warning(f"{origin}: EXECUTOR={value} is not honoured: operations run in order, as with Linear")
        elif key not in _HONOURED and not key.startswith(PIN_PREFIX):
            hint = "" if key in _NOT_HONOURED else schema.suggestion(key, _HONOURED)
            logger.warning(f"{origin}: {printable(given)} is not honoured{hint}")
        elif honoured.setdefault(key, value) != value:
            raise ConfigError(f"{origin}: {printable(given)}: it sets {key} a second time")
    return honoured


def _backend(name: str) -> str:
    return _BACKENDS.get(name.lower(), name)


def _installed(names: tuple[str, ...], origin: str) -> tuple[str, ...]:
    """onert skips a backend that is absent, and its default list names all that it ever has. One must remain."""
    installed = tuple(filter(is_installed, names))
    if installed and (absent := [name for name in names if name not in installed]):
        logger.warning(f"{origin}: BACKENDS: skipped, as they are not installed: {printable(', '.join(absent))}")
    return installed or names


def _items(value: str) -> list[str]:
    return [item.strip() for item in value.replace(",", ";").split(";") if item.strip()]


def _node_pins(value: str) -> dict[int, str]:
    pins: dict[int, str] = {}
    for item in _items(value):
        number, _, backend = item.partition("=")
        index = schema.whole_number(number)
        if index is None or not backend.strip():
            raise schema.Invalid(f"it takes entries such as 3=cpu, not {schema.shown(item)}")
        if index in pins:
            raise schema.Invalid(f"it pins node {index} twice")
        pins[index] = _backend(backend.strip())
    return pins
