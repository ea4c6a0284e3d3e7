"""ONNX Runtime's functions for the whole process."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from chervil.compat.errors import InvalidCall
from chervil.compat.providers import get_available_providers
from chervil.version import __version__

# The release whose interface this is. Clients compare it with ONNX Runtime's releases to choose features.
VERSION = "1.32.0"


@dataclass
class _Process:
    """What later sessions start with."""

    seed: int | None = None
    threads: int = 0  # for those without `use_per_session_threads`


process = _Process()


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Chervil {__version__}, with the interface of ONNX Runtime {VERSION}"


def print_debug_info() -> None:
    print(f"{get_build_info()}\nProviders: {', '.join(get_available_providers())}")


def has_collective_ops() -> bool:
    return False


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    process.threads = operator.index(intra_op_num_threads)


def set_default_logger_severity(severity: int, /) -> None:
    """Chervil keeps no log, so every level is already met."""
    if severity not in range(5):
        raise InvalidCall(f"the severity must be from 0 (verbose) to 4 (fatal), not {severity!r}")


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Chervil keeps no log."""


def set_default_logger_callback(callback: Callable[..., object] | None, severity: int = 2) -> None:
    """Chervil keeps no log."""


def disable_telemetry_events() -> None:
    """Chervil sends none either way."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Chervil uses neither cuDNN nor cuBLAS, so there is nothing to load."""


def set_seed(seed: int, /) -> None:
    """Fixes the random numbers of the sessions that are made from now on."""
    process.seed = operator.index(seed)


enable_telemetry_events = disable_telemetry_events
