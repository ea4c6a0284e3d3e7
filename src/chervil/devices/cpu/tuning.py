"""Marks each matmul and convolution with the choices that timing it on this CPU found."""

from dataclasses import asdict

from chervil.devices.cpu.search import search, sizes_to_time
from chervil.devices.device import Device, TuneOptions
from chervil.ir import ops
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.rewrite import rebuild
from chervil.lower.schedules.cpu.choices import Choice, Chosen


def with_choices(graph: Graph, cpu: Device, options: TuneOptions) -> Graph:
    shapes = {node: shape for node in graph.nodes if (shape := sizes_to_time(node))}
    numbers, found = {node: number for number, node in enumerate(shapes)}, dict[str, Choice]()

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | Node | None:
        if node not in shapes or not isinstance(node.op, ops.MatMul | ops.Conv):
            return None
        options.progress(numbers[node], len(shapes))
        operands = [(x.type, x.op.label) for x in node.inputs[1:]]
        key = f"tuning {cpu.target} {options.threads} {node.op} {shapes[node]} {operands}"
        if key not in found:
            fields = options.memoize(key, lambda: asdict(search(cpu, node, shapes[node], options.threads)))
            found[key] = Choice(**fields)
        return Node(Chosen(node.op, found[key]), inputs).output

    return rebuild(graph, visit, regions=lambda region: with_choices(region, cpu, options))
