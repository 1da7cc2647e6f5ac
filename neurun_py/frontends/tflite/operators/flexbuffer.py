"""The options of the custom operators that come with LiteRT, which are a FlexBuffer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from neurun_py.frontends.tflite.importer import Site
from neurun_py.ir.ops import InvalidOperation


def scalar_options(
    site: Site, counts: Sequence[str], reals: Sequence[str] = (), defaults: Mapping[str, int] | None = None
) -> dict[str, Any]:
    """Only scalars are read, so nothing nested in the buffer can keep us busy."""
    from flatbuffers import flexbuffers

    settings: dict[str, Any] = dict(defaults or {})
    try:
        entries = flexbuffers.GetRoot(site.operator.custom_options).AsMap
        for key in (*reals, *counts):
            try:
                entry = entries[key]
            except KeyError:
                continue
            if entry.IsNumeric or entry.IsBool:
                settings[key] = float(np.float32(entry.AsFloat)) if key in reals else entry.AsInt
    except Exception:  # the FlexBuffer reader checks nothing, and fails in many ways
        raise InvalidOperation("its options are damaged") from None
    if missing := [key for key in (*reals, *counts) if key not in settings]:
        raise InvalidOperation(f"its options lack {', '.join(missing)}")
    return settings
