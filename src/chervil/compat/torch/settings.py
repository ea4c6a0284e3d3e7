"""The `options` and `mode` of `torch.compile`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from chervil.devices.cpu.host import usable_cores
from chervil.errors import InputError, listed
from chervil.frozen import frozen
from chervil.runtime.options import Options, Settings, checked_path, checked_threads

_ENGINE_OPTIONS = ("device", "strict", "precision", "memory_budget", "specialize_singletons", "tune", "winograd")
_KNOWN = (*_ENGINE_OPTIONS, "threads", "cache_dir")


@frozen
class BackendOptions:
    label: str
    engine: Options
    settings: Settings

    @property
    def strict(self) -> bool:
        return self.engine.strict


def backend_options(given: Mapping[str, Any], mode: str, example_inputs: Sequence[Any]) -> BackendOptions:
    """By default Chervil runs where the tensors are."""
    if unknown := [name for name in given if name not in _KNOWN]:
        raise InputError(
            f"the back end chervil has no option {listed(map(repr, unknown))}; it has {listed(_KNOWN, 20)}"
        )
    gpus = (str(x.device) for x in example_inputs if isinstance(x, torch.Tensor) and x.is_cuda)
    chosen: dict[str, Any] = {"device": next(gpus, "cpu"), "tune": mode.startswith("max-autotune")}
    chosen |= {
        name: str(x) if isinstance(x, torch.device) else x for name, x in given.items() if name in _ENGINE_OPTIONS
    }
    threads, folder = checked_threads(given.get("threads")), given.get("cache_dir")
    if threads is None and torch.get_num_threads() < usable_cores():
        threads = torch.get_num_threads()
    settings = Settings(threads, None if folder is None else checked_path(folder, "cache_dir"))
    return BackendOptions(f"the graph of {_function_name()}", Options(**chosen), settings)


def _function_name() -> str:
    """Of what Dynamo is compiling, past any decorators. It lists that first, and then each call as it returns."""
    root, *calls = torch._guards.TracingContext.get().traced_code
    is_wrapper = root.co_flags & inspect.CO_VARARGS and root.co_name != "forward"
    return str(next((x for x in reversed(calls) if is_wrapper and x.co_name == "forward"), root).co_qualname)
