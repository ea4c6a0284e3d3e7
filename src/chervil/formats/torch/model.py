"""An ATen program as a `Model`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building.messages import blaming, unknown_tensor
from chervil.formats.building.model_graph import model_graph, parameters, top_region
from chervil.formats.building.region import Region
from chervil.formats.building.validate import Opaque, Validator
from chervil.formats.model import Signature, TensorInfo
from chervil.formats.torch.aliasing import mutated_inputs
from chervil.formats.torch.convert import AtenScope, all_nodes, unsupported
from chervil.formats.torch.formulas import Symbols, Unbound
from chervil.formats.torch.program import Formula, Program, Ref, well_formed
from chervil.formats.torch.registry import lifted
from chervil.ir import build
from chervil.ir.dims import Symbol
from chervil.ir.dtypes import BOOL, FLOAT64, INT64, OBJECT, Array
from chervil.ir.graph import Graph, TensorType, Value

UPDATED = ".updated"  # after an input's name, for the output with its value after a run

_INITIAL = ".initial"
_SCALARS = {"as_sym_int": INT64, "as_sym_bool": BOOL, "as_sym_float": FLOAT64}
_ADVICE = "; PyTorch's `run_decompositions()` may restate an operator in those of Core ATen"


class AtenModel:
    """A buffer that the program changes is a variable. An input that it changes has an output with its new value."""

    def __init__(self, program: Program, weights: Mapping[str, Array], label: str) -> None:
        self._program, self._weights, self._label = program, weights, label
        with blaming(label), well_formed("its program"):
            changed = mutated_inputs(program.main) | program.updates.keys()
            self._given = {x.name: x for x in program.inputs if isinstance(x, Ref | Formula)}
            self._variables = {key: Ref(name) for name, key in program.weights.items() if name in changed}
            updates = {name + UPDATED: x for name, x in self._given.items() if name in changed}
            self._outputs: dict[str, Any] = {**program.outputs, **updates}
            self._hidden = {key + end: x for key, x in self._variables.items() for end in (UPDATED, _INITIAL)}
            self.inputs: Sequence[TensorInfo] = [self._info(*pair) for pair in self._given.items()]
            self.optional_inputs: Sequence[TensorInfo] = [
                self._info(key, x, update=key + UPDATED, is_streaming=True, initial=key + _INITIAL)
                for key, x in self._variables.items()
            ]
            self.outputs: Sequence[TensorInfo] = [self._info(*pair) for pair in self._outputs.items()]

    def check(self, outputs: Sequence[str] | None = None) -> None:
        with blaming(self._label), well_formed("its program"):
            if not self._outputs:
                raise ModelError("the program returns no tensor")
            self._chosen(outputs)
            validator, nodes = Validator(), all_nodes(self._program.main)
            for x in self._program.main.inputs:
                if isinstance(x, Ref) and isinstance(dtype := self._program.main.metas[x.name].dtype, Opaque):
                    validator.note(dtype.what, f"input {x.name!r}")
            for name, (node, block) in nodes.items():
                if lacking := unsupported(node, block):
                    validator.note(lacking, f"node {name!r}")
            try:
                validator.finish(len(nodes))
            except UnsupportedError as error:
                raise UnsupportedError(f"{error}{_ADVICE if 'operator aten.' in str(error) else ''}") from None

    def graph(self, signature: Signature) -> Graph:
        self.check(signature.outputs)
        chosen = self._chosen(signature.outputs)

        def convert(region: Region, given: dict[str, Value]) -> list[Value]:
            with well_formed("its signature"):
                scope = self._scope(region, given, list(chosen.values()))

            def value(x: Any) -> Value:
                return lifted(scope.value(x), self._info("", x).dtype)

            before = {name: value(x) for name, x in chosen.items() if name in self._hidden and name.endswith(_INITIAL)}
            scope.run()
            updates = self._program.updates
            items = {name: updates.get(x.name, x) if name.endswith(UPDATED) else x for name, x in chosen.items()}
            return [before[name] if name in before else value(x) for name, x in items.items()]

        with blaming(self._label):
            return model_graph(signature, parameters(signature), list(chosen), convert)

    def refusals(self) -> dict[str, str]:
        """The cause for each node that cannot be converted, by its name."""

        def symbolic(info: TensorInfo) -> TensorType:
            sizes = (n or f"{info.name}.{axis}" if n != 0 else 0 for axis, n in enumerate(info.shape or ()))
            return TensorType(info.dtype, tuple(Symbol(n) if isinstance(n, str) else n for n in sizes))

        signature = Signature({info.name: symbolic(info) for info in self.inputs if info.dtype != OBJECT})
        inputs = parameters(signature)
        return self._scope(top_region(signature, inputs, speculates=False), inputs, ()).refusals()

    def _chosen(self, names: Sequence[str] | None) -> dict[str, Any]:
        known = {name: Ref(name) for name in self._program.main.metas} | self._hidden | self._outputs
        for name in names or ():
            if name not in known:
                raise unknown_tensor(name, known, list(self._outputs))
        return {name: known[name] for name in names or self._outputs}

    def _scope(self, region: Region, given: Mapping[str, Value], kept: Sequence[Any]) -> AtenScope:
        program = self._program
        scope = AtenScope(program.main, region, Symbols(region, program.ranges), kept)
        waiting = {
            name: x for name, x in sorted(self._given.items(), key=lambda x: type(x[1]) is Formula) if name in given
        }
        while waiting:  # a size such as 2*n*m waits for another input to tell n
            for name, x in (before := dict(waiting)).items():
                with suppress(Unbound):
                    self._enter(scope, region, x, given[name])
                    del waiting[name]
            if len(waiting) == len(before):
                raise UnsupportedError(
                    f"the sizes of input {next(iter(waiting))!r} do not tell the values of their symbols"
                )
        for name, key in program.weights.items():
            is_given = key in self._variables and key in given
            scope.define(name, given[key] if is_given else build.constant(self._weights[name]))
        values = scope.value(list(program.inputs)) if program.guards else []
        # A strict export's guards name an input by its position.
        places = {("flat_args", str(i)): x for i, x in enumerate(values)} | dict(zip(program.paths, values))
        for code in program.guards:
            scope.symbols.guard(code, places)
        return scope

    def _enter(self, scope: AtenScope, region: Region, x: Ref | Formula, value: Value) -> None:
        if isinstance(x, Ref):
            for size, own in zip(self._program.main.metas[x.name].shape, value.shape):
                with suppress(Unbound):
                    scope.symbols.bind(size, own, f"a size of input {x.name!r}")
            scope.define(x.name, value)
        elif x.kind == "as_sym_float":
            scope.symbols.bind(x, value, f"input {x.name!r}")
        else:
            scope.symbols.bind(x, region.size(build.cast(value, INT64), x.name, signed=True), f"input {x.name!r}")

    def _info(self, name: str, x: Any, **variable: Any) -> TensorInfo:
        if not isinstance(x, Ref):
            return TensorInfo(name, _SCALARS[x.kind] if isinstance(x, Formula) else np.asarray(x).dtype, ())
        meta = self._program.main.metas[x.name]
        shape = (*(n if isinstance(n, int) else _name_of(n) for n in meta.shape), *[2] * meta.is_complex)
        return TensorInfo(name, OBJECT if isinstance(meta.dtype, Opaque) else meta.dtype, shape, **variable)


def _name_of(size: Formula) -> str | None:
    found = re.fullmatch(r"Symbol\('([^'\\]+)'[^()]*\)", size.text)
    return found[1] if found else None
