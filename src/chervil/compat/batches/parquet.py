"""Streams Parquet files through a model, into one file that appears whole or not at all."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from chervil.compat.batches.arrow import rows_of, with_results
from chervil.compat.batches.rows import Result, RowError, Rows
from chervil.compat.batches.shards import Shard, common_schema, conformed, head_of, shards_in
from chervil.errors import InputError
from chervil.formats.building.messages import blaming
from chervil.formats.files import write_atomically

# isort: split
import pyarrow as pa
import pyarrow.parquet as pq

# Gives the results of each chunk of inputs, in order. It may read ahead.
Mapper: TypeAlias = Callable[[Iterator[Mapping[str, Rows]]], Iterator[Mapping[str, Result]]]

# A chunk holds several batches, so that ragged rows find others of their shape, unless its rows are large.
_MAX_BATCHES, _MAX_VALUES = 8, 1 << 22
_ROW_GROUP_BYTES = 32 << 20


class Table:
    """A Parquet file, or those of a folder."""

    def __init__(self, path: Path) -> None:
        self.path, self.rows = path, 0
        self._shards = shards_in(path) if os.path.isdir(path) else [Shard(path, {})]
        schemas = {}
        for shard in self._shards:
            with _opened(shard.path) as file:
                schemas[shard.path] = shard.completed(pa.Table.from_batches([], file.schema_arrow)).schema
                self.rows += file.metadata.num_rows
        self.schema = common_schema(schemas, _is_all_null)

    def chunks(self, batch_size: int) -> Iterator[tuple[Path, int, Any]]:
        """Each in its file's schema, with that file and the number of its first row there.

        An empty table has one, for its types.
        """
        for shard in self._shards:
            with _opened(shard.path) as file:
                first = 0
                for chunk in file.iter_batches(batch_size * _batches_in_a_chunk(file.metadata, batch_size)):
                    yield shard.path, first, shard.completed(pa.Table.from_batches([chunk]))
                    first += len(chunk)
        if not self.rows:
            yield self._shards[0].path, 0, self.schema.empty_table()

    def expect_apart(self, output: Path) -> None:
        """Only an earlier result may be replaced."""
        problem, folders = None, {self.path.resolve(), *(x.path.parent.resolve() for x in self._shards)}
        if output.exists() and any(output.samefile(x.path) for x in self._shards):
            problem = "it is the input"
        elif self.path.is_dir() and output.resolve().parent in folders:
            problem = "it would lie among the input's files"
        elif output.suffix.lower() in (".npy", ".npz", ".csv", ".json", ".jsonl"):
            problem = "the results are written as Parquet"
        elif output.exists() and not (output.is_file() and head_of(output) in (b"PAR1", b"")):
            problem = "it exists, and is not a Parquet file"
        if problem:
            raise InputError(f"cannot write {str(output)!r}: {problem}")


def transform(
    table: Table,
    output: Path,
    columns: Mapping[str, str],
    batch_size: int,
    mapper: Mapper,
    progress: Callable[[int], None],
) -> Any:
    """Write the table with the results of `mapper` for the `columns` of its inputs. Returns the new schema."""
    waiting: deque[tuple[Path, int, Any]] = deque()
    schemas: list[Any] = []

    def inputs() -> Iterator[Mapping[str, Rows]]:
        for name, first, chunk in table.chunks(batch_size):
            with _blaming_rows(name, first):
                rows = {input: rows_of(chunk, column) for input, column in columns.items()}
                waiting.append((name, first, conformed(chunk, table.schema)))
            yield rows

    def finished() -> Iterator[Any]:
        done = 0
        try:
            for results in mapper(inputs()):
                chunk = with_results(waiting.popleft()[2], results)
                schemas[:] = [chunk.schema]
                progress(done := done + len(chunk))
                yield chunk
        except RowError as error:
            raise InputError(f"{waiting[0][0]}: {error.after(waiting[0][1])}") from None

    try:
        write_atomically(Path(os.path.realpath(output)), _encoded(finished()), durable=True)
    except OSError as error:
        raise InputError(f"cannot write {str(output)!r}: {error.strerror or error}") from None
    return schemas[0]


@contextmanager
def _blaming_rows(name: Path, first: int) -> Iterator[None]:
    with blaming(name):
        try:
            yield
        except RowError as error:
            raise InputError(error.after(first)) from None


def _is_all_null(path: Path, column: str) -> bool:
    with _opened(path) as file:
        if column not in file.schema_arrow.names:  # it comes from a folder's name
            return False
        return all(x.column(column).null_count == len(x) for x in file.iter_batches(1024, columns=[column]))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"cannot read {str(path)!r}: it is not a regular file")
        if (head := head_of(path)) not in (b"PAR1", b"PARE"):
            kind = (
                "a Git LFS pointer; `git lfs pull` fetches the real file" if head == b"vers" else "not a Parquet file"
            )
            raise InputError(f"cannot read {str(path)!r}: it is {kind}")
        # With a buffer, a row group is read in pieces. pandas makes one of a million rows.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {str(path)!r}: {getattr(error, 'strerror', None) or error}") from None


def _batches_in_a_chunk(metadata: Any, batch_size: int) -> int:
    groups = (metadata.row_group(number) for number in range(metadata.num_row_groups))
    values = sum(group.column(number).num_values for group in groups for number in range(group.num_columns))
    return int(max(1, min(_MAX_BATCHES, _MAX_VALUES * metadata.num_rows // max(values * batch_size, 1))))


class _Sink(io.RawIOBase):
    def __init__(self) -> None:
        self.parts: deque[bytes] = deque()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.parts.append(bytes(data))
        return len(data)

    def drained(self) -> Iterator[bytes]:
        while self.parts:
            yield self.parts.popleft()


def _row_groups(chunks: Iterable[Any]) -> Iterator[Sequence[Any]]:
    group, size = [], 0
    for chunk in chunks:
        group.append(chunk)
        if (size := size + chunk.nbytes) >= _ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    yield from [group] if group else []


def _encoded(chunks: Iterable[Any]) -> Iterator[bytes]:
    sink, writer = _Sink(), None
    try:
        for group in _row_groups(chunks):
            writer = writer or pq.ParquetWriter(sink, group[0].schema)
            if not all(chunk.schema.equals(writer.schema) for chunk in group):
                raise InputError("an output's rank or type differs from row to row, so one column cannot hold it")
            writer.write_table(pa.concat_tables(group))
            yield from sink.drained()
    finally:
        if writer:
            writer.close()
    yield from sink.drained()
