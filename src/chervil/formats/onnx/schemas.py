"""Each operator's ports and attributes. They are read from a table, so that compiling does not import `onnx`.

`python -m chervil.formats.onnx.schemas` writes that table, schemas.json, from the installed `onnx`.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from chervil.formats.onnx.parse import ProtoParser
from chervil.formats.onnx.protos import AttributeProto

NEWEST_OPSET = 29
NEWEST_ML_OPSET = 5
PREVIEW, ML = "ai.onnx.preview", "ai.onnx.ml"
TABLE = Path(__file__).with_name("schemas.json")


class Schema(NamedTuple):
    since_version: int
    min_input: int
    max_input: int
    min_output: int
    max_output: int
    inputs: Sequence[str]  # the names. One ends in "@" if it may be a sequence or an optional, then "?" if left out.
    attributes: Mapping[str, Sequence[Any]]  # the kind, and then the default if there is one


def schema_of(op: str, opset: int, domain: str = "") -> Schema | None:
    """The version of an operator that is in force in an opset."""
    versions = (_table() if opset <= NEWEST_OPSET else installed_schemas()).get(f"{domain}:{op}", ())
    return next((Schema(*row) for row in reversed(versions) if row[0] <= opset), None)


def newest_installed_opset() -> int:
    import onnx

    return onnx.defs.onnx_opset_version()


@cache
def installed_schemas() -> dict[str, list[Schema]]:
    import onnx

    def port(formal: Any) -> str:
        takes_holders = not all(name.startswith("tensor") for name in formal.types)
        return f"{formal.name}{'@' * takes_holders}{'?' * (formal.option.name == 'Optional')}"

    def attribute(declared: Any) -> list[Any]:
        default = AttributeProto.parse(memoryview(declared.default_value.SerializeToString()))
        return [declared.type.name, *([ProtoParser().attribute(default).value] if default.type else [])]

    table: dict[str, list[Schema]] = {}
    for x in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda x: (x.domain, x.name, x.since_version)):
        if x.domain in ("", PREVIEW, ML):
            counts = x.min_input, x.max_input, x.min_output, x.max_output
            attributes = {name: attribute(x.attributes[name]) for name in sorted(x.attributes)}
            schema = Schema(x.since_version, *counts, list(map(port, x.inputs)), attributes)
            table.setdefault(f"{x.domain}:{x.name}", []).append(schema)
    return table


def table_text() -> str:
    """An operator to a line."""
    known = {key: [x for x in rows if x.since_version <= NEWEST_OPSET] for key, rows in installed_schemas().items()}
    lines = (f'"{key}":{json.dumps(rows, separators=(",", ":"))}' for key, rows in known.items() if rows)
    return "{\n" + ",\n".join(lines) + "\n}\n"


@cache
def _table() -> Mapping[str, Sequence[Sequence[Any]]]:
    table: Mapping[str, Sequence[Sequence[Any]]] = json.loads(TABLE.read_bytes())
    return table


if __name__ == "__main__":
    TABLE.write_text(table_text(), "ascii", newline="\n")
