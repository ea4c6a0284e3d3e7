"""Kernels as custom ONNX operators. A model and its operators are one source, which is cached and saved as one."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from chervil.errors import InputError, ModelError, UnsupportedError
from chervil.formats.cuda import launching
from chervil.formats.cuda.formulas import formula_of, value_of
from chervil.formats.files import Blob
from chervil.formats.model import Model
from chervil.formats.source import Source
from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, simt
from chervil.ir.dims import Dim, Expr
from chervil.ir.graph import Value
from chervil.ir.launch import RunKernel

if TYPE_CHECKING:
    from chervil.formats.building.region import Region

_FORMAT, _VERSION = "onnx_with_kernels", 1
_MODEL = "\0model"  # no file of weights has such a name


@frozen
class CudaOperator:
    """Made by `CudaKernel.as_operator`. Its fields are stored in .chv files, and sizes and arguments are formulas."""

    domain: str
    op_type: str
    program: str = field(repr=False)
    inputs: Sequence[str]
    outputs: Mapping[str, str]
    arguments: Mapping[str, str]
    grid: str
    block: str
    shared_bytes: str

    def convert(self, region: Region, given: Sequence[Value | None], attributes: Mapping[str, Any]) -> list[Value]:
        from chervil.formats.cuda.lifting import NotLifted, lift

        if len(given) > len(self.inputs):
            raise ModelError(f"it has {len(given)} inputs, but its kernel was given {len(self.inputs)}")
        tensors = {name: x for name, x in zip(self.inputs, given) if x is not None}
        names = {name: tuple(x) if isinstance(x, list) else x for name, x in attributes.items()}
        op, operands = self._launch(region, tensors, names | {name: x.type for name, x in tensors.items()})
        results = None
        with suppress(NotLifted):
            results, assumed = lift(op, operands, () if region.sources.cautious else region.sources.symbols)
            for low, high in assumed:
                region.assume(low, high, "the sizes for which a kernel became operators")
        pointers = [x.name for x in op.program.parameters if x.space is not None]
        tensors |= {pointers[position]: x for position, x in zip(op.written, results or region.effect(op, *operands))}
        return [tensors[name] for name in self.outputs]

    def _launch(
        self, region: Region, tensors: dict[str, Value], names: dict[str, Any]
    ) -> tuple[RunKernel, list[Value]]:
        """The outputs join `tensors`."""
        program = simt.decode(self.program)
        for name, formula in self.arguments.items():
            names[name] = value_of(formula, names)
        for x in (x for x in program.parameters if x.name in self.outputs):
            shape = _shape(value_of(self.outputs[x.name], names), x.name)
            zeros = build.broadcast(build.constant(0, x.element), shape)
            tensors[x.name] = build.reshape(tensors[x.name], shape) if x.name in tensors else zeros
            names[x.name] = tensors[x.name].type
        operands: list[Value] = []
        arguments: list[Dim] = []
        for x in program.parameters:
            if x.space is None:
                arguments.append(_number(region, x, names[x.name] if x.name in names else value_of(x.name, names)))
                continue
            if x.name in tensors:
                launching.expect_element(x, tensors[x.name].dtype)
            arguments.append(len(operands))
            operands.append(tensors.get(x.name) or build.constant(np.empty(0, np.uint8)))
        return RunKernel(self.program, *self._sizes(region, names), tuple(arguments)), operands

    def _sizes(self, region: Region, names: Mapping[str, Any]) -> tuple[dims.Shape, tuple[int, ...], int]:
        """The grid, the block and the shared bytes. Only the grid may be dynamic."""
        grid = launching.checked_sizes(value_of(self.grid, names), "grid")
        block = region.fixed(launching.checked_sizes(value_of(self.block, names), "block"), "the size of a block")
        if isinstance(shared := value_of(self.shared_bytes, names), Expr):
            (shared,) = region.fixed([shared], "the size of shared memory")
        program = simt.decode(self.program)
        return grid, launching.checked_block(block), launching.checked_shared_bytes(shared, program)


def _shape(sizes: Any, name: str) -> dims.Shape:
    shape = sizes if isinstance(sizes, tuple) else (sizes,)
    if not all(isinstance(size, Expr) or (isinstance(size, int) and size >= 0) for size in shape):
        raise InputError(f"the formula for {name!r} must give a shape, not {sizes!r:.80}")
    return shape


def _number(region: Region, parameter: simt.Parameter, value: Any) -> Dim:
    if not isinstance(value, Expr):
        return launching.bits_of(parameter, value)
    if not dtypes.is_integer(dtype := parameter.variable.dtype):
        return launching.bits_of(parameter, region.fixed([value], f"the argument {parameter.name!r}")[0])
    low, high = dtypes.integer_range(dtype)
    region.require(max(low, -(2**62)), "at_most", value, f"the argument {parameter.name!r}")
    region.require(value, "at_most", min(high, 2**62), f"the argument {parameter.name!r}")
    return value


def checked_operator(operator: CudaOperator) -> CudaOperator:
    """With each formula as text."""
    program, inputs, outputs = simt.decode(operator.program), operator.inputs, operator.outputs
    if not (isinstance(operator.domain, str) and isinstance(operator.op_type, str) and operator.op_type):
        raise InputError("an operator has a domain and a type, as in 'com.example' and 'BiasGelu'")
    if not isinstance(inputs, list | tuple) or not isinstance(outputs, Mapping) or not outputs:
        raise InputError(
            "inputs must list pointers, as in ['x'], and outputs give their shapes, as in {'y': 'x.shape'}"
        )
    if not isinstance(operator.arguments, Mapping):
        raise InputError("arguments must map parameters to formulas, as in {'n': 'x.size'}")
    pointers = {x.name: x for x in program.parameters if x.space is not None}
    numbers = [x.name for x in program.parameters if x.space is None]
    problems = [
        *(f"it has no pointer {x!r}" for x in (*inputs, *outputs) if not isinstance(x, str) or x not in pointers),
        *(f"it has no number {x!r}" for x in operator.arguments if x not in numbers),
        *(f"{x!r} is among the inputs twice" for x in pointers if inputs.count(x) > 1),
        *(f"{x!r} is neither an input nor an output" for x in pointers if x not in (*inputs, *outputs)),
        *(f"{x!r} needs a formula" for x in numbers if not x.isidentifier() and x not in operator.arguments),
    ]
    for name, x in pointers.items():
        if (x.space in program.written) != (name in outputs):
            problems.append(f"{name!r} must be an output exactly if the kernel writes to it")
        elif name in outputs and name not in inputs and x.element is None:
            problems.append(f"the output {name!r} has no one type of element")
    if problems:
        raise InputError(f"{launching.signature(program)}: {problems[0]}")
    formulas: dict[str, Any] = {x: formula_of(getattr(operator, x)) for x in ("grid", "block", "shared_bytes")}
    formulas |= {x: {k: formula_of(v) for k, v in getattr(operator, x).items()} for x in ("outputs", "arguments")}
    return replace(operator, domain=operator.domain * (operator.domain != "ai.onnx"), inputs=tuple(inputs), **formulas)


def with_operators(source: Source, operators: Any) -> Source:
    operators = [operators] if isinstance(operators, CudaOperator) else operators
    if not isinstance(operators, list | tuple) or not all(isinstance(x, CudaOperator) for x in operators):
        raise InputError(f"operators must list what CudaKernel.as_operator gives, not {operators!r:.80}")
    if len({(x.domain, x.op_type) for x in operators}) < len(operators):
        raise InputError("two of the operators have the same domain and type")
    if source.format not in ("onnx", _FORMAT):
        raise InputError(f"custom operators are for ONNX models, and {source.label} is not one")
    external = {_MODEL: source.main} | source.external
    document = {"version": _VERSION, "model": external[_MODEL].digest, "operators": list(map(asdict, operators))}
    return replace(source, format=_FORMAT, main=Blob.of_bytes(json.dumps(document).encode()), external=external)


def read_model(data: memoryview, open_external: Callable[[str], memoryview], label: str) -> Model:
    from chervil.formats.onnx.model import OnnxModel

    if (document := json.loads(bytes(data)))["version"] != _VERSION:
        raise UnsupportedError(f"{label} has operators of version {document['version']}; this release reads {_VERSION}")
    operators = [CudaOperator(**fields) for fields in document["operators"]]
    customs = {(x.domain, x.op_type): x.convert for x in operators}
    return OnnxModel(open_external(_MODEL).cast("B"), open_external, label, customs)
