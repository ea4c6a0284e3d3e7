"""A warm start does not read a large model file whose stamp it has seen, and never takes a changed one for it."""

import mmap
import os
import time
from unittest import mock

import pytest
from runtime.models import agrees, counts, dense, random, written

import chervil
from chervil.formats import files, stamps

X = random(2, 128)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MIN_DEFERRED_BYTES", 0)
    path = written(dense(), tmp_path / "model.onnx")
    with open(path, "rb") as file:
        if not stamps.stamps_next_write(file.fileno()):
            pytest.skip("digests are not remembered on this file system")
    return path


def settle(path):
    while not stamps.is_settled(path.stat(), time.time_ns()):
        time.sleep(0.01)


def hashes(path):
    with mock.patch.object(files.OpenFile, "digest", autospec=True, side_effect=files.OpenFile.digest) as digest:
        assert counts(chervil.compile(path)) == (0, 1)
    return digest.call_count


def test_only_a_settled_stamp_is_remembered(path):
    with mock.patch.object(stamps, "is_settled", return_value=False):
        chervil.compile(path)
    settle(path)
    assert [hashes(path), hashes(path)] == [1, 0]


def test_a_rewrite_that_restores_the_date_is_seen(path):
    settle(path)
    chervil.compile(path)
    before = path.stat()
    with open(path, "r+b") as file:
        file.write(dense(seed=2).SerializeToString())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    agrees(chervil.compile(path), dense(seed=2), x=X)


def test_a_write_to_a_mapping_that_was_already_dirty_is_seen(path):
    with open(path, "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with mapping:
        mapping[:] = dense().SerializeToString()
        settle(path)
        chervil.compile(path)
        mapping[:] = dense(seed=2).SerializeToString()
        agrees(chervil.compile(path), dense(seed=2), x=X)


@pytest.mark.parametrize("min_mapped", [0, 1 << 30])
def test_damage_under_a_remembered_stamp_stops_a_new_plan(path, monkeypatch, min_mapped):
    monkeypatch.setattr("chervil.formats.mapping._MIN_MAPPED_BYTES", min_mapped)
    settle(path)
    chervil.compile(path)
    status = path.stat()
    written(dense(seed=2), path)
    with mock.patch("os.fstat", return_value=status), pytest.raises(chervil.ModelError, match="damaged"):
        chervil.compile(path, shapes={"x": (2, 128)})
