"""The model that is being exported, on its way to a graph or a plan for a machine that is not this one."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from chervil.deploy.names import file_stem
from chervil.errors import InputError, UnsupportedError, listed
from chervil.formats.model import TensorInfo
from chervil.formats.source import ModelLike, open_source
from chervil.frozen import frozen
from chervil.ir import dtypes
from chervil.ir.dtypes import Array
from chervil.ir.graph import Graph, describe_origin
from chervil.ir.plan import CallHost, Plan, describe_cpu_fallbacks, walk
from chervil.ir.target import Target
from chervil.lower import Lowered, lower
from chervil.lower.select.weights import constant_of
from chervil.passes import optimize
from chervil.runtime.calibration import ranges_for
from chervil.runtime.compile.pipeline import Pipeline
from chervil.runtime.compile.precision import Precision, Ranges, expect_precision
from chervil.runtime.compile.progress import report_progress
from chervil.runtime.options import Options, Settings, Shapes
from chervil.runtime.request.dynamic_graph import generic_graph


@frozen(eq=False)
class Variable:
    """It is hidden unless the user gave its shape, and so asked for it as an input and an output."""

    info: TensorInfo
    initial: Array
    is_hidden: bool


class ExportModel:
    """`label` names the model in messages, and `name` is an identifier for its files and functions.

    An export cannot compile again, so one graph serves all sizes that `shapes` leaves free.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        name: str | None = None,
        shapes: Shapes | None = None,
        outputs: Sequence[str] | None = None,
        precision: str = "exact",
        calibration: Iterable[Mapping[str, Any]] | None = None,
        winograd: bool = True,
    ) -> None:
        if name is not None and name != file_stem(name):
            raise InputError(f"the name {name!r} does not suit both files and functions; try {file_stem(name)!r}")
        self._options = options = Options(precision=precision, shapes=shapes, outputs=outputs)
        self._shaped = set(shapes or ())
        source = open_source(model)
        self.label = source.label
        self.name = name or file_stem(Path(source.label).stem if source.path else "")
        self._model = source.model()
        ranges = ranges_for(source, calibration, options, Settings()) or Ranges()
        self.precision = Precision(precision, ranges, winograd=winograd)

    def expose_variables(self) -> list[Variable]:
        """Makes inputs and outputs of the variables that have a fixed shape and a constant first value.

        Where the graph needs their contents, or cannot tell those values, they stay as they are, and reading it warns.
        """
        outputs = {x.name for x in self._model.outputs}
        infos = [x for x in self._model.optional_inputs if x.update and x.name not in outputs]
        if not infos:
            return []
        given, variables = self._options.shapes or {}, []
        others = {name: shape for name, shape in given.items() if all(name != x.name for x in infos)}
        with warnings.catch_warnings(), suppress(InputError, UnsupportedError):
            warnings.simplefilter("ignore")
            for info, initial in zip(infos, self._first_values(infos, others)):
                shape = given.get(info.name, info.shape)
                if initial is not None and not initial.dtype.hasobject and initial.shape == tuple(shape or ()):
                    variables.append(Variable(info, initial, is_hidden=info.name not in self._shaped))
            if variables:
                options = replace(self._options, shapes={**given, **{x.info.name: x.initial.shape for x in variables}})
                generic_graph(self._model, self.label, options, "exported", cautious=True)
                self._options = options
            return variables
        return []

    def optimized(self, target: Target | None = None, cautious: bool = False) -> Graph:
        """Only with a target does the graph take that target's layout, and the precision.

        A `cautious` graph has fewer checks that are only assumed, and may be slower.
        """
        read = partial(self._read, cautious)
        if target is not None:
            return Pipeline(target, self.precision).optimize(read)
        report_progress("optimising")
        return optimize(read())

    def lowered(self, target: Target) -> Lowered:
        """The kernels and the plan. The caller checks the precision, and the plan with `expect_standalone`."""
        return Pipeline(target, self.precision).compile(self._read, lower)[0]

    def expect_precision(self, target: str, *allowed: str) -> None:
        expect_precision(self.precision.name, allowed, target)

    def expect_standalone(self, plan: Plan, target: str) -> None:
        """Refuses, all at once, whatever would need Python at run time."""
        ports = (x for x in (*plan.inputs, *plan.outputs) if x.type.dtype == dtypes.OBJECT)
        lacking = [f"{port.name!r} (a string, a sequence or an optional)" for port in ports]
        calls = (step for step in walk(plan.steps) if isinstance(step, CallHost))
        lacking += [f"{describe_origin(call.origin)} ({call.function}, which runs in Python)" for call in calls]
        lacking += [describe_cpu_fallbacks(plan)] if plan.fallbacks else []
        if lacking:
            raise UnsupportedError(f"{self.label} needs what {target} lacks: {listed(dict.fromkeys(lacking), 32)}")

    def _first_values(self, variables: Sequence[TensorInfo], shapes: Shapes) -> Iterator[Array | None]:
        options = replace(self._options, shapes=shapes or None, outputs=[x.initial for x in variables])
        yield from map(constant_of, optimize(generic_graph(self._model, self.label, options, "exported")).outputs)

    def _read(self, cautious: bool = False) -> Graph:
        return generic_graph(self._model, self.label, self._options, "exported", cautious)
