"""One look over everything that the outputs reach, before any of it is converted."""

from collections import defaultdict

from chervil.errors import UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.messages import blaming, printable, unsupported
from chervil.formats.tensorflow import modules
from chervil.formats.tensorflow.operators import signals
from chervil.formats.tensorflow.program import ComplexType, Foreign, Function, Node
from chervil.formats.tensorflow.registry import OPERATORS

# Those that are left here have no converter. To leave them out would give a stateful model's first answer on every run.
_WRITERS = (
    *("Assign", "ResourceApply", "ResourceScatter", "ResourceStridedSliceAssign"),
    *("LookupTableImport", "LookupTableInsert", "LookupTableRemove"),
)


def survey(main: Function) -> None:
    """Raises one error that lists all that is unsupported."""
    lacking: defaultdict[str, list[str]] = defaultdict(list)
    seen: set[tuple[Function, bool]] = set()
    outputs = {port.node for port in main.results}

    def visit(function: Function, is_converted: bool, depth: int) -> None:
        if depth > limits.DEEPEST_NESTING:
            raise UnsupportedError(f"functions are nested more than {limits.DEEPEST_NESTING} deep")
        seen.add((function, is_converted))
        converted = set(function.schedule if is_converted else ())
        for node in function.executed():
            needs = []
            if node.op.startswith(_WRITERS) and not writes_back(function, node):
                needs = [f"operator {printable(node.op)}, which keeps state from one run to the next"]
            elif node in converted and node.op not in OPERATORS and node.op not in signals.ON_COMPLEX:
                needs = [f"operator {printable(node.op)}"]
            elif node in converted:
                is_known = _takes_complex(node, is_output=function is main and node.name in outputs)
                foreign = (x for x in node.attributes.values() if isinstance(x, Foreign))
                needs = [x.what for x in foreign if not (is_known and isinstance(x, ComplexType))]
            for what in needs:
                lacking[what].append(f"node {node.name!r}")
            for inner in node.functions:
                if (inner, node in converted) not in seen:
                    visit(inner, node in converted, depth + 1)

    visit(main, True, 0)
    if lacking:
        raise unsupported({what: list(dict.fromkeys(places)) for what, places in lacking.items()})


def _takes_complex(node: Node, is_output: bool) -> bool:
    """Complex numbers may pass between nodes, but cannot be a model's outputs."""
    if node.functions:
        return True
    if is_output:
        is_real_cast = node.op in ("Cast", "CAST") and not isinstance(node.attributes.get("DstT"), Foreign)
        return is_real_cast or node.op in signals.GIVING_REALS
    return node.op in signals.ON_COMPLEX or node.op in ("Identity", "IdentityN")


def writes_back(function: Function, writer: Node) -> bool:
    """Keras on JAX passes each variable that is not trained through the module, and assigns the result to it."""
    if writer.op != "AssignVariableOp" or len(writer.inputs) != 2:
        return False
    variable, port = writer.inputs
    while port and port not in function.parameters:
        node, position = function.nodes[port.node], None
        if node.op == "ReadVariableOp":
            return list(node.inputs) == [variable]
        if node.op in ("Identity", "IdentityN", "PreventGradient"):
            position = port.number
        elif node.op == modules.CALL:
            with blaming(node):
                position = node.attributes["module"].parsed().operand_behind(port.number)
        port = node.inputs[position] if position is not None and position < len(node.inputs) else None
    return False
