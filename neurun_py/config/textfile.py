"""Text files as people and their editors save them."""

import contextlib
import math
import os

from neurun_py.errors import NeurunError, needing_packages, printable
from neurun_py.executable import limits

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def decode(data: bytes, origin: str, error: type[NeurunError]) -> str:
    """Text with `\\n` line ends, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    # Ctrl-Z is the end-of-file mark that `copy` on Windows appends.
    return _text(data, origin, error).lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _text(data: bytes, origin: str, error: type[NeurunError]) -> str:
    # Labels in UTF-8 must be readable beside a compiled model, where only numpy is installed.
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (text := data.decode()):
            return text
    with needing_packages():
        from charset_normalizer import from_bytes

    # Globs and vocabularies do not look like prose, so no text is refused as noise. "coding:" in one declares nothing.
    match = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False).best()
    if match is None:
        raise error(f"{origin}: it is not text in UTF-8, UTF-16, UTF-32 or Windows-1252")
    return str(match)


def read(path: str | os.PathLike[str], error: type[NeurunError]) -> str:
    """A small file's text. Any failure is an `error` that names the file."""
    origin = printable(os.fspath(path))
    try:
        with open(path, "rb") as stream:
            data = stream.read(limits.CONFIG_FILE_BYTES + 1)
    except (OSError, ValueError) as problem:
        raise error(f"{origin}: cannot read it: {getattr(problem, 'strerror', None) or problem}") from None
    if len(data) > limits.CONFIG_FILE_BYTES:
        raise error(f"{origin}: it is larger than the limit of {limits.CONFIG_FILE_BYTES >> 20} MiB")
    return decode(data, origin, error)


def key_values(text: str, origin: str, error: type[NeurunError]) -> dict[str, str]:
    """Lines of `KEY=value`, with `#` comments. A shell's `export` and quotes are allowed."""
    values: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (content := line.partition("#")[0].strip()):
            continue
        key, equals, value = (part.strip() for part in content.removeprefix("export ").partition("="))
        if not equals or not key.isidentifier():
            raise error(f"{origin}: line {number}: expected KEY=value, not {printable(content[:80])!r}")
        if key in values:
            raise error(f"{origin}: line {number}: duplicate key {key}")
        values[key] = value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'" else value
    return values
