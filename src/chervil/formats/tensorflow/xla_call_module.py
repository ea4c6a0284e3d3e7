"""XlaCallModule, in which jax2tf and Keras on JAX save a whole function as StableHLO."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from chervil.errors import ModelError, UnsupportedError

if TYPE_CHECKING:
    from chervil.formats.stablehlo.model import HloModule

CALL = "XlaCallModule"


class Embedded:
    """Stands for the node's attribute `module`. Only one that the outputs reach is parsed, and needs jaxlib."""

    def __init__(self, data: bytes, attributes: Mapping[str, Any]) -> None:
        self._data, self._attributes = data, attributes
        self._module: HloModule | None = None

    def parsed(self) -> "HloModule":
        from chervil.formats.stablehlo.model import HloModule

        if not self._data:
            raise ModelError("it holds no module")
        if self._attributes.get("dim_args_spec"):
            raise UnsupportedError("its dynamic sizes use `dim_args_spec`; export it again with a newer JAX")
        platforms = [str(name).lower() for name in self._attributes.get("platforms") or ()]
        self._module = self._module or HloModule(memoryview(self._data), platforms)
        return self._module
