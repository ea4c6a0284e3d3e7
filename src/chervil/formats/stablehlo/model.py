"""A StableHLO module as a `Model`."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from chervil.errors import InputError, ModelError, UnsupportedError
from chervil.formats.building.messages import blaming
from chervil.formats.building.model_graph import parameters, top_region
from chervil.formats.building.region import Region
from chervil.formats.model import Signature, TensorInfo
from chervil.formats.stablehlo import exported, operators, ports
from chervil.formats.stablehlo.convert import HloScope
from chervil.formats.stablehlo.parse import parse_functions
from chervil.formats.stablehlo.program import HloBlock, HloFunction, SsaValue
from chervil.formats.stablehlo.validate import HloValidator
from chervil.ir import build
from chervil.ir.graph import Graph, Value
from chervil.ir.ops import expect

__all__ = ["HloModule", "StablehloModel", "operators"]  # importing `operators` fills their table


class HloModule:
    """A module's functions, all of them supported. `platforms` are those that it was exported for."""

    def __init__(self, data: memoryview, platforms: Sequence[str] = ()) -> None:
        # Every platform's branch computes the same, and the CPU's has the fewest custom calls.
        self._platform = platforms.index("cpu") if "cpu" in platforms else 0
        self.functions = parse_functions(data)
        self.main = _entry(self.functions)
        HloValidator(self.functions).check(self.main)

    def call(self, region: Region, operands: Sequence[Value]) -> list[Value]:
        """The main function's results. The operands are its arguments, less the platform's number."""
        names = ports.given_arguments(self.main)
        expect(len(operands) == len(names), f"its module takes {len(names)} tensors, but is given {len(operands)}")
        scope = HloScope(region, self.functions)
        given = dict(zip(names, map(scope.as_declared, operands, names)))
        arguments = [given.get(x) or build.constant(self._platform, x.dtype) for x in self.main.body.arguments]
        try:
            return scope.run(self.main.body, arguments)
        except RecursionError:
            raise UnsupportedError("its functions or its size expressions are nested too deeply") from None

    def operand_behind(self, result: int) -> int | None:
        """The number of the operand that this result is, if it is one, unchanged."""
        names, results = ports.given_arguments(self.main), self.main.body.results
        source = self._source(self.main.body, results[result]) if result < len(results) else None
        return names.index(source) if source in names else None

    def _source(self, body: HloBlock, name: SsaValue) -> SsaValue:
        while (call := body.producer(name)) and call.op == "func.call":
            inner = self.functions[call.attributes["callee"]].body
            if (source := self._source(inner, inner.results[call.results.index(name)])) not in inner.arguments:
                break
            name = call.operands[inner.arguments.index(source)]
        return name


class StablehloModel:
    """From text, MLIR bytecode, a portable artifact or a serialised export of JAX. Each holds its own weights."""

    optional_inputs: Sequence[TensorInfo] = ()

    def __init__(self, data: memoryview, open_external: Callable[[str], memoryview], label: str) -> None:
        self._label = label
        with blaming(label):
            data, platforms = exported.unwrapped(data) if exported.is_exported(data) else (data, [])
            self._module = HloModule(data, [name.decode(errors="replace") for name in platforms])
        self.inputs: Sequence[TensorInfo] = ports.inputs_of(self._module.main, self._module.functions)
        self.outputs: Sequence[TensorInfo] = ports.outputs_of(self._module.main)

    def check(self, outputs: Sequence[str] | None = None) -> None:
        names = [info.name for info in self.outputs]
        if unknown := [name for name in outputs or () if name not in names]:
            raise InputError(f"{self._label} has no output {unknown[0]!r}; it has {', '.join(map(repr, names))}")

    def graph(self, signature: Signature) -> Graph:
        self.check(signature.outputs)
        inputs = parameters(signature)
        region = top_region(signature, inputs, speculates=False)
        given = inputs | {name: build.constant(np.array(array)) for name, array in signature.values.items()}
        with blaming(self._label):
            found = self._module.call(region, [given[info.name] for info in self.inputs])
        results = {info.name: x for info, x in zip(self.outputs, found)}
        names = list(signature.outputs or results)
        return region.graph(list(inputs.values()), [results[name] for name in names], names)


def _entry(functions: Mapping[str, HloFunction]) -> HloFunction:
    public = ["main"] if "main" in functions else [name for name, function in functions.items() if function.is_public]
    if len(public) != 1:
        others = f"; it has {', '.join(map(repr, public))}, so rename one" if public else ""
        raise ModelError(f"the module has no function 'main'{others}")
    if not functions[public[0]].results:
        raise ModelError(f"the function {public[0]!r} has no results")
    return functions[public[0]]
