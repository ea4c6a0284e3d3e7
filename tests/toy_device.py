"""A whole device, which no other file knows of. It takes graphs of static shapes, and runs each node in NumPy."""

from dataclasses import dataclass
from time import perf_counter

import numpy as np

from chervil.devices.device import Capabilities, Device, Hardware
from chervil.devices.timing import Span, host_launch
from chervil.errors import UnsupportedError
from chervil.frozen import frozen
from chervil.ir import ops
from chervil.ir.plan import Plan, Port
from chervil.ir.target import Target
from chervil.ir.text import format_graph, parse_graph
from chervil.lower import Lowered

FUNCTIONS = {"matmul": np.matmul, "add": np.add, "max": np.maximum}
executed = []


@frozen(kw_only=True)
class ToyTarget(Target):
    kind = "toy"


class Toy(Device):
    title = "the toy"
    capabilities = Capabilities(needs_static_shapes=True, has_buckets=False, has_own_compiler=True)

    def __init__(self, name):
        self.name, self.target = name, ToyTarget(device=name, description="an abacus")

    @classmethod
    def discover(cls, kind):
        return [Hardware("an abacus")]

    @classmethod
    def open(cls, name, options):
        return cls(name)

    def lower(self, graph, target, on_kernel):
        if lacking := {x.op.label for x in graph.nodes if x.inputs} - {*FUNCTIONS, "broadcast", "reshape"}:
            raise UnsupportedError(f"the toy lacks {sorted(lacking)}")
        text = format_graph(graph, arrays := [])
        inputs = tuple(Port(x.op.name, x.type, 0) for x in graph.inputs)
        outputs = tuple(Port(name, x.type, 0) for name, x in zip(graph.output_names, graph.outputs))
        constants = (np.frombuffer(text.encode(), np.uint8), *(np.asarray(x, order="C") for x in arrays))
        return Lowered(graph, (), Plan(inputs, outputs, (), constants, (), 0, ()))

    def generate(self, kernel):
        raise AssertionError("the toy has no kernels")

    def link(self, parts):
        return b"no code"

    def load(self, plan, code):
        text, *arrays = plan.constants
        return ToyExecutable(parse_graph(text.tobytes().decode(), arrays))


@dataclass
class ToyExecutable:
    graph: object
    peak_bytes = 0

    def run(self, inputs, context):
        values = dict(zip(self.graph.inputs, inputs))
        for node in self.graph.nodes[len(inputs) :]:
            context.check()
            began, operands = perf_counter(), [values[x] for x in node.inputs]
            match node.op:
                case ops.Constant(array):
                    values[node.output] = array
                case ops.Broadcast() | ops.Reshape():
                    view = np.broadcast_to if node.op.label == "broadcast" else np.reshape
                    values[node.output] = view(*operands, node.output.shape)
                case _:
                    values[node.output] = FUNCTIONS[node.op.label](*operands)
                    executed.append(node.op.label)
                    if context.timings is not None:
                        context.record(
                            node, host_launch(node.op.label, node.origin), Span(began, perf_counter() - began, {})
                        )
        return [values[x] for x in self.graph.outputs]

    def release(self):
        pass
