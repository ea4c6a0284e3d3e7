"""The converters, one family a file. MLIR has verified their operands and attributes as far as the types tell."""

from chervil.formats.building.converters import import_converters

import_converters(__name__)
