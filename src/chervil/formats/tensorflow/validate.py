"""Checks all that the outputs depend on, before any of it is converted."""

from chervil.formats.building import limits
from chervil.formats.building.messages import blaming, printable
from chervil.formats.building.validate import Opaque, Validator
from chervil.formats.tensorflow import xla_call_module
from chervil.formats.tensorflow.operators import signals
from chervil.formats.tensorflow.program import ComplexType, TfFunction, TfNode
from chervil.formats.tensorflow.registry import OPERATORS

# Those that are left here have no converter. To leave them out would give a stateful model's first answer on every run.
_WRITERS = (
    *("Assign", "ResourceApply", "ResourceScatter", "ResourceStridedSliceAssign"),
    *("LookupTableImport", "LookupTableInsert", "LookupTableRemove"),
)


def validate(main: TfFunction) -> None:
    """Raises one error that lists all that is unsupported."""
    validator, noted = Validator(), set[tuple[str, str]]()
    seen: set[tuple[TfFunction, bool]] = set()
    outputs = {port.node for port in main.results}

    def visit(function: TfFunction, is_converted: bool, depth: int) -> None:
        limits.check_nesting(depth, "functions")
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
                foreign = (x for x in node.attributes.values() if isinstance(x, Opaque))
                needs = [x.what for x in foreign if not (is_known and isinstance(x, ComplexType))]
            for what in needs:
                if (what, node.name) not in noted:
                    noted.add((what, node.name))
                    validator.note(what, f"node {node.name!r}")
            for inner in node.functions:
                if (inner, node in converted) not in seen:
                    visit(inner, node in converted, depth + 1)

    visit(main, True, 0)
    validator.finish()


def _takes_complex(node: TfNode, is_output: bool) -> bool:
    """Complex numbers may pass between nodes, but cannot be a model's outputs."""
    if node.functions:
        return True
    if is_output:
        is_real_cast = node.op in ("Cast", "CAST") and not isinstance(node.attributes.get("DstT"), Opaque)
        return is_real_cast or node.op in signals.GIVING_REALS
    return node.op in signals.ON_COMPLEX or node.op in ("Identity", "IdentityN")


def writes_back(function: TfFunction, writer: TfNode) -> bool:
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
        elif node.op == xla_call_module.CALL:
            with blaming(node):
                position = node.attributes["module"].parsed().operand_behind(port.number)
        port = node.inputs[position] if position is not None and position < len(node.inputs) else None
    return False
