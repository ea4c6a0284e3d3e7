"""Moves a model's float16 and bfloat16 arithmetic to float32, so that no intermediate result overflows or underflows.

A value is rounded only where the model casts it, and where it leaves the graph. Operators that merely move or select
16-bit elements keep their type, so inputs, weights and state stay in 16 bits. This runs before the rules, which
therefore fold constants in float32, and find the same patterns as in a float32 model.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from chervil.ir import build, ops
from chervil.ir.composites import Composite, Dequantize
from chervil.ir.control import If, Loop
from chervil.ir.dtypes import FLOAT32, DType, is_16_bit_float
from chervil.ir.graph import Graph, Node, TensorType, Value, originating
from chervil.ir.host import Host
from chervil.ir.rewrite import Rewriter, map_regions, with_inputs

_ARITHMETIC = (ops.Elementwise, ops.Reduce, ops.Cumulative, ops.MatMul, ops.Conv, ops.Pool, ops.Scatter, Composite)
_SELECTING = ("where", "min", "max", *ops.COMPARISONS)
# These give positions, which must agree with comparisons of the unrounded values.
_SORTING = ("top_k", "unique")


def widen_arithmetic(graph: Graph) -> Graph:
    """Inputs and outputs keep their types."""
    if not any(is_16_bit_float(x.dtype) for node in graph.all_nodes() for x in node.types):
        return graph
    positions = range(len(graph.outputs))
    return _Widener(graph, [x.dtype for x in graph.inputs], positions, positions).result(
        [x.dtype for x in graph.outputs]
    )


def without_implicit_rounding(graph: Graph) -> Graph:
    """For a writer: in a file, a converter's cast to 16 bits would become one that the model asks for."""
    casts = (node.op for node in graph.all_nodes() if isinstance(node.op, ops.Cast))
    return widen_arithmetic(graph) if any(x.implicit and x.dtype != FLOAT32 for x in casts) else graph


def _copies(node: Node) -> bool:
    """Whether each element of the result is one of an operand."""
    return isinstance(node.op, ops.MOVES) or node.op == ops.Scatter(None)


def _is_exact(node: Node) -> bool:
    """Whether the operands' type holds the result. A `Reduce` is left out: its result is small, and softmax has one."""
    return _copies(node) or (isinstance(node.op, ops.Elementwise | ops.Pool) and node.op.function in _SELECTING)


def _is_arithmetic(node: Node) -> bool:
    return isinstance(node.op, _ARITHMETIC) and not isinstance(node.op, Dequantize) and not _is_exact(node)


def _wide_type(dtype: DType) -> DType:
    return FLOAT32 if is_16_bit_float(dtype) else dtype


class _Widener:
    """Rebuilds a graph or a region, whose inputs get the types `given`.

    The outputs at the positions `leaving` are copied to outputs of the model. Those at `rounded` have no other use.
    """

    def __init__(
        self, graph: Graph, given: Sequence[DType], leaving: Collection[int], rounded: Collection[int]
    ) -> None:
        self._graph = graph
        self._leaving, self._rounded = self._find_uses(leaving, rounded)
        self._rewriter = Rewriter(zip(graph.inputs, map(_retyped, graph.inputs, given)))
        self._new = self._rewriter.values
        self._casts: dict[tuple[Value, DType], Value] = {}
        for node in graph.nodes:
            if not isinstance(node.op, ops.Input):
                with originating(*node.origin):
                    self._visit(node)

    @property
    def output_types(self) -> list[DType]:
        return [self._new[x].dtype for x in self._graph.outputs]

    def result(self, output_types: Sequence[DType]) -> Graph:
        graph = self._graph
        return replace(
            graph,
            inputs=self._rewriter.mapped(graph.inputs),
            outputs=tuple(map(self._as, graph.outputs, output_types)),
            effects=tuple(self._rewriter.effects),
        )

    def _find_uses(self, leaving: Collection[int], rounded: Collection[int]) -> tuple[set[Value], set[Value]]:
        """The values that are copied to the model's outputs, and those of them that nothing computes with."""
        outputs = self._graph.outputs
        copied = {outputs[position] for position in leaving}
        computed_with = {x for position, x in enumerate(outputs) if position not in rounded}
        for node in reversed(self._graph.nodes):
            if _copies(node) and node.output in copied:
                copied.update(node.inputs)
            if not _copies(node) or node.output in computed_with:
                computed_with.update(node.inputs)
        return copied, copied - computed_with

    def _as(self, old: Value, dtype: DType) -> Value:
        new = self._new[old]
        if new.dtype == dtype:
            return new
        if (new, dtype) not in self._casts:
            origin = old.node.origin if dtype != FLOAT32 else None
            self._casts[new, dtype] = Node(ops.Cast(dtype, implicit=dtype == FLOAT32), [new], origin).output
        return self._casts[new, dtype]

    def _wide(self, old: Value) -> Value:
        return self._as(old, _wide_type(old.dtype))

    def _visit(self, node: Node) -> None:
        if isinstance(node.op, ops.Cast):
            self._new[node.output] = self._cast(node.op, node.inputs[0])
            return
        if isinstance(node.op, If):
            new = self._branch(node, node.op)
        elif isinstance(node.op, Loop):
            new = self._loop(node, node.op)
        else:
            is_wide = self._takes_float32(node)
            operands = tuple(self._wide(x) if is_wide else self._as(x, x.dtype) for x in node.inputs)
            new = with_inputs(node, operands, map_regions(node.op, widen_arithmetic))
        self._rewriter.add(new, node.outputs)

    def _cast(self, cast: ops.Cast, x: Value) -> Value:
        # One upcast serves the model's own float32 part and its 16-bit part, as a pattern may span both.
        is_upcast = cast.dtype == FLOAT32 and is_16_bit_float(x.dtype)
        if is_upcast and (cast.implicit or any(map(_is_arithmetic, self._graph.users[x]))):
            return self._wide(x)
        return build.cast(self._new[x], _wide_type(cast.dtype) if cast.implicit else cast.dtype)

    def _takes_float32(self, node: Node) -> bool:
        if not any(is_16_bit_float(x.dtype) for x in node.inputs):
            return False
        has_wide_operand = any(self._new[x].dtype != x.dtype for x in node.inputs)
        if isinstance(node.op, Host):
            return has_wide_operand and node.op.function in _SORTING
        if not _is_exact(node):
            return has_wide_operand if isinstance(node.op, Dequantize) else isinstance(node.op, _ARITHMETIC)
        if isinstance(node.op, ops.Concat | ops.Scatter) and (
            node.output in self._rounded or self._updates_state(node)
        ):
            return False
        # An upcast between them would keep the padding from joining the convolution.
        pads_conv = isinstance(node.op, ops.Pad) and any(x.op.label == "conv" for x in self._graph.users[node.output])
        return has_wide_operand or pads_conv

    def _updates_state(self, node: Node) -> bool:
        """Whether it makes an output of a 16-bit input and new elements, as for a KV cache, which is read as stored."""
        past = self._new[ops.under_views(node.inputs[0])[0]]
        return node.output in self._leaving and isinstance(past.op, ops.Input) and is_16_bit_float(past.dtype)

    def _branch(self, node: Node, op: If) -> Node:
        operands = [self._new[x] for x in node.inputs]
        leaving, rounded = ({x.index for x in node.outputs if x in each} for each in (self._leaving, self._rounded))
        arms = [_Widener(region, [x.dtype for x in operands[1:]], leaving, rounded) for region in op.regions]
        types = [
            x.dtype if x.index in rounded or first == second == x.dtype else _wide_type(x.dtype)
            for x, first, second in zip(node.outputs, *(arm.output_types for arm in arms))
        ]
        results = tuple(TensorType(dtype, x.shape) for dtype, x in zip(types, op.results))
        return Node(replace(op, results=results).with_regions([arm.result(types) for arm in arms]), operands)

    def _loop(self, node: Node, op: Loop) -> Node:
        """A carried value is float32, unless the body hands it on unchanged, as it may a weight."""
        body, end = op.body, 1 + op.carried
        changes = [x != y for x, y in zip(body.inputs[: op.carried], body.outputs[1:])]
        operands = [self._new[x] for x in node.inputs]
        operands[1:end] = [self._wide(x) if change else self._new[x] for x, change in zip(node.inputs[1:], changes)]
        rounded = {1 + x.index for x in node.outputs[op.carried :] if x in self._rounded}
        inner = _Widener(body, [x.dtype for x in operands[1:]], (), rounded)
        types = [body.outputs[i].dtype if i in rounded else dtype for i, dtype in enumerate(inner.output_types)]
        types[1:end] = [x.dtype for x in operands[1:end]]
        return Node(op.with_regions([inner.result(types)]), operands)


def _retyped(x: Value, dtype: DType) -> Value:
    assert isinstance(x.op, ops.Input)
    return x if x.dtype == dtype else build.parameter(x.op.name, dtype, x.shape)
