"""Marks each matmul and convolution with the choices that timing it on this CPU found."""

from dataclasses import asdict

from chervil.devices.cpu.search import search, sizes_to_time
from chervil.devices.device import Device, TuneOptions
from chervil.ir import ops
from chervil.ir.graph import Graph, Node, Value
from chervil.lower.schedules.cpu.choices import Choice, Chosen
from chervil.passes.engine import rebuild


def with_choices(graph: Graph, cpu: Device, options: TuneOptions) -> Graph:
    shapes = {node: shape for node in graph.nodes if (shape := sizes_to_time(node))}
    numbers, found = {node: number for number, node in enumerate(shapes)}, dict[str, Choice]()

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | Node | None:
        if node.op.regions:
            return Node(node.op.with_regions([with_choices(x, cpu, options) for x in node.op.regions]), inputs)
        if node not in shapes or not isinstance(node.op, ops.MatMul | ops.Conv):
            return None
        options.progress(numbers[node], len(shapes))
        operands = [(x.type, x.op.label) for x in node.inputs[1:]]
        key = f"tuning {cpu.target} {options.threads} {node.op} {shapes[node]} {operands}"
        if key not in found:
            found[key] = Choice(
                **options.memoize(key, lambda: asdict(search(cpu, node, shapes[node], options.threads)))
            )
        return Node(Chosen(node.op, found[key]), inputs).output

    return rebuild(graph, visit)
