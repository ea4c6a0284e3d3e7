import gc
import os
import sys
import weakref

import numpy as np
import pytest
from runtime.models import agrees, counts, dense, model, node, python, random, size_sensitive, written

import chervil
from chervil.api.engine import compiled_model
from chervil.runtime.cache import plan_store

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
RESIDENT = """
        def megabytes():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
"""


@needs_proc
@pytest.mark.parametrize("given", ["sys.argv[1]", "open(sys.argv[1], 'rb').read()"])
def test_one_copy_of_the_weights_stays(tmp_path, given):
    weights = {f"w{i}": random(1024, 1024, seed=i) for i in range(12)}
    nodes = [node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(12)]
    path = written(model(nodes, {"x0": ["n", 1024]}, {"x12": None}, **weights), tmp_path / "model.onnx")
    code = f"""
        chervil.compile(sys.argv[2])
        before = megabytes()
        engine = chervil.compile({given})
        engine.warmup({{"x0": (64, 1024)}})
        engine.run({{"x0": np.ones((64, 1024), "f")}})
        print(megabytes() - before, engine.stats.peak_device_bytes / 2**20)
    """
    grown, reported = map(float, python(RESIDENT + code, path, written(dense(), tmp_path / "small.onnx")).split())
    assert 48 <= reported < 52
    assert grown < 1.4 * 48


@needs_proc
def test_a_warm_start_does_not_hold_llvm_beside_the_weights(tmp_path):
    proto = model([node("MatMul", ["x", "w"], ["y"])], {"x": ["n", 2048]}, {"y": None}, w=random(2048, 6144))
    chervil.compile(path := written(proto, tmp_path / "model.onnx"))
    code = """
        engine = chervil.compile(sys.argv[1])
        engine.run({"x": np.ones((1, 2048), "f")})
        most = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
        llvm = [x.split("Rss:")[1].split()[0] for x in open("/proc/self/smaps").read().split("libllvmlite.so\\n")[1:]]
        print(engine.stats.compilations, sum(map(int, llvm)) / 1024, most - megabytes())
    """
    compilations, llvm, passing = map(float, python(RESIDENT + code, path).split())
    assert compilations == 0
    assert 0 < llvm < 15  # of about 45
    assert passing < 30


@needs_proc
@pytest.mark.parametrize("buckets", [None, {"length": [16, 64]}])
def test_a_thousand_shapes_leave_memory_bounded(tmp_path, buckets):
    code = f"""
        engine = chervil.compile(sys.argv[1], buckets={buckets})
        x = np.zeros(60 * 100, "f")
        shapes = [(batch, length) for batch in range(60, 0, -1) for length in range(100, 0, -1)]
        for count, shape in enumerate(shapes):
            assert engine.run({{"x": x[: shape[0] * shape[1]].reshape(shape)}})["shape"].tolist() == list(shape)
            if count == 1500:
                before = megabytes()
        print(megabytes() - before, engine.stats.compilations)
    """
    grown, compilations = python(RESIDENT + code, written(size_sensitive(), tmp_path / "model.onnx")).split()
    assert float(grown) < 2
    assert int(compilations) == (3 if buckets else 1)


def test_plans_in_memory_are_bounded_but_warmed_and_busy_ones_stay(monkeypatch):
    monkeypatch.setattr(plan_store, "MAX_ENTRIES", 3)
    proto = size_sensitive()
    engine = chervil.compile(proto, specialize_singletons=True)
    engine.warmup({"x": (2, 2)})
    alive = weakref.WeakSet()
    for length in range(2, 10):
        agrees(engine, proto, x=random(1, length))
        agrees(engine, proto, x=random(1, 1))
        alive.update(entry.executable for entry in compiled_model(engine).store.entries.values() if entry.executable)
        assert len(alive) <= 2 + 3
    for shape in [(2, 2), (3, 3), (1, 1)]:
        agrees(engine, proto, x=random(*shape))
    assert counts(engine) == (11, 0)
    agrees(engine, proto, x=random(1, 2))
    assert counts(engine) == (11, 1)


@needs_proc
def test_release_gives_back_working_memory(tmp_path):
    nodes = [node("MatMul", ["x", "y"], ["big"]), node("MatMul", ["big", "x"], ["z"])]
    path = written(model(nodes, {"x": ["n", 2], "y": [2, "n"]}, {"z": None}), tmp_path / "model.onnx")
    code = """
        engine = chervil.compile(sys.argv[1])
        feed = {"x": np.ones((4096, 2), "f"), "y": np.ones((2, 4096), "f")}
        engine.run(feed)
        before = megabytes()
        engine.release()
        print(before - megabytes(), engine.stats.peak_device_bytes / 2**20, engine.run(feed)["z"].min())
    """
    freed, peak, answer = map(float, python(RESIDENT + code, path).split())
    assert (freed > 60, peak >= 64, answer) == (True, True, 8192)


@needs_proc
def test_a_dropped_engine_goes_at_once_and_closes_its_files(tmp_path):
    path = written(dense(), tmp_path / "model.onnx")
    chervil.compile(path)
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    engine = chervil.compile(path)
    engine.run({"x": random(2, 128)})
    blobs = [
        weakref.ref(blob) for entry in compiled_model(engine).store.entries.values() for blob in entry.blobs.values()
    ]
    assert blobs
    assert all(blob().ctypes.data % 64 == 0 and blob().dtype == np.uint8 for blob in blobs)
    del engine
    assert [blob() for blob in blobs] == [None] * len(blobs)
    assert len(os.listdir("/proc/self/fd")) == descriptors


@needs_proc
def test_a_hundred_thousand_runs_do_not_grow_memory(tmp_path):
    code = """
        engine, x = chervil.compile(sys.argv[1], threads=2), np.ones((2, 8), "f")
        for count in range(101_000):
            engine.run({"x": x[: 1 + count % 2]})
            if count == 1000:
                before = megabytes()
        print(megabytes() - before)
    """
    assert float(python(RESIDENT + code, written(dense(width=8), tmp_path / "model.onnx"))) < 0.5


def test_a_model_over_2_gb_runs(tmp_path, monkeypatch):
    """Its table is a sparse file: zeros, but for the first row and the last."""
    monkeypatch.setenv("CHERVIL_CACHE_LIMIT", "0")
    rows, ends = 2**19 + 9, random(2, 1024)
    with open(tmp_path / "table.bin", "wb") as file:
        file.write(ends[0].tobytes())
        file.seek((rows - 1) * 4096)
        file.write(ends[1].tobytes())
    proto = model([node("Gather", ["table", "ids"], ["y"])], {"ids": (np.int64, ["n"])}, {"y": None})
    table = proto.graph.initializer.add(name="table", dims=[rows, 1024], data_type=1, data_location=1)
    table.external_data.add(key="location", value="table.bin")
    y = chervil.compile(written(proto, tmp_path / "model.onnx")).run({"ids": [0, rows - 2, rows - 1]})["y"]
    np.testing.assert_array_equal(y, [ends[0], np.zeros(1024), ends[1]])
