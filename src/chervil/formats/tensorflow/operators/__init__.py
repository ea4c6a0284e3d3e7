"""The converters, one family a file. Importing this package registers them."""

from chervil.formats.tensorflow.operators import (
    assignments,
    control,
    elementwise,
    images,
    indexing,
    lists,
    reductions,
    shapes,
    signals,
    strings,
    windows,
)

__all__ = [
    "assignments",
    "control",
    "elementwise",
    "images",
    "indexing",
    "lists",
    "reductions",
    "shapes",
    "signals",
    "strings",
    "windows",
]
