"""NumPy's indexing: a view for integers, slices, None and the ellipsis, then a gather for arrays of integers."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from chervil.eager import operators, views
from chervil.eager.promotion import checked_dtype
from chervil.eager.protocol import View
from chervil.errors import InputError, UnsupportedError
from chervil.ir.dtypes import BOOL, INT64, name_of
from chervil.runtime.request.inputs import show

_NO_MASKS = "a tensor cannot be indexed by bools, since the result's size would depend on data; use chervil.where"


def indexed(x: View, key: Sequence[Any]) -> View:
    """A tensor in the key is given as its view."""
    parts = [_checked(x, part) for part in key]
    indexed_axes = sum(part is not None and part is not ... for part in parts)
    if indexed_axes > len(x.shape):
        raise InputError(f"{indexed_axes} indices are too many for the shape {show(x.shape)}")
    if (ellipses := sum(part is ... for part in parts)) > 1:
        raise InputError("an index can have only one ellipsis")
    axes = list(zip(x.shape, x.strides))[::-1]
    kept: list[tuple[int, int]] = []
    arrays: dict[int, View] = {}  # by their axis among those kept
    # The positions of NumPy's advanced indices. Beside an array, an integer is one too.
    advanced: list[int] = []
    shift = first = 0
    for position, part in enumerate(parts + [...] * (not ellipses)):
        if part is None:
            kept.append((1, 0))
        elif part is ...:
            kept += [axes.pop() for _ in range(len(x.shape) - indexed_axes)]
        elif isinstance(part, slice):
            size, stride = axes.pop()
            chosen = _range(part, size)
            shift += chosen.start * stride if chosen else 0
            kept.append((len(chosen), stride * chosen.step if len(chosen) > 1 else stride))
        else:
            first = first if advanced else len(kept)
            advanced.append(position)
            size, stride = axes.pop()
            if isinstance(part, View):
                arrays[len(kept)] = part
                kept.append((size, stride))
            elif -size <= part < size:
                shift += part % size * stride
            else:
                raise InputError(f"index {part} is out of range for an axis of size {size}")
    view = x.as_strided(views.checked_shape(tuple(size for size, _ in kept)), [stride for _, stride in kept], shift)
    if not arrays:
        return view
    return _gathered(view, arrays, first if advanced[-1] - advanced[0] < len(advanced) else 0)


def _gathered(x: View, arrays: dict[int, View], place: int) -> View:
    """The axes of the indices come at `place` in the result."""
    handler = operators.handler_for([x, *arrays.values()])
    index_shape = views.common_shape(*(index.shape for index in arrays.values()))
    others = [axis for axis in range(len(x.shape)) if axis not in arrays]
    sizes = [x.shape[axis] for axis in others]
    shape = views.checked_shape((*sizes[:place], *index_shape, *sizes[place:]))
    if 0 not in index_shape and any(x.shape[axis] == 0 for axis in arrays):
        raise InputError("every index is out of range for an axis of size 0")
    if 0 in shape:
        return operators.empty(handler, x.dtype, shape)
    x = views.transposed(x, [*others[:place], *arrays, *others[place:]])
    return handler.gather(x, place, [views.broadcast(index, index_shape) for index in arrays.values()])


def _checked(x: View, part: Any) -> Any:
    if part is None or part is ... or type(part) is int or isinstance(part, slice):
        return part
    if not isinstance(part, View):
        try:
            array = np.asarray(part)
        except ValueError as error:
            raise InputError(f"this {type(part).__name__} is no index: {error}") from None
        if not array.size and isinstance(part, list | tuple | range):
            array = array.astype(INT64)
        if array.dtype.kind not in "biu":
            raise InputError(f"an index is an integer, a slice, None, ... or an array of integers, not {part!r:.80}")
        if array.dtype != BOOL and not array.ndim:
            return int(array)
        part = x.handler.upload(np.asarray(array, checked_dtype(array.dtype)))
    if part.dtype == BOOL:
        raise UnsupportedError(_NO_MASKS)
    if part.dtype.kind not in "iu":
        raise InputError(f"indices must be integers, not {name_of(part.dtype)}")
    return part


def _range(part: slice, size: int) -> range:
    try:
        ends = [None if end is None else operator.index(end) for end in (part.start, part.stop, part.step)]
        return range(size)[slice(*ends)]
    except (TypeError, ValueError):
        raise InputError(f"a slice takes integers, and a step that is not 0, but got {part!r:.80}") from None
