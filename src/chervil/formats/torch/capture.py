"""Writes an FX graph of ATen operators in PyTorch's serialisation schema, with its weights and without pickle."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx import Node

from chervil.errors import UnsupportedError
from chervil.formats.capsules import array_in
from chervil.formats.torch.program import SCALAR_TYPES, SCHEMA, STRIDED, Json
from chervil.ir import dtypes
from chervil.ir.dtypes import Array

SYMBOLIC = {torch.SymInt: "int", torch.SymBool: "bool", torch.SymFloat: "float"}

_TYPE_NUMBERS = {getattr(torch, name): number for number, name in SCALAR_TYPES.items() if hasattr(torch, name)}
_PLAIN = {bool: "as_bool", int: "as_int", float: "as_float", str: "as_string"}
_LEAF = {"type": None}


def array_of(tensor: torch.Tensor) -> Array:
    """A host tensor's own memory. `Tensor.numpy` would forbid resizing the tensor from then on."""
    if tensor.dtype.is_floating_point and tensor.dtype.itemsize < 4 and tensor.dtype != torch.float16:
        bits = tensor.detach().view(torch.uint8 if tensor.dtype.itemsize == 1 else torch.int16)
        return array_in(torch.to_dlpack(bits)).view(dtypes.from_name(str(tensor.dtype).removeprefix("torch.")))
    return array_in(torch.to_dlpack(tensor))


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Without lazy negation or conjugation, and with a last axis for the parts of complex numbers."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def hint_of(size: Any) -> Any:
    """Its value for the example inputs, or None if it comes from data. Asking adds no guard."""
    return size.node.hint if type(size) in SYMBOLIC else size


class GraphWriter:
    """Writes some of a graph's nodes. The results of a node that has several are named NODE.0, NODE.1, ..."""

    def __init__(self, module: torch.fx.GraphModule, names: Mapping[Any, Any] | None = None) -> None:
        """`names` has the symbols to write in place of some."""
        self._module, self._names = module, names or {}
        self.replaced: dict[Node, Json] = {}  # the arguments that stand for some nodes
        self._tables: dict[str, dict[str, Json]] = {f"sym_{kind}_values": {} for kind in SYMBOLIC.values()}
        self._metas: dict[str, Json] = {}
        self._nodes: list[Json] = []
        self._sizes: dict[Any, Json] = {}
        self._text = cache(lambda expression: sympy.srepr(expression.xreplace(self._names)))

    def graph(self, inputs: Sequence[Json], outputs: Sequence[Json]) -> Json:
        return {
            "inputs": inputs,
            "outputs": outputs,
            "nodes": self._nodes,
            "tensor_values": self._metas,
            **self._tables,
        }

    def whole(self) -> Json:
        nodes = list(self._module.graph.nodes)
        self.write(nodes)
        stacks = {x.name: x.meta.get("nn_module_stack") or {} for x in nodes}
        for written in self._nodes:  # as torch.export's serialiser has it, but only the innermost module
            for path, kind in list(stacks[written["name"]].values())[-1:]:
                written["metadata"] = {"nn_module_stack": f",{path},{kind}"}
        inputs = [self.argument(x) for x in nodes if x.op == "placeholder"]
        return self.graph(inputs, list(map(self.argument, torch.utils._pytree.tree_leaves(nodes[-1].args))))

    def write(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op != "call_function" or node.target is operator.getitem:
                continue
            target, arguments = node.target, [("", x) for x in node.args] + list(node.kwargs.items())
            if isinstance(target, torch._ops.OpOverload):
                name = f"torch.ops.{target}"
                given = dict(zip((x.name for x in target._schema.arguments), node.args)) | dict(node.kwargs)
                arguments = [(x.name, given[x.name]) for x in target._schema.arguments if x.name in given]
            elif isinstance(target, torch._ops.HigherOrderOperator):
                name = f"torch.ops.higher_order.{target.name()}"
            else:
                name = f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', target)}"
            value = node.meta.get("val")
            results = [(node.name, value)] if value is not None else []
            if isinstance(value, list | tuple):
                results = [(f"{node.name}.{position}", x) for position, x in enumerate(value)]
            self.add(
                node.name, name, [(key, self.argument(x)) for key, x in arguments], [self.value(*x) for x in results]
            )

    def add(self, name: str, target: str, arguments: Sequence[tuple[str, Json]], outputs: Sequence[Json]) -> None:
        inputs = [{"name": key, "arg": x} for key, x in arguments]
        self._nodes.append({"name": name, "target": target, "inputs": inputs, "outputs": outputs})

    def argument(self, item: Any) -> Json:
        if not isinstance(item, Node):
            return self.value("", item)
        if item in self.replaced:
            return self.replaced[item]
        if item.op == "get_attr" and isinstance(
            inner := operator.attrgetter(str(item.target))(self._module), torch.fx.GraphModule
        ):
            return {"as_graph": {"name": item.name, "graph": GraphWriter(inner, self._names).whole()}}
        if item.target is operator.getitem and isinstance(source := item.args[0], Node):
            return self.value(f"{source.name}.{item.args[1]}", source.meta["val"][item.args[1]])
        return self.value(item.name, item.meta.get("val"))

    def value(self, name: str, value: Any, order: Sequence[int] | None = None) -> Json:
        """Declares a tensor, whose axes are taken in this order, or a number."""
        if isinstance(value, torch.Tensor) and name:
            if name not in self._metas:
                self._metas[name] = self._meta(value, range(value.dim()) if order is None else order)
            return {"as_tensor": {"name": name}}
        if kind := SYMBOLIC.get(type(value)):
            return self.number(name or str(value), kind, value.node.expr)
        if isinstance(value, list | tuple):
            return {"as_optional_tensors": list(map(self.argument, value))}  # the schema's list of any arguments
        if isinstance(value, torch.dtype):
            return {"as_scalar_type": _TYPE_NUMBERS.get(value, 0)}
        if value is None or isinstance(value, torch.device | torch.layout | torch.memory_format):
            return {"as_none": True}
        return {_PLAIN[type(value)]: value} if type(value) in _PLAIN else {f"as_{type(value).__name__}": None}

    def number(self, name: str, kind: str, expression: Any) -> Json:
        self._tables[f"sym_{kind}_values"][name] = {"as_expr": {"expr_str": self._text(expression)}}
        return {f"as_sym_{kind}": {"as_name": name}}

    def empty(self, name: str, size: Any) -> Json:
        """Declares a tensor without elements, whose first axis has this symbol as its size."""
        argument = self.value(name, torch.empty(0, 0, device="meta"))
        self._metas[name]["sizes"][0] = {"as_expr": {"expr_str": self._text(size)}}
        return argument

    def _meta(self, x: torch.Tensor, order: Sequence[int]) -> Json:
        is_dense = x.layout == torch.strided and not x.is_nested
        shape, strides = (x.shape, x.stride()) if is_dense else ([0] * x.dim(),) * 2
        return {
            "dtype": _TYPE_NUMBERS.get(x.dtype, 0),
            "sizes": [self._size(shape[axis]) for axis in order],
            "strides": [self._size(strides[axis]) for axis in order],
            "storage_offset": self._size(x.storage_offset() if is_dense else 0),
            "device": str(x.device),
            "layout": STRIDED * is_dense,
        }

    def _size(self, size: Any) -> Json:
        if isinstance(size, int):
            return {"as_int": size}
        if (traced := size.node._expr) not in self._sizes:  # `expr` simplifies it anew each time
            expression, hint = size.node.expr, hint_of(size)
            formula = {"expr_str": self._text(expression), "hint": hint and {"as_int": int(hint)}}
            self._sizes[traced] = {"as_int": int(expression)} if expression.is_Integer else {"as_expr": formula}
        return self._sizes[traced]


def flat_tree(count: int) -> Json:
    return {"type": "tuple", "context": None, "children_spec": [_LEAF] * count}


def weight_array(name: str, tensor: torch.Tensor) -> Array:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
        raise UnsupportedError(f"the weight {name!r} is not a plain dense tensor with data")
    return array_of(as_real(tensor).cpu())


def document(
    graph: Json, weights: Mapping[str, str], updates: Sequence[Json] = (), call: Json = None, **fields: Json
) -> bytes:
    """The program's JSON. `weights` has the module's name for some inputs. `updates` describes the first outputs."""
    names = (x.get("as_tensor", {}).get("name") for x in graph["inputs"])
    specs: list[Json] = [
        {"buffer": {"buffer_name": weights[name]}} if name in weights else {"user_input": {}} for name in names
    ]
    results = len(graph["outputs"]) - len(updates)
    trees = {"in_spec": flat_tree(0), "out_spec": flat_tree(results)}
    module = {
        "graph": graph,
        "signature": {"input_specs": specs, "output_specs": [*updates, *[{"user_output": {}}] * results]},
        "module_call_graph": [{"signature": call or {key: json.dumps([1, tree]) for key, tree in trees.items()}}],
    }
    whole = {"schema_version": {"major": SCHEMA}, "graph_module": module, "range_constraints": {}}
    return json.dumps(whole | fields).encode()
