import errno
import json
import os
import shutil
import signal
import warnings
from pathlib import Path

import numpy as np
import pytest
from runtime.models import (
    agrees,
    counts,
    dense,
    expected,
    finish,
    model,
    node,
    python,
    random,
    start_python,
    summing,
    written,
)
from systems import not_on_windows

import chervil
from chervil.api.engine import compiled_model
from chervil.ir import plan
from chervil.ir.dims import Symbol
from chervil.ir.graph import Check
from chervil.runtime.cache import disk as cache_module
from chervil.runtime.cache import serialize

X = random(3, 128)
RUN = """
    engine = chervil.compile(sys.argv[1])
    print(engine.run({"x": np.ones((3, 128), "f")})["y"].sum(), engine.stats.compilations)
"""


def compiled(proto=None, **options):
    proto = proto or dense()
    engine = chervil.compile(proto, **options)
    agrees(engine, proto, x=X)
    return counts(engine)


def compilations_in(output):
    total, count = output.split()
    assert float(total) == pytest.approx(expected(dense(), {"x": np.ones((3, 128), "f")})["y"].sum(), rel=1e-4)
    return int(count)


def kernel_files(folder):
    return [path for path in folder.iterdir() if b'\n{"code": ' in path.read_bytes()]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_the_key_holds_what_changes_a_plan_and_no_more():
    assert compiled() == (1, 0)
    assert compiled(threads=1) == compiled(threads=3) == compiled(device="cpu:0") == (0, 1)
    assert compiled(dense(seed=1)) == (1, 0)
    for options in ({"shapes": {"x": X.shape}}, {"buckets": {"n": [4]}}, {"buckets": {"n": [8]}}, {"outputs": ["y"]}):
        assert [compiled(**options), compiled(**options)] == [(1, 0), (0, 1)]
    assert compiled(buckets={"n": [2, 8, 64]}) == (0, 1)


def test_another_instruction_set_misses(monkeypatch, lacking):
    if not compiled_model(chervil.compile(dense())).device.target.isa.startswith("avx"):
        lacking("needs a CPU that runs two instruction sets")
    monkeypatch.setenv("CHERVIL_CPU_ISA", "sse2")
    assert compiled() == (1, 0)


def test_a_changed_compiler_misses(tmp_path, monkeypatch):
    path = written(dense(), tmp_path / "model.onnx")
    copy = shutil.copytree(Path(chervil.__file__).parent, tmp_path / "site" / "chervil")
    monkeypatch.setenv("PYTHONPATH", str(copy.parent))
    assert [compilations_in(python(RUN, path)) for _ in range(2)] == [1, 0]
    assert compilations_in(python("\n    import llvmlite; llvmlite.__version__ += '.1'" + RUN, path)) == 1
    for name in ("passes/__init__.py", "devices/cpu/machine.ll"):
        (copy / name).write_bytes((copy / name).read_bytes() + b"\n")
        assert compilations_in(python(RUN, path)) == 1


def test_a_model_with_the_same_size_and_time_misses(tmp_path):
    path = written(dense(), tmp_path / "model.onnx")
    chervil.compile(path)
    before = path.stat()
    os.utime(written(dense(seed=2), path), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    agrees(chervil.compile(path), dense(seed=2), x=X)


def test_a_cold_start_imports_only_the_compiler_and_a_warm_one_not_even_that(tmp_path):
    code = """
        chervil.compile(sys.argv[1]).run({"x": np.ones((3, 128), "f")})
        chervil.compile(sys.argv[1], buckets="pow2").run({"x": np.ones((3, 128), "f")})
        chervil.compile(sys.argv[2]).run({"x": np.ones((2, 3, 4), "f"), "axes": [1]})
        chervil.compile(sys.argv[3]).run({"x": np.ones((1, 1, 4, 4), "f")})
        heavy = "onnx ml_dtypes google.protobuf filelock rich typer huggingface_hub".split()
        heavy += "chervil.passes chervil.lower chervil.ir.target.gpu".split()
        print(*(name for name in heavy if name in sys.modules))
    """
    pool = node("MaxPool", ["x"], ["y"], kernel_shape=[2, 2], dilations=[5, 5], pads=[1, 1, 1, 1])
    pooling = model([pool], {"x": [1, 1, 4, 4]}, {"y": None})  # its result is float32's lowest number
    paths = [written(x, tmp_path / f"{n}.onnx") for n, x in enumerate((dense(), summing(), pooling))]
    assert python(code, *paths) == "chervil.passes chervil.lower"
    assert python(code, *paths) == ""


@pytest.mark.parametrize("damage", ["flipped", "cut", "emptied", "removed", "swapped"])
def test_a_damaged_file_is_rebuilt(cache, damage):
    compiled()
    files = {path: path.read_bytes() for path in sorted(cache.iterdir()) if path not in kernel_files(cache)}
    assert len(files) >= 4
    for path, data in files.items():
        middle = len(data) // 2
        damaged = {
            "flipped": data[:middle] + bytes(byte ^ 1 for byte in data[middle : middle + 1]) + data[middle + 1 :],
            "cut": data[:middle],
            "swapped": next(files[other] for other in files if other != path and other.suffix == path.suffix),
        }
        path.unlink()
        if damage != "removed":
            path.write_bytes(damaged.get(damage, b""))
        compiled()
        assert compiled() == (0, 1)
        assert path.read_bytes() == data or not data


def test_plans_share_equal_weights_on_disk(cache):
    engine = chervil.compile(dense(width=512))
    engine.warmup([{"x": (rows, 512)} for rows in (64, 96, 128)])
    assert counts(engine) == (4, 0)
    assert 512 * 512 * 4 < size_of(cache) < 2 * 512 * 512 * 4


def test_the_least_recently_used_plans_make_room(cache, monkeypatch):
    compiled(dense(0))
    limit = int(3.5 * sum(path.stat().st_size + 4096 for path in cache.iterdir()))
    monkeypatch.setenv("CHERVIL_CACHE_LIMIT", str(limit))
    (stranger := cache / "notes.txt").write_text("mine")
    (abandoned := cache / f".chervil-{'0' * 16}.tmp").write_text("left by a kill")
    for seed in range(1, 8):
        for path in cache.iterdir():  # an hour passes
            os.utime(path, (0, path.stat().st_mtime - 3601))
        assert [compiled(dense(0)), compiled(dense(seed))] == [(0, 1), (1, 0)]
        assert size_of(cache) <= limit
    assert [compiled(dense(7)), compiled(dense(1))] == [(0, 1), (1, 0)]
    assert stranger.exists()
    assert not abandoned.exists()


def test_a_limit_of_zero_means_no_cache(cache, monkeypatch):
    monkeypatch.setenv("CHERVIL_CACHE_LIMIT", "0")
    assert compiled() == compiled() == (1, 0)
    assert not cache.exists()
    monkeypatch.setenv("CHERVIL_CACHE_LIMIT", "lots")
    with pytest.raises(chervil.InputError, match="CHERVIL_CACHE_LIMIT"):
        compiled()


def test_the_argument_comes_before_the_variable(cache, tmp_path):
    assert [compiled(cache_dir=tmp_path / "a" / "b") for _ in range(2)] == [(1, 0), (0, 1)]
    assert not cache.exists()


def test_an_unwritable_folder_means_no_cache_and_one_warning(tmp_path):
    (tmp_path / "file").write_text("")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [compiled(cache_dir=tmp_path / "file" / "cache") for _ in range(2)] == [(1, 0), (1, 0)]
    assert ["cannot write to the cache" in str(warning.message) for warning in caught] == [True]


@not_on_windows("account without a home")
def test_a_user_without_a_home_gets_no_cache(tmp_path, monkeypatch):
    for name in ("CHERVIL_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    with pytest.warns(RuntimeWarning, match="CHERVIL_CACHE_DIR is not set"):
        assert compiled() == compiled() == (1, 0)
    assert list(tmp_path.iterdir()) == []


def test_a_plan_that_does_not_fit_the_disk_leaves_nothing_on_it(cache, monkeypatch):
    def replace_blobs_only(source, destination, replace=os.replace):
        if destination.suffix == ".record":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_blobs_only)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert compiled() == (1, 0)
    assert list(cache.iterdir()) == []


def test_large_weights_are_read_by_several_threads_and_still_checked(cache, monkeypatch):
    monkeypatch.setattr(cache_module, "_BYTES_PER_READER", 1024)
    assert [compiled(threads=4), compiled(threads=4)] == [(1, 0), (0, 1)]
    largest = max(cache.iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    assert [compiled(threads=4), compiled(threads=4)] == [(1, 0), (0, 1)]


def test_a_read_only_cache_still_serves(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    compiled()
    monkeypatch.setattr(os, "utime", refuse)
    assert compiled() == (0, 1)


@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "kill"])
@not_on_windows("limit on the size of files")
def test_a_write_that_stops_half_way_harms_nothing(cache, tmp_path, killed):
    """The system cuts each file off at 30,000 bytes, and by default ends the process as well."""
    compiled(dense(seed=1))
    earlier = {path: path.read_bytes() for path in cache.iterdir()}
    limit = f"""
    import resource, signal
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))"""
    output = python(limit + RUN, written(dense(), tmp_path / "model.onnx"), status=-signal.SIGXFSZ * killed)
    assert killed or compilations_in(output) == 1
    assert any(cache.glob(".*.tmp")) == killed  # each thread that was writing leaves one
    assert {path: path.read_bytes() for path in earlier} == earlier
    assert [compiled(dense(seed=1)), compiled(), compiled()] == [(0, 1), (1, 0), (0, 1)]


@pytest.mark.parametrize("limit", ["", "150000"], ids=["roomy", "evicting"])
def test_several_processes_share_a_cache(tmp_path, monkeypatch, limit):
    monkeypatch.setenv("CHERVIL_CACHE_LIMIT", limit)
    monkeypatch.setenv("PYTHONWARNINGS", "error::RuntimeWarning")
    code = """
        x = np.load(sys.argv[1])
        for path in sys.argv[2:] * 3:
            np.testing.assert_allclose(chervil.compile(path).run({"x": x})["y"], np.load(path + ".npy"), atol=1e-4)
    """
    np.save(tmp_path / "x.npy", X)
    paths = [written(dense(seed), tmp_path / f"{seed}.onnx") for seed in range(3)]
    for seed, path in enumerate(paths):
        np.save(f"{path}.npy", expected(dense(seed), {"x": X})["y"])
    for process in [start_python(code, tmp_path / "x.npy", *paths[::step]) for step in (1, 1, -1)]:
        finish(process)
    assert limit or [compiled(dense(seed)) for seed in range(3)] == [(0, 1)] * 3


def test_every_kind_of_step_survives_as_json():
    n, flag = Symbol("n \ud800'", high=32), Symbol("flag", low=None)
    check = Check(2 * n, "at_most", (n + 1) // 2, "a size", ("a node",), assumed=True)
    inner = (plan.Read(flag, 0, 1), plan.Allocate(1, n * n), plan.Copy(0, 1, 0, 4 * n), check)
    steps = (plan.Assign((flag,), (n - 1,)), plan.While(flag, (plan.Branch(flag, inner, ()),)))
    restored = serialize.decode(json.loads(json.dumps(serialize.encode(steps))))
    assert restored == steps
    assert repr(restored) == repr(steps)
