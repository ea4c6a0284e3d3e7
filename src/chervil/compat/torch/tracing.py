"""From Dynamo's graph to one of ATen operators, and which of those Chervil cannot take.

It traces before dispatch, as `torch.export` does. That keeps `linear`, norms, attention and LSTMs whole, and takes a
fifth of AOTAutograd's time. The front end removes views and in-place operators itself.
"""

import json
import operator
from collections.abc import Sequence
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from chervil.formats.torch.capture import SYMBOLIC, GraphWriter, document
from chervil.formats.torch.decompositions import trace
from chervil.formats.torch.model import AtenModel
from chervil.formats.torch.program import parse_program
from chervil.formats.torch.registry import find

# "state" sets a mode, or asserts. "read" takes a number out of a tensor.
Kind = Literal["source", "size", "state", "read", "tensor"]

_GRADIENTS = "the call needs gradients, and Chervil only runs inference; call it under `torch.no_grad()`"
_MODES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
_ASSERTIONS = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")


class Untraceable(Exception):
    """PyTorch must run the whole graph."""


def traced(module: GraphModule, example_inputs: Sequence[Any]) -> GraphModule:
    for x in example_inputs:
        if isinstance(x, torch.Tensor) and (type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_meta):
            raise Untraceable(f"an input is a {'meta tensor' if x.is_meta else type(x).__name__}")
    if _needs_gradients(module):
        raise Untraceable(_GRADIENTS)
    _drop_checkpoints(module)
    for pre_dispatch in (True, False):
        graph = _traced(module, example_inputs, pre_dispatch)
        constants = [operator.attrgetter(x.target)(graph) for x in graph.graph.find_nodes(op="get_attr")]
        # The tracer takes a tensor that it lost track of for a constant, as under vmap before dispatch.
        if not any(map(is_fake, constants)):
            return graph
    raise Untraceable("PyTorch's tracer loses track of a tensor in it")


def _needs_gradients(module: GraphModule) -> bool:
    """Under `no_grad`, a parameter and its views still say that they require them."""
    given = {id(x.meta.get("example_value")) for x in module.graph.nodes if x.op in ("placeholder", "get_attr")}
    results = [x.meta.get("example_value") for x in module.graph.output_node().all_input_nodes]
    tracked = (x for x in results if getattr(x, "requires_grad", False) and id(x) not in given)
    return bool(torch.autograd.forward_ad._current_level >= 0) or any(x.grad_fn or not x._is_view() for x in tracked)


def _drop_checkpoints(module: GraphModule) -> None:
    """Recomputing activations is for the backward pass, and only AOTAutograd can trace the request for it."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
        node.target, node.kwargs = operator.call, {}
        module.recompile()


def _traced(module: GraphModule, example_inputs: Sequence[Any], pre_dispatch: bool) -> GraphModule:
    mode = torch._guards.detect_fake_mode()
    assert mode is not None
    fakes = [mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in example_inputs]
    histories = [getattr(x, "grad_fn", None) for x in fakes]
    try:
        # Under Inductor's `freezing`, Dynamo leaves the weights in the graph as they are.
        with mode, patch.object(mode, "allow_non_fake_inputs", True), torch.set_grad_enabled(torch.is_grad_enabled()):
            graph = trace(module, fakes, pre_dispatch)
    except Exception as error:  # whatever PyTorch's tracer lacks
        raise Untraceable(f"it cannot be traced to ATen ({type(error).__name__}: {error!s:.300})") from error
    if any(getattr(x, "grad_fn", None) is not history for x, history in zip(fakes, histories)):
        raise Untraceable(_GRADIENTS)
    for node in graph.graph.find_nodes(op="get_attr"):
        if isinstance(constant := operator.attrgetter(node.target)(graph), torch.Tensor) and "val" not in node.meta:
            node.meta["val"] = mode.from_tensor(constant, static_shapes=True)
    return graph


def is_getitem(node: Node) -> bool:
    """Whether it picks one of another node's results."""
    return node.target is operator.getitem


def kind_of(node: Node) -> Kind:
    name = getattr(node.target, "_opname", None) or getattr(node.target, "__name__", "")
    if node.op != "call_function":
        return "source"
    if name in _MODES or name in _ASSERTIONS:
        return "state"
    if name in ("item", "_local_scalar_dense"):
        return "read"
    is_number = type(node.meta.get("val")) in (*SYMBOLIC, int, float, bool)
    return "size" if is_number and (name.startswith("sym_") or not hasattr(node.target, "namespace")) else "tensor"


def refusals(graph: GraphModule, may_draw: bool) -> dict[Node, str]:
    """The cause for each node that PyTorch must run. It draws random numbers too, so that its seed holds."""
    nodes, writer = list(graph.graph.nodes), GraphWriter(graph)
    numbers = [x for x in nodes if isinstance(x.meta.get("val"), torch.SymFloat)]
    inputs = [x for x in nodes if kind_of(x) == "source" and isinstance(x.meta.get("val"), torch.Tensor | torch.SymInt)]
    writer.replaced |= {x: float_input(writer, x) for x in numbers}
    writer.write(x for x in nodes if kind_of(x) in ("tensor", "read") and x not in writer.replaced)
    outputs = [writer.argument(x) for x in tree_leaves(nodes[-1].args) if isinstance(x, Node)]
    text = document(writer.graph(list(map(writer.argument, inputs + numbers)), outputs), {})
    causes = AtenModel(parse_program(json.loads(text)), {}, "").refusals()
    refused = {}
    for node in (x for x in nodes if kind_of(x) == "tensor" and not is_getitem(x)):
        form = find(getattr(node.target, "_opname", ""))
        if form and form.operator.is_random and not may_draw:
            refused[node] = f"operator aten.{form.base}, to keep to `torch.manual_seed`"
        elif torch.Tag.inplace_view in getattr(node.target, "tags", ()) and node.args[0] in inputs:
            refused[node] = f"operator {node.target} on an input"
        elif node.name in causes:
            refused[node] = causes[node.name]
    return refused


def float_input(writer: GraphWriter, node: Node, dtype: torch.dtype = torch.float64) -> Any:
    """Python computes a float, which is then a scalar tensor."""
    return writer.value(node.name, torch.empty((), dtype=dtype, device="meta"))
