"""A module's text: its functions, their regions and their lines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from chervil.formats.stablehlo.writing import operators, syntax
from chervil.formats.writing.loops import with_counted_trips
from chervil.formats.writing.names import input_names, output_names
from chervil.formats.writing.translation import Body, Native, Scope, native
from chervil.ir import build, dtypes, ops
from chervil.ir.dtypes import Array
from chervil.ir.graph import Graph, Node, TensorType, Value

_MIN_WEIGHT = 1 << 12  # in bytes


def module_text(graph: Graph, weights: list[Array] | None = None) -> str:
    """With `weights`, the large constants are put there and become further arguments of `main`."""
    graph, module = with_counted_trips(graph), _ModuleText(weights)
    main = _BlockWriter(module)
    arguments = _named(main.parameters(graph.inputs), "arg_info", input_names(graph))
    main.bind(graph.inputs)
    terminator = main.terminator("func.return", main.inline(graph, graph.inputs))
    results = _named(main.types([x.type for x in graph.outputs]), "result_info", output_names(graph))
    main.refusals.expect_none("StableHLO")
    head = f"func.func public @main({', '.join(arguments + module.weight_arguments)}) -> ({', '.join(results)}) {{"
    lines = [head, *_indented([*main.lines, terminator]), "}", *module.lines]
    return "\n".join(["module @model {", *_indented(lines), "}", ""])


def _named(declarations: Sequence[str], key: str, names: Sequence[str]) -> list[str]:
    """StableHLO has no names for them, and JAX's attributes are the nearest to a convention."""
    return [f"{text} {{jax.{key} = {syntax.string(name)}}}" for text, name in zip(declarations, names)]


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


@dataclass
class _ModuleText:
    weights: list[Array] | None
    weight_arguments: list[str] = field(default_factory=list)
    functions: dict[tuple[str, TensorType], str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)  # of the functions after main
    numbers: count[int] = field(default_factory=count)


class _BlockWriter(Scope):
    def __init__(self, module: _ModuleText, parent: _BlockWriter | None = None) -> None:
        super().__init__(parent)
        self._module = module
        self.lines: list[str] = []

    def translate(self, node: Node) -> Value | Sequence[Value]:
        return operators.translate(self, node)

    def size_of(self, x: Value, axis: int) -> Value:
        size = native("get_dimension_size", TensorType(dtypes.INT32, ()), x, dimension=f"{axis} : i64")
        return build.reshape(build.cast(size, dtypes.INT64), (1,))

    def emit_assertion(self, holds: Value, message: str) -> None:
        """As JAX does, so that the tools which refine its shapes check this too."""
        attributes = {"call_target_name": '"shape_assertion"', "has_side_effect": "true"}
        assertion = Native("custom_call", (), {**attributes, "error_message": syntax.string(message)})
        self.write(Node(assertion, [build.reshape(holds, ())]))

    def emit(self, node: Node, operands: Sequence[str]) -> Sequence[str]:
        if isinstance(node.op, ops.Constant):
            return [self._constant(node, node.op.array)]
        assert isinstance(node.op, Native)
        attributes = dict(node.op.attributes)
        if node.op.name == "composite":
            attributes["decomposition"] = self._function(attributes["name"], attributes["decomposition"], node.types[0])
        names = [f"%{next(self._module.numbers)}" for _ in node.types]
        line = f'{", ".join(names)}{" = " * bool(names)}"stablehlo.{node.op.name}"({", ".join(operands)})'
        for position, body in enumerate(node.op.bodies.values()):
            self.lines += [line + (", {" if position else " ({"), *self._region(body)]
            line = "})" if position == len(node.op.bodies) - 1 else "}"
        if attributes:
            line += f" {{{', '.join(f'{name} = {text}' for name, text in attributes.items())}}}"
        signature = (", ".join(self.types(types, node)) for types in ([x.type for x in node.inputs], node.types))
        self.lines.append("{} : ({}) -> ({})".format(line, *signature))
        return names

    def types(self, types: Sequence[TensorType], node: Node | None = None) -> list[str]:
        with self.refusals.catching(node):
            return list(map(syntax.tensor_type, types))
        return [""] * len(types)

    def parameters(self, values: Sequence[Value]) -> list[str]:
        names = [f"%arg{next(self._module.numbers)}" for _ in values]
        for x, name in zip(values, names):
            self.declare(x, name)
        return [f"{name}: {kind}" for name, kind in zip(names, self.types([x.type for x in values]))]

    def terminator(self, operator: str, results: Sequence[Value]) -> str:
        names, types = ", ".join(map(self.name, results)), ", ".join(self.types([x.type for x in results]))
        return f'"{operator}"({names}) : ({types}) -> ()'

    def _region(self, body: Body) -> list[str]:
        inner = _BlockWriter(self._module, self)
        parameters = inner.parameters(body.parameters)
        terminator = inner.terminator("stablehlo.return", body.fill(inner))
        return [f"^entry({', '.join(parameters)}):"] * bool(parameters) + _indented([*inner.lines, terminator])

    def _function(self, name: str, formula: Callable[[Value], Value], kind: TensorType) -> str:
        module = self._module
        if (name, kind) not in module.functions:
            symbol = module.functions[name, kind] = f"@decomposition{len(module.functions)}"
            inner, x = _BlockWriter(module), build.parameter("x", kind.dtype, kind.shape)
            head = f"func.func private {symbol}({inner.parameters([x])[0]}) -> {syntax.tensor_type(kind)} {{"
            inner.bind([x])
            terminator = inner.terminator("func.return", [formula(x)])
            module.lines += [head, *_indented([*inner.lines, terminator]), "}"]
        return module.functions[name, kind]

    def _constant(self, node: Node, array: Array) -> str:
        (kind,), module = self.types(node.types, node), self._module
        if module.weights is not None and array.nbytes >= _MIN_WEIGHT:
            module.weights.append(array)
            module.weight_arguments.append(f"%weight{len(module.weights)}: {kind}")
            return f"%weight{len(module.weights)}"
        name = f"%{next(module.numbers)}"
        self.lines.append(f"{name} = stablehlo.constant {kind and syntax.dense(array)}")
        return name
