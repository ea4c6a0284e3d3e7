"""`chervil run --batch` on the folders that Spark, pandas and Arrow write, and on permuted tensors."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chervil import InputError
from chervil.compat.batches.arrow import rows_of

RUN = ("run", "m.onnx", "--batch", "in", "--output", "out.parquet")


@pytest.fixture(autouse=True)
def _negation(model):
    model("(float[n] x) => (float[n] y) { y = Neg(x) }")
    Path("in").mkdir()


def write(name, **columns):
    (path := Path("in", name)).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def result():
    return pq.read_table("out.parquet").to_pydict()


def test_every_parquet_file_is_read(cli):
    names = ["000000_0", "a.parquet", "b.PARQUET", "c.parq", "d.parquet.gzip", "e.parquet/part-0.snappy.parquet"]
    for number, name in enumerate(names):
        write(name, x=[number])
    for name in ("_SUCCESS", ".a.parquet.crc", "_committed_1", ".DS_Store"):
        Path("in", name).touch()
    pq.write_metadata(pq.read_schema("in/a.parquet"), "in/_common_metadata")
    assert "warning" not in cli(*RUN).output
    assert result()["y"] == [0, -1, -2, -3, -4, -5]


@pytest.mark.parametrize("name", ["b.csv", "b.parquet.bak", "_b.parquet", "old/b.parquet", "_delta_log/0.parquet"])
def test_what_is_skipped_is_named(cli, name):
    write(name, x=[2])
    assert repr(name.split("/")[0]) in cli(*RUN, status=1).stderr
    write("a.parquet", x=[1])
    assert f"warning: in: not read as part of the table: {name.split('/')[0]!r}" in cli(*RUN).stderr
    assert result()["y"] == [-1]


def test_partitions_become_columns(cli):
    frame = pd.DataFrame({"x": [1, 2, 3], "note": list("abc"), "town": ["007", "a/b c", None]})
    frame.to_parquet("in", partition_cols=["x", "town"])
    cli(*RUN)
    assert result() == {"note": list("abc"), "x": [1, 2, 3], "town": ["007", "a/b c", None], "y": [-1, -2, -3]}
    assert "among the input's files" in cli(*RUN[:-1], "in/x=1/town=007/out.parquet", status=1).stderr


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        (pa.nulls(1), pa.array(["a"]), pa.string()),
        (pa.array([[1.5]]), pa.nulls(1), pa.list_(pa.float64())),
        (pa.array([[]]), pa.array([["a"]]), pa.list_(pa.string())),
        (pa.nulls(1, pa.float64()), pa.array(["a"]), pa.string()),
        (pa.array([1]), pa.array([0.5]), pa.float64()),
        (pa.array(["a"]), pa.array(["b"], pa.large_string()), pa.large_string()),
        (pa.array([{"a": 1, "b": 2}]), pa.array([{"b": 3, "a": 4}]), pa.struct({"a": pa.int64(), "b": pa.int64()})),
    ],
)
def test_shards_are_matched_by_name_and_widened(cli, first, second, kind):
    write("a.parquet", x=[1], remark=first)
    write("b.parquet", remark=second, x=[2.5])
    write("c.parquet", x=[], remark=[])
    cli(*RUN)
    assert list(result().items()) == [("x", [1, 2.5]), ("remark", first.tolist() + second.tolist()), ("y", [-1, -2.5])]
    assert pq.read_schema("out.parquet").field("remark").type == kind


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [1]}, "it lacks the column 'id'"),
        ({"x": [1], "id": [1], "more": [1]}, "it has the column 'more'"),
        ({"x": [1], "id": ["a"]}, "column 'id' is string, but double in"),
        ({"x": [1], "id": [2**53 + 1]}, "column 'id' cannot become double"),
        ({"x": [None], "id": [1]}, "row 0, column 'x': the value is missing"),
    ],
)
def test_shards_that_disagree_name_the_column(cli, columns, message):
    write("a.parquet", x=[1], id=[0.5])
    write("b.parquet", **columns)
    assert f"b.parquet: {message}" in cli(*RUN, status=1).stderr
    assert not Path("out.parquet").exists()


def variable_shape(stored, order):
    kind = pa.struct({"data": pa.list_(pa.int64()), "shape": pa.list_(pa.int32(), 3)})
    notes = {"name": "arrow.variable_shape_tensor", "metadata": json.dumps({"permutation": order})}
    field = pa.field("x", kind, metadata={f"ARROW:extension:{key}": text for key, text in notes.items()})
    return pa.table([[{"data": x.ravel(), "shape": x.shape} for x in stored]], schema=pa.schema([field]))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_permutation_gives_the_logical_axes(order):
    stored = [np.arange(24).reshape(2, 3, 4), np.arange(10).reshape(5, 1, 2)]
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=order)
    fixed = pa.table({"x": kind.wrap_array(pa.array([range(24)], kind.storage_type))})
    for table in (variable_shape(stored, order), fixed):
        pq.write_table(table, "t.parquet")
        for form in (table, pq.read_table("t.parquet")):  # reading turns the metadata into a type
            rows = rows_of(form, "x")
            assert [x.tolist() for x in rows] == [x.transpose(order).tolist() for x in stored[: len(table)]]


def test_a_permutation_must_fit():
    with pytest.raises(InputError, match=r"column 'x' has the permutation \[1, 0\], but its tensors have 3 axes"):
        rows_of(variable_shape([np.zeros((1, 2, 3), int)], [1, 0]), "x")


def test_each_shard_has_its_own_tensor_shape(cli, model):
    model("(float[n, a, b] x) => (float[n, b, a] y) { y = Transpose<perm = [0, 2, 1]>(x) }")
    for name, shape in (("a", [1, 2]), ("b", [2, 1])):
        notes = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": json.dumps(shape)}
        field = pa.field("x", pa.large_list(pa.float32()), metadata=notes)
        pq.write_table(pa.table([[[1, 2]]], schema=pa.schema([field])), f"in/{name}.parquet")
    cli(*RUN)
    assert result()["y"] == [[[1], [2]], [[1, 2]]]
    assert pq.read_schema("out.parquet").field("x").type == pa.large_list(pa.float32())
