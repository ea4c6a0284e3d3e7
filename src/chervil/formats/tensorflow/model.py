"""A TensorFlow or TFLite program as a `Model`."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from chervil.errors import InputError, ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.messages import blaming, unknown_tensor
from chervil.formats.building.model_graph import model_graph, parameters
from chervil.formats.building.region import Region
from chervil.formats.building.validate import Opaque
from chervil.formats.model import Signature, TensorInfo
from chervil.formats.tensorflow import operators
from chervil.formats.tensorflow.convert import Conversion
from chervil.formats.tensorflow.program import CALLS, TfFunction, TfNode, TfPort
from chervil.formats.tensorflow.validate import validate
from chervil.ir.dtypes import OBJECT, DType
from chervil.ir.graph import Graph, Value

__all__ = ["ProgramModel", "chosen_signature", "declared", "operators", "port_named"]  # `operators` fills the registry


@dataclass
class ProgramModel:
    label: str
    nodes: Mapping[str, TfNode]
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    input_ports: Mapping[str, TfPort]
    named_ports: Mapping[str, TfPort]  # the outputs, and whatever else is not known by its node's name
    optional_inputs: Sequence[TensorInfo] = field(default=(), kw_only=True)
    controls: Sequence[str] = field(default=(), kw_only=True)

    def check(self, outputs: Sequence[str] | None = None) -> None:
        with blaming(self.label):
            self._main([info.name for info in self.inputs], outputs)

    def graph(self, signature: Signature) -> Graph:
        with blaming(self.label):
            main, places = self._main(signature.types, signature.outputs)

            def convert(region: Region, given: dict[str, Value]) -> list[Value]:
                conversion = Conversion(region)
                results = dict(zip(main.results, conversion.inline(main, region, list(given.values()))))
                outputs = []
                for name, (port, inner) in places.items():
                    found = conversion.seen[inner][port.number :] if inner else [results[port]]
                    if not found or not isinstance(found[0], Value):
                        raise UnsupportedError(f"the output {name!r} is not a tensor of real numbers or strings")
                    outputs.append(found[0])
                return outputs

            return model_graph(signature, parameters(signature), list(places), convert)

    def _main(
        self, inputs: Collection[str], outputs: Sequence[str] | None
    ) -> tuple[TfFunction, dict[str, tuple[TfPort, TfNode | None]]]:
        """The function to convert, and each output's port, with its node if that lies in a called function."""
        ports = [self.input_ports[name] for name in inputs]
        own = [info.name for info in self.outputs]
        whole = TfFunction(self.nodes, ports, [self.named_ports[name] for name in own], self.controls)
        places = {name: self._place(name, whole) for name in outputs or own}
        results = [port for port, inner in places.values() if not inner]
        main = TfFunction(self.nodes, ports, results, self.controls)
        if len(results) < len(places):
            main.results = [*results, *whole.results]
        validate(main)
        return main, places

    def _place(self, name: str, whole: TfFunction) -> tuple[TfPort, TfNode | None]:
        port = self.named_ports.get(name) or port_named(name)
        if port.node in self.nodes or port in whole.parameters:
            return port, None
        called = list(_called_nodes(whole, limits.MAX_NESTING))
        if len(found := [node for node in called if node.name == port.node]) == 1:
            return port, found[0]
        if found:
            raise InputError(f"{len(found)} tensors are named {name!r}, each in another call of a function")
        known = {*self.named_ports, *(node.name for node in called)}
        raise unknown_tensor(name, known, [info.name for info in self.outputs])


def port_named(name: str) -> TfPort:
    """For "node" or "node:1"."""
    numbered = re.fullmatch(r"(.*):([0-9]{1,9})", name)
    return TfPort(numbered[1], int(numbered[2])) if numbered else TfPort(name)


def declared(name: str, dtype: DType | Opaque, shape: Sequence[int] | None) -> TensorInfo:
    """TensorFlow names no size. A free first one is called "batch", which like every name is only a hint."""
    dtype = OBJECT if isinstance(dtype, Opaque) else dtype  # validation reports it, at the nodes that have it
    if shape is None:
        return TensorInfo(name, dtype, None)
    return TensorInfo(name, dtype, tuple(n if n >= 0 else None if axis else "batch" for axis, n in enumerate(shape)))


def chosen_signature(names: Collection[str], wanted: str, label: str) -> str:
    known = ", ".join(map(repr, sorted(names))) or "none"
    if wanted and wanted not in names:
        raise InputError(f"there is no signature {wanted!r}; the model has {known}")
    if wanted or "serving_default" in names or len(names) == 1:
        return wanted or ("serving_default" if len(names) > 1 else min(names))
    if not names:
        raise ModelError("the model has no signature; give `signatures=` to `tf.saved_model.save`")
    raise InputError(f"the model has the signatures {known}; choose one, as in {f'{label}#{min(names)}'!r}")


def _called_nodes(function: TfFunction, depth: int) -> Iterator[TfNode]:
    for node in function.schedule:
        yield node
        for inner in node.functions if node.op in CALLS and depth else ():
            yield from _called_nodes(inner, depth - 1)
