from neurun_py.simd import cache, vector
from neurun_py.simd.fingerprint import fingerprint


def test_functions_of_one_name_are_told_apart_by_their_place():
    first, second = (lambda x: x + 1), (lambda x: x + 2)
    assert fingerprint((first, first, second)) != fingerprint((first, second, second))


def test_what_min_and_max_stand_for_is_part_of_every_key(monkeypatch):
    before = fingerprint(*cache._environment())
    monkeypatch.setitem(vector.BUILTINS, "min", vector.maximum)
    assert fingerprint(*cache._environment()) != before
