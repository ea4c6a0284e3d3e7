"""`frozen` against the dataclass that it stands in for."""

import inspect
import pickle
from dataclasses import dataclass, field, replace

import pytest

from chervil.frozen import frozen


def classes(decorate):
    @decorate
    class Base:
        size: int
        note: str = field(default="", compare=False, repr=False)

    @decorate
    class Derived(Base):
        shape: tuple[int, ...] = ()

    @decorate
    class WithFactory(Base):
        shape: tuple[int, ...] = field(default_factory=tuple)

    return Base, Derived, WithFactory


@pytest.mark.parametrize(("ours", "theirs"), list(zip(classes(frozen), classes(dataclass(frozen=True)))))
def test_it_behaves_as_a_dataclass(ours, theirs):
    assert inspect.signature(ours).parameters == inspect.signature(theirs).parameters
    assert repr(replace(ours(1, note="a"), size=2)) == repr(theirs(2))
    assert {ours(1, "a"), ours(size=1), ours(2)} == {ours(1), ours(2)}
    assert ours(1) != theirs(1)
    with pytest.raises(TypeError, match="size"):
        ours()


@frozen(eq=False)
class Unique:
    size: int


def test_without_eq_instances_differ_and_still_pickle():
    copy = pickle.loads(pickle.dumps(original := Unique(3)))
    assert copy != original and copy.size == 3
