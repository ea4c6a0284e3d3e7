"""The names of a program's inputs, outputs and dynamic sizes."""

from collections import Counter
from collections.abc import Mapping, Sequence

from chervil.formats.model import TensorInfo
from chervil.formats.stablehlo.program import HloBlock, HloFunction, SsaValue

PLATFORM = "_platform_index"

_Axis = tuple[SsaValue, int]


def inputs_of(main: HloFunction, functions: Mapping[str, HloFunction]) -> list[TensorInfo]:
    """JAX wraps a function with dynamic sizes in one that measures them, and only the inner one has the names."""
    names = {argument: port.name for argument, port in zip(main.body.arguments, main.arguments)}
    sizes: dict[_Axis | None, str] = {}
    for call in main.body.operations:
        if call.op == "func.call" and call.attributes["callee"] == "_wrapped_jax_export_main":
            for operand, port in zip(call.operands, functions[call.attributes["callee"]].arguments):
                sizes[_measured(main.body, operand)] = port.constant
                names[operand] = names.get(operand) or port.name
    for assertion in main.body.operations:
        test = main.body.producer(assertion.operands[0]) if assertion.op == "@shape_assertion" else None
        if test and test.op == "compare" and test.attributes["comparison_direction"] == "EQ":
            axis, other = (_measured(main.body, operand) for operand in test.operands)
            if axis and other and other in sizes:
                sizes.setdefault(axis, sizes[other])
    given = given_arguments(main)
    return [
        TensorInfo(name, x.dtype, x.shape and tuple(sizes.get((x, i)) or n for i, n in enumerate(x.shape)))
        for x, name in zip(given, _distinct([names[x] for x in given], [f"arg{i}" for i in range(len(given))]))
    ]


def given_arguments(main: HloFunction) -> list[SsaValue]:
    return [x for x, port in zip(main.body.arguments, main.arguments) if port.constant != PLATFORM]


def outputs_of(main: HloFunction) -> list[TensorInfo]:
    count = len(main.results)
    defaults = [f"result[{i}]" for i in range(count)] if count > 1 else ["result"]
    names = _distinct([port.name for port in main.results], defaults)
    return [TensorInfo(name, x.dtype, x.shape) for name, x in zip(names, main.body.results)]


def _measured(block: HloBlock, size: SsaValue) -> _Axis | None:
    """The dynamic axis whose size this is."""
    source = block.producer(size)
    if source and source.op == "convert":
        source = block.producer(source.operands[0])
    if source is None or source.op != "get_dimension_size":
        return None
    (tensor,), axis = source.operands, source.attributes["dimension"]
    return (tensor, axis) if tensor.shape and tensor.shape[axis] is None else None


def _distinct(names: Sequence[str], defaults: Sequence[str]) -> Sequence[str]:
    counts = Counter(names)
    chosen = [name if name and counts[name] == 1 else default for name, default in zip(names, defaults)]
    return chosen if len(set(chosen)) == len(chosen) else defaults
