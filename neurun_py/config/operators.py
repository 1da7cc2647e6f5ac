"""The custom operators of this process, as far as the cache must know of them."""

from typing import Any

REGISTERED: dict[str, Any] = {}
uses = 0  # how often a reader has found a definition. What it builds on one depends on code that no key covers
