"""Where ONNX Runtime says which of its builds this is."""

from chervil.compat.environment import VERSION as __version__
from chervil.compat.substitution import NAME as package_name

__all__ = ["__version__", "package_name"]
