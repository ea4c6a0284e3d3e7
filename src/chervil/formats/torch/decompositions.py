"""Restates the operators that Chervil lacks with PyTorch's own decompositions, where PyTorch is at hand."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal

import torch
from torch._decomp import _core_aten_decompositions_post_autograd
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _get_decomp_for_cia
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import decompose, make_fx

from chervil.formats.torch.registry import find

_core_table = cache(_core_aten_decompositions_post_autograd)


@cache
def is_claimed(op: torch._ops.OpOverload) -> bool:
    form = find(op._opname) if op.namespace == "aten" else None
    return form is not None and form.takes(x.name for x in op._schema.arguments)


class _Table(dict[Any, Any]):
    """Looked up on demand, since listing all composite operators takes seconds."""

    def __bool__(self) -> bool:
        return True

    def __contains__(self, op: Any) -> bool:
        if not isinstance(op, torch._ops.OpOverload) or op._opname.startswith("sym_"):
            return False
        return not is_claimed(op) and (op._can_decompose() or op in _core_table())

    def __getitem__(self, op: Any) -> Any:
        return _get_decomp_for_cia(op) if op._can_decompose() else _core_table()[op]


def trace(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    pre_dispatch: bool = True,
    mode: Literal["real", "fake", "symbolic"] = "real",
) -> GraphModule:
    def decomposing(*arguments: Any) -> Any:
        with decompose(_Table()):
            return function(*arguments)

    with enable_python_dispatcher():
        return make_fx(decomposing, None, mode, _allow_non_fake_inputs=True, pre_dispatch=pre_dispatch)(*inputs)


def decomposed(program: ExportedProgram) -> ExportedProgram:
    """A decomposition may need others in turn. Any pass also removes `vmap`."""
    known, table, has_run = _Table(), dict[Any, Any](), False
    while True:
        modules = (x for x in program.graph_module.modules() if isinstance(x, GraphModule))
        targets = {node.target for x in modules for node in x.graph.nodes if node.op == "call_function"}
        found = {op: known[op] for op in targets - table.keys() if op in known}
        if not found and (has_run or not any("functorch" in getattr(x, "__module__", "") for x in targets)):
            return program
        table, has_run = table | found, True
        program = program.run_decompositions(dict(table))
