"""Calls of the driver API. `api` is `cuda.bindings.driver`, or something with its functions."""

from collections.abc import Callable
from typing import Any, TypeAlias

# Takes a function's name and its arguments, and gives its result.
Call: TypeAlias = Callable[..., Any]


class CudaError(Exception):
    """A failed call."""

    def __init__(self, message: str, status: Any) -> None:
        super().__init__(message)
        self.status = status


def call(api: Any, function: str, *arguments: object) -> Any:
    results = getattr(api, function)(*arguments)
    if status := results[0]:
        meaning = api.cuGetErrorString(status)[1] or b"no description"
        raise CudaError(f"{function} gave {status.name} ({meaning.decode(errors='replace')})", status)
    return results[-1]
