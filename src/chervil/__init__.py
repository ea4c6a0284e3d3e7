"""Chervil: an inference compiler and runtime. Whatever is not exported here is private."""

from chervil.errors import ChervilError, DeviceError, InputError, ModelError, UnsupportedError
from chervil.ir.graph import Graph

# The runtime imports the subpackage `devices`, so the function is bound after it and keeps the name.
from chervil.runtime.api import compile, devices, load, optimize, read
from chervil.runtime.engine import Engine
from chervil.runtime.state import State
from chervil.version import __version__

__all__ = [
    "ChervilError",
    "DeviceError",
    "Engine",
    "Graph",
    "InputError",
    "ModelError",
    "State",
    "UnsupportedError",
    "__version__",
    "compile",
    "devices",
    "load",
    "optimize",
    "read",
]
