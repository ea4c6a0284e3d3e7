"""The functions that `Host` operators call. They never change their operands, nor return one of them as an object."""

from collections.abc import Callable, Sequence

from chervil.ir.dtypes import Array
from chervil.ir.hosted import containers, gguf, maps, numeric, randomness, regex, searching, strings

FUNCTIONS: dict[str, Callable[..., Sequence[Array]]] = {
    name: getattr(family, name)
    for family in (containers, gguf, maps, numeric, randomness, regex, searching, strings)
    for name in family.__all__
}
