"""A config as commented YAML."""

import json
import re
from collections.abc import Mapping, Sequence

from neurun_py.config import Config, schema
from neurun_py.errors import printable


def as_yaml(config: Config, heading: Sequence[str], remarks: Mapping[str, Mapping[int, str]]) -> str:
    """The keys that differ from their defaults, under a `heading` comment. `remarks` are by key and node."""
    lines = [_comment(line) for line in heading]
    defaults = Config()
    for key in schema.KEYS:
        value = getattr(config, key)
        if key != "version" and value == getattr(defaults, key):
            continue
        if not isinstance(value, Mapping):
            lines.append(f"{key}: {_flow(value)}")
            continue
        lines.append(f"{key}:")
        for name, item in value.items():
            remark = f" {_comment(remarks[key][name])}" if name in remarks.get(key, ()) else ""
            lines.append(f"  {_flow(name)}: {_flow(item)}{remark}")
    return "\n".join(lines)


def _comment(text: str) -> str:
    return f"# {printable(text)}".rstrip()


def _flow(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    is_word = re.fullmatch(r"[A-Za-z]\w*", value, re.ASCII) and value.lower() not in ("null", *schema.TRUTHS)
    # Python's escapes for control characters are YAML's too.
    return value if is_word else '"' + printable(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'
