"""Gives TFLite's variables what TensorFlow's have: a declared type, and control edges that order their uses."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from chervil.formats.tensorflow.initializers import identity_of
from chervil.formats.tensorflow.program import TfNode, TfVariable
from chervil.formats.tflite.schema import TensorDef

_ACCESSES = ("ReadVariableOp", "AssignVariableOp")


def state_variable(name: str, tensor: TensorDef) -> TfVariable:
    """For a tensor that the file marks as a variable. A recurrent layer gives it the batch size of its input."""
    assert tensor.content is not None
    shape = (*[-1] * (len(tensor.shape) - 1), *tensor.shape[-1:]) if len(tensor.shape) > 1 else None
    return TfVariable(name, tensor.dtype, shape, TfNode(name, "Const", attributes={"value": tensor.content}))


def prepare(subgraphs: Sequence[Mapping[str, TfNode]]) -> None:
    """The nodes of each subgraph are in the order in which LiteRT runs them."""
    uses: defaultdict[object, list[TensorDef]] = defaultdict(list)
    for nodes in subgraphs:
        ordered = [node for node in nodes.values() if node.op in _ACCESSES or node.functions]
        for earlier, later in pairwise(ordered):
            later.controls = [*later.controls, earlier.name]
        for node in ordered:
            handle = nodes.get(node.inputs[0].node) if node.op in _ACCESSES and node.inputs[0] else None
            if handle and handle.op == "VarHandleOp":
                uses[identity_of(handle)].append(node.attributes["tensors"][-1])
    for node in (node for nodes in subgraphs for node in nodes.values() if node.op == "VarHandleOp"):
        if tensors := uses[identity_of(node)]:
            shapes = {x.shape for x in tensors}
            shape = tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes))
            node.attributes |= {"dtype": tensors[0].dtype, "shape": shape if len(set(map(len, shapes))) == 1 else None}
