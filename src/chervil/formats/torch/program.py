"""A program of `torch.export` as plain data, from the JSON of its serialisation schema."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.validate import Opaque
from chervil.frozen import frozen
from chervil.ir import dtypes
from chervil.ir.dtypes import DType

Json: TypeAlias = Any

SCHEMA = 8  # the major version
SCALAR_TYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), 1)),
    **dict(enumerate(("complex32", "complex64", "complex128", "bool", "bfloat16"), 9)),
    **dict(enumerate(("uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"), 28)),
    **dict(enumerate(("float8_e8m0fnu", "uint32", "uint64"), 33)),
}
STRIDED = 7  # the layout of a dense tensor
# The complex types, each with the type of its parts.
_PARTS = {"complex64": "float32", "complex128": "float64"}
# They only set a mode for their body. Its types already show what autocast did.
_WRAPPERS = ("higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast")
_TABLES = {"as_sym_int": "sym_int_values", "as_sym_bool": "sym_bool_values", "as_sym_float": "sym_float_values"}
_PLAIN = ("as_int", "as_bool", "as_string", "as_ints", "as_bools", "as_strings", "as_int_lists")
_LISTS = ("as_tensors", "as_floats", "as_sym_ints", "as_sym_bools", "as_sym_floats")
# The size taken for one that comes from data, where only the layout matters.
_ANY_SIZE = 97


@frozen
class Ref:
    """A tensor, by name."""

    name: str


@frozen
class Formula:
    """A number that depends on symbols, as SymPy's text. `name` is that of the value, which is for messages."""

    text: str
    kind: str = "as_sym_int"
    name: str = ""


@frozen
class Meta:
    """What PyTorch inferred for a tensor. `traced` has its sizes and strides for the example inputs."""

    dtype: DType | Opaque  # of each part, if it is complex
    shape: tuple[int | Formula, ...]
    strides: tuple[int | Formula, ...]
    offset: int | Formula
    traced: tuple[tuple[int, int], ...]
    device: str
    is_complex: bool


@frozen
class AtenNode:
    """`op` has no overload, as in "add" or "mylib.scale". The first argument is the operand that a method is on."""

    name: str
    op: str
    arguments: Mapping[str, Any]
    outputs: Sequence[Any]
    layer: str = ""  # its name in a profile, by the module that it is in

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.title})"

    @property
    def title(self) -> str:
        return self.op if "." in self.op else f"aten.{self.op}"


@frozen(eq=False)
class Block:
    inputs: Sequence[Any]
    nodes: Sequence[AtenNode]
    outputs: Sequence[Any]
    metas: Mapping[str, Meta]


@frozen
class Program:
    """`weights` names the module's tensor behind each input that is one. `paths` has each other input's place."""

    main: Block
    weights: Mapping[str, str]
    inputs: Sequence[Any]
    paths: Sequence[tuple[str, ...]]
    outputs: Mapping[str, Any]
    updates: Mapping[str, Any]  # the new value of each input that a functional program assigns
    ranges: Mapping[str, tuple[int | None, int | None]]
    guards: Sequence[str]


@contextmanager
def well_formed(what: str) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"{what} is damaged ({type(error).__name__}: {error})") from None


def parse_program(document: Json) -> Program:
    with well_formed("its program"):
        if (major := document["schema_version"]["major"]) != SCHEMA:
            raise UnsupportedError(f"it has version {major} of PyTorch's schema, and Chervil reads version {SCHEMA}")
        module = document["graph_module"]
        main, signature = _BlockParser(module["graph"]).block(), module["signature"]
        weights, inputs, placeholders = {}, [], {}
        for x, (kind, spec) in zip(main.inputs, map(_union, signature["input_specs"]), strict=True):
            if kind in ("parameter", "buffer", "tensor_constant"):
                weights[x.name], placeholders[spec[f"{kind}_name"]] = spec[f"{kind}_name"], x.name
            elif kind in ("user_input", "constant_input"):
                inputs.append(x)
            else:
                raise UnsupportedError(f"an input of the kind {kind!r} is not supported")
        results, updates = [], {}
        for x, (kind, spec) in zip(main.outputs, map(_union, signature["output_specs"]), strict=True):
            if kind.endswith("_mutation"):
                target = spec[kind.replace("_mutation", "_name")]
                updates[target if kind == "user_input_mutation" else placeholders[target]] = x
            elif kind == "user_output":
                results.append(x)
            else:
                raise UnsupportedError(f"an output of the kind {kind!r} is not supported")
        call = module["module_call_graph"][0]["signature"]
        fields = {name: x["field_names"] for name, x in module.get("treespec_namedtuple_fields", {}).items()}
        given, returned = (list(_paths(json.loads(call[key])[1], fields)) for key in ("in_spec", "out_spec"))
        outputs = zip(_output_names(returned), results, strict=True)
        return Program(
            main,
            weights,
            inputs,
            _input_paths(given, call.get("forward_arg_names")),
            {name: x for name, x in outputs if isinstance(x, Ref | Formula | int | float)},
            updates,
            {name: (_bound(x["min_val"]), _bound(x["max_val"])) for name, x in document["range_constraints"].items()},
            list(map(str, document.get("guards_code", ()))),
        )


def parse_meta(meta: Json) -> Meta:
    name = SCALAR_TYPES.get(meta["dtype"], f"number {meta['dtype']}")
    dtype: DType | Opaque = Opaque(f"the element type {name}")
    if meta["layout"] != STRIDED:
        dtype = Opaque("a sparse tensor")
    elif _PARTS.get(name, name) in (*dtypes.NAMES, *dtypes.NARROW_NAMES):
        dtype = dtypes.from_name(_PARTS.get(name, name))
    shape, strides = (tuple(map(_size, meta[key])) for key in ("sizes", "strides"))
    limits.check_shape([size if isinstance(size, int) else 1 for size in shape])
    traced = tuple(zip(map(_traced, meta["sizes"]), map(_traced, meta["strides"])))
    return Meta(dtype, shape, strides, _size(meta["storage_offset"]), traced, str(meta["device"]), name in _PARTS)


def leaves(item: Any) -> Iterator[Any]:
    """The item, or all that is in it if it is a list."""
    if isinstance(item, list):
        for part in item:
            yield from leaves(part)
    else:
        yield item


def _operator_name(target: str) -> str:
    """A Python function keeps its whole name."""
    name = target.removeprefix("torch.ops.")
    return name if name == target or name.startswith("higher_order.") else name.removeprefix("aten.").rpartition(".")[0]


def _union(item: Json) -> tuple[str, Json]:
    ((kind, content),) = item.items()
    return kind, content


def _bound(end: Json) -> int | None:
    return None if end is None else int(end)


def _size(item: Json) -> int | Formula:
    return Formula(str(item["as_expr"]["expr_str"])) if "as_expr" in item else int(item["as_int"])


def _traced(item: Json) -> int:
    known = item["as_expr"].get("hint") if "as_expr" in item else item
    return int(known["as_int"]) if known else _ANY_SIZE


def _module_of(node: Json) -> tuple[str, str]:
    """The innermost one's path, which is empty for the model itself, and class. A stack is "key,path,class;..."."""
    _, *rest = str((node.get("metadata") or {}).get("nn_module_stack", "")).rpartition(";")[2].split(",")
    return ",".join(rest[:-1]), "".join(rest[-1:])


class _BlockParser:
    """A wrapper's body is inlined, with a prefix on its names. Arithmetic on sizes is dropped: formulas state it."""

    def __init__(self, graph: Json, prefix: str = "", depth: int = 0) -> None:
        limits.check_nesting(depth, "subgraphs")
        self._graph, self._prefix, self._depth = graph, prefix, depth
        self._renamed: dict[str, Any] = {}
        self._metas = {prefix + name: parse_meta(meta) for name, meta in graph["tensor_values"].items()}

    def block(self, operands: Sequence[Any] = ()) -> Block:
        inputs, nodes = list(map(self._argument, self._graph["inputs"])), list[AtenNode]()
        self._renamed |= {x.name: operand for x, operand in zip(inputs, operands) if isinstance(x, Ref)}
        modules = [_module_of(node) for node in self._graph["nodes"]]
        counts = Counter(modules)
        for position, (node, module) in enumerate(zip(self._graph["nodes"], modules)):
            op = _operator_name(target := node["target"])
            outputs = list(leaves(list(map(self._argument, node["outputs"]))))
            name = self._prefix + str(node.get("name") or position)
            if not node.get("name") and outputs and isinstance(outputs[0], Ref):
                name = outputs[0].name
            if op in _WRAPPERS:
                nodes += self._inlined(name, [x["arg"] for x in node["inputs"]], outputs)
            elif not op.startswith("sym_") and (
                op != target or not outputs or any(isinstance(x, Ref) for x in outputs)
            ):
                arguments = {str(x["name"] or i): self._argument(x["arg"]) for i, x in enumerate(node["inputs"])}
                path, kind = module  # one of PyTorch's own is a layer, however many operators it has
                is_layer = not path or kind.startswith("torch.nn.") or counts[module] == 1
                layer = path if is_layer else f"{path}/{name}"
                nodes.append(AtenNode(name, op, arguments, outputs, layer))
        return Block(inputs, nodes, list(map(self._argument, self._graph["outputs"])), self._metas)

    def _inlined(self, name: str, arguments: Sequence[Json], outputs: Sequence[Any]) -> Sequence[AtenNode]:
        position = next(i for i, x in enumerate(arguments) if "as_graph" in x) if arguments else 0
        parser = _BlockParser(arguments[position]["as_graph"]["graph"], f"{name}/", self._depth + 1)
        body = parser.block(list(map(self._argument, arguments[position + 1 :])))
        self._metas |= body.metas
        self._renamed |= {x.name: result for x, result in zip(outputs, body.outputs) if isinstance(x, Ref)}
        return body.nodes

    def _argument(self, item: Json) -> Any:
        kind, content = _union(item)
        if kind == "as_tensor":
            name = self._prefix + content["name"]
            return self._renamed.get(name) or Ref(name)
        if kind in _TABLES and "as_name" in content:
            value = self._graph[_TABLES[kind]][content["as_name"]]
            if "as_expr" in value:
                return Formula(str(value["as_expr"]["expr_str"]), kind, str(content["as_name"]))
            return self._argument(value)
        if kind in _TABLES or kind == "as_optional_tensor":
            return self._argument(content)
        if kind in _LISTS:
            return [self._argument({kind[:-1]: x}) for x in content]
        if kind == "as_optional_tensors":
            return list(map(self._argument, content))
        if kind == "as_graph":
            return _BlockParser(content["graph"], f"{self._prefix}{content['name']}/", self._depth + 1).block()
        if kind == "as_float":
            return float(content)  # JSON has text for infinities and NaN
        if kind == "as_scalar_type":
            return SCALAR_TYPES.get(content, "")
        if kind in _PLAIN:
            return content
        is_ignored = kind in ("as_none", "as_device", "as_layout", "as_memory_format")
        return None if is_ignored else Opaque(f"an argument of the kind {kind.removeprefix('as_')!r}")


def _paths(tree: Json, fields: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, ...]]:
    """The keys that lead to each leaf of a pytree. A context lists the keys, has that list first, or names a tuple."""
    if tree["type"] is None:
        yield ()
        return
    children, context = tree["children_spec"], tree["context"]
    keys = (
        json.loads(context)
        if isinstance(context, str) and context.startswith("[")
        else fields.get(str(context), context)
    )
    keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys
    has_keys = isinstance(keys, list) and len(keys) == len(children)
    for key, child in zip(keys if has_keys else range(len(children)), children):
        yield from ((str(key), *path) for path in _paths(child, fields))


def _output_names(paths: Sequence[tuple[str, ...]]) -> list[str]:
    names = [".".join(path or ("0",)) for path in paths]
    names = [f"output_{name}" if name[:1].isdigit() else name for name in names]
    return names if len(set(names)) == len(names) else [f"output_{position}" for position in range(len(names))]


def _input_paths(paths: Sequence[tuple[str, ...]], names: Sequence[str] | None) -> list[tuple[str, ...]]:
    """From those in (args, kwargs) to those that start with a parameter of `forward`."""
    return [(names[int(key)] if part == "0" and names else key, *rest) for part, key, *rest in paths]
