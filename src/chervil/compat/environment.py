"""ONNX Runtime's functions for the whole process."""

from typing import NoReturn

from chervil.compat.errors import InvalidCall, Unsupported

# The release whose interface this is. Clients compare it with ONNX Runtime's releases to choose features.
VERSION = "1.32.0"


def get_version_string() -> str:
    return VERSION


def set_default_logger_severity(severity: int, /) -> None:
    """Chervil keeps no log, so every level is already met."""
    if severity not in range(5):
        raise InvalidCall(f"the severity must be from 0 (verbose) to 4 (fatal), not {severity!r}")


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Chervil keeps no log."""


def disable_telemetry_events() -> None:
    """Chervil sends none either way."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Chervil uses neither cuDNN nor cuBLAS, so there is nothing to load."""


def set_seed(seed: int, /) -> NoReturn:
    raise Unsupported("set_seed is not supported; give the model's random operators a `seed` attribute")


enable_telemetry_events = disable_telemetry_events
