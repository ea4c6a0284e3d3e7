"""`torch.compile(module, backend="chervil")`, which PyTorch finds through the package's entry point."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from chervil.compat.torch.partition import partitioned
from chervil.compat.torch.settings import BackendOptions, backend_options
from chervil.compat.torch.tracing import Untraceable, refusals, traced
from chervil.errors import ChervilError, UnsupportedError, listed
from chervil.runtime.compile.workers import fewer_collections

# Otherwise Dynamo leaves each LSTM and GRU to eager PyTorch, without a word.
torch._dynamo.config.allow_rnn = True


def backend(
    module: GraphModule, example_inputs: Sequence[Any], mode: str = "", options: Mapping[str, Any] | None = None
) -> Any:
    """An error is raised by the first call, since Dynamo would wrap it in one of its own, or hide it."""
    try:
        return _compiled(module, example_inputs, backend_options(options or {}, mode, example_inputs))
    except ChervilError as error:
        kind, message = type(error), str(error)

    def refuse(*arguments: Any) -> NoReturn:
        raise kind(message)

    return refuse


@fewer_collections()
def _compiled(module: GraphModule, example_inputs: Sequence[Any], options: BackendOptions) -> Any:
    try:
        graph = traced(module, example_inputs)
    except Untraceable as cause:
        _report(options, f"all of it, since {cause}")
        return module.forward
    refused = refusals(graph, may_draw=options.strict)
    if refused:
        _report(options, listed(dict.fromkeys(refused.values())))
    return partitioned(graph, example_inputs, refused.keys(), options).forward


def _report(options: BackendOptions, what: str) -> None:
    if options.strict:
        raise UnsupportedError(
            f"{options.label} cannot run wholly in Chervil, as strict asks. It needs PyTorch for {what}"
        )
    warnings.warn(f"{options.label} does not run wholly in Chervil. PyTorch runs {what}", RuntimeWarning, stacklevel=2)
