"""Rewrites what TensorFlow's Python library writes in a form that the rules would not recognise."""

from collections.abc import Mapping

from chervil.formats.tensorflow.program import TfNode, TfPort

ERFC_OF_GELU = "1 + erf(x * factor)"


def respell_gelus(nodes: Mapping[str, TfNode]) -> None:
    """`tf.nn.gelu` is (0.5 * x) * erfc(-x * factor). A lone erfc must keep the digits of its tail, which is slow."""

    def operands(port: TfPort | None, op: str) -> list[TfPort | None]:
        return list(nodes[port.node].inputs) if port and port.node in nodes and nodes[port.node].op == op else []

    for node in nodes.values():
        match node.op, node.inputs:
            case "Mul", [half, TfPort() as tail]:
                for scaled in operands(tail, "Erfc"):
                    match operands(half, "Mul"), operands(scaled, "Mul"):
                        case [_, x], [negated, factor] if scaled and operands(negated, "Neg") == [x]:
                            erfc = nodes[tail.node]
                            erfc.op, erfc.inputs = ERFC_OF_GELU, [x, factor]
                            erfc.controls = [*erfc.controls, scaled.node]  # or it would pass for an output
