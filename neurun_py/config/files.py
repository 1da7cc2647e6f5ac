"""Config files. YAML is read from the parser's events, so that `no`, `010` and `1:30` stay what they say."""

import os
from collections.abc import Iterator
from typing import Any

import yaml

from neurun_py.config import textfile
from neurun_py.config.schema import Located, shown, whole_number
from neurun_py.errors import ConfigError, printable
from neurun_py.executable import limits

_NO_BREAK_SPACE = "\xa0"
_NULLS = ("", "~", "null", "Null", "NULL")
_CORE_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "bool", "null", "seq", "map")}


def read_settings(path: str | os.PathLike[str]) -> dict[str, str]:
    return textfile.key_values(textfile.read(path, ConfigError), printable(os.fspath(path)), ConfigError)


def read_yaml(path: str | os.PathLike[str]) -> Located:
    """The file's one mapping. Every value is text, None, a list or a mapping; a key of bare digits is an int."""
    origin = printable(os.fspath(path))
    text = textfile.read(path, ConfigError)
    try:
        events = yaml.parse(_with_plain_spaces(text), Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        documents = [document for document in _Reader(events, origin).documents() if document is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        tabs = "; indent with spaces, not tabs" if "".join(text.split("\n")[line : line + 1]).startswith("\t") else ""
        star = "; put a glob that begins with * in quotes" if "alias" in (error.context or "") else ""
        problem = printable(str(error.problem))
        raise ConfigError(f"{origin}: line {line + 1}: it is not valid YAML: {problem}{tabs or star}") from None
    except (yaml.YAMLError, UnicodeError):
        raise ConfigError(f"{origin}: it is not a YAML text file: it holds control characters") from None
    if len(documents) > 1:
        raise ConfigError(f"{origin}: it holds {len(documents)} YAML documents, but a config is one")
    if documents and not isinstance(documents[0], Located):
        raise ConfigError(f"{origin}: a config is a mapping of `key: value`, not {shown(documents[0])}")
    return documents[0] if documents else Located()


def _with_plain_spaces(text: str) -> str:
    """A no-break space, pasted from a web page, serves as a space. Within quotes, or within a name, it stays."""
    if _NO_BREAK_SPACE not in text:
        return text
    characters = list(text.replace(_NO_BREAK_SPACE, " "))
    # The loader in Python, whose marks count characters.
    tokens: Iterator[Any] = yaml.scan("".join(characters), Loader=yaml.SafeLoader)
    for token in tokens:
        within = slice(token.start_mark.index, token.end_mark.index)
        if isinstance(token, yaml.ScalarToken) and "\n" not in text[within]:
            characters[within] = text[within]
    return "".join(characters)


class _Reader:
    def __init__(self, events: Iterator[Any], origin: str) -> None:
        self._events = events
        self._origin = origin
        self._anchors: dict[str, Any] = {}

    def documents(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                yield self._value(next(self._events), 0)

    def _error(self, event: Any, problem: str) -> ConfigError:
        return ConfigError(f"{self._origin}: line {event.start_mark.line + 1}: {problem}")

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"*{event.anchor} is no known anchor; put a glob that begins with * in quotes")
            return self._anchors[event.anchor]
        if event.tag and event.tag not in _CORE_TAGS:
            raise self._error(event, f"a config takes no tag such as {shown(event.tag)}")
        if depth > limits.CONFIG_NESTING:
            raise self._error(event, f"it is nested deeper than the limit of {limits.CONFIG_NESTING}")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = None if event.implicit[0] and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(member, depth + 1) for member in self._members()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, depth: int) -> Located:
        mapping = Located()
        for event in self._members():
            line = event.start_mark.line + 1
            if not isinstance(event, yaml.ScalarEvent):
                self._value(event, depth)
                raise self._error(event, "a key is a name or a number; put one with [ ], { } or * in quotes")
            index = whole_number(event.value) if event.implicit[0] and event.value.isdecimal() else None
            key = event.value if index is None else index
            if key in mapping:
                raise self._error(event, f"duplicate key {shown(key)}, first given on line {mapping.lines[key]}")
            mapping[key] = self._value(next(self._events), depth)
            mapping.lines[key] = line
        return mapping
