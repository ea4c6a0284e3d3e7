"""From a file's bytes, through MLIR's parser and verifier, to plain data."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from typing import Any

from chervil.errors import ChervilError, ModelError, UnsupportedError
from chervil.forking import cached_property
from chervil.formats.building import limits
from chervil.formats.building.messages import blaming, printable
from chervil.formats.detect import text_of
from chervil.formats.stablehlo.attributes import names_for, spelling_of, value_of
from chervil.formats.stablehlo.exported import MLIR_MAGIC
from chervil.formats.stablehlo.mlir import ir, new_context, passmanager, stablehlo
from chervil.formats.stablehlo.program import HloBlock, HloFunction, HloOperation, HloPort, SsaValue
from chervil.ir.dtypes import DType

_NAMING = ("jax.result_info", "jax.arg_info", "tf_saved_model.index_path", "tf._user_specified_name")
_MAX_MESSAGE_LENGTH, _MAX_QUOTE_LENGTH = 400, 60


def parse_functions(data: memoryview) -> dict[str, HloFunction]:
    return _Reader(_module(data)).functions()


@cache
def expansion(op: str, operands: tuple[DType, ...], result: DType) -> HloBlock:
    """MLIR's own definition of a pointwise operator of CHLO, on scalars, in terms of StableHLO."""
    types, kind = [f"tensor<{spelling_of(dtype)}>" for dtype in operands], f"tensor<{spelling_of(result)}>"
    names = [f"%x{i}" for i in range(len(types))]
    text = f"""func.func @main({", ".join(map("{}: {}".format, names, types))}) -> {kind} {{
        %y = "{op}"({", ".join(names)}) : ({", ".join(types)}) -> {kind}
        return %y : {kind}
    }}"""
    module = _module(memoryview(text.encode()))
    stablehlo.register_stablehlo_passes()
    pipeline = passmanager.PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo))", module.context)
    try:
        pipeline.run(module.operation)
    except ir.MLIRError:
        raise UnsupportedError(f"it is not supported for {operands[0].name}") from None
    return _Reader(module).functions()["main"].body


def _module(data: memoryview) -> Any:
    context, messages = new_context(), list[str]()

    def record(diagnostic: Any) -> bool:
        messages.append(diagnostic.message)
        return True

    is_text = data[:4] != MLIR_MAGIC
    handler = context.attach_diagnostic_handler(record)
    try:
        if not is_text and b"StableHLO_v" in bytes(data[:32]):
            return stablehlo.deserialize_portable_artifact(context, bytes(data))
        return ir.Module.parse(text_of(data) if is_text else bytes(data), context)
    except ir.MLIRError as error:
        faults = [_located(x, data) if is_text else x.message for x in error.error_diagnostics]
        raise _refusal(faults[0] if faults else str(error), data) from None
    except ValueError as error:
        raise _refusal(messages[0] if messages else str(error), data) from None
    finally:
        handler.detach()


def _located(diagnostic: Any, data: memoryview) -> str:
    """With the start of the line, since many of MLIR's messages do not name their operator."""
    message = str(diagnostic.message).partition(". If this is intended")[0]
    if not (found := re.fullmatch(r'loc\("-":(\d+):\d+\)', str(diagnostic.location))):
        return f"{str(diagnostic.location)[:_MAX_QUOTE_LENGTH]}: {message}"
    line = "".join(text_of(data).split("\n")[int(found[1]) - 1 : int(found[1])])
    return f"line {found[1]}: {message} (in `{line.strip()[:_MAX_QUOTE_LENGTH]}`)"


def _refusal(message: str, data: memoryview) -> ChervilError:
    message = printable(" ".join(message.split())[:_MAX_MESSAGE_LENGTH])
    if re.search(r"[!'\"`]quant\b", message):
        return UnsupportedError("it has quantised types, which jaxlib's parser lacks; export it with plain integers")
    if re.search("unregistered dialect|[Dd]ialect .* (not found|is unknown)", message):
        return UnsupportedError(f"this is MLIR, but not all of it is StableHLO: {message}")
    if data[:4] != MLIR_MAGIC:
        return ModelError(message)
    version = re.search(rb"StableHLO_v(\d+)\.(\d+)", bytes(data[:40]))
    known = stablehlo.get_current_version()
    if version and list(map(int, version.groups())) > list(map(int, known.split(".")[:2])):
        return UnsupportedError(f"it is {version[0].decode()}, and this jaxlib reads up to {known}; upgrade jaxlib")
    return ModelError(f"this MLIR bytecode is truncated or damaged: {message}")


def _place(location: Any) -> str:
    """The name and the line of source that the exporter recorded, or else the line of the text."""
    if isinstance(location, ir.FileLineColLoc):
        if location.filename == "-":
            return f"line {location.start_line}"
        return f"{PurePath(location.filename).name}:{location.start_line}"
    if isinstance(location, ir.CallSiteLoc):
        callee = location.callee
        return _place(callee.child_loc if isinstance(callee, ir.NameLoc) else callee)
    if isinstance(location, ir.NameLoc):
        inner = _place(location.child_loc)
        return f"{location.name_str} ({inner})" if inner else str(location.name_str)
    if isinstance(location, ir.FusedLoc):
        return next(filter(None, map(_place, location.locations[::-1])), "")
    return ""


class _Resources(Mapping[str, str]):
    """The hexadecimal contents of a module's `dense_resource` constants, which the bindings give only in print."""

    def __init__(self, module: Any) -> None:
        self._module = module

    @cached_property
    def _table(self) -> dict[str, str]:
        return dict(re.findall(r'([^\s"]+)"?: "0x(\w*)"', str(self._module).rpartition("dialect_resources:")[2]))

    def __getitem__(self, key: str) -> str:
        return self._table[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)


class _Reader:
    def __init__(self, module: Any) -> None:
        self._module, self._resources = module, _Resources(module)
        self._names: dict[Any, Sequence[SsaValue]] = {}
        self._count = 0

    def functions(self) -> dict[str, HloFunction]:
        members = [x.operation for x in self._module.body.operations]
        defined = [x for x in members if x.name == "func.func" and len(x.regions[0].blocks)]
        return {x.attributes["sym_name"].value: self._function(x) for x in defined}

    def _function(self, function: Any) -> HloFunction:
        body, attributes = self._block(function.regions[0], 0), self._attributes(function)
        block = function.regions[0].blocks[0]

        def ports(values: Sequence[Any], key: str, defaults: Sequence[str]) -> Iterator[HloPort]:
            for value, notes, default in zip(values, attributes.get(key) or [{}] * len(values), defaults):
                path = next(filter(None, map(notes.get, _NAMING)), default)
                name = "/".join(map(str, path)) if isinstance(path, list) else str(path)
                members = self._names[value]
                port = HloPort(name if len(members) == 1 else "", str(notes.get("jax.global_constant", "")))
                yield from [port] * len(members)

        locations = [x.location for x in block.arguments]
        named = [x.name_str if isinstance(x, ir.NameLoc) and x.name_str != "XLA_Args" else "" for x in locations]
        returned = list(block.operations[len(block.operations) - 1].operands)
        arguments = list(ports(list(block.arguments), "arg_attrs", named))
        results = list(ports(returned, "res_attrs", [""] * len(returned)))
        return HloFunction(body, arguments, results, attributes.get("sym_visibility", "public") == "public")

    def _block(self, region: Any, depth: int) -> HloBlock:
        if len(region.blocks) != 1:
            raise UnsupportedError(f"a region has {len(region.blocks)} blocks, where StableHLO has one")
        limits.check_nesting(depth, "regions")
        arguments = self._defined(region.blocks[0].arguments)
        *members, last = (x.operation for x in region.blocks[0].operations)
        operations = [found for member in members if (found := self._operation(member, depth))]
        return HloBlock(arguments, operations, self._read(last))

    def _operation(self, operation: Any, depth: int) -> HloOperation | None:
        op = operation.name.removeprefix("stablehlo.")
        if op in ("tuple", "create_token", "after_all"):
            self._names[operation.result] = self._read(operation)
            return None
        if op == "get_tuple_element":
            (whole,), index = operation.operands, operation.attributes["index"].value
            start = sum(len(names_for(whole.type.get_type(i))) for i in range(index))
            self._names[operation.result] = self._names[whole][start : start + len(names_for(operation.result.type))]
            return None
        self._count += 1
        place = printable(_place(operation.location)) or f"operation {self._count}"
        with blaming(f"{op} at {place}"):
            attributes = self._attributes(operation)
        op = printable(f"@{attributes['call_target_name']}") if op == "custom_call" else op
        regions = [self._block(region, depth + 1) for region in operation.regions]
        return HloOperation(op, place, self._read(operation), self._defined(operation.results), attributes, regions)

    def _attributes(self, operation: Any) -> dict[str, Any]:
        found = {}
        for name in operation.attributes:
            with suppress(TypeError):  # the bindings cannot hand over complex numbers, which are refused by their type
                found[name] = value_of(operation.attributes[name], self._resources)
        return found

    def _read(self, operation: Any) -> list[SsaValue]:
        return [name for operand in operation.operands for name in self._names[operand]]

    def _defined(self, values: Sequence[Any]) -> list[SsaValue]:
        self._names.update((value, names_for(value.type)) for value in values)
        return [name for value in values for name in self._names[value]]
