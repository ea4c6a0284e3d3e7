"""The converters of ATen's operators.

A converter takes an `AtenCall`, the node's first argument, and the others under their names in ATen's schema.
One converter serves all overloads of an operator, and its in-place, `out=` and `_copy` forms.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.building.common import axes_of, axis_of
from chervil.formats.building.converters import Registry
from chervil.formats.building.region import Region
from chervil.formats.torch.formulas import Number, Symbols
from chervil.formats.torch.program import Block, Meta
from chervil.frozen import frozen
from chervil.ir import build, dtypes
from chervil.ir.dims import Dim, Expr
from chervil.ir.dtypes import BOOL, INT64, DType
from chervil.ir.graph import Value

# These say where and how PyTorch stores a result, or show in its declared type.
_IGNORED = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking", "dtype", "out_dtype"})


@frozen
class AtenOperator:
    """`shares` says when the result is a view of the first argument: for a "reshape" or a "no_op" the strides decide.
    With "untracked", results may be views of any operand, so none of them may be changed in place afterwards.

    With `complex`, it takes and gives complex tensors: "parts" has it run on each part, "pairs" on a `Complex`, and
    "stored" on a real tensor with a last axis of 2.
    """

    convert: Callable[..., Any]
    shares: Literal["never", "always", "reshape", "no_op", "untracked"] = "never"
    complex: Literal["", "parts", "pairs", "stored"] = ""
    is_random: bool = False


OPERATORS = Registry(AtenOperator)
operator = OPERATORS.register


@frozen
class Form:
    """How an operator's name varies the one that is registered."""

    base: str
    operator: AtenOperator
    is_in_place: bool = False
    is_copy: bool = False

    def arguments(self, given: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Those that the converter takes by position, and by name. A higher-order operator's have no names."""
        taken = _signature_of(self.operator.convert).parameters
        kept = [(name, x) for name, x in given.items() if name != "out" and (name not in _IGNORED or name in taken)]
        count = len(kept) if self.base.startswith("higher_order.") else 1
        return [x for _, x in kept[:count]], dict(kept[count:])

    def takes(self, names: Iterable[str]) -> bool:
        """Whether the converter is for the overload with these arguments."""
        first, others = self.arguments(dict.fromkeys(names))
        try:
            _signature_of(self.operator.convert).bind(None, *first, **others)
        except TypeError:
            return False
        return True


def find(op: str) -> Form | None:
    if op in OPERATORS:
        return Form(op, OPERATORS[op])
    if op.startswith("__i") and (base := f"__{op[3:]}") in OPERATORS:
        return Form(base, OPERATORS[base], is_in_place=True)
    if (base := op.removesuffix("_")) in OPERATORS:
        return Form(base, OPERATORS[base], is_in_place=OPERATORS[base].shares == "never")
    if (base := op.removesuffix("_copy")) in OPERATORS and OPERATORS[base].shares != "never":
        return Form(base, OPERATORS[base], is_copy=True)
    return None


@cache
def _signature_of(convert: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(convert)


@frozen
class Complex:
    real: Value
    imag: Value


@frozen
class AtenCall:
    """One node, as its converter sees it. Its results are cast to the types that PyTorch inferred."""

    op: str
    region: Region
    symbols: Symbols
    results: Sequence[Meta | None]
    wanted: Sequence[bool]
    operand: Meta | None  # of the first argument
    inline: Callable[[Block, Region, Sequence[Any]], list[Value]]

    @property
    def dtype(self) -> DType:
        assert self.results[0] is not None and isinstance(self.results[0].dtype, np.dtype)
        return self.results[0].dtype

    @property
    def compute_type(self) -> DType:
        return dtypes.compute_type(self.dtype)

    @property
    def shape(self) -> list[Dim]:
        return self.shape_of(0)

    def shape_of(self, position: int) -> list[Dim]:
        sizes = self.declared(position)
        if None in sizes:
            raise UnsupportedError("the size of its result depends on data")
        return [size for size in sizes if size is not None]

    def declared(self, position: int = 0) -> list[Dim | None]:
        """A result's shape, with None for a size that this node is the first to know."""
        meta = self.results[position]
        assert meta is not None
        return list(map(self.symbols.size, meta.shape))

    def wants(self, position: int) -> bool:
        return position < len(self.wanted) and self.wanted[position]

    def lift(self, x: Number) -> Value:
        """A tensor or a number in the result's compute type."""
        return lifted(x, self.compute_type)

    def ints(self, sizes: Dim | Sequence[Dim], count: int, what: str) -> tuple[int, ...]:
        """A number for each of `count` axes. One stands for all."""
        found = self.region.fixed(sizes if isinstance(sizes, Sequence) else [sizes], what)
        return tuple(found * count if len(found) == 1 else found)


def lifted(x: Number, dtype: DType) -> Value:
    """An integer that the type cannot hold wraps, as in PyTorch."""
    if isinstance(x, Value):
        return build.cast(x, dtype)
    if isinstance(x, Expr):
        return build.scalar(x, dtype)
    wide = np.asarray(x, None if isinstance(x, float) or dtype == BOOL else INT64 if x < 1 << 63 else np.uint64)
    return build.constant(wide.astype(dtype))


def axis_in(x: Value, dim: int) -> int:
    """A scalar has the axes 0 and -1 too."""
    return axis_of(dim, max(x.rank, 1))


def axes_in(x: Value, dim: int | Sequence[int] | None) -> list[int]:
    """No axes mean all."""
    listed = [dim] if isinstance(dim, int) else dim
    return axes_of(listed, x.rank) if listed and x.rank else list(range(x.rank))
