"""Lays the shipped arrays out in files. A file has only what the same back ends need."""

from collections.abc import Mapping, Sequence
from typing import Any

from chervil.deploy.web.recipes import Recipe, Source, sources_of
from chervil.formats.files import bytes_of

_ALIGNMENT = 16
_FILE_BYTES = 64 << 20  # a file takes no further weight beyond this; hosts and browsers limit their sizes


def ship(recipes: Mapping[str, Sequence[Recipe]]) -> tuple[dict[str, bytes], dict[str, list[Any]]]:
    """The files, and each back end's recipes as JSON."""
    users: dict[Source, dict[str, None]] = {}
    for backend, own in recipes.items():
        for source in (x for recipe in own for x in sources_of(recipe)):
            users.setdefault(source, {})[backend] = None

    files: dict[str, bytearray] = {}
    counts: dict[str, int] = {}
    reads: dict[Source, dict[str, Any]] = {}
    for source, backends in users.items():
        stem = "weights" if len(backends) == len(recipes) else "-".join(["weights", *backends])
        if len(files.get(f"{stem}-{counts.setdefault(stem, 1)}.bin", b"")) >= _FILE_BYTES:
            counts[stem] += 1
        content = files.setdefault(file := f"{stem}-{counts[stem]}.bin", bytearray())
        content += bytes(-len(content) % _ALIGNMENT)
        reads[source] = {"do": "read", "file": file, "offset": len(content), "bytes": source.array.nbytes}
        content += bytes_of(source.array)

    def encoded(x: Recipe) -> dict[str, Any]:
        return reads[x] if isinstance(x, Source) else {**x.fields, "of": list(map(encoded, x.operands))}

    tables = {backend: list(map(encoded, own)) for backend, own in recipes.items()}
    return {name: bytes(content) for name, content in files.items()}, tables
