"""An ONNX file as a `Model`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from chervil.errors import InputError, ModelError, UnsupportedError
from chervil.formats.building.messages import blaming, unknown_tensor
from chervil.formats.building.model_graph import model_graph, parameters
from chervil.formats.building.region import Region
from chervil.formats.building.validate import Opaque
from chervil.formats.model import Signature, TensorInfo
from chervil.formats.onnx import operators, parse, protos, registry
from chervil.formats.onnx.convert import OnnxScope
from chervil.formats.onnx.definitions import FunctionDef, NodeDef, NodeOrder
from chervil.formats.onnx.validate import OnnxValidator
from chervil.ir.dtypes import OBJECT
from chervil.ir.graph import Graph, Value

__all__ = ["OnnxModel", "operators"]  # importing `operators` fills the registry


class OnnxModel:
    def __init__(
        self,
        data: memoryview,
        open_external: Callable[[str], memoryview],
        label: str,
        customs: registry.Customs | None = None,
    ) -> None:
        self._label, self._customs = label, customs or {}
        with blaming(label):
            proto = parse.parse_model(data)
            parser, opsets = parse.ProtoParser(cache(open_external)), parse.opsets(proto.opset_import)
            if 0 < proto.ir_version < 3:  # before opsets were listed
                opsets.setdefault("", 1)
            self._main = FunctionDef(parser.graph(proto.graph), opsets)
            self._functions = {
                (parse.domain(f.domain), f.name, f.overload): parser.function(f, opsets) for f in proto.functions
            }
            self._inputs = [_declared(port) for port in proto.graph.input]
            self._types = {port.name: parse.declared_type(port.type) for port in proto.graph.input}
            self.outputs: Sequence[TensorInfo] = [_declared(port) for port in proto.graph.output]
            if len(self._types) < len(self._inputs):
                raise ModelError("two inputs have the same name")
            if not self.outputs:
                raise ModelError("the model has no outputs")

    @property
    def inputs(self) -> Sequence[TensorInfo]:
        required = [info for info in self._inputs if info.name not in self._main.body.initializers]
        if any(isinstance(self._types[info.name][1], Opaque) for info in required):
            self.check()
        return required

    @property
    def optional_inputs(self) -> Sequence[TensorInfo]:
        optional = (info for info in self._inputs if info.name in self._main.body.initializers)
        return [info for info in optional if not isinstance(self._types[info.name][1], Opaque)]

    def check(self, outputs: Sequence[str] | None = None) -> None:
        """Raise what `graph` would raise under any signature, such as the list of unsupported operators."""
        with blaming(self._label):
            self._validate(self._main.body.outputs if outputs is None else outputs, outputs is not None)

    def graph(self, signature: Signature) -> Graph:
        names = self._main.body.outputs if signature.outputs is None else signature.outputs
        with blaming(self._label):
            schedule = self._validate(names, signature.outputs is not None)
            inputs = self._parameters(signature)

            def convert(region: Region, given: dict[str, Value]) -> list[Value]:
                for name, (kind, inside) in self._types.items():
                    if kind != "tensor" and name in inputs and not isinstance(inside, Opaque):
                        region.holding(inputs[name], inside)
                return self._scope(region, given).run(schedule.nodes, names)

            try:
                return model_graph(signature, inputs, names, convert)
            except RecursionError:
                raise UnsupportedError("its functions or its size expressions are nested too deeply") from None

    def convert(
        self, region: Region, given: Mapping[str, Value], outputs: Sequence[str], edit: Callable[[NodeDef], NodeDef]
    ) -> list[Value]:
        """Builds the model as a part of another graph, with each node as `edit` returns it."""
        return self._scope(region, given).run(list(map(edit, self._validate(outputs, True).nodes)), outputs)

    def _scope(self, region: Region, given: Mapping[str, Value]) -> OnnxScope:
        return OnnxScope(self._main.body, region, self._functions, self._main.opsets, {**given}, customs=self._customs)

    def _validate(self, outputs: Sequence[str], are_chosen: bool) -> NodeOrder:
        body, validator = self._main.body, OnnxValidator(self._functions, self._customs)
        for name in outputs:
            if are_chosen and name not in body.producers:
                raise unknown_tensor(name, body.producers, body.outputs)
        for name, (_, inside) in self._types.items():
            if isinstance(inside, Opaque) and name not in body.initializers:
                validator.note(inside.what, f"input {name!r}")
        schedule = body.schedule_for(outputs) if are_chosen else body.schedule
        validator.check(self._main, schedule)
        return schedule

    def _parameters(self, signature: Signature) -> dict[str, Value]:
        for info in self.inputs:
            if info.name not in signature.types:
                raise InputError(f"input {info.name!r} is missing")
        for name in signature.types:
            if name not in self._types:
                raise InputError(f"the model has no input {name!r}")
        return parameters(signature)


def _declared(port: protos.ValueInfoProto) -> TensorInfo:
    """The element type is also `object` when it is unsupported or not declared."""

    def size(dim: protos.Dimension) -> int | str | None:
        if dim.dim_value >= 0:
            return dim.dim_value
        return None if dim.dim_param in ("", "?") else dim.dim_param

    name, (kind, inside), tensor = port.name, parse.declared_type(port.type), port.type.tensor_type
    if kind != "tensor" and not isinstance(inside, Opaque):
        return TensorInfo(
            name, OBJECT, (), "sequence" if kind == "sequence" else "map" if kind == "map" else "optional"
        )
    shape = tuple(map(size, tensor.shape.dim)) if tensor.shape else None
    return TensorInfo(name, OBJECT if isinstance(inside, Opaque) else inside.dtype, shape)
