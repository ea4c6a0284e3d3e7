"""Runs the float model on the user's feeds, to find the range of each layer that int8 or Q7.8 will take."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from chervil.errors import InputError
from chervil.formats.source import Source
from chervil.ir import dtypes
from chervil.ir.dtypes import Array
from chervil.runtime.compile.precision import Ranges
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Options, Settings


def ranges_for(source: Source, feeds: Any, options: Options, settings: Settings) -> Ranges | None:
    """int8 needs calibration data, and Q7.8 may have some."""
    if options.precision == "int8" or (options.precision == "q7.8" and feeds is not None):
        return calibrate(source, feeds, options, settings)
    if feeds is not None:
        uses = "precision='int8' and precision='q7.8'"
        raise InputError(f"calibration data is only for {uses}, not for precision={options.precision!r}")
    return None


def calibrate(source: Source, feeds: Any, options: Options, settings: Settings) -> Ranges:
    """It runs on the CPU, and takes any sizes that the model does, so the ranges serve every device and plan."""
    if isinstance(feeds, Ranges):
        return feeds
    example = "an iterable of feeds, as in calibration=[{'x': array}]"
    if feeds is None:
        raise InputError(f"precision='int8' needs calibration data: {example}")
    if isinstance(feeds, Mapping | str | bytes | np.ndarray) or not isinstance(feeds, Iterable):
        raise InputError(f"calibration must be {example}, not {type(feeds).__name__}")
    model = with_state = None
    ends: dict[str, Array] = {}
    sums: dict[str, Array] = {}
    for number, feed in enumerate(feeds):
        if model is None:
            watching = replace(settings, finds_ranges=options.precision)
            model = CompiledModel(source, Options(outputs=options.outputs), watching)
            if any(info.is_streaming for info in model.inputs.variables):
                with_state = _streaming(CompiledModel(source, Options(outputs=options.outputs), settings))
        try:
            for function, layer, rows in _statistics(model, with_state(feed) if with_state else feed):
                found, join = (ends, np.maximum) if function == "max" else (sums, np.add)
                found[layer] = join(found[layer], rows) if layer in found else rows.astype(np.float64)
        except InputError as error:
            raise InputError(f"calibration feed {number}: {error}") from None
    if model is None:
        raise InputError("the calibration data is empty; it needs at least one feed")
    reached = [layer for layer, (_, lengths) in sums.items() if lengths.all()]  # some branch may never have been taken
    if not sums:
        problem = "has no matmul or dense convolution with constant float weights"
        warnings.warn(
            f"precision={options.precision!r} changes nothing: {source.label} {problem}", RuntimeWarning, stacklevel=3
        )
    elif not any(ends[layer].any() for layer in reached):
        raise InputError("the calibration data gives the model's layers no values, or only zeros")
    return Ranges.of({x: np.stack([-ends[x][0], ends[x][1], sums[x][0] / sums[x][1]]) for x in reached})


def _streaming(model: CompiledModel) -> Callable[[Any], dict[str, Any]]:
    """Takes feeds as consecutive steps, and adds to each the variables that the earlier ones left."""
    state = model.state()

    def with_state(feed: Any) -> dict[str, Any]:
        _allow_resizing(model, feed)
        before = {name: state.copy_of(name) for name in state.names()}
        model.run(feed, state)
        return {**before, **feed}

    return with_state


def _allow_resizing(model: CompiledModel, feed: Any) -> None:
    """Where a format lets sizes override the declared ones, as TFLite does, a feed's own do."""
    if any(info.is_resizable for info in model.inputs.declared.values()):
        model.inputs.completed({name: array.shape for name, array in zip(*model.inputs.arrays(feed))})


def _statistics(model: CompiledModel, feed: Any) -> Iterator[tuple[str, str, Array]]:
    _allow_resizing(model, feed)
    for name, array in zip(*model.inputs.arrays(feed)):
        if dtypes.is_float(array.dtype) and not np.isfinite(np.asarray(array)).all():
            raise InputError(f"input {name!r} holds NaN or an infinity")
    for name, rows in model.run(feed).items():
        function, layer, *_ = name.split()
        if function == "add" and not np.isfinite(rows).all():
            raise InputError("it leads to NaN or an infinity inside the model")
        if function != "output":
            yield function, layer, rows
