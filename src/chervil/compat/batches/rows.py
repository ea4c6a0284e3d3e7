"""One example a row. Rows of equal shapes run together, so none is ever padded."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from chervil.api.engine import Engine, compiled_model
from chervil.errors import InputError, UnsupportedError, listed
from chervil.formats.model import TensorInfo
from chervil.ir import dims, dtypes
from chervil.ir.dtypes import OBJECT, Array, DType
from chervil.runtime.request.inputs import describe, show

# One array whose first axis counts the rows, or an array for each row. All rows have one rank.
Rows: TypeAlias = Array | list[Array]


class RowError(InputError):
    """`row` counts from the start of the rows that were given, so whoever gave them may say it better."""

    def __init__(self, row: int, columns: Sequence[str], cause: str) -> None:
        super().__init__(row, columns, cause)
        self.row, self.columns, self.cause = row, columns, cause

    def after(self, first: int) -> str:
        named = f", column{'s' * (len(self.columns) > 1)} {listed(map(repr, self.columns))}" if self.columns else ""
        return f"row {first + self.row}{named}: {self.cause}"

    def __str__(self) -> str:
        return self.after(0)


@dataclass(frozen=True)
class Result:
    rows: list[Array]
    dtype: DType
    shape: tuple[int | None, ...]  # of a row, with the sizes that no input can change


@dataclass(frozen=True)
class Ports:
    required: Sequence[TensorInfo]
    optional: Sequence[TensorInfo]
    outputs: Sequence[str]

    @classmethod
    def of(cls, engine: Engine) -> "Ports":
        optional = [info for info in compiled_model(engine).inputs.accepted.values() if info not in engine.inputs]
        return cls(engine.inputs, optional, [info.name for info in engine.outputs])

    @property
    def names(self) -> list[str]:
        return [*(info.name for info in (*self.required, *self.optional)), *self.outputs]


@dataclass(frozen=True)
class Wiring:
    ports: Ports
    columns: Mapping[str, str]  # for the inputs and outputs whose columns have other names
    fixed: Mapping[str, Any]  # the inputs that are the same for all rows

    def __post_init__(self) -> None:
        if unknown := [name for name in (*self.columns, *self.fixed) if name not in self.ports.names]:
            raise InputError(f"the model has no input or output {listed(map(repr, unknown))}")

    def column(self, name: str) -> str:
        return self.columns.get(name, name)

    def fed_from(self, present: Sequence[str]) -> dict[str, str]:
        """The column of each input, after checking that none is missing and that no output takes one's name."""
        optional = (info for info in self.ports.optional if info.name in self.columns or info.name in present)
        fed = {x.name: self.column(x.name) for x in (*self.ports.required, *optional) if x.name not in self.fixed}
        if missing := [column for column in fed.values() if column not in present]:
            raise InputError(
                f"there is no column {listed(map(repr, missing))}; there is {listed(map(repr, present), 20)}. "
                "Name an input's column with columns={INPUT: COLUMN}"
            )
        if not fed:
            raise InputError("no input is left for the columns to feed")
        added = [self.column(name) for name in self.ports.outputs]
        for name in (*fed.values(), *added):
            if [*present, *added].count(name) > 1:
                advice = ". Rename an output with columns={OUTPUT: COLUMN}" * (name in added)
                raise InputError(f"two columns would be named {name!r}{advice}")
        return fed


class RowRunner:
    """A row holds an input without its first axis. If it has that axis too, it is the whole input, and runs alone."""

    def __init__(self, engine: Engine, wiring: Wiring, batch_size: int) -> None:
        self.engine, self._wiring, self._batch_size = engine, wiring, batch_size
        self._inputs = compiled_model(engine).inputs.accepted

    def __call__(self, columns: Mapping[str, Rows]) -> dict[str, Result]:
        """From each input's rows, to each output's under the name of its column."""
        for info in (*map(self._inputs.__getitem__, columns), *self.engine.outputs):
            if info.kind != "tensor":
                raise UnsupportedError(f"a column cannot hold {describe(info)}")
        stacked = [name for name, rows in columns.items() if _is_stacked(self._inputs[name], rows)]
        split = {info.name: self._has_batch_axis(info, stacked) for info in self.engine.outputs}
        size = self._fixed_batch(stacked)
        is_batched = len(stacked) == len(columns) and all(split.values())
        if size not in (None, 1) and not all(split.values()):
            raise UnsupportedError(f"the model takes {size} rows at once, and its outputs are not one for each row")
        rows = {name: self._shaped(name, each, name in stacked) for name, each in columns.items()}
        count = len(next(iter(rows.values())))
        results: dict[str, list[Any]] = {name: [None] * count for name in split}

        def run(chosen: list[int]) -> None:
            taken = chosen + chosen[-1:] * ((size or 0) - len(chosen))
            feed = {name: self._array(name, each, taken, name in stacked) for name, each in rows.items()}
            for name, array in self.engine.run({**self._wiring.fixed, **feed}).items():
                if split[name] and array.shape[:1] != (len(taken),):
                    raise InputError(f"output {name!r} is {show(array.shape)}, which is not one result for each row")
                for position, row in enumerate(chosen):
                    results[name][row] = array[position, ...] if split[name] else array

        for chosen in _batches(list(rows.values()), (size or self._batch_size) if is_batched else 1):
            self._run_or_find_bad_row(run, chosen, list(columns))
        return {
            self._wiring.column(info.name): self._result(info, results[info.name], split[info.name])
            for info in self.engine.outputs
        }

    def _fixed_batch(self, stacked: Sequence[str]) -> int | None:
        firsts = ((self._inputs[name].shape or [None])[0] for name in stacked)
        return next((size for size in firsts if isinstance(size, int)), None)

    def _has_batch_axis(self, output: TensorInfo, stacked: Sequence[str]) -> bool:
        """Whether an output's first axis, and no other, is that of these inputs."""
        plan, fixed = compiled_model(self.engine).default, self._fixed_batch(stacked)
        if not output.shape or not stacked:
            return False
        if fixed or plan is None or plan.variant is None:
            return output.shape[0] in [(self._inputs[name].shape or [None])[0] for name in stacked]
        firsts = [x.shape[0] for name, x in plan.variant.signature.types.items() if name in stacked]
        first, *rest = plan.outputs[output.name].shape
        rows = dims.Symbol("$rows")
        as_rows = dict.fromkeys(dims.symbols_of(*firsts), rows)
        return dims.substitute(first, as_rows) == rows and not dims.symbols_of(*rest) & as_rows.keys()

    def _shaped(self, name: str, rows: Rows, is_stacked: bool) -> list[Array]:
        """Each row in a shape that the input takes. A flat list fills that shape, since pandas saves no other."""
        info, shaped = self._inputs[name], []
        wanted = None if info.shape is None else info.shape[is_stacked:]
        shapes: dict[tuple[int, ...], tuple[int, ...] | None] = {}
        for number in range(len(rows)):
            row = rows[number] if isinstance(rows, list) else rows[number, ...]
            if row.size and (is_text := row.dtype.kind in "OSUT") != (info.dtype == OBJECT):
                cause = f"it holds {'text' if is_text else 'numbers'}, but the model takes {describe(info)}"
                raise RowError(number, [self._wiring.column(name)], cause)
            if row.shape not in shapes:
                shapes[row.shape] = row.shape if wanted is None else _fitted(row.shape, wanted)
            if (shape := shapes[row.shape]) is None:
                cause = f"its shape is {show(row.shape)}, but input {name!r} takes {show(wanted or ())} from each row"
                raise RowError(number, [self._wiring.column(name)], cause)
            shaped.append(row.reshape(shape))
        return shaped

    def _array(self, name: str, rows: Sequence[Array], taken: Sequence[int], is_stacked: bool) -> Array:
        info = self._inputs[name]
        given = np.stack([rows[number] for number in taken])
        with np.errstate(all="ignore"):
            array = given.astype(info.dtype, copy=False)
        if array is not given and info.dtype != OBJECT:
            # Rounding to a shorter float is what the model asks for. Overflow and a lost fraction are not.
            lost = np.isfinite(given) & ~np.isfinite(array) if dtypes.is_float(info.dtype) else array != given
            if lost.any():
                cause = f"input {name!r} is {info.dtype.name}, which cannot hold {given[lost][0].item()!r}"
                raise RowError(taken[np.argwhere(lost)[0, 0]], [self._wiring.column(name)], cause)
        return array if is_stacked else array[0, ...]

    def _run_or_find_bad_row(self, run: Callable[[list[int]], None], chosen: list[int], names: Sequence[str]) -> None:
        """If the engine refuses a batch, its rows run alone. Some models take no more than one."""
        try:
            run(chosen)
        except RowError:
            raise
        except InputError as error:
            if len(chosen) == 1:
                raise RowError(chosen[0], [self._wiring.column(name) for name in names], str(error)) from None
            for row in chosen:
                self._run_or_find_bad_row(run, [row], names)

    def _result(self, info: TensorInfo, rows: list[Array], is_split: bool) -> Result:
        # Without a plan for all sizes, only the model's word says what they are, and exporters get that wrong.
        is_known = compiled_model(self.engine).default is not None
        shape = tuple(size if is_known and isinstance(size, int) else None for size in info.shape or ())[is_split:]
        if rows and not is_known:
            shape = (None,) * rows[0].ndim
        for number, row in enumerate(rows):
            if row.ndim != len(shape) or any(size not in (None, own) for size, own in zip(shape, row.shape)):
                raise RowError(number, [], f"output {info.name!r} is {show(row.shape)}, and elsewhere {show(shape)}")
        return Result(rows, rows[0].dtype if rows else info.dtype, shape)


def _is_stacked(info: TensorInfo, rows: Rows) -> bool:
    rank = rows[0].ndim if isinstance(rows, list) else rows.ndim - 1
    return info.shape is None or (len(info.shape) > 0 and rank != len(info.shape))


def _fitted(shape: tuple[int, ...], wanted: Sequence[int | str | None]) -> tuple[int, ...] | None:
    fixed = [size for size in wanted if isinstance(size, int)]
    if len(shape) == len(wanted):
        return shape if all(own == size for own, size in zip(shape, wanted) if isinstance(size, int)) else None
    if len(shape) > 1 or len(wanted) - len(fixed) > 1:
        return None
    free = math.prod(shape) // max(math.prod(fixed), 1)
    filled = tuple(size if isinstance(size, int) else free for size in wanted)
    return filled if math.prod(filled) == math.prod(shape) else None


def _batches(columns: Sequence[Sequence[Array]], size: int) -> Iterator[list[int]]:
    groups: dict[tuple[tuple[int, ...], ...], list[int]] = {}
    for number, row in enumerate(zip(*columns)):
        groups.setdefault(tuple(array.shape for array in row), []).append(number)
    for group in groups.values():
        yield from (group[start : start + size] for start in range(0, len(group), size))
