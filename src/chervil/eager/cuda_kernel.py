"""`cuda_kernel`: a kernel in CUDA C++, for any device."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from chervil.devices import capabilities_of, device_class, resolve
from chervil.eager.tensor import Tensor, assign, tensor, view_of, wrapper_for
from chervil.errors import InputError, ModelError, UnsupportedError
from chervil.formats.building.messages import blaming
from chervil.formats.cuda import launching
from chervil.formats.cuda.lifting import NotLifted, lift
from chervil.formats.cuda.operators import CudaOperator, checked_operator
from chervil.formats.source import open_source
from chervil.ir import build, simt
from chervil.ir.dims import Dim, Symbol
from chervil.ir.dtypes import BOOL
from chervil.ir.graph import Graph, Node, TensorType
from chervil.ir.launch import RunKernel
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Options, Settings, checked_path

_MAX_COMPILED = 16
_NAME = re.compile(r"[A-Za-z_][\w:]*(\s*<[^;{}\n]*>)?")


def cuda_kernel(
    source: str | os.PathLike[str],
    name: str,
    *,
    include: Sequence[str | os.PathLike[str]] = (),
    defines: Mapping[str, object] | None = None,
) -> CudaKernel:
    """The `__global__` function `name` of some CUDA C++, which is its text or its file's path.

    A template's name has its arguments, as in "reduce<float, 256>". `include` and `defines` are nvcc's -I and -D.
    """
    from chervil.formats.cuda.translate import translate

    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(f"a kernel's name is like 'saxpy' or 'reduce<float, 256>', not {name!r:.80}")
    if not isinstance(defines, Mapping | None) or not all(str(key).isidentifier() for key in defines or {}):
        raise InputError(f"defines must map the names of macros to their values, not {defines!r:.80}")
    folders = [include] if isinstance(include, str | os.PathLike) else include
    macros = {key: int(value) if isinstance(value, bool) else value for key, value in (defines or {}).items()}
    folders = [checked_path(x, "a folder to include") for x in folders]
    return CudaKernel(translate(*_text_and_path(source), name, folders, macros))


def _text_and_path(source: object) -> tuple[str, str]:
    if isinstance(source, str) and re.search(r"[\n{;]|^$", source):
        data, path = source.encode(errors="replace"), os.path.abspath("kernel.cu")
    else:
        try:
            data = Path(path := checked_path(source, "a kernel's source that is not its text")).read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read {path!r}: {error.strerror}") from None
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise ModelError(f"{path!r} is not CUDA C++ source, but binary data")
    return text, path


class CudaKernel:
    """Made by `chervil.cuda_kernel`. Any number of threads may launch it at once."""

    def __init__(self, program: simt.Program) -> None:
        self._program, self._encoded = program, simt.encode(program)
        self._written = program.written
        self._compiled = lru_cache(_MAX_COMPILED)(_compile)

    def __repr__(self) -> str:
        return f"<CudaKernel {launching.signature(self._program)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaKernel, (self._program,)

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *arguments: Any,
        shared_bytes: int = 0,
        symbols: Mapping[str, Any] | None = None,
        device: str | None = None,
    ) -> None:
        """As `kernel<<<grid, block, shared_bytes>>>(*arguments)`. Tensors and arrays get the values that it writes.

        A pointer is a Tensor, a NumPy array or None, and a struct is a tuple. `symbols` has the `__device__` and
        `__constant__` variables. It runs on the tensors' device, unless `device` names another.
        """
        with blaming(self._program.name):
            given = self._matched(arguments, symbols or {})
            pointers = [x for x, parameter in zip(given, self._program.parameters) if parameter.space is not None]
            device = Options(device or _device_of(pointers)).device
            op, operands = self._bound(grid, block, shared_bytes, given)
            for position in op.written:
                _expect_writable(operands[position], op, position)
            if not op.written:
                raise InputError("it writes to no tensor, so a launch would do nothing")
            for position, result in zip(op.written, self._run(op, operands, device)):
                if isinstance(target := operands[position], Tensor):
                    assign(target, tensor(result, target.device).reshape(target.shape))
                elif target is not None:
                    target[...] = np.asarray(result).reshape(target.shape)

    def as_operator(
        self,
        domain: str,
        op_type: str,
        *,
        inputs: Sequence[str],
        outputs: Mapping[str, Any],
        grid: Any,
        block: Any,
        arguments: Mapping[str, Any] | None = None,
        shared_bytes: Any = 0,
    ) -> CudaOperator:
        """A custom ONNX operator, for the `operators` of `chervil.compile` and `chervil.read`.

        `inputs` names the pointers that take the node's inputs, and `outputs` gives the shape of each that the kernel
        writes to. Shapes, sizes and `arguments` are numbers or formulas, such as "ceildiv(x.size, 256)". A number that
        `arguments` lacks is the node's attribute of the same name.
        """
        given: Any = inputs, outputs, arguments or {}, grid, block, shared_bytes
        return checked_operator(CudaOperator(domain, op_type, self._encoded, *given))

    def _matched(self, arguments: Sequence[Any], symbols: Mapping[str, Any]) -> list[Any]:
        """What is given for each parameter."""
        flat, parameters = list(_flattened(arguments)), self._program.parameters
        if len(flat) != (count := sum(not x.is_global for x in parameters)):
            raise InputError(f"it takes {count} arguments, not {len(flat)}: {launching.signature(self._program)}")
        if (names := {x.name for x in parameters if x.is_global}) != set(symbols):
            raise InputError(f"`symbols` must give the variables {sorted(names)}, but has {list(symbols)}")
        return [*flat, *(symbols[x.name] for x in parameters[count:])]

    def _bound(self, grid: Any, block: Any, shared_bytes: Any, given: Sequence[Any]) -> tuple[RunKernel, list[Any]]:
        operands: list[Any] = []
        arguments: list[Dim] = []
        for parameter, x in zip(self._program.parameters, given):
            if parameter.space is None:
                arguments.append(launching.bits_of(parameter, x))
                continue
            if not isinstance(x, Tensor | np.ndarray | None):
                raise InputError(f"{parameter.name!r} takes a Tensor, a NumPy array or None, not {type(x).__name__}")
            if x is not None:
                launching.expect_element(parameter, x.dtype.newbyteorder("="))
            arguments.append(next((n for n, y in enumerate(operands) if y is x), len(operands)))
            operands += [x] * (arguments[-1] == len(operands))
        sizes = launching.checked_sizes(grid, "grid"), launching.checked_block(block)
        shared = launching.checked_shared_bytes(shared_bytes, self._program)
        return RunKernel(self._encoded, *sizes, shared, tuple(arguments)), operands

    def _run(self, op: RunKernel, operands: Sequence[Any], device: str) -> Iterable[Any]:
        feed = {f"x{n}": np.empty(0, np.uint8) if x is None else x.reshape(-1) for n, x in enumerate(operands)}
        types = [TensorType(x.dtype.newbyteorder("="), x.shape) for x in feed.values()]
        if capabilities_of(device).has_own_compiler:
            return self._compiled(device, op, tuple(zip(feed, types))).run(feed).values()
        op, sizes = _generalized(op)
        inputs = [(name, replace(x, shape=(Symbol(f"{name}_size"),))) for name, x in zip(feed, types)]
        inputs += [(x.name, TensorType(BOOL, (x, 0))) for x in sizes]  # a plan learns its symbols from shapes
        feed |= {x.name: np.empty((size, 0), BOOL) for x, size in sizes.items()}
        model = self._compiled(device, op, tuple(inputs))
        return model.run(feed, wrap=wrapper_for(model.device)).values()


def _compile(device: str, op: RunKernel, types: Sequence[tuple[str, TensorType]]) -> CompiledModel:
    inputs = tuple(build.parameter(name, x.dtype, x.shape) for name, x in types)
    operands = inputs[: max(op.operand_of.values()) + 1]
    if capabilities_of(device).has_own_compiler:
        try:
            graph = Graph(inputs, tuple(lift(op, operands)[0]))
        except NotLifted as obstacle:
            problem = f"{device_class(resolve(device)).title} runs only a kernel that can become graph operators"
            raise UnsupportedError(f"{problem}, but {obstacle}") from None
    else:
        node = Node(op, operands, ())
        graph = Graph(inputs, node.outputs, effects=(node,))
    source = replace(open_source(graph), label=f"the kernel {op.program.name!r}")
    return CompiledModel(source, Options(device), Settings())


def _flattened(arguments: Sequence[Any]) -> Iterator[Any]:
    for x in arguments:
        yield from _flattened(x) if isinstance(x, tuple) else [x]


def _device_of(pointers: Sequence[Any]) -> str:
    devices = list(dict.fromkeys(x.device for x in pointers if isinstance(x, Tensor)))
    if len(devices) > 1:
        raise InputError(f"its tensors are on {' and '.join(map(repr, devices))}; move them with .to, or give `device`")
    return devices[0] if devices else "cpu"


def _expect_writable(x: Any, op: RunKernel, position: int) -> None:
    name = next(op.program.spaces[space].name for space, operand in op.operand_of.items() if operand == position)
    if isinstance(x, np.ndarray) and not x.flags.writeable:
        raise InputError(f"it writes to {name!r}, whose array is read-only")
    if isinstance(x, Tensor) and x.size and not (view_of(x).is_row_major and x.size == view_of(x).storage.shape[0]):
        problem = "a slice, transpose or broadcast of another tensor, which would not get the new values"
        raise InputError(f"it writes to {name!r}, but that is {problem}")


def _generalized(op: RunKernel) -> tuple[RunKernel, dict[Symbol, int]]:
    """With symbols for the grid and the numbers, so that one plan serves them all. A symbol holds up to 32 bits."""
    sizes: dict[Symbol, int] = {}

    def symbol(value: Dim) -> Dim:
        assert isinstance(value, int)
        sizes[(name := Symbol(f"size{len(sizes)}"))] = value % 2**32
        return name

    def argument(parameter: simt.Parameter, bits: Dim) -> Dim:
        if parameter.space is not None:
            return bits
        if parameter.variable.dtype.itemsize < 8:
            return symbol(bits)
        return symbol(bits) + (symbol(bits // 2**32 + 2**31) - 2**31) * 2**32

    arguments = tuple(map(argument, op.program.parameters, op.arguments))
    return replace(op, grid=tuple(map(symbol, op.grid)), arguments=arguments), sizes
