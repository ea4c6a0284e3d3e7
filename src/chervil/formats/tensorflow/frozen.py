"""A frozen GraphDef. It does not say which nodes are its inputs and outputs, so they are told from its shape."""

import warnings
from collections.abc import Callable, Iterator, Mapping

from chervil.errors import ModelError, listed
from chervil.formats.building.messages import blaming
from chervil.formats.model import TensorInfo
from chervil.formats.tensorflow import protos
from chervil.formats.tensorflow.frames import make_functional
from chervil.formats.tensorflow.initializers import VARIABLES, Initializer
from chervil.formats.tensorflow.model import ProgramModel, declared
from chervil.formats.tensorflow.program import TfFunction, TfNode, TfPort, in_order
from chervil.formats.tensorflow.registry import OPERATORS
from chervil.ir.dtypes import OBJECT

_NO_OUTPUTS = (
    *("Const", "Placeholder", "PlaceholderWithDefault", "NoOp", "Assert", "PrintV2", "Exit", "Switch"),
    *("ReadVariableOp", "VarIsInitializedOp", "SaveV2", *VARIABLES),
)
_NEVER_LAST = ("Const", "Enter", "Switch", "TensorArrayV3")
_INITIALIZERS = ("Assign", "InitializeTable", "LookupTableImport")
# Before this version, a placeholder's empty shape meant that it was unknown.
_SCALAR_PLACEHOLDERS = 22


def read(data: memoryview, open_external: Callable[[str], memoryview], label: str) -> ProgramModel:
    """The graph may be binary or text."""
    with blaming(label):
        graph = protos.graph_def(data)
        nodes = protos.FunctionLibrary(graph.library.function).nodes(graph.node)
    # A file that ends between two nodes is valid protobuf. It lacks `versions`, but so do some tools' whole files.
    if symptom := not graph.HasField("versions") and next(_symptoms_of_truncation(nodes), ""):
        label += f" (it may be truncated: it has no `versions`, and {symptom})"
    with blaming(label):
        model = _model(nodes, graph.versions.producer, label)
    if symptom:
        warnings.warn(f"{label}: its outputs are {listed(map(repr, model.named_ports))}", RuntimeWarning, stacklevel=2)
    return model


def _symptoms_of_truncation(nodes: Mapping[str, TfNode]) -> Iterator[str]:
    referenced = _referenced(nodes)
    yield from (f"the node {name!r} is missing" for name in sorted(referenced - nodes.keys()))
    yield from (f"nothing reads {x}" for x in nodes.values() if x.op in _NEVER_LAST and x.name not in referenced)


def _model(nodes: dict[str, TfNode], producer: int, label: str) -> ProgramModel:
    outputs = _outputs(nodes)
    make_functional(nodes)
    reached = list(in_order(nodes, (port.node for port in outputs.values()), (), False))
    if variables := [node.name for node in reached if node.op in VARIABLES]:
        hint = "freeze it with `convert_variables_to_constants_v2`, or give the SavedModel"
        raise ModelError(f"this graph is not frozen: it lacks the value of the variable {variables[0]!r}; {hint}")
    initializer = Initializer()
    initializer.run(TfFunction(nodes, [], [], [x.name for x in nodes.values() if x.op.startswith(_INITIALIZERS[1:])]))
    initializer.bind(nodes.values())

    def placeholders(op: str) -> list[TensorInfo]:
        used = set(reached)
        found = [node for node in nodes.values() if node.op == op and node in used]
        return [_placeholder(node, producer < _SCALAR_PLACEHOLDERS) for node in found]

    required, optional = placeholders("Placeholder"), placeholders("PlaceholderWithDefault")
    ports = {info.name: TfPort(info.name) for info in required + optional}
    infos = [TensorInfo(name, OBJECT, None) for name in outputs]
    return ProgramModel(label, nodes, required, infos, ports, outputs, optional_inputs=optional)


def _referenced(nodes: Mapping[str, TfNode]) -> set[str]:
    return {name for node in nodes.values() for name in (*(x.node for x in node.inputs if x), *node.controls)}


def _outputs(nodes: Mapping[str, TfNode]) -> dict[str, TfPort]:
    """The results of the nodes that nothing waits for."""
    referenced = _referenced(nodes)
    outputs: dict[str, TfPort] = {}
    for node in nodes.values():
        if node.name not in referenced and node.op not in _NO_OUTPUTS and not node.op.startswith(_INITIALIZERS):
            outputs |= {f"{node.name}:{i}" if i else node.name: TfPort(node.name, i) for i in range(_count(node))}
    if not outputs:
        raise ModelError("the graph computes nothing; the file may be truncated")
    return outputs


def _count(node: TfNode) -> int:
    if node.op == "IdentityN":
        return len(node.inputs)
    if node.op in ("Split", "SplitV", "Unpack"):
        return int(node.attributes.get("num_split") or node.attributes.get("num", 1))
    if isinstance(types := node.attributes.get("Tout"), list):
        return len(types)
    is_plain = node.op not in OPERATORS or node.op.startswith("FusedBatchNorm")
    return 1 if is_plain else max(len(OPERATORS[node.op].results), 1)


def _placeholder(node: TfNode, is_old: bool) -> TensorInfo:
    shape = node.attributes.get("shape")
    if "dtype" not in node.attributes or not isinstance(shape, tuple | None):
        raise ModelError(f"{node}: its type is missing or damaged")
    return declared(node.name, node.attributes["dtype"], None if is_old and not shape else shape)
