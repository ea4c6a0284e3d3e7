"""From a TFLite file to a TensorFlow program.

An operator that computes with quantised tensors, and has no integer form here, becomes the operator on real numbers,
between nodes that dequantise and quantise.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.converters import import_converters
from chervil.formats.building.messages import blaming
from chervil.formats.building.validate import Opaque
from chervil.formats.model import TensorInfo
from chervil.formats.tensorflow.initializers import Initializer
from chervil.formats.tensorflow.model import ProgramModel, chosen_signature, declared
from chervil.formats.tensorflow.program import TfFunction, TfNode, TfPort
from chervil.formats.tensorflow.variables import with_state
from chervil.formats.tflite import (
    detection,
    integers,
    mediapipe,
    operators,
    quantization,
    recurrence,
    schema,
    variables,
)
from chervil.formats.tflite.schema import TensorDef, each, flexbuffers, numbers, tflite, unread
from chervil.formats.tflite.tf_aliases import SUBGRAPHS, TF_ALIASES, attributes_of
from chervil.ir.dtypes import FLOAT32

import_converters("chervil.formats.tflite")

T = TypeVar("T")

# Their converters get the stored integers.
_ON_INTEGERS = (*quantization.UNSCALED, *recurrence.NAMES)
_VERSION = 3
_MODEL_EXTRA_SLOTS = 2  # the external buffers and their groups: a tensor that refers to one is refused
_OPTIONAL = -1


def read(data: memoryview, open_external: Callable[[str], memoryview], label: str, signature: str = "") -> ProgramModel:
    """Weights stay views of `data`."""
    with blaming(label):
        try:
            return _File(data).model(label, signature)
        except (struct.error, AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            # A flatbuffer is a web of offsets, and its accessors check none of them beforehand.
            raise ModelError(f"this TFLite file is truncated or damaged ({error})") from None


class _File:
    def __init__(self, data: memoryview) -> None:
        self.data, self.table = data, tflite.Model.GetRootAs(data, 0)
        self.opcodes = each(self.table, "OperatorCodes")
        self.initializer = Initializer()
        self._tables = each(self.table, "Subgraphs")
        self._subgraphs: dict[int, _Subgraph | None] = {}
        if self.table.Version() != _VERSION:
            raise UnsupportedError(f"the schema's version is {self.table.Version()}, and only {_VERSION} is supported")
        signatures = each(self.table, "SignatureDefs")
        ends = [end for x in signatures for side in ("Inputs", "Outputs") for end in each(x, side)]
        parts = map(unread, [*self.opcodes, *self._tables, *signatures, *ends])
        if what := unread(self.table, _MODEL_EXTRA_SLOTS) or next(filter(None, parts), None):
            raise UnsupportedError(f"{what} is not supported")

    def subgraph(self, index: int) -> "_Subgraph":
        if index not in self._subgraphs:
            limits.check_nesting(list(self._subgraphs.values()).count(None), "subgraphs")
            self._subgraphs[index] = None
            self._subgraphs[index] = _Subgraph(self, _at(self._tables, index))
        if (found := self._subgraphs[index]) is None:
            raise ModelError(f"subgraph {index} calls itself")
        return found

    def model(self, label: str, wanted: str) -> ProgramModel:
        """A signature names the inputs and outputs. In a file without one, the tensors' own names serve."""
        signatures = {x.SignatureKey().decode(): x for x in each(self.table, "SignatureDefs")}
        signature = signatures[chosen_signature(signatures, wanted, label)] if signatures or wanted else None
        main = self.subgraph(signature.SubgraphIndex() if signature else 0)
        subgraphs = [subgraph.nodes for subgraph in self._subgraphs.values() if subgraph]
        variables.prepare(subgraphs)
        self.initializer.bind(node for nodes in subgraphs for node in nodes.values())

        def ends(side: str) -> tuple[list[TensorInfo], dict[str, TfPort]]:
            order = numbers(main.table, side).tolist()
            named = [(x.Name().decode(), x.TensorIndex()) for x in each(signature, side)] if signature else []
            named = sorted(named, key=lambda pair: order.index(pair[1])) or [(main.names[i], i) for i in order]
            infos = [declared(name, main.tensors[i].dtype, main.tensors[i].shape) for name, i in named]
            return infos, {name: main.port(i) for name, i in named}

        (inputs, input_ports), (outputs, output_ports) = ends("Inputs"), ends("Outputs")
        if not outputs:
            raise ModelError("the model has no outputs")
        named_ports = {main.names[i]: port for i, port in main.ports.items()} | output_ports
        controls = main.function.controls
        inputs = [replace(info, is_resizable=True) for info in inputs]
        return with_state(ProgramModel(label, main.nodes, inputs, outputs, input_ports, named_ports, controls=controls))


class _Subgraph:
    """A node is named after its first output."""

    def __init__(self, file: _File, table: Any) -> None:
        self._file, self.table = file, table
        self.tensors = [schema.tensor_of(x, file.table, file.data, table) for x in each(table, "Tensors")]
        self._taken: set[str] = set()
        self.names = [self._unique_name(x.name or f"tensor_{i}") for i, x in enumerate(self.tensors)]
        self.nodes: dict[str, TfNode] = {}
        self.ports = {i: TfPort(_at(self.names, i)) for i in numbers(table, "Inputs").tolist()}
        self._reals: dict[int, TfPort] = {}
        self._effects: list[str] = []
        self._states: dict[int, TfPort] = {}  # the handle of each tensor that keeps its value between runs
        parameters = list(self.ports.values())
        for operator in each(table, "Operators"):
            self._operator(operator)
        results = list(map(self.port, numbers(table, "Outputs").tolist()))
        for index, handle in self._states.items():
            self._effects.append(self._unique_name(f"{self.names[index]}/assign"))
            self._add(self._effects[-1], "AssignVariableOp", [handle, self.ports[index]])
        self.function = TfFunction(self.nodes, parameters, results, self._effects)

    def port(self, index: int) -> TfPort:
        if index not in self.ports:
            tensor = _at(self.tensors, index)
            if tensor.content is None:
                raise ModelError(f"the tensor {tensor.name!r} is read, but nothing gives it a value")
            if tensor.is_variable:
                name, variable = self.names[index], variables.state_variable(self.names[index], tensor)
                handle = self._add(
                    self._unique_name(f"{name}/handle"), "Const", [], value=tensor.content, variable=variable
                )
                self._states[index], self.ports[index] = handle, self._after(handle, name, "ReadVariableOp")
            else:
                self.ports[index] = self._add(self.names[index], "Const", [], value=tensor.content)
        return self.ports[index]

    def _real(self, index: int, tensor: TensorDef | None) -> TfPort:
        """`tensor` has the quantisation that the reader applies. Readers of the declared one share a node."""
        port, name = self.port(index), self.names[index]
        if not tensor or not tensor.quantization:
            return port
        if tensor is not self.tensors[index]:
            return self._after(port, name, operators.DEQUANTIZE, quantization=tensor.quantization)
        if index not in self._reals:
            self._reals[index] = self._after(port, name, operators.DEQUANTIZE, quantization=tensor.quantization)
        return self._reals[index]

    def _operator(self, operator: Any) -> None:
        builtin = schema.builtin_of(_at(self._file.opcodes, operator.OpcodeIndex()))
        options = schema.options_of(operator)
        if builtin == "CALL_ONCE":
            if schema.UNREAD in options:
                raise UnsupportedError(f"{options[schema.UNREAD].what} is not supported")
            self._file.initializer.run(self._file.subgraph(options["init_subgraph_index"]).function)
            return
        inputs, outputs = numbers(operator, "Inputs").tolist(), numbers(operator, "Outputs").tolist()
        between = numbers(operator, "Intermediates").tolist()
        given, inner = ([None if i == _OPTIONAL else _at(self.tensors, i) for i in x] for x in (inputs, between))
        given, results = quantization.as_applied(builtin, given, [_at(self.tensors, i) for i in outputs])
        tensors = [*given, *inner, *results]
        op, attributes, as_stored = self._converter(operator, builtin, options, given, results)
        attributes |= {SUBGRAPHS[x]: self._file.subgraph(options[x]).function for x in options if x in SUBGRAPHS}
        attributes |= {f"type {i}": x.dtype for i, x in enumerate(tensors) if x and isinstance(x.dtype, Opaque)}
        attributes["quantizations"] = [x and x.quantization for x in tensors]
        operands = [None if i == _OPTIONAL else self._real(i, None if as_stored else x) for i, x in zip(inputs, given)]
        name = self.names[outputs[0]] if outputs else self._unique_name(builtin)
        self._add(name, op, operands, **attributes, tensors=tensors)
        for position, number in recurrence.updates(builtin, options).items():
            if position < len(inputs) and (handle := self._states.get(inputs[position])):
                self.nodes[handle.node].attributes["variable"].is_streaming = not recurrence.is_sequence(builtin)
                self._write(inputs[position], TfPort(name, number))
        self._effects += [name] * (not outputs or op in ("If", "While", "PartitionedCall"))
        for number, (index, tensor) in enumerate(zip(outputs, results)):
            port = TfPort(name, number)
            if not as_stored and (activation := options.get("fused_activation_function")):
                port = self._after(port, name, operators.ACTIVATE, fused_activation_function=activation)
            if tensor.quantization and not as_stored:
                port = self._after(port, name, operators.QUANTIZE, quantization=tensor.quantization, dtype=tensor.dtype)
            if tensor.bits and builtin in ("CAST", "QUANTIZE"):
                port = self._after(port, name, operators.SATURATE, bits=tensor.bits)
            self._write(index, port)

    def _converter(
        self,
        operator: Any,
        builtin: str,
        options: dict[str, Any],
        given: Sequence[TensorDef | None],
        results: Sequence[TensorDef],
    ) -> tuple[str, dict[str, Any], bool]:
        """Its name, its attributes, and whether it takes quantised tensors as they are stored."""
        in_integers = integers.applies(builtin, given, results)
        as_stored = in_integers or builtin in _ON_INTEGERS
        if builtin == "CUSTOM":
            name = self._file.opcodes[operator.OpcodeIndex()].CustomCode().decode()
            op, attributes = _custom(name, schema.custom_options_of(operator, self._file.data))
            attributes, as_stored = attributes | options, name.startswith("Flex")
        else:
            last_type = results and (FLOAT32 if results[-1].quantization and not as_stored else results[-1].dtype)
            op = integers.PREFIX + builtin if in_integers else TF_ALIASES.get(builtin, builtin)
            attributes = attributes_of(builtin, options, last_type) | ({"dtype": last_type} if as_stored else {})
        if not as_stored and (what := quantization.defect(builtin, given, results)):
            attributes["defect"] = Opaque(what)
        activation = options.get("fused_activation_function", 0)
        if builtin not in _ON_INTEGERS and not operators.can_fuse(builtin, activation, given):
            what = f"{builtin} with the fused activation {schema.name_in('ActivationFunctionType', activation)}"
            attributes["defect"] = Opaque(what)
        return op, attributes, as_stored

    def _write(self, index: int, port: TfPort) -> None:
        self.ports[index] = port
        self._reals.pop(index, None)

    def _add(self, name: str, op: str, inputs: Sequence[TfPort | None], /, **attributes: Any) -> TfPort:
        if name in self.nodes:
            raise ModelError(f"the tensor {name!r} is written twice")
        self.nodes[name] = TfNode(name, op, inputs, attributes)
        return TfPort(name)

    def _after(self, port: TfPort, name: str, op: str, **attributes: Any) -> TfPort:
        return self._add(self._unique_name(f"{name}/{op}"), op, [port], **attributes)

    def _unique_name(self, name: str) -> str:
        unused = f"{name}_{len(self._taken)}" if name in self._taken else name
        if unused in self._taken:
            return self._unique_name(unused)
        self._taken.add(unused)
        return unused


def _custom(name: str, options: bytes) -> tuple[str, dict[str, Any]]:
    """A Flex operator is one of TensorFlow's, and holds its NodeDef."""
    if name == detection.POSTPROCESS:
        return name, dict(flexbuffers.Loads(options))
    if name in mediapipe.NAMES:
        return name, mediapipe.attributes_of(name, options)
    if not name.startswith("Flex"):
        return f"{name} (custom)", {}
    from chervil.formats.tensorflow import protos

    node = protos.parsed(protos.NodeDef(), memoryview(bytes(flexbuffers.GetRoot(options).AsVector[1].AsStringBytes)))
    return node.op, protos.FunctionLibrary().attributes(node)


def _at(items: Sequence[T], index: int) -> T:
    if index < 0:
        raise IndexError(f"the index {index} is negative")
    return items[index]
