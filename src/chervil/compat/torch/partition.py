"""Cuts an ATen graph into segments for Chervil, and the Python that calls them and runs the rest.

Nodes keep their order, so a change in place is seen by the same readers. A result that must share memory with an input
or with another result is made again from its base by PyTorch, which costs no arithmetic.
"""

from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from chervil.compat.torch.program import SegmentProgram, SizeInput
from chervil.compat.torch.segment import Segment
from chervil.compat.torch.settings import BackendOptions
from chervil.compat.torch.tracing import is_getitem, kind_of
from chervil.compat.torch.weights import is_watchable

# The nodes of a segment, in order.
Members = dict[Node, None]


def partitioned(
    module: GraphModule, example_inputs: Sequence[Any], refused: Collection[Node], options: BackendOptions
) -> GraphModule:
    nodes = list(module.graph.nodes)
    weights, symbol_sources = _weights(nodes, example_inputs, refused), _symbol_sources(nodes)
    needed = set[Node]()
    steps: list[Node | tuple[SegmentProgram, list[Node]]] = []
    for item in reversed(_schedule(nodes, refused)):
        if isinstance(item, Node):
            if item in needed or kind_of(item) in ("tensor", "state") or item.op in ("placeholder", "output"):
                needed.update(item.all_input_nodes)
                steps.append(item)
            continue
        outputs, views = _live_outs(item, needed)
        program = _program(module, item, outputs, weights, symbol_sources)
        needed.update(program.operands, (x for view in views if not _writes(view) for x in view.all_input_nodes))
        steps.append((program, views))

    graph, made = Graph(), dict[Node, Node]()
    for step in reversed(steps):
        if isinstance(step, Node):
            made[step] = graph.node_copy(step, made.__getitem__)
            continue
        program, views = step
        if program.outputs or program.mutated:
            results = graph.call_function(Segment(program, options).run, tuple(made[x] for x in program.operands))
            made |= {x: graph.call_method("__getitem__", (results, i)) for i, x in enumerate(program.outputs)}
        for view in views:
            made[view] = made[_base(view) or view] if _writes(view) else graph.node_copy(view, made.__getitem__)
    return GraphModule(module, graph)


def _schedule(nodes: Sequence[Node], refused: Collection[Node]) -> list[Node | Members]:
    """A node of PyTorch's ends a segment only if it touches a tensor's elements."""
    schedule: list[Node | Members] = []
    members: Members = {}
    waiting: Members = {}  # for the open segment's results

    def close() -> None:
        nonlocal members, waiting
        schedule.extend([members, *waiting] if members else [])
        members, waiting = {}, {}

    for node in nodes:
        kind, operands = kind_of(node), node.all_input_nodes
        if is_getitem(node) and operands[0] in members:
            members[node] = None
        elif kind == "tensor" and node not in refused and not is_getitem(node):
            if any(x in waiting and isinstance(x.meta.get("val"), torch.SymFloat) for x in operands):
                close()
            members[node] = None
        elif node in refused or node.op == "output" or (kind == "read" and not _holds_a_number(operands[0])):
            close()
            schedule.append(node)
        elif any(x in members or x in waiting for x in operands):
            waiting[node] = None
        else:
            schedule.append(node)
    return schedule


def _holds_a_number(node: Node) -> bool:
    """Dynamo passes a Python float as a tensor."""
    return node.op == "placeholder" and all(kind_of(x) == "read" for x in node.users)


def _tensors(node: Node) -> Iterator[torch.Tensor]:
    return (x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor) and x.layout == torch.strided)


def _base(node: Node) -> Node | None:
    """The operand whose memory its result shares."""
    if is_getitem(node):
        return node.all_input_nodes[0] if _base(node.all_input_nodes[0]) else None
    own = {x.untyped_storage()._cdata for x in _tensors(node)}
    return next((x for x in node.all_input_nodes if any(y.untyped_storage()._cdata in own for y in _tensors(x))), None)


def _writes(node: Node) -> bool:
    op = node.target
    return isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable and torch.Tag.inplace_view not in op.tags


def _live_outs(members: Members, needed: Collection[Node]) -> tuple[list[Node], list[Node]]:
    """The results that the segment computes, and the nodes that PyTorch then repeats to make views of them."""
    wanted, views = {x for x in members if x in needed}, set[Node]()
    while True:
        chains: dict[Node, list[list[Node]]] = {}
        for node in wanted:
            chain = list[Node]()
            while node in members and (base := _base(node)):
                node, chain = base, [*chain, node]
            chains.setdefault(node, []).append(chain)
        shared = {root: group for root, group in chains.items() if root not in members or len(group) > 1}
        views = {x for group in shared.values() for chain in group for x in chain}
        read = {x for view in views if not _writes(view) for x in view.all_input_nodes if x in members} - views
        if (read := read | (shared.keys() & members.keys())) <= wanted:
            return [x for x in members if x in wanted and x not in views], [x for x in members if x in views]
        wanted |= read


def _weights(nodes: Sequence[Node], example_inputs: Sequence[Any], refused: Collection[Node]) -> dict[Node, bool]:
    """The parameters, buffers and constants that nothing here changes, and whether each is a parameter."""
    attributes = {x: attrgetter(str(x.target))(x.graph.owning_module) for x in nodes if x.op == "get_attr"}
    found = {node: isinstance(x, torch.nn.Parameter) for node, x in attributes.items()}
    for node, x in zip(nodes, example_inputs):
        if isinstance(x, torch.nn.Parameter) or (getattr(x, "_dynamo_static_input_type", None) and is_watchable(x)):
            found[node] = isinstance(x, torch.nn.Parameter)
    # A batch norm in training changes its buffers, though its schema does not say so.
    touched = [x for node in refused for x in node.all_input_nodes if not found.get(x) or _writes(node)]
    changed = {x.untyped_storage()._cdata for node in [*touched, *filter(_writes, nodes)] for x in _tensors(node)}
    is_fixed = {
        node: all(x.untyped_storage()._cdata not in changed and not free_symbols(x) for x in _tensors(node))
        for node in found
    }
    return {node: is_parameter for node, is_parameter in found.items() if is_fixed[node]}


def _symbol_sources(nodes: Sequence[Node]) -> dict[Any, SizeInput]:
    """The first node that tells each symbol."""
    found = dict[Any, SizeInput]()
    for node in nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.SymBool) and kind_of(node) == "read":  # it is Eq(u0, 1)
            found |= {symbol: SizeInput(symbol, node, None, True) for symbol in free_symbols(value)}
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) and not value.is_nested else [(None, value)]
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                is_size = axis is not None or bool(size.node.shape_env.bound_sympy(size.node.expr).lower >= 0)
                found.setdefault(size.node.expr, SizeInput(size.node.expr, node, axis, is_size))
    return found


def _program(
    module: GraphModule,
    members: Members,
    outputs: list[Node],
    weights: dict[Node, bool],
    symbol_sources: dict[Any, SizeInput],
) -> SegmentProgram:
    read = list({x: None for node in members for x in node.all_input_nodes if x not in members})
    tensors = [x for x in read if isinstance(x.meta.get("val"), torch.Tensor)]
    floats = [x for x in read if isinstance(x.meta.get("val"), torch.SymFloat)]
    numbers = [x.meta["val"] for x in read if isinstance(x.meta.get("val"), torch.SymInt | torch.SymBool)]
    numbers += [size for node in (*tensors, *members) for x in _tensors(node) for size in x.shape]
    numbers += [node.all_input_nodes[0].meta["val"] for node in members if "as_strided" in str(node.target)]
    from_shapes = {size.node.expr for x in tensors for size in x.meta["val"].shape if isinstance(size, torch.SymInt)}
    missing = set(free_symbols(numbers)) - from_shapes
    sizes = [x for symbol, x in symbol_sources.items() if symbol in missing and x.node not in members]
    fixed = {x: weights[x] for x in tensors if x in weights}
    return SegmentProgram(module, list(members), [x for x in tensors if x not in fixed], fixed, floats, sizes, outputs)
