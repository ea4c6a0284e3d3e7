"""Regular expressions that a model holds as attributes."""

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building.region import Region
from chervil.ir.graph import Value
from chervil.ir.hosted import regex


def checked_pattern(region: Region, pattern: str) -> Value:
    """As a scalar string. One that RE2 rejects is an error now, and not in the first run."""
    try:
        regex.compiled(pattern)
    except ValueError as error:
        raise ModelError(str(error)) from None
    return region.tensor(np.array(pattern, object))
