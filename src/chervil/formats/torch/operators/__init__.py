"""The converters, one family a file. Importing this package registers them."""

from chervil.formats.building.converters import import_converters
from chervil.formats.torch.registry import OPERATORS

__all__ = ["OPERATORS"]

import_converters(__name__)
