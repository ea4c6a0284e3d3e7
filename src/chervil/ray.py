"""Chervil in Ray Data.

results = dataset.map_batches(chervil.ray.predictor("model.onnx"), batch_size=64, num_cpus=2)
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chervil.api.engine import Engine
from chervil.compat.batches.arrow import rows_of, with_results
from chervil.compat.batches.rows import Result, RowError, RowRunner, Rows, Wiring
from chervil.compat.batches.workers import Job
from chervil.errors import InputError
from chervil.formats.source import ModelLike
from chervil.ir.dtypes import OBJECT, Array

__all__ = ["predictor"]

_WHOLE_BATCH = 1 << 62


def predictor(
    model: "ModelLike | Engine",
    *,
    columns: Mapping[str, str] | None = None,
    inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> type:
    """A class for `Dataset.map_batches`, which adds a column for each of the model's outputs.

    Each input is fed from the column of its name, unless `columns` names another or `inputs` gives one value for all
    rows. `columns` renames outputs too. The options are those of `chervil.compile`, without `threads` and `cache_dir`.
    """
    job = Job(model, options)
    wiring = Wiring(job.ports, dict(columns or {}), dict(inputs or {}))

    class Predictor:
        def __init__(self) -> None:
            self.engine = job.engine()
            self._runner = RowRunner(self.engine, wiring, _WHOLE_BATCH)

        def __call__(self, batch: Any) -> Any:
            try:
                return _with_outputs(batch, wiring, self._runner)
            except RowError as error:
                raise InputError(f"in a batch, {error}") from None

    return Predictor


def _with_outputs(batch: Any, wiring: Wiring, runner: RowRunner) -> Any:
    """A batch is a mapping of NumPy arrays, a table of Arrow's, or a DataFrame."""
    is_arrow = hasattr(batch, "column_names")
    columns = wiring.fed_from(list(batch.column_names if is_arrow else batch))
    if is_arrow:
        return with_results(batch, runner({name: rows_of(batch, column) for name, column in columns.items()}))
    results = runner({name: _rows(np.asarray(batch[column]), column) for name, column in columns.items()})
    kept = {name: np.asarray(batch[name]) for name in batch}
    return kept | {name: _array(result) for name, result in results.items()}


def _rows(column: Array, name: str) -> Rows:
    """Lists reach NumPy as arrays of objects, at every depth."""

    def dense(item: Any) -> Array:
        if item is None:
            raise ValueError("a value is missing")
        array = np.asarray(item)
        return (
            np.stack([dense(part) for part in array]) if array.dtype == OBJECT and array.ndim and array.size else array
        )

    if column.dtype != OBJECT or not len(column):
        return column
    rows = []
    for number, item in enumerate(column):
        try:
            rows.append(dense(item))
        except ValueError as error:
            raise RowError(number, [name], str(error)) from None
    return rows


def _array(result: Result) -> Array:
    if result.rows and None not in result.shape:
        return np.stack(result.rows)
    column = np.empty(len(result.rows), OBJECT)
    for number, row in enumerate(result.rows):
        column[number] = row
    return column
