"""The keys of a config, and what each accepts. Values arrive as Python objects, or as text from a file."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from neurun_py.errors import ConfigError, printable
from neurun_py.executable import limits

VERSION = 1

TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Located(dict[Any, Any]):
    """A mapping from a file, which knows the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[Any, int] = {}


class Invalid(Exception):
    """A wrong value. Each mapping on the way out adds its key, and the innermost its line."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.keys: list[str] = []
        self.line: int | None = None

    def under(self, mapping: Mapping[Any, Any], key: object, name_it: bool = True) -> "Invalid":
        if name_it:
            self.keys.insert(0, printable(str(key))[:200])
        if self.line is None and isinstance(mapping, Located):
            self.line = mapping.lines[key]
        return self


def shown(value: object) -> str:
    """A value as an error quotes it."""
    if isinstance(value, Mapping | list | tuple):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    return "nothing" if value is None else printable(repr(value))[:80]


def suggestion(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown word, where a known one is close to it."""
    import difflib

    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower()[:80], by_lower, n=1)
    return f"; did you mean {by_lower[close[0]]}?" if close else ""


def whole_number(value: Any) -> int | None:
    if isinstance(value, str):
        digits = value.strip().removeprefix("+").removesuffix(".0")
        return int(digits) if digits.isdecimal() and len(digits) < 19 else None
    return operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else None


def _version(value: Any) -> int:
    if whole_number(value) != VERSION:
        raise Invalid(f"this release reads version {VERSION}, not {shown(value)}")
    return VERSION


def _threads(value: Any) -> int:
    count = whole_number(value)
    if count is None or not 1 <= count <= limits.THREADS:
        raise Invalid(f"it takes a whole number from 1 to {limits.THREADS}, not {shown(value)}")
    return count


def _switch(value: Any) -> bool:
    truth = TRUTHS.get(value.strip().lower()) if isinstance(value, str) else value
    if not isinstance(truth, bool):
        raise Invalid(f"it takes true or false, not {shown(value)}")
    return truth


def _name(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise Invalid(f"it takes a name, not {shown(value)}")
    return value.strip()


def _choice(*words: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value.strip().lower() not in words:
            raise Invalid(f"it takes {' or '.join(words)}, not {shown(value)}")
        return value.strip().lower()

    return check


def _backends(value: Any) -> tuple[str, ...]:
    listed = value.replace(";", ",").split(",") if isinstance(value, str) else value
    if not isinstance(listed, list | tuple):
        raise Invalid(f"it takes a list such as [acl_like, cpu], not {shown(value)}")
    names = tuple(map(_name, listed))
    if not names:
        raise Invalid("it lists no backend")
    if len(set(names)) < len(names):
        raise Invalid("it lists a backend twice")
    return names


def _entries(value: Any, check_key: Callable[[Any], Any], check_value: Callable[[Any], Any]) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise Invalid(f"it takes a mapping of `key: value`, not {shown(value)}")
    checked = {}
    for key, item in value.items():
        try:
            checked[check_key(key)] = check_value(item)
        except Invalid as problem:
            raise problem.under(value, key) from None
    return checked


def _ops(value: Any) -> dict[str, str]:
    """Pins by IR name. One on a single operation wins over one on its family."""
    if value == {}:
        return {}
    from neurun_py.config.operation_names import operations_named, spellings  # it imports every operation

    def operation(key: Any) -> str:
        if not isinstance(key, str) or not operations_named(key):
            raise Invalid(f"unknown operation type{suggestion(key, spellings())}")
        return key

    given = _entries(value, operation, _name)
    pins: dict[str, str] = {}
    keys: dict[tuple[str, ...], str] = {}
    for key in sorted(given, key=lambda key: -len(operations_named(key))):
        names = operations_named(key)
        earlier = keys.setdefault(names, key)
        if earlier != key and (earlier.lower() == key.lower() or given[earlier] != given[key]):
            raise Invalid(f"it pins {', '.join(names)} a second time, after {printable(earlier)}").under(value, key)
        pins.update(dict.fromkeys(names, given[key]))
    return pins


def _node(key: Any) -> int | str:
    if isinstance(key, str) and key:
        return key
    index = whole_number(key)
    if index is None or index < 0:
        raise Invalid("a node is given by its index from 0, a range such as 0..11, its name or a glob")
    return index


def _single(value: Any) -> bool | int | float | str:
    if isinstance(value, bool | float | str):
        return value
    if (number := whole_number(value)) is None:
        raise Invalid(f"it takes a number, a word, true or false, not {shown(value)}")
    return number


def _integer(value: Any) -> int:
    is_negative = isinstance(value, str) and value.startswith("-")
    if (number := whole_number(value[1:] if is_negative else value)) is None:
        raise Invalid(f"it takes a whole number, not {shown(value)}")
    return -number if is_negative else number


def _real(value: Any) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (ValueError, OverflowError):
        pass
    raise Invalid(f"it takes a number, not {shown(value)}")


def typed_options(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A backend's defaults, and over them the given values, each converted to its default's type."""
    converters: dict[type, Callable[[Any], Any]] = {bool: _switch, int: _integer, float: _real}
    options = dict(defaults)
    for key, value in given.items():
        if key not in defaults:
            hint = suggestion(key, defaults) or f"; it has {', '.join(defaults) or 'no options'}"
            raise Invalid(f"unknown option {shown(key)}{hint}")
        try:
            options[key] = converters.get(type(defaults[key]), str)(value)
        except Invalid as problem:
            raise problem.under(given, key) from None
    return options


_precision = _choice("f32", "bf16", "int8")

KEYS: dict[str, Callable[[Any], Any]] = {
    "version": _version,
    "backends": _backends,
    "placement": _choice("first", "auto"),
    "ops": _ops,
    "nodes": lambda value: _entries(value, _node, _name),
    "options": lambda value: _entries(value, _name, lambda own: _entries(own, _name, _single)),
    "fallback": _switch,
    "optimize": _switch,
    "passes": lambda value: _entries(value, _name, _switch),
    "threads": _threads,
    "precision": _precision,
    "precisions": lambda value: _entries(value, _node, _precision),
    "tuned_for": _name,
    "cache": _switch,
}


def check(given: Mapping[Any, Any], origin: str) -> dict[str, Any]:
    """The keys that have a value, in canonical form."""
    checked = {}
    # The version comes first, since it explains any key that a later release added.
    for key in sorted(given, key=lambda key: key != "version"):
        try:
            if key not in KEYS:
                hint = suggestion(key, KEYS) or f"; the keys are {', '.join(KEYS)}"
                raise Invalid(f"unknown key {shown(key)}{hint}")
            if given[key] is not None:
                checked[key] = KEYS[key](given[key])
        except Invalid as problem:
            problem.under(given, key, name_it=key in KEYS)
            line = [f"line {problem.line}"] if problem.line else []
            raise ConfigError(": ".join([origin, *line, *problem.keys, str(problem)])) from None
    return checked
