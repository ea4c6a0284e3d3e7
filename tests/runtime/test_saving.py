import json
import os
import shutil
import signal
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3
from runtime.models import agrees, assert_same, counts, dense, python, random, save_external, summing, written
from systems import IS_WINDOWS, make_pipe, needs_links, not_on_windows

import chervil
from chervil import ModelError
from chervil.api.engine import compiled_model
from chervil.formats.chv import Archive, write_chv
from chervil.formats.files import OpenFile

X = random(3, 128)


@pytest.fixture(autouse=True)
def no_cache(cache, monkeypatch):
    monkeypatch.setenv("CHERVIL_CACHE_LIMIT", "0")


@pytest.fixture
def saved(tmp_path):
    chervil.compile(dense()).save(tmp_path / "model.chv")
    return tmp_path / "model.chv"


def edit_index(path, change):
    archive = Archive(OpenFile.open(path))
    blobs = {digest: archive.blob(digest) for digest in archive.index["blobs"]}
    change(archive.index)
    write_chv(path, archive.index, blobs)


@pytest.mark.parametrize("kind", ["proto", "external", "graph"])
def test_a_saved_engine_stands_alone(tmp_path, kind):
    (folder := tmp_path / "original").mkdir()
    given = {"proto": dense(), "external": save_external(dense(), folder / "m.onnx"), "graph": chervil.read(dense())}
    engine = chervil.compile(given[kind])
    engine.warmup({"x": X.shape})
    engine.save(tmp_path / "model.chv")
    shutil.rmtree(folder, ignore_errors=IS_WINDOWS)  # where a name may last until its file is closed
    loaded = chervil.load(tmp_path / "model.chv")
    assert (loaded.inputs, loaded.outputs) == (engine.inputs, engine.outputs)
    np.testing.assert_array_equal(loaded.run({"x": X})["y"], engine.run({"x": X})["y"])
    assert counts(loaded) == (0, 2)
    loaded.warmup({"x": (9, 128)})
    agrees(loaded, dense(), x=random(9, 128))
    assert counts(loaded) == (1, 2)
    agrees(chervil.compile(tmp_path / "model.chv", buckets="pow2"), dense(), x=X)


def test_options_and_buckets_are_saved(tmp_path):
    engine = chervil.compile(dense(), outputs=["product"], buckets={"n": [1, 4]})
    engine.warmup()
    engine.save(tmp_path / "model.chv")
    loaded = chervil.load(tmp_path / "model.chv", compile=False, threads=1)
    for x in (X, X[:1]):
        assert_same(loaded.run({"x": x}), {"product": x @ random(128, 128)})
    with pytest.raises(chervil.UnsupportedError, match=r"no plan for 'x' \[n, 128\].*compile=False"):
        loaded.run({"x": random(5, 128)})


def test_without_compiling_the_generic_plan_serves_singletons(tmp_path):
    chervil.compile(dense(), specialize_singletons=True).save(tmp_path / "model.chv")
    agrees(chervil.load(tmp_path / "model.chv", compile=False), dense(), x=X[:1])


def test_plans_that_runs_built_survive_two_saves(tmp_path):
    engine, feed = chervil.compile(summing()), {"x": random(2, 3, 4), "axes": np.array([1])}
    engine.run(feed)
    engine.save(tmp_path / "first.chv")
    chervil.load(tmp_path / "first.chv").save(tmp_path / "second.chv")
    agrees(chervil.load(tmp_path / "second.chv", compile=False), summing(), **feed)


def test_the_layout_is_as_documented(saved):
    data = saved.read_bytes()
    magic, version, offset, size, digest = struct.unpack_from("<8sQQQ32s", data)
    assert (magic, version, offset + size) == (b"\x89CHV\r\n\x1a\n", 1, len(data))
    assert blake3(data[offset:]).digest() == digest
    index = json.loads(data[offset:])
    assert sorted(index) == ["blobs", "compiler", "options", "records", "source", "target", "warmed"]
    blobs = {name: data[start : start + length] for name, (start, length) in index["blobs"].items()}
    assert all(start % 64 == 0 for start, _ in index["blobs"].values())
    assert all(blake3(blob).hexdigest() == name for name, blob in blobs.items())
    assert blobs[index["source"]["main"]] == dense().SerializeToString()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_weights_are_mapped_until_the_engine_goes(saved):
    engine = chervil.load(saved)
    assert str(saved) in Path("/proc/self/maps").read_text()
    del engine
    assert str(saved) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda index: index.update(compiler="chervil 0.0"), chervil.UnsupportedError, r"by chervil 0\.0, but this is"),
        (
            lambda index: index["target"].update(description="rvv", triple="riscv64-linux-gnu", features="+v"),
            chervil.DeviceError,
            "compiled for rvv",
        ),
    ],
)
def test_another_release_or_cpu_compiles_again_unless_told_not_to(saved, change, error, message):
    edit_index(saved, change)
    with pytest.raises(error, match=message):
        chervil.load(saved, compile=False)
    engine = chervil.load(saved)
    agrees(engine, dense(), x=X)
    assert counts(engine) == (1, 0)
    engine.save(saved)
    agrees(chervil.load(saved, compile=False), dense(), x=X)


def test_code_for_a_lesser_cpu_runs_when_nothing_may_be_compiled(tmp_path, monkeypatch, lacking):
    if not compiled_model(chervil.compile(dense())).device.target.isa.startswith("avx"):
        lacking("needs a CPU that runs two instruction sets")
    with monkeypatch.context() as patch:
        patch.setenv("CHERVIL_CPU_ISA", "sse2")
        chervil.compile(dense()).save(tmp_path / "model.chv")
    for may_compile, wanted in [(False, (0, 1)), (True, (1, 0))]:
        engine = chervil.load(tmp_path / "model.chv", compile=may_compile)
        agrees(engine, dense(), x=X)
        assert counts(engine) == wanted


def test_what_a_later_release_adds_is_refused_by_name(saved):
    edit_index(saved, lambda index: index["options"].update(sparsity=0.5))
    with pytest.raises(chervil.UnsupportedError, match="sparsity"):
        chervil.load(saved)
    data = saved.read_bytes()
    saved.write_bytes(data[:8] + b"\2" + data[9:])
    with pytest.raises(chervil.UnsupportedError, match="format version 2"):
        chervil.load(saved)


def test_damage_anywhere_is_found(saved):
    data = saved.read_bytes()
    blobs = Archive(OpenFile.open(saved)).index["blobs"].values()
    positions = [16, 24, 40, len(data) - 9, *(start + size // 2 for start, size in blobs if size)]
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in positions]
    for damaged in [*flipped, data[:20], data[:-1], data[: len(data) // 2], data + b"\n"]:
        saved.write_bytes(damaged)
        with pytest.raises(ModelError, match=r"model\.chv' is damaged"):
            chervil.load(saved).warmup({"x": X.shape})


def test_saving_over_a_loaded_file_is_safe(saved):
    engine = chervil.load(saved)
    saved.chmod(0o640)
    engine.save(saved)
    chervil.compile(dense(seed=4)).save(saved)
    engine.warmup({"x": X.shape})
    agrees(engine, dense(), x=X)
    agrees(chervil.load(saved), dense(seed=4), x=X)
    assert IS_WINDOWS or saved.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("kept", [0, 1], ids=["cut", "same size"])
@not_on_windows("way to cut a mapped file short")
def test_a_loaded_file_that_is_overwritten_in_place_is_refused(saved, kept):
    engine = chervil.load(saved)
    os.utime(saved, (0, 0))
    agrees(engine, dense(), x=X)
    saved.write_bytes(saved.read_bytes()[::-1] * kept)
    with pytest.raises(ModelError, match="overwritten"):
        engine.run({"x": X})


def test_a_save_that_would_lose_something_is_refused(tmp_path):
    engine = chervil.compile(save_external(dense(), tmp_path / "model.onnx"))
    pipe = make_pipe(tmp_path / "pipe")
    before = {path: path.stat() for path in tmp_path.iterdir()}
    for name in ("model.onnx", "weights.bin", pipe, ".", "missing/model.chv"):
        with pytest.raises(chervil.ChervilError, match="cannot save"):
            engine.save(tmp_path / name)
    assert {path: path.stat() for path in tmp_path.iterdir()} == before


@needs_links
def test_a_save_goes_through_a_link(saved, tmp_path):
    (tmp_path / "current.chv").symlink_to(saved)
    chervil.compile(dense(seed=4)).save(tmp_path / "current.chv")
    agrees(chervil.load(saved), dense(seed=4), x=X)


@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "kill"])
@not_on_windows("limit on the size of files")
def test_a_save_that_stops_half_way_leaves_the_earlier_file_whole(saved, tmp_path, killed):
    code = f"""
        import resource, signal
        engine = chervil.compile(sys.argv[1])
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        try:
            engine.save(sys.argv[2])
        except chervil.ChervilError as error:
            print(error)
    """
    before = saved.read_bytes()
    output = python(code, written(dense(seed=4), tmp_path / "new.onnx"), saved, status=-signal.SIGXFSZ * killed)
    assert killed or output.startswith(f"cannot save to '{saved}'")
    assert len(list(tmp_path.glob(".*.tmp"))) == killed
    assert saved.read_bytes() == before
