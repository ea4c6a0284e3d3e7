"""ONNX Runtime's functions for the whole process, and the choice of providers."""

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

from chervil.compat.errors import InvalidCall, Unsupported

CPU_PROVIDER = "CPUExecutionProvider"
Providers: TypeAlias = Sequence[str | tuple[str, dict[Any, Any]]] | None
# The release whose interface this is. Clients compare it with ONNX Runtime's releases to choose features.
VERSION = "1.32.0"


def get_version_string() -> str:
    return VERSION


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(severity: int, /) -> None:
    """Chervil keeps no log, so every level is already met."""
    if severity not in range(5):
        raise InvalidCall(f"the severity must be from 0 (verbose) to 4 (fatal), not {severity!r}")


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Chervil keeps no log."""


def disable_telemetry_events() -> None:
    """Chervil sends none either way."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """As in ONNX Runtime's CPU package, there is nothing to load."""


def set_seed(seed: int, /) -> NoReturn:
    raise Unsupported("set_seed is not supported; give the model's random operators a `seed` attribute")


get_all_providers = get_available_providers
enable_telemetry_events = disable_telemetry_events


def check_providers(providers: Providers, provider_options: Sequence[dict[Any, Any]] | None) -> None:
    """Warn of each provider that the session will not use. Like ONNX Runtime's, it then runs on the CPU."""
    if providers is None:
        return
    if isinstance(providers, str):
        providers = [providers]
    if not isinstance(providers, Sequence):
        raise ValueError(f"providers must be a list, not {providers!r}")
    if provider_options is not None and len(provider_options) != len(providers):
        raise ValueError("providers and provider_options must have the same length")
    for provider in providers:
        match provider:
            case str(name) | (str(name), dict()):
                if name != CPU_PROVIDER:
                    # Clients filter and match this warning by ONNX Runtime's opening words.
                    problem = f"Specified provider {name!r} is not in available provider names"
                    warnings.warn(f"{problem}. The model runs on the CPU, with {CPU_PROVIDER!r}.", stacklevel=3)
            case _:
                raise ValueError(f"a provider must be a name or a (name, options) pair, not {provider!r}")
