"""Checks what a launch is given, whether by a caller or by a node of a model."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from chervil.errors import InputError
from chervil.ir import dims, dtypes, simt
from chervil.ir.dims import Dim, Expr
from chervil.ir.dtypes import DType, name_of
from chervil.ir.simt import Parameter, Program

# CUDA's own limits.
_MAX_THREADS = 1024
_MAX_SHARED_BYTES = 227 << 10
_MAX_GRID_SIZE = 2**31 - 1


def checked_sizes(given: Any, what: str) -> tuple[Dim, ...]:
    """A grid's or a block's x, y and z."""
    sizes = list(given) if isinstance(given, Sequence) or getattr(given, "ndim", 0) == 1 else [given]
    fit = (isinstance(x, Expr) or (isinstance(x, numbers.Integral) and 0 <= int(x) <= _MAX_GRID_SIZE) for x in sizes)
    if not 1 <= len(sizes) <= 3 or not all(fit):
        raise InputError(f"a {what} is one to three integers from 0 to {_MAX_GRID_SIZE:,}, not {given!r:.80}")
    return (*(x if isinstance(x, Expr) else int(x) for x in sizes), 1, 1)[:3]


def checked_block(given: Any) -> tuple[int, ...]:
    block = tuple(dims.evaluate(x, {}) for x in checked_sizes(given, "block"))
    if not 1 <= math.prod(block) <= _MAX_THREADS:
        raise InputError(f"a block has 1 to {_MAX_THREADS} threads, but {given!r} makes {math.prod(block)}")
    return block


def checked_shared_bytes(given: Any, program: Program) -> int:
    if not isinstance(given, numbers.Integral) or given < 0:
        raise InputError(f"shared_bytes is a number of bytes, not {given!r:.80}")
    arrays = [x for x in program.spaces if x.kind == "shared"]
    if (total := int(given) + sum(x.nbytes for x in arrays)) > _MAX_SHARED_BYTES:
        raise InputError(f"a block has at most {_MAX_SHARED_BYTES:,} bytes of shared memory, and this needs {total:,}")
    return int(given)


def expect_element(parameter: Parameter, dtype: DType) -> None:
    """Integers of one size may stand for each other, and a pointer to bytes may point to anything."""
    wanted = parameter.element
    if wanted is None or wanted == dtype or wanted == np.int8:
        return
    if wanted.kind not in "iub" or dtype.kind not in "iub" or wanted.itemsize != dtype.itemsize:
        raise InputError(f"{parameter.name!r} points to {name_of(wanted)}, but its tensor holds {name_of(dtype)}")


def bits_of(parameter: Parameter, given: Any) -> int:
    """A number as `RunKernel` takes it. An integer stands for itself."""
    dtype = parameter.variable.dtype
    value = given.item() if isinstance(given, np.generic) else given
    if dtypes.is_float(dtype) and isinstance(value, int | float):
        with np.errstate(over="ignore"):
            return int(np.array(float(value), dtype).view(f"i{dtype.itemsize}"))
    low, high = dtypes.integer_range(dtype) if not dtypes.is_float(dtype) else (0, -1)
    if not isinstance(value, int) or not low <= value <= high:
        shown = repr(value) if isinstance(value, int | float) else f"a {type(value).__name__}"
        raise InputError(f"{parameter.name!r} takes a number of the type {name_of(dtype)}, not {shown:.80}")
    return int(value)


def signature(program: Program) -> str:
    def shown(x: simt.Parameter) -> str:
        if x.space is None:
            return f"{name_of(x.variable.dtype)} {x.name}"
        return f"{'void' if x.element is None else name_of(x.element)}* {x.name}"

    return f"{program.name}({', '.join(shown(x) for x in program.parameters if not x.is_global)})"
