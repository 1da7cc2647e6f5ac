import pickle
from typing import NamedTuple

import pytest

from neurun_py.executable.tuples import Record


class Ours(Record):
    first: int
    second: int = 2


class Python(NamedTuple):
    first: int
    second: int = 2


@pytest.mark.parametrize("kind", [Ours, Python])
def test_a_record_is_like_a_named_tuple(kind):
    assert kind(1) == kind(1, 2) == kind(second=2, first=1) == kind(1, 5)._replace(second=2) == (1, 2)
    assert pickle.loads(pickle.dumps(kind(3, 4))).second == 4
    for values, named in [((), {}), ((1, 2, 3), {}), ((1,), {"first": 1}), ((1,), {"third": 3})]:
        with pytest.raises(TypeError):
            kind(*values, **named)
    with pytest.raises(AttributeError):
        kind(1).first = 2
