"""Dataclasses that are quick to declare, for the two hundred operations and kernels.

`dataclass` compiles its methods anew for each class, which would be a fifth of a warm start.
"""

import functools
from dataclasses import MISSING, dataclass, fields
from typing import Any


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("neurun_py.")


def with_shared_methods(cls: Any, frozen: bool) -> Any:
    """A dataclass that takes keywords only. A frozen one compares by its fields, and any other by identity.

    Ours have plain fields and defaults only: no `__post_init__`, factory or cached property.
    """
    if not is_ours(cls):  # a plug-in may use any feature of dataclasses
        return dataclass(cls, kw_only=True, frozen=frozen, eq=frozen)
    cls.__doc__ = cls.__doc__ or cls.__name__  # or one is made from its signature
    cls.__init__ = _initialize
    if frozen:
        cls.__eq__, cls.__hash__, cls.__repr__ = _equals, _hash, _spelled
    return dataclass(cls, kw_only=True, frozen=frozen, init=False, eq=False, repr=False)


@functools.cache
def _defaults(cls: Any) -> tuple[dict[str, Any], frozenset[str]]:
    """Of all fields in their order, and the names of those that have none."""
    declared = {each.name: each.default for each in fields(cls)}
    return declared, frozenset(name for name, default in declared.items() if default is MISSING)


def _initialize(record: Any, /, **given: Any) -> None:
    declared, required = _defaults(record.__class__)
    values = declared | given
    if len(values) > len(declared) or not required <= given.keys():
        wrong = sorted((given.keys() - declared) | (required - given.keys()))
        raise TypeError(f"{type(record).__name__} lacks, or does not take, {', '.join(wrong)}")
    object.__setattr__(record, "__dict__", values)


def _equals(record: Any, other: Any) -> Any:
    return record.__dict__ == other.__dict__ if other.__class__ is record.__class__ else NotImplemented


def _hash(record: Any) -> int:
    return hash(tuple(record.__dict__.values()))


def _spelled(record: Any) -> str:
    return f"{type(record).__qualname__}({', '.join([f'{name}={value!r}' for name, value in vars(record).items()])})"
