"""Graphs as flat NNEF 1.0, in the operations that Khronos's interpreter runs."""

from chervil.errors import UnsupportedError
from chervil.formats.nnef.writing.document import Statement, render
from chervil.formats.nnef.writing.statements import Statements
from chervil.formats.writing.layout import channels_first
from chervil.formats.writing.names import input_names, output_names
from chervil.formats.writing.refusals import Refusals
from chervil.ir import build, ops
from chervil.ir.graph import Graph, Node


def write(graph: Graph) -> dict[str, bytes]:
    """graph.nnef and its tensor files. Inputs and outputs keep their order; their names become identifiers."""
    graph = channels_first(graph)
    statements, refusals = Statements(graph.users), Refusals()
    for node in graph.nodes:
        with refusals.catching(node):
            statements.add(node)
    ports: list[Statement] = []
    for x in (*graph.inputs, *graph.outputs):
        with refusals.catching(x.node):
            port = statements.port(x)
            # Each needs a name of its own. The interpreter's `copy` is only for floats.
            ports.append(Statement("reshape", port.kind, [port], {"shape": list(x.shape)}) if port in ports else port)
    if not graph.inputs or not graph.outputs:
        refusals.add("a graph without inputs, or without outputs")
    refusals.expect_none("NNEF")
    named = list(zip([*input_names(graph), *output_names(graph)], ports))
    return render(named[: len(graph.inputs)], named[len(graph.inputs) :])


def obstacle(node: Node) -> str | None:
    """Why `write` would refuse this node as a graph of its own, if it would.

    NNEF holds every float as float32 and, in the interpreter, every integer as int32. It does not test an index.
    """
    operands = [x if isinstance(x.op, ops.Constant) else build.parameter("", x.dtype, x.shape) for x in node.inputs]
    alone, statements = Node(node.op, operands), Statements({})
    try:
        for each in (*(x.node for x in operands), alone):
            statements.add(each)
        if not isinstance(node.op, ops.Constant):
            for x in alone.outputs:
                statements.port(x)
    except UnsupportedError as error:
        return str(error)
    return None
