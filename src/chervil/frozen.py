"""Immutable dataclasses that are cheap to define and to make.

`dataclass(frozen=True)` compiles six methods for each class, which for the compiler's classes is a tenth of a second
at each start, and its instances take three times as long to make. Here most classes compile nothing, and it is the
type checker that forbids assignment.
"""

from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cache, partial
from itertools import dropwhile
from operator import attrgetter
from types import CodeType, FunctionType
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
    is_plain = not kw_only and not hasattr(cls, "__post_init__")
    declared = [*vars(cls).values(), *getattr(cls, "__dataclass_fields__", {}).values()]
    is_plain &= all(
        x.init and x.default_factory is MISSING and x.kw_only is not True for x in declared if type(x) is Field
    )
    dataclass(cls, init=not is_plain, repr=False, eq=False, kw_only=kw_only)
    if is_plain:
        cls.__init__ = _init(cls)
    if "__repr__" not in vars(cls):
        cls.__repr__ = _repr
    if eq:
        key = attrgetter("__class__", *(x.name for x in fields(cls) if x.compare))
        cls.__eq__ = lambda a, b: a is b or (key(a) == key(b) if type(a) is type(b) else NotImplemented)
        cls.__hash__ = lambda self: hash(key(self))
    return cls


def _init(cls: Any) -> FunctionType:
    """The code for its number of fields, with their names put in."""
    names, defaults = tuple(x.name for x in fields(cls)), [x.default for x in fields(cls)]
    code = _init_code(len(names)).replace(co_varnames=("self", *names), co_names=names)
    function = FunctionType(code, {}, "__init__", tuple(dropwhile(lambda x: x is MISSING, defaults)))
    function.__qualname__ = f"{cls.__qualname__}.__init__"
    function.__annotations__ = {x.name: x.type for x in fields(cls)}
    return function


@cache
def _init_code(count: int) -> CodeType:
    names, scope = [f"x{number}" for number in range(count)], dict[str, Any]()
    exec(f"def __init__(self, {', '.join(names)}): {''.join(f'self.{x} = {x}; ' for x in names)}pass", scope)
    code: CodeType = scope["__init__"].__code__
    return code


def _repr(self: Any) -> str:
    shown = (f"{x.name}={getattr(self, x.name)!r}" for x in fields(self) if x.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"
