"""Gives another package the name `onnxruntime`, in this process and in its children.

A child inherits a folder on its path. That holds a module `onnxruntime`, which repeats the substitution when it is
imported, and the metadata that `importlib.metadata` finds. So a child that never imports it pays nothing.
"""

import os
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from chervil.compat.errors import Unsupported

NAME = "onnxruntime"
_SITE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), NAME, "_site")
_EXTENSION = "onnxruntime_pybind11_state"
# The real package's modules, if it was imported first. Its extension module cannot be loaded twice.
_displaced: dict[str, ModuleType] = {}


def substitute(package: ModuleType) -> None:
    if (previous := sys.modules.get(NAME)) is not package:
        _displaced.update({name: sys.modules.pop(name) for name in [*sys.modules] if name.partition(".")[0] == NAME})
    sys.modules[NAME] = package
    for name, module in [*sys.modules.items()]:
        if name.startswith(f"{package.__name__}.capi"):
            sys.modules[NAME + name.removeprefix(package.__name__)] = module
    position, folder = _real_package()
    if folder and folder not in package.__path__:
        package.__path__.insert(0, folder)  # for its offline tools
    if _SITE not in sys.path[:position]:  # multiprocessing hands sys.path to its workers
        sys.path.insert(position, _SITE)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, (_SITE, without_substitution(os.environ).get("PYTHONPATH")))
    )
    if previous not in (None, package):
        problem = "onnxruntime was imported before install(), and the modules that imported it keep the real package"
        warnings.warn(f"{problem}; call install() first", RuntimeWarning, stacklevel=3)


def without_substitution(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a child that must get the real package."""
    entries = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry != _SITE]
    return {**environment, "PYTHONPATH": os.pathsep.join(entries)}


def native_tool(name: str) -> Callable[..., Any]:
    """A function of the real extension module that an offline tool needs. The first call loads that module."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        if (extension := _displaced.get(f"{NAME}.capi.{_EXTENSION}") or _real_extension()) is None:
            raise Unsupported(f"{name} belongs to ONNX Runtime's offline tools, so it needs the package onnxruntime")
        return getattr(extension, name)(*arguments, **keywords)

    return call


@cache
def _real_extension() -> ModuleType | None:
    _, folder = _real_package()
    spec = PathFinder.find_spec(f"_{NAME}.{_EXTENSION}", [os.path.join(folder, "capi")]) if folder else None
    if spec is None or spec.loader is None:
        return None
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def _real_package() -> tuple[int, str | None]:
    """Its place on sys.path and its folder, or the end of sys.path and None."""
    for position, entry in enumerate(sys.path):
        spec = PathFinder.find_spec(NAME, [entry])
        if spec and spec.origin and spec.submodule_search_locations:
            return position, spec.submodule_search_locations[0]
    return len(sys.path), None
