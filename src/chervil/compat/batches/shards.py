"""The Parquet files of a folder, as Spark, Hive, pandas and Arrow write them, and the one schema that they share."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from chervil.errors import InputError, listed

_SUFFIX = re.compile(r"\.(parquet|parq|pq)(\.(brotli|gz|gzip|lz4|snappy|zst|zstd))?\Z", re.IGNORECASE)
_PARTITION = re.compile(r"([^=]+)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class Shard:
    path: Path
    partition: Mapping[str, str | int | None]  # the columns that its KEY=VALUE folders stand for

    def completed(self, table: Any) -> Any:
        """Some of its rows, with those columns."""
        for name, value in self.partition.items():
            if name not in table.column_names:
                table = table.append_column(name, pa.repeat(value, len(table)))
        return table


def head_of(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(4)


def shards_in(folder: Path) -> list[Shard]:
    """In the order of their paths. A warning names whatever else may hold rows."""
    skipped: list[Path] = []
    try:
        shards = list(_walk(folder, {}, skipped, set()))
    except OSError as error:
        raise InputError(f"cannot read {str(error.filename)!r}: {error.strerror}") from None
    names = listed(repr(x.relative_to(folder).as_posix()) for x in skipped)
    if not shards:
        raise InputError(f"cannot read {str(folder)!r}: the folder holds no .parquet file{names and f', only {names}'}")
    if skipped:
        warnings.warn(f"{folder}: not read as part of the table: {names}", stacklevel=1)
    texts = {key for x in shards for key, value in x.partition.items() if not _is_integer(value)}

    def typed(key: str, value: str | int | None) -> str | int | None:
        return value if value is None or key in texts else int(value)

    return [replace(x, partition={key: typed(key, value) for key, value in x.partition.items()}) for x in shards]


def _is_integer(value: str | int | None) -> bool:
    return value is None or bool(_INTEGER.fullmatch(str(value)))


def _walk(folder: Path, partition: Mapping[str, str | None], skipped: list[Path], above: set[Path]) -> Iterator[Shard]:
    if folder.resolve() in above:
        raise InputError(f"cannot read {str(folder)!r}: it links to a folder that holds it")
    above = above | {folder.resolve()}
    for path in sorted(folder.iterdir()):
        pair, is_named = _PARTITION.fullmatch(path.name), _SUFFIX.search(path.name)
        if pair and path.is_dir():
            value = None if pair[2] == _NULL_PARTITION else unquote(pair[2])
            yield from _walk(path, {**partition, unquote(pair[1]): value}, skipped, above)
        elif path.name[0] in "._":  # _SUCCESS, _metadata, checksums and unfinished work
            skipped += [path] if is_named or path.is_dir() else []
        elif is_named and path.is_dir():
            yield from _walk(path, partition, skipped, above)
        elif is_named or (not path.suffix and path.is_file() and head_of(path) in (b"PAR1", b"PARE")):
            yield Shard(path, partition)
        else:
            skipped.append(path)


def common_schema(schemas: Mapping[Path, Any], is_all_null: Callable[[Path, str], bool]) -> Any:
    """The first file's columns, each in a type that holds the values of every file."""
    (first, schema), *others = schemas.items()
    if all(schema.equals(x) and _extension_metadata(schema) == _extension_metadata(x) for _, x in others):
        return schema
    for path, own in schemas.items():
        if repeated := [name for name in own.names if len(own.get_all_field_indices(name)) > 1]:
            raise InputError(f"{path}: several columns are named {repeated[0]!r}")
        if missing := [name for name in schema.names if name not in own.names]:
            raise InputError(f"{path}: it lacks the column {listed(map(repr, missing))}, which {first} has")
        if extra := [name for name in own.names if name not in schema.names]:
            raise InputError(f"{path}: it has the column {listed(map(repr, extra))}, which {first} lacks")
    columns = ({path: own.field(name) for path, own in schemas.items()} for name in schema.names)
    return pa.schema([_common_field(fields, is_all_null) for fields in columns], schema.metadata)


def _extension_metadata(schema: Any) -> Sequence[bytes | None]:
    """The parameters of extension types that Arrow does not know, such as the shape of Ray's tensors."""
    return [(field.metadata or {}).get(b"ARROW:extension:metadata") for field in schema]


def _common_field(fields: Mapping[Path, Any], is_all_null: Callable[[Path, str], bool]) -> Any:
    try:
        return _unified(fields)
    except InputError:  # a writer has to guess the type of a column without values, and pandas guesses double
        filled = {path: field for path, field in fields.items() if not is_all_null(path, field.name)}
        return (_unified(filled) if filled else next(iter(fields.values()))).with_nullable(True)


def _unified(fields: Mapping[Path, Any]) -> Any:
    (source, common), *others = fields.items()
    for path, field in others:
        try:
            wider = pa.unify_schemas([pa.schema([common]), pa.schema([field])], promote_options="permissive").field(0)
        except pa.ArrowException:
            raise InputError(f"{path}: column {field.name!r} is {field.type}, but {common.type} in {source}") from None
        source = source if wider.type == common.type else path
        common = wider if _extension_metadata([common]) == _extension_metadata([field]) else wider.remove_metadata()
    return common


def conformed(table: Any, schema: Any) -> Any:
    """Rows of one file, in the schema of all."""

    def column(field: Any) -> Any:
        own = table.column(field.name)
        try:
            return pa.nulls(len(own), field.type) if own.null_count == len(own) else own.cast(field.type)
        except pa.ArrowException as error:
            raise InputError(f"column {field.name!r} cannot become {field.type}, as in other files: {error}") from None

    return pa.table(table.columns if table.schema.equals(schema) else list(map(column, schema)), schema=schema)
