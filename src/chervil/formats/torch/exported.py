"""Takes a module or an `ExportedProgram` from memory."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _Constraint, _process_dynamic_shapes
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from chervil.errors import InputError, ModelError, UnsupportedError
from chervil.formats.graph import aligned
from chervil.formats.torch.capture import GraphWriter, document, weight_array
from chervil.formats.torch.decompositions import decomposed
from chervil.formats.torch.program import Json
from chervil.ir.dtypes import Array

_MAX_CAUSE_LENGTH = 1500


def traced(module: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any) -> tuple[bytes, tuple[Array, ...]]:
    """The examples are a tuple of arguments, a dict of keyword arguments, or one tensor."""
    name = type(module).__name__
    if example_inputs is None:
        raise InputError(f"tracing the module {name} needs inputs, as in chervil.compile(module, example_inputs=(x,))")
    given = pytree.tree_map_only(np.ndarray, torch.tensor, example_inputs)
    args = () if isinstance(given, Mapping) else tuple(given) if isinstance(given, list | tuple) else (given,)
    keywords = dict(given) if isinstance(given, Mapping) else {}
    try:
        with _loops_over_time(module):
            program = torch.export.export(module, args, keywords, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:  # tracing runs the module's own code
        cause = f"{type(error).__name__}: {error}".strip()[:_MAX_CAUSE_LENGTH]
        raise ModelError(f"torch.export cannot trace the module {name}: {cause}") from error
    # PyTorch numbers its symbols, and the user knows them by the names of their Dims.
    dims = _process_dynamic_shapes(_combine_args(module, args, keywords), dynamic_shapes) if dynamic_shapes else []
    inputs = [x for x in program.graph.find_nodes(op="placeholder") if x.name in program.graph_signature.user_inputs]
    tensors = [x for x in pytree.tree_leaves((args, keywords)) if isinstance(x, torch.Tensor)]
    values = dict(zip(map(id, tensors), (x.meta["val"] for x in inputs if isinstance(x.meta["val"], torch.Tensor))))
    sizes = [(values[x.t_id].shape[x.dim], x.name) for x in dims if isinstance(x, _Constraint) and x.t_id in values]
    symbols = {size.node.expr: name for size, name in sizes if isinstance(size, torch.SymInt)}
    return captured(
        program,
        {symbol: sympy.Symbol(name, **symbol.assumptions0) for symbol, name in symbols.items() if symbol.is_Symbol},
    )


@contextmanager
def _loops_over_time(module: torch.nn.Module) -> Iterator[None]:
    """PyTorch finds a recurrent layer's shapes by unrolling it, which would fix the length of the sequence."""
    with ExitStack() as stack:
        if any(isinstance(x, torch.nn.LSTM | torch.nn.GRU) for x in module.modules()):
            from torch.export import _patches

            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield


def captured(program: ExportedProgram, names: Mapping[Any, Any] | None = None) -> tuple[bytes, tuple[Array, ...]]:
    """Its JSON, and the parts of its weights' file."""
    program = decomposed(program)
    used = {x.name for x in program.graph.nodes if x.op == "placeholder" and x.users}
    tensors, weights = {**program.state_dict, **program.constants}, {}
    for spec in program.graph_signature.input_specs:
        if spec.kind in (InputKind.CUSTOM_OBJ, InputKind.TOKEN):
            raise UnsupportedError(f"an input of the kind {spec.kind.name.lower()!r} is not supported")
        if spec.kind != InputKind.USER_INPUT:
            weights[spec.arg.name] = str(spec.target)
    updates = []
    for result in program.graph_signature.output_specs:
        if result.kind != OutputKind.USER_OUTPUT:
            kind = result.kind.name.lower()
            updates.append({kind: {kind.replace("_mutation", "_name"): result.target}})
    graph = GraphWriter(program.graph_module, names).whole()
    changed = {x.target for x in program.graph_signature.output_specs}
    unused = {name for name, key in weights.items() if name not in used and key not in changed}
    graph["inputs"] = [x for x in graph["inputs"] if x.get("as_tensor", {}).get("name") not in unused]
    signature = program.module_call_graph[0].signature
    assert signature is not None
    call = {
        "in_spec": json.dumps([1, _tree(signature.in_spec)]),
        "out_spec": json.dumps([1, _tree(signature.out_spec)]),
        "forward_arg_names": signature.forward_arg_names,
    }
    ranges = {
        str((names or {}).get(symbol, symbol)): {"min_val": _bound(x.lower), "max_val": _bound(x.upper)}
        for symbol, x in program.range_constraints.items()
    }
    kept = {name: weight_array(key, tensors[key]) for name, key in weights.items() if name not in unused}
    starts, parts = aligned(kept.values())
    fields = {"range_constraints": ranges, "guards_code": program._guards_code, "offsets": dict(zip(kept, starts))}
    return document(graph, weights, updates, call, **fields), parts


def _bound(end: Any) -> int | None:
    return int(end) if end.is_Integer else None


def _tree(spec: Any) -> Json:
    """As PyTorch writes it, but also for the classes that have no registered name."""
    if spec.is_leaf():
        return {"type": None}
    context = spec.context._fields if hasattr(spec.context, "_fields") else spec.context
    return {
        "type": "node",
        "context": json.dumps(context, default=str),
        "children_spec": list(map(_tree, spec.children())),
    }
