"""Finding, choosing, losing and tuning devices, and engines on them."""

import dataclasses
import itertools
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gpus
import numpy as np
import pytest
from kernel_harness import assert_close, graph_of, noise, weights
from systems import not_on_windows

import chervil
from chervil.api.engine import compiled_model
from chervil.devices.gpu import Gpu, discovery, search
from chervil.errors import DeviceError
from chervil.ir import build
from chervil.ir.composites import Softmax
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate

pytestmark = pytest.mark.gpu
GRAPH = graph_of(lambda x: build.exp(build.matmul(x, weights(8, 12))), (Symbol("n"), 8))
with_drivers = pytest.mark.parametrize("kind", ["webgpu", "opencl"])


def answers_right(engine, rows=3):
    x = noise((rows, 8))
    assert_close(engine.run({"x0": x})["output_0"], evaluate(GRAPH, [x])[0])
    return True


def refusal(kind, before="", **environment):
    """What a new process is told. "auto" must still work there."""
    script = f"""import sys; {before}
sys.modules["jax"] = None  # listing XLA's devices would take most of the time
import chervil
from chervil.devices import open_device
assert {kind!r} not in [x.name for x in chervil.devices()] and open_device("auto").name != {kind!r}
try:
    open_device({kind!r})
except chervil.DeviceError as error:
    print(error)"""
    return subprocess.check_output([sys.executable, "-c", script], env={**os.environ, **environment}, text=True)


@pytest.mark.parametrize(("kind", "package"), [("webgpu", "wgpu"), ("opencl", "pyopencl")])
def test_a_missing_extra_says_what_to_install(kind, package):
    assert f"[{kind}]" in refusal(kind, f"sys.modules[{package!r}] = None")


@pytest.mark.skipif(sys.platform != "linux", reason="it hides the drivers as Linux's loaders allow")
@pytest.mark.parametrize(("kind", "advice"), [("webgpu", "mesa-vulkan-drivers"), ("opencl", "pocl-opencl-icd")])
def test_a_missing_driver_says_what_to_install(kind, advice, tmp_path):
    nowhere = {name: str(tmp_path) for name in ("OCL_ICD_VENDORS", "VK_ICD_FILENAMES", "VK_DRIVER_FILES")}
    assert advice in refusal(kind, OCL_ICD_FILENAMES="", **nowhere)


@with_drivers
def test_devices_have_numbers(kind):
    gpus.driver_for(kind)
    assert kind in [x.name for x in chervil.devices()] and chervil.devices()[0].name == "cpu"
    assert chervil.compile(GRAPH, f"{kind}:0").device == kind
    with pytest.raises(DeviceError, match=f"there is no device '{kind}:99'; this machine has '{kind}:0'"):
        chervil.compile(GRAPH, f"{kind}:99")


@pytest.mark.parametrize(("real", "chosen"), [((), "cpu"), (("opencl",), "opencl"), (("webgpu", "opencl"), "webgpu")])
def test_auto_takes_a_real_gpu_but_never_a_software_driver(real, chosen, monkeypatch):
    for kind in ("webgpu", "opencl"):
        gpus.driver_for(kind)
    found = {
        x: [dataclasses.replace(discovery.adapters(x)[0], is_software=x not in real)] for x in ("webgpu", "opencl")
    }
    monkeypatch.setattr(
        discovery, "_adapters", {**found, "cuda": [dataclasses.replace(found["opencl"][0], is_software=True)]}
    )
    engine = chervil.compile(GRAPH, "auto", memory_budget=10**6)
    assert engine.device == chosen and answers_right(engine)


def test_a_lost_device_is_an_error_and_can_be_opened_again(monkeypatch):
    gpus.driver_for("webgpu")
    monkeypatch.setattr(discovery, "_drivers", {})
    engine = chervil.compile(GRAPH, "webgpu")
    assert answers_right(engine)
    compiled_model(engine).device.driver.device.destroy()
    for rows in (3, 4):
        with pytest.raises(DeviceError, match=r"was lost: .*Compile or load the model again"):
            answers_right(engine, rows)
    assert answers_right(chervil.compile(GRAPH, "webgpu"))


def test_threads_share_engines_and_a_device(gpu):
    engines = [chervil.compile(GRAPH, gpu) for _ in range(2)]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda n: answers_right(engines[n % 2], 1 + n % 7), range(200)))


def test_a_run_changes_no_earlier_output(gpu):
    engine = chervil.compile(GRAPH, gpu)
    first = engine.run({"x0": noise((3, 8))})["output_0"]
    kept = first.copy()
    engine.run({"x0": noise((3, 8), seed=1)})["output_0"][:] = 0
    np.testing.assert_array_equal(first, kept)


@with_drivers
@pytest.mark.filterwarnings("ignore:.*fork")
@not_on_windows("fork")
def test_a_forked_child_is_told_to_spawn(kind):
    gpus.driver_for(kind)
    engine, context = chervil.compile(GRAPH, kind), multiprocessing.get_context("fork")

    def child():
        for attempt in (lambda: answers_right(engine), lambda: chervil.compile(GRAPH, kind)):
            with pytest.raises(DeviceError, match="start processes with 'spawn'"):
                attempt()
        assert answers_right(chervil.compile(GRAPH, "auto"))

    (process := context.Process(target=child)).start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_a_saved_engine_runs_without_compiling_and_opens_on_the_cpu(gpu, tmp_path):
    chervil.compile(GRAPH, gpu, memory_budget=10**6).save(path := tmp_path / "model.chv")
    loaded = chervil.load(path, compile=False)
    assert answers_right(loaded) and (loaded.device, loaded.stats.compilations) == (gpu, 0)
    assert answers_right(chervil.load(path, "cpu"))
    with pytest.raises(DeviceError, match="was compiled for"):
        chervil.load(path, "cpu", compile=False)
    chervil.compile(GRAPH).save(path)
    assert answers_right(chervil.load(path, gpu))


@pytest.mark.parametrize("kind", ["opencl"])
def test_tuning_leaves_a_bad_start_and_is_kept(kind, tmp_path, monkeypatch):
    """The clock is a model of a device that likes tall tiles and no workgroup memory, and gets 8 rows wrong."""
    driver = gpus.driver_for(kind)

    def measure(probe, tuning):
        return 1 / tuning.tile_m + tuning.block_k, [np.array([1.0 + (tuning.tile_m == 8)])]

    start = dataclasses.replace(driver.target.tuning, tile_m=2, block_k=16)
    monkeypatch.setattr(driver, "target", dataclasses.replace(driver.target, tuning=start))
    with monkeypatch.context() as patch:
        patch.setattr(search._Probe, "_measure", measure)
        engine = chervil.compile(GRAPH, kind, tune=True, cache_dir=tmp_path / "cache")
    tuning = compiled_model(engine).device.target.tuning
    assert (tuning.tile_m, tuning.block_k) == (6, 0) and answers_right(engine)

    monkeypatch.setattr(search, "search", None)
    engine.save(tmp_path / "model.chv")
    assert (
        compiled_model(chervil.compile(GRAPH, kind, tune=True, cache_dir=tmp_path / "cache")).device.target.tuning
        == tuning
    )
    assert (
        compiled_model(chervil.load(tmp_path / "model.chv", cache_dir=tmp_path / "empty")).device.target.tuning
        == tuning
    )
    assert compiled_model(chervil.compile(GRAPH, kind, cache_dir=tmp_path / "cache")).device.target.tuning == start


@gpus.rotate
@pytest.mark.parametrize("kind", gpus.KINDS)
def test_a_run_that_keeps_its_state_on_the_device_can_be_cancelled(kind):
    gpus.driver_for(kind)
    graph = graph_of(lambda x, y: build.apply(Softmax(1), build.matmul(build.add(x, y), weights(8, 8))), (3, 8), (3, 8))
    model, feed = compiled_model(chervil.compile(graph, kind)), {"x1": noise((3, 8))}
    state, asked = model.state({"output_0": "x0"}), []
    model.run(feed, state, stop=lambda: asked.append(True))
    assert len(asked) > 2  # before the run, and after each launch
    before = np.asarray(state.contents.values["x0"])
    for stops_at in range(1, len(asked) + 1):
        with pytest.raises(DeviceError, match="told to stop"):
            model.run(feed, state, stop=map(stops_at.__eq__, itertools.count(1)).__next__)
    model.run(feed, state)
    assert_close(np.asarray(state.contents.values["x0"]), evaluate(graph, [before, feed["x1"]])[0])


@pytest.mark.parametrize("kind", ["opencl"])
def test_the_tuning_probes_run(kind):
    driver = gpus.driver_for(kind)
    for layers in (search._matmuls, search._others):
        probe = search._Probe(driver, partial(Gpu, driver, None), layers)
        assert 0 < probe.seconds(dataclasses.replace(driver.target.tuning, lanes=4)) < np.inf
