"""Immutable dataclasses that are cheap to define and to make.

`dataclass(frozen=True)` compiles six methods for each class, which for the compiler's classes is a tenth of a second
at each start, and its instances take three times as long to make. Here only `__init__` is compiled, and it is the type
checker that forbids assignment.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform, overload

_T = TypeVar("_T")


@overload
def frozen(cls: type[_T], /) -> type[_T]: ...
@overload
def frozen(*, eq: bool = True, kw_only: bool = False) -> Callable[[type[_T]], type[_T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: Any = None, /, *, eq: bool = True, kw_only: bool = False) -> Any:
    """Without `eq`, instances are compared by identity."""
    if cls is None:
        return partial(frozen, eq=eq, kw_only=kw_only)
    cls.__doc__ = cls.__doc__ or cls.__name__  # or dataclass would write one from the signature
    dataclass(cls, repr=False, eq=False, kw_only=kw_only)
    if "__repr__" not in vars(cls):
        cls.__repr__ = _repr
    if eq:
        key = attrgetter("__class__", *(x.name for x in fields(cls) if x.compare))
        cls.__eq__ = lambda a, b: a is b or (key(a) == key(b) if type(a) is type(b) else NotImplemented)
        cls.__hash__ = lambda self: hash(key(self))
    return cls


def _repr(self: Any) -> str:
    shown = (f"{x.name}={getattr(self, x.name)!r}" for x in fields(self) if x.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"
