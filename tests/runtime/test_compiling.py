"""A cold start: the kernel cache, the workers, mapped weights, graphs in memory, forks and the log."""

import gc
import logging
import os
import pickle
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from runtime.models import agrees, counts, dense, model, node, python, random, save_external, written
from systems import not_on_windows

import chervil
from chervil.devices.cpu import Cpu, host
from chervil.formats import graph as graph_format
from chervil.formats import mapping
from chervil.runtime.compile.progress import reporting
from chervil.runtime.compile.workers import Workers

X = random(3, 128)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps a model")


def varied(seed=0):
    """Its kernels all differ."""
    names = ["Tanh", "Sigmoid", "Erf", "Softsign", "Softplus", "Elu"]
    nodes = [node("MatMul", [f"x{i}" if i else "x", "w"], [f"p{i}"]) for i in range(len(names))]
    nodes += [node(name, [f"p{i}"], [f"x{i + 1}"]) for i, name in enumerate(names)]
    nodes = [x for pair in zip(nodes, nodes[len(names) :]) for x in pair]
    return model(nodes, {"x": ["n", 128]}, {f"x{len(names)}": None}, w=random(128, 128, seed=seed) / 16)


def deep(layers, width=1024, seed=0):
    weights = {f"w{i}": random(width, width, seed=seed + i) / 32 for i in range(layers)}
    nodes = [node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(layers)]
    return model(nodes, {"x0": ["n", width]}, {f"x{layers}": None}, **weights)


@pytest.fixture
def generated(monkeypatch):
    """The name of each kernel whose code is generated, and the thread that does it."""
    found, generate = [], Cpu.generate

    def spy(self, kernel):
        job = generate(self, kernel)
        return lambda: (found.append((kernel.name, threading.current_thread())), job())[1]

    monkeypatch.setattr(Cpu, "generate", spy)
    return found


def test_a_sibling_model_and_another_plan_generate_only_new_kernels(generated):
    agrees(chervil.compile(varied(0)), varied(0), x=X)
    assert len(generated) == 6
    agrees(sibling := chervil.compile(varied(1)), varied(1), x=X)
    assert counts(sibling) == (1, 0)
    chervil.compile(varied(1), outputs=["x2"])
    assert len(generated) == 6
    chervil.compile(varied(1), outputs=["p2"])
    assert len(generated) == 7


@pytest.mark.parametrize("damage", [lambda data: data[:-40] + b"A" + data[-39:] + b" ", lambda data: data[:99]])
def test_a_damaged_kernel_is_generated_again(cache, generated, damage):
    chervil.compile(dense(0))
    (path,) = (x for x in cache.iterdir() if b'\n{"code": ' in x.read_bytes())
    path.write_bytes(damage(path.read_bytes()))
    for seed in (1, 2):
        agrees(chervil.compile(dense(seed)), dense(seed), x=X)
        assert len(generated) == 2


def test_kernels_of_another_instruction_set_are_not_taken(generated, monkeypatch, lacking):
    if len(host.instruction_sets()) < 2:
        lacking("needs a CPU that runs two instruction sets")
    scalar = model([node("Add", ["a", "a"], ["y"])], {"a": []}, {"y": None})
    for isa in host.instruction_sets()[:2]:
        monkeypatch.setenv("CHERVIL_CPU_ISA", isa)
        chervil.compile(scalar)
    assert len(generated) == 2 and generated[0][0] == generated[1][0]


@pytest.mark.parametrize(("threads", "cores", "most"), [(1, 4, 0), (4, 1, 0), (3, 4, 2)])
def test_workers_keep_to_the_threads_and_the_quota(monkeypatch, generated, threads, cores, most):
    monkeypatch.setattr(host, "usable_cores", lambda: cores)
    alive, start = [0], threading.Thread.start

    def counted(thread):
        start(thread)
        alive.append(sum(x.name == "chervil-compile" for x in threading.enumerate()))

    monkeypatch.setattr(threading.Thread, "start", counted)
    agrees(chervil.compile(varied(), threads=threads), varied(), x=X)
    assert max(alive) <= most
    assert any(thread is not threading.current_thread() for _, thread in generated) == (most > 0)


def test_the_code_and_the_answers_do_not_depend_on_workers_or_the_cache(tmp_path):
    engines = [chervil.compile(varied(), threads=n, cache_dir=tmp_path / x) for n, x in ((1, "a"), (4, "b"), (2, "b"))]
    assert [counts(engine) for engine in engines] == [(1, 0), (1, 0), (0, 1)]
    assert len({engine.run({"x": X})["x6"].tobytes() for engine in engines for _ in range(3)}) == 1
    assert {x.name for x in (tmp_path / "a/plans").iterdir()} == {x.name for x in (tmp_path / "b/plans").iterdir()}


def test_compiling_needs_no_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    agrees(chervil.compile(varied(), threads=4), varied(), x=X)


def test_a_workers_error_reaches_the_caller():
    def fail():
        failed.set()
        raise chervil.DeviceError("no code")

    failed = threading.Event()
    with Workers(2) as workers:
        workers.submit(fail)
        assert failed.wait(60)
        with pytest.raises(chervil.DeviceError, match="no code"):
            workers.finish()


def test_an_interrupt_leaves_no_thread_and_no_setting_behind(monkeypatch):
    before, generate, calls = (sys.getswitchinterval(), gc.get_threshold()), Cpu.generate, []

    def interrupted(self, kernel):
        calls.append((sys.getswitchinterval(), gc.get_threshold()))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return generate(self, kernel)

    monkeypatch.setattr(Cpu, "generate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        chervil.compile(varied(), threads=4)
    assert calls[0] != before == (sys.getswitchinterval(), gc.get_threshold())
    assert not [x for x in threading.enumerate() if x.name == "chervil-compile"]
    agrees(chervil.compile(varied(), threads=4), varied(), x=X)


@not_on_windows("fork")
def test_a_daemon_process_and_a_script_without_a_guard_compile(tmp_path):
    code = """
        import multiprocessing, psutil
        def work():
            chervil.compile(sys.argv[1], threads=4, cache_dir=sys.argv[2])
            os._exit(7 + len(psutil.Process().children()))
        (worker := multiprocessing.get_context("fork").Process(target=work, daemon=True)).start()
        worker.join()
        print(worker.exitcode)
    """
    assert python(code, written(varied(), tmp_path / "model.onnx"), tmp_path) == "7"


@not_on_windows("fork")
def test_a_child_that_is_forked_at_any_moment_of_a_compilation_can_compile(tmp_path, monkeypatch):
    """The first forks meet the compiler's imports, and the later ones LLVM."""
    monkeypatch.setenv("CHERVIL_CACHE_LIMIT", "0")
    code = """
        import faulthandler, threading, time, warnings
        warnings.simplefilter("ignore")
        interval, stop = sys.getswitchinterval(), threading.Event()
        def keep_compiling():
            while not stop.is_set():
                chervil.compile(sys.argv[1], threads=3)
        (thread := threading.Thread(target=keep_compiling)).start()
        children = []
        for attempt in range(12):
            time.sleep(0.01 * attempt)
            if not (pid := os.fork()):
                faulthandler.dump_traceback_later(60, exit=True)
                y = chervil.compile(sys.argv[2], threads=2).run({"x": np.zeros((2, 8), "f")})["y"]
                os._exit(y.shape != (2, 8) or sys.getswitchinterval() != interval)
            children.append(pid)
        stop.set()
        thread.join()
        print({os.waitpid(pid, 0)[1] for pid in children})
    """
    paths = written(varied(), tmp_path / "varied.onnx"), written(dense(width=8), tmp_path / "dense.onnx")
    assert python(code, *paths) == "{0}"


@on_linux
@pytest.mark.parametrize("save", [written, save_external])
def test_a_cold_start_never_holds_the_weights_twice(tmp_path, save):
    code = """
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
        chervil.compile(sys.argv[2], threads=2)
        before = peak()
        chervil.compile(sys.argv[1], threads=2).run({"x0": np.ones((1, 1024), "f")})
        print(peak() - before)
    """
    paths = save(deep(32), tmp_path / "model.onnx"), written(dense(), tmp_path / "small.onnx")
    assert float(python(code, *paths)) < 1.3 * 128


def test_equal_weights_are_stored_once():
    weights = {"a": random(128, 128), "b": random(128, 128), "c": random(128, 128)}
    weights["c"][77, 77] = 0  # no sample of it differs
    nodes = [node("MatMul", [x, w], [y]) for x, w, y in ("xap", "pbq", "qcy")]
    engine = chervil.compile(proto := model(nodes, {"x": ["n", 128]}, {"y": None}, **weights))
    assert engine.stats.peak_device_bytes == 2 * 128 * 128 * 4
    np.testing.assert_allclose(engine.run({"x": X})["y"], X @ weights["a"] @ weights["b"] @ weights["c"], 1e-3, 0.05)
    assert counts(chervil.compile(proto)) == (0, 1)


@on_linux
def test_a_writer_waits_while_the_model_is_mapped(tmp_path):
    path, sizes = written(deep(2), tmp_path / "model.onnx"), []
    writer = threading.Thread(target=path.write_bytes, args=(b"gone",))

    def overwrite(stage, done, total):
        if stage == "optimising":
            writer.start()
            writer.join(0.3)
            sizes.append(path.stat().st_size)

    with reporting(overwrite):
        engine = chervil.compile(path)
    writer.join(30)
    assert sizes[0] > 8 << 20 and path.read_bytes() == b"gone"
    agrees(engine, deep(2), x0=random(2, 1024))
    with pytest.raises(chervil.ModelError, match="has changed since it was opened"):
        engine.warmup({"x0": (5, 1024)})


@on_linux
@pytest.mark.parametrize("stage", ["reading", "lowering"])
def test_a_model_that_changes_without_a_lease_is_refused_and_not_cached(tmp_path, monkeypatch, stage):
    monkeypatch.setattr(mapping, "lease", lambda descriptor, is_wanted: None)
    path = written(deep(2), tmp_path / "model.onnx")

    def change(now, done, total):
        if now == stage:
            time.sleep(0.02)  # a tick of the file system's clock
            before = path.stat()
            with open(path, "r+b") as file:
                file.seek(1 << 20)
                file.write(bytes(4096))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    with reporting(change), pytest.raises(chervil.ModelError, match="has changed since it was opened"):
        chervil.compile(path)
    agrees(engine := chervil.compile(written(deep(2), path)), deep(2), x0=random(2, 1024))
    assert counts(engine) == (1, 0)


@on_linux
def test_a_failed_compilation_lets_go_of_the_file(tmp_path):
    path = written(deep(2), tmp_path / "model.onnx")
    with pytest.raises(chervil.InputError) as caught:
        chervil.compile(path, outputs=["nothing"])
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))  # a lease would refuse this
    assert "nothing" in str(caught.value)


def test_a_graph_is_compiled_as_it_is_and_let_go_when_the_caller_drops_it(tmp_path, monkeypatch):
    proto, x = deep(2), random(2, 1024)
    graph = chervil.read(proto)
    with monkeypatch.context() as patch:
        patch.setattr(graph_format, "parse_graph", None)
        patch.setattr("tempfile.TemporaryFile", None)
        agrees(engine := chervil.compile(graph), proto, x0=x)
    engine.save(tmp_path / "held.chv")
    sent = pickle.dumps(engine)
    arrays = [weakref.ref(node.op.array) for node in graph.nodes if node.op.label == "constant"]
    del graph
    gc.collect()
    assert [array() for array in arrays] == [None, None]
    engine.warmup({"x0": x.shape})
    for each in (engine, chervil.load(tmp_path / "held.chv"), pickle.loads(sent)):
        agrees(each, proto, x0=x)
    assert counts(chervil.compile(chervil.read(proto))) == (0, 1)


def test_a_graph_survives_pickling():
    agrees(chervil.compile(pickle.loads(pickle.dumps(chervil.read(varied())))), varied(), x=X)


def test_a_compilation_says_what_it_does_and_a_warm_start_nothing(tmp_path, caplog):
    path = written(dense(), tmp_path / "model.onnx")
    with caplog.at_level(logging.INFO, "chervil"):
        chervil.compile(path)
        first = [x.getMessage() for x in caplog.records if x.name == "chervil"]
        caplog.clear()
        chervil.compile(path)
        (chervil.tensor([1.0]) * 3).numpy()
    assert caplog.records == []
    words = ["compiling for cpu", "optimising", "lowering", "0 of 1 kernels", "done after"]
    assert all(word in line and line.startswith(str(path)) for word, line in zip(words, first, strict=True))
