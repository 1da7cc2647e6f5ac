"""Label files: a name on each line, with or without its index before it, or JSON."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from neurun_py.config import textfile
from neurun_py.errors import InputError, printable

_INDEXED = re.compile(r"(\d{1,7})(?:\s*[:,;=]\s*|\s+)(\S.*)")
_BRACKETED = re.compile(r"""\s*[\[{][^\n"',:\[{]+[\]}]""")
_BACKGROUNDS = ("background", "__background__", "dummy", "???")


def read(path: Path) -> list[str]:
    origin = printable(str(path))
    text = textfile.read(path, InputError)
    if not text.strip() or "\0" in text:
        raise InputError(f"{origin}: it is empty, or is not text")
    indexed = _from_json(text, origin, path.suffix.lower() == ".json")
    return parse(text.split("\n"), origin) if indexed is None else _by_index(indexed, origin)


def parse(lines: Sequence[str], origin: str) -> list[str]:
    """A blank line between names is a class without a name, as in COCO's lists."""
    lines = [" ".join(line.split()) for line in lines]
    matches = [_INDEXED.fullmatch(line) for line in lines if line]
    indices = [int(match[1]) for match in matches if match]
    # Names may begin with numbers too ("20 km/h"), but those do not start from 0 or 1.
    if matches and all(matches) and min(indices) <= 1:
        return _by_index([(int(match[1]), match[2].strip("'\",")) for match in matches if match], origin)
    return "\n".join(lines).rstrip().split("\n")


def _from_json(text: str, origin: str, is_named_json: bool) -> list[tuple[int, str]] | None:
    """The entries of a list, of an object from index to name, or of such an object under "id2label"."""
    if text.lstrip()[0] not in "[{" and not is_named_json:
        return None
    try:
        document = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        if _is_vocabulary(text) and not is_named_json:
            return None
        raise InputError(f"{origin}: it is not valid JSON: {printable(str(error))}") from None
    if isinstance(document, list):
        return [(index, str(name)) for index, name in enumerate(document)]
    pairs = dict(document).get("id2label", document) if isinstance(document, tuple) else None
    if not isinstance(pairs, tuple) or not all(key.isdecimal() and len(key) < 8 for key, _ in pairs):
        raise InputError(f"{origin}: JSON labels are a list of names, or an object from index to name")
    return [(int(key), str(name[-1] if isinstance(name, list) and name else name)) for key, name in pairs]


def _is_vocabulary(text: str) -> bool:
    """Whether a leading bracket is part of a name, as in `[PAD]`, or is one of a list of characters."""
    names = text.split()
    return bool(_BRACKETED.match(text)) or (len(names) > 2 and all(len(name) == 1 for name in names))


def _by_index(entries: Sequence[tuple[int, str]], origin: str) -> list[str]:
    names: dict[int, str] = {}
    for index, name in entries:
        if index in names:
            raise InputError(f"{origin}: it names class {index} twice")
        names[index] = name
    return [names.get(index, "") for index in range(max(names, default=-1) + 1)]


def fitted(labels: Sequence[str], classes: int) -> Sequence[str] | None:
    """The labels for so many classes, or None where they do not fit. A leading background class is optional."""
    if len(labels) == classes + 1 and labels[0].lower() in (*_BACKGROUNDS, ""):
        return labels[1:]
    if len(labels) == classes:
        return labels
    named = [label for label in labels if label]
    return named if len(named) == classes else None
