"""The converters, one family a file. Importing this package registers them."""

from chervil.formats.building.converters import import_converters

import_converters(__name__)
