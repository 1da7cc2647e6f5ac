"""A `NamedTuple` that compiles no code for each class. The format has dozens, which cost each process 3 ms."""

import operator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import NamedTuple as Record
else:

    class Record(tuple):
        def __init_subclass__(cls) -> None:
            cls._fields = cls.__match_args__ = tuple(cls.__annotations__)
            cls._field_defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
            for number, name in enumerate(cls._fields):
                setattr(cls, name, property(operator.itemgetter(number)))

        def __new__(cls, *values: object, **named: object) -> "Record":
            if named or len(values) != len(cls._fields):
                rest, given = cls._fields[len(values) :], cls._field_defaults | named
                if len(values) > len(cls._fields) or not named.keys() <= set(rest) <= given.keys():
                    raise TypeError(f"{cls.__name__} takes {', '.join(cls._fields)}")
                values += tuple(map(given.get, rest))
            return tuple.__new__(cls, values)

        def _replace(self, **changes: object) -> "Record":
            return type(self)(**dict(zip(self._fields, self, strict=True)) | changes)

        def __getnewargs__(self) -> tuple[object, ...]:
            return tuple(self)


__all__ = ["Record"]
