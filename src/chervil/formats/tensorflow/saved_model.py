"""A SavedModel: one of its signatures, with the variables and tables that loading it would fill."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building.messages import blaming
from chervil.formats.model import TensorInfo
from chervil.formats.tensorflow import protos
from chervil.formats.tensorflow.checkpoint import Checkpoint
from chervil.formats.tensorflow.frames import make_functional
from chervil.formats.tensorflow.initializers import Initializer
from chervil.formats.tensorflow.model import ProgramModel, chosen_signature, declared, port_named
from chervil.formats.tensorflow.program import TfFunction, TfNode, TfPort
from chervil.formats.tensorflow.variables import with_state

_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")


def read(data: memoryview, open_external: Callable[[str], memoryview], label: str, signature: str = "") -> ProgramModel:
    """From saved_model.pb or saved_model.pbtxt. The variables stay views of what `open_external` returns."""
    with blaming(label):
        meta = _serving_graph(data)
        names = [name for name in meta.signature_def if not name.startswith("__saved_model")]
        chosen = meta.signature_def[chosen_signature(names, signature, label)]
        nodes = protos.FunctionLibrary(meta.graph_def.library.function).nodes(meta.graph_def.node)
        make_functional(nodes)
        _initialize(meta, nodes, open_external)
        (inputs, input_ports), (outputs, output_ports) = _ports(chosen.inputs), _ports(chosen.outputs)
        if not outputs:
            raise ModelError("the signature has no outputs")
        return with_state(ProgramModel(label, nodes, inputs, outputs, input_ports, output_ports))


def _serving_graph(data: memoryview) -> Any:
    """Of several, the one with the tag "serve" and the fewest others, such as "tpu"."""
    graphs = protos.saved_model(data).meta_graphs
    if not graphs:
        raise protos.damaged("it holds no graph")
    return min(graphs, key=lambda x: ("serve" not in x.meta_info_def.tags, len(x.meta_info_def.tags)))


def _initialize(meta: Any, nodes: Mapping[str, TfNode], open_external: Callable[[str], memoryview]) -> None:
    checkpoint = cache(lambda: Checkpoint(open_external))
    packed = meta.collection_def["saved_model_assets"].any_list.value
    listed = meta.asset_file_def or [protos.parsed(protos.AssetFileDef(), memoryview(x.value)) for x in packed]
    assets = {port_named(x.tensor_info.name).node: f"assets/{x.filename}" for x in listed}
    # TensorFlow 2 keeps an asset's name in a variable.
    for node in nodes.values():
        match node.op, node.inputs:
            case "AssignVariableOp", [TfPort(variable), TfPort(name)] if name in assets:
                assets[variable] = assets[name]
    initializer = Initializer(
        lambda key: checkpoint().array(key), lambda x: open_external(assets[x.name]) if x.name in assets else None
    )
    steps = [name for key in _INIT_COLLECTIONS for name in meta.collection_def[key].node_list.value]
    steps += [x.name for x in meta.signature_def[_INIT_SIGNATURE].outputs.values()]
    for step in filter(None, [meta.saver_def.restore_op_name, *steps]):
        initializer.run(TfFunction(nodes, [], [], [port_named(step).node]))
    initializer.bind(nodes.values())


def _ports(tensors: Mapping[str, Any]) -> tuple[list[TensorInfo], dict[str, TfPort]]:
    """Sorted by name, since the file keeps no order."""
    infos, ports = [], {}
    for name, tensor in sorted(tensors.items(), key=lambda item: item[0]):
        if not tensor.name:
            raise UnsupportedError(f"{name!r} is a sparse or ragged tensor, which a signature cannot have here")
        infos.append(declared(name, protos.element_type(tensor.dtype), protos.shape_of(tensor.tensor_shape)))
        ports[name] = port_named(tensor.name)
    return infos, ports
