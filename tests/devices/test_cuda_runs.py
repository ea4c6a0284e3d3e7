"""What a run asks of CUDA's driver: its waits, its graphs, its memory, and its order with other threads' runs.

The stand-in runs nothing until it is waited for, and raises Misuse for a race. No test here depends on timing.
"""

import gc
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import reduce
from itertools import count
from types import SimpleNamespace

import gpus
import numpy as np
import pytest
from kernel_harness import assert_close, graph_of, noise

import chervil
from chervil.api.engine import compiled_model
from chervil.devices.executable import RunContext
from chervil.devices.gpu import Gpu, discovery
from chervil.devices.gpu.driver import DeviceArray
from chervil.errors import DeviceError
from chervil.ir import build
from chervil.ir.evaluate import evaluate
from chervil.lower import lower

pytestmark = pytest.mark.gpu
gpus.need_cuda_stand_in()
from cuda_stand_in import Spy, StandIn, open_on  # noqa: E402

from chervil.devices.cuda import driver as cuda_driver  # noqa: E402
from chervil.devices.cuda import memory, staging  # noqa: E402

LAYERS, SHAPE = 6, (64, 16)
WEIGHTS = [build.constant(noise((16, 16), seed=n) / 4) for n in range(LAYERS)]
TOWER = graph_of(lambda x: reduce(lambda y, w: build.elementwise("tanh", build.matmul(y, w)), WEIGHTS, x), SHAPE)
X, Y = noise(SHAPE), noise(SHAPE, seed=1)
STAYS = RunContext(keep_on_device=[True])
PATIENCE = 120  # seconds, which only a deadlock uses up


@pytest.fixture(params=["pool"])
def driver(request):
    return open_on(Spy(StandIn(has_pools=request.param == "pool")))


with_and_without_pools = pytest.mark.parametrize("driver", ["pool", "no pool"], indirect=True)


@pytest.fixture
def threads():
    """Functions that each start a call on a thread of their own."""
    with ExitStack() as stack:
        yield [stack.enter_context(ThreadPoolExecutor(1)).submit for _ in range(3)]


def loaded(driver, budget=None, runs=3, graph=TOWER):
    gpu = Gpu(driver, budget)
    lowered = lower(graph, gpu.target)
    executable = gpu.load(lowered.plan, gpu.compile(lowered.kernels))
    for _ in range(runs):
        executable.run([X], RunContext())
    return executable


def check(result, x, times=1):
    assert_close(np.asarray(result), reduce(lambda y, _: evaluate(TOWER, [y])[0], range(times), x), 1e-4)


def upload(driver, array):
    return Gpu(driver).upload(array, is_blank=False)


@contextmanager
def counted(driver):
    """The calls, without those that make the context current."""
    calls, start = Counter(), len(driver.api.calls)
    yield calls
    calls.update(x.removeprefix("cu") for x in driver.api.calls[start:] if not x.endswith("Current"))


@contextmanager
def waiting(driver, submit, work):
    """The work runs on another thread, where its first wait for the GPU lasts as long as the block."""
    has_begun, may_end = threading.Event(), threading.Event()

    def wait(stream):
        del driver.api.before["cuStreamSynchronize"]
        future.stream = driver.api.contexts[0].streams[int(stream)]
        has_begun.set()
        assert may_end.wait(PATIENCE)

    is_submitted = threading.Event()
    driver.api.before["cuStreamSynchronize"] = wait
    future = submit(lambda: is_submitted.wait() and work())
    is_submitted.set()
    try:
        assert has_begun.wait(PATIENCE)
        yield future
    finally:
        may_end.set()


# Waits and graphs


@with_and_without_pools
def test_a_steady_run_is_one_graph_and_one_wait(driver):
    executable = loaded(driver)
    with counted(driver) as calls:
        check(*executable.run([Y], RunContext()), Y)
    assert calls == {"MemcpyHtoDAsync": 1, "GraphLaunch": 1, "MemcpyDtoHAsync": 1, "StreamSynchronize": 1}


@with_and_without_pools
def test_the_first_run_uploads_its_weights_without_waiting_for_each(driver):
    executable = loaded(driver, runs=0)
    with counted(driver) as calls:
        check(*executable.run([X], RunContext()), X)
    assert calls["MemcpyHtoDAsync"] == LAYERS + 1 and calls["StreamSynchronize"] <= 2


@with_and_without_pools
def test_tensors_on_the_device_change_two_nodes_and_wait_for_nothing(driver):
    executable, x = loaded(driver), upload(driver, X)
    with counted(driver) as calls:
        for _ in range(5):
            (x,) = executable.run([x], STAYS)
    others = {name for name in calls if not name.startswith(("MemAlloc", "MemFree"))}
    assert others == {"GraphLaunch", "GraphExecKernelNodeSetParams"}
    assert calls["GraphLaunch"] == 5 and calls["GraphExecKernelNodeSetParams"] <= 2 * 5
    check(x, X, 5)
    check(*executable.run([Y], RunContext()), Y)


def test_a_graph_is_made_even_if_every_run_has_new_tensors(driver):
    executable, inputs = loaded(driver, runs=0), [noise(SHAPE, seed=n) for n in range(5)]
    with counted(driver) as calls:
        results = [executable.run([upload(driver, x)], STAYS)[0] for x in inputs]
    assert (calls["GraphInstantiate"], calls["GraphLaunch"]) == (1, 3)
    for result, x in zip(results, inputs):
        check(result, x)


def test_an_interrupt_at_any_call_leaves_later_runs_right(driver):
    executable, x, seen = loaded(driver), upload(driver, Y), set()
    names = [name for name in vars(StandIn) if name.startswith("cu") and not name.endswith("Current")]
    for moment in count():
        calls = count()

        def interrupt(name, calls=calls, moment=moment):
            if next(calls) == moment:
                seen.add(name)
                raise KeyboardInterrupt

        driver.api.before = {name: lambda *_, name=name, f=interrupt: f(name) for name in names}
        try:
            executable.run([x], STAYS)
            executable.run([Y], RunContext())
            break
        except KeyboardInterrupt:
            driver.api.before = {}
        with ThreadPoolExecutor(1) as other:  # which a lock that was left held would stop
            check(*other.submit(executable.run, [X], RunContext()).result(PATIENCE), X)
    assert {"cuGraphExecKernelNodeSetParams", "cuGraphLaunch", "cuStreamSynchronize"} <= seen


# Memory


def test_transfers_may_be_larger_than_the_pinned_buffer(driver, monkeypatch):
    for name, nbytes in {"_MIN_BYTES": 1024, "_MAX_BYTES": 4096, "_CHUNK_BYTES": 1024}.items():
        monkeypatch.setattr(staging, name, nbytes)
    arrays = [np.random.default_rng(n).integers(0, 255, n, np.uint8) for n in (1, 700, 0, 10_001, 1024, 3000, 255)]
    blocks = [upload(driver, array).block for array in arrays]
    with driver:
        found = driver.read([(block, array.size) for block, array in zip(blocks, arrays)])
    assert [x.tobytes() for x in found] == [x.tobytes() for x in arrays]
    assert [x.nbytes for x in driver.api.contexts[0].pinned.values()] == [4096]


@with_and_without_pools
def test_release_gives_working_memory_back_to_the_driver(driver, monkeypatch):
    monkeypatch.setattr(discovery, "open_driver", lambda name: driver)
    engine = chervil.compile(TOWER, "cuda")
    engine.run({"x0": X})
    engine.release()
    assert driver.api.total_memory - driver.api.free_memory == compiled_model(engine).device.allocator.uploaded_bytes


@with_and_without_pools
def test_a_deleted_engines_memory_goes_back_without_another_call(driver, monkeypatch):
    monkeypatch.setattr(memory, "MAX_IDLE_BYTES", 1024)
    monkeypatch.setattr(cuda_driver, "_MAX_DISCARDED_BYTES", 1024)
    executable, api = loaded(driver), driver.api.api
    assert api.total_memory - api.free_memory > 4 * X.nbytes
    del executable
    gc.collect()
    api.cuCtxPushCurrent(driver._context)
    api.cuCtxSynchronize()  # as any library in the process may
    assert api.total_memory - api.free_memory <= 2048


@with_and_without_pools
@pytest.mark.parametrize("is_exported", [False, True])
def test_memory_that_waits_to_be_freed_does_not_make_an_allocation_fail(driver, is_exported, threads):
    driver.api.api.free_memory = X.nbytes
    for submit in threads:
        array = submit(upload, driver, X).result()
        if is_exported:
            driver.to_dlpack(array, None, True)
        del array
    assert_close(np.asarray(upload(driver, Y)), Y)


def test_exported_tensors_are_freed_many_at_a_wait(driver, monkeypatch):
    monkeypatch.setattr(memory, "_MAX_DEFERRED_BYTES", 9 * X.nbytes)
    with counted(driver) as calls:
        for _ in range(31):
            driver.to_dlpack(upload(driver, X), None, True)
    assert (calls["CtxSynchronize"], calls["MemFreeAsync"]) == (3, 30)


def test_a_pool_that_cannot_be_made_is_done_without():
    api = StandIn()
    api.cuMemPoolCreate = lambda _: (cuda_driver.bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)
    assert_close(np.asarray(upload(open_on(api), X)), X)


# Threads


@pytest.mark.parametrize("engines", [1, 2])
def test_a_run_ends_while_another_threads_run_is_on_the_gpu(driver, threads, engines):
    first = loaded(driver)
    second = first if engines == 1 else loaded(driver)
    with waiting(driver, threads[0], lambda: first.run([X], RunContext())) as slow:
        pending = len(slow.stream)
        for _ in range(3):
            check(*threads[1](second.run, [Y], RunContext()).result(PATIENCE), Y)
        assert len(slow.stream) == pending > LAYERS
    check(*slow.result(), X)
    assert first.allocator.uploaded_bytes == sum(x.nbytes for x in first.plan.constants)


def test_runs_that_do_not_wait_overlap_too(driver, threads):
    executable = loaded(driver)
    (first,), (second,) = (submit(executable.run, [x], STAYS).result() for submit, x in zip(threads, (X, Y)))
    check(threads[1](np.asarray, second).result(), Y)
    assert sum(map(len, driver.api.contexts[0].streams.values())) > LAYERS  # the first has yet to run
    check(first, X)


def test_a_run_waits_for_weights_that_another_is_uploading(driver, threads):
    executable = loaded(driver, runs=0)
    threads[0](upload, driver, X).result()  # so that its first wait is the one for its outputs
    with waiting(driver, threads[0], lambda: executable.run([X], RunContext())) as slow:
        check(*threads[1](executable.run, [Y], RunContext()).result(PATIENCE), Y)
    check(*slow.result(), X)


@with_and_without_pools
def test_a_tensor_passes_from_thread_to_thread_without_the_host(driver, threads):
    executables, x = [loaded(driver), loaded(driver)], upload(driver, X)
    with counted(driver) as calls:
        for step in range(12):
            (x,) = threads[step % 3](executables[step % 2].run, [x], STAYS).result()
    assert not calls["StreamSynchronize"] and not calls["CtxSynchronize"]
    check(x, X, 12)


def test_memory_is_written_only_after_every_stream_has_read_it(driver, threads):
    executable, x = loaded(driver), upload(driver, X)
    results = [submit(executable.run, [x], STAYS).result()[0] for submit in threads]
    with driver:
        driver.write(x.block, Y.reshape(-1).view(np.uint8))
    assert_close(np.asarray(x), Y)
    for result in results:
        check(result, X)


def test_a_replay_on_another_stream_waits_for_the_weights(driver, threads):
    """It shares no working memory with the runs before it."""
    graph = graph_of(lambda x: tuple(build.matmul(x, w) for w in WEIGHTS[:2]), SHAPE)
    executable, x = loaded(driver, budget=1 << 20, runs=0, graph=graph), upload(driver, X)
    np.asarray(x)
    with counted(driver) as calls:
        for submit in [threads[0]] * 3 + [threads[1]]:
            results = submit(executable.run, [x], RunContext(keep_on_device=[True, True])).result()
    assert calls["GraphLaunch"] == 2
    for result, wanted in zip(results, evaluate(graph, [X]), strict=True):
        assert_close(np.asarray(result), wanted, 1e-4)


def test_a_copy_waits_for_its_source_and_a_reader_for_the_copy(driver, threads):
    source, destination = threads[0](upload, driver, X).result(), upload(driver, Y)
    with driver:
        driver.copy(source.block, destination.block, 0, X.nbytes)
    assert_close(threads[1](np.asarray, destination).result(), X)


def test_every_stream_waits_for_the_producer_of_a_borrowed_tensor(driver, threads):
    lent = threads[0](upload, driver, X).result()
    producer = SimpleNamespace(__dlpack__=lambda stream, max_version: driver.to_dlpack(lent, stream, True))
    assert_close(threads[1](np.asarray, driver.from_dlpack(producer)).result(), X)


def test_weights_are_freed_only_after_every_stream_has_replayed_them(driver, threads):
    executable = loaded(driver)
    for submit in threads:  # later replays leave no trace on the weights
        submit(executable.run, [X], RunContext()).result()
    (result,) = threads[0](executable.run, [Y], STAYS).result()
    del executable
    gc.collect()
    check(result, Y)
    assert len(driver.api.contexts[0].memory) == 1


def test_a_graphs_weights_can_be_evicted(driver):
    executable = loaded(driver)
    with driver:
        driver.trim()
    driver.api.api.free_memory, uploaded = 0, executable.allocator.uploaded_bytes
    executable.drop_working_memory()
    tensor = executable.allocator.upload(np.zeros(executable.allocator.peak_bytes - 1024, np.uint8), is_blank=True)
    del tensor
    with counted(driver) as calls:
        for x in (X, Y, X, Y):
            check(*executable.run([x], RunContext()), x)
    assert executable.allocator.uploaded_bytes > uploaded and calls["GraphLaunch"] == 2


def test_a_consumer_waits_for_the_stream_that_wrote_the_tensor(driver, threads):
    executable, copy = loaded(driver), np.zeros_like(X)
    (result,) = threads[0](executable.run, [X], STAYS).result()
    driver.to_dlpack(result, 1, True)
    with driver:
        driver.api.cuMemcpyDtoHAsync(copy.ctypes.data, result.block.handle.address, copy.nbytes, 1)
        driver.api.cuStreamSynchronize(1)
    check(copy, X)


def test_a_kv_cache_passes_from_thread_to_thread(driver, threads, monkeypatch):
    from runtime.models import model, node

    monkeypatch.setattr(discovery, "open_driver", lambda name: driver)
    nodes = [node("Concat", ["old", "x"], ["new"], axis=0), node("ReduceSum", ["new"], ["total"])]
    engine = chervil.compile(model(nodes, {"x": [1, 8], "old": ["past", 8]}, {"new": None, "total": None}), "cuda")
    state, rows = engine.state({"new": "old"}), noise((9, 1, 8))
    totals = [
        threads[step % 3](engine.run, {"x": row}, state=state, as_tensors=True).result()["total"]
        for step, row in enumerate(rows)
    ]
    assert_close(np.array([total.item() for total in totals]), np.cumsum(rows.sum((1, 2), np.float64)), 1e-4)
    assert_close(state["old"], rows[:, 0])


def test_a_thread_that_has_ended_leaves_its_stream_to_the_next(driver):
    with counted(driver) as calls:
        for x in (X, Y, X):
            with ThreadPoolExecutor(1) as pool:
                array = pool.submit(upload, driver, x).result()
    assert (calls["StreamCreate"], calls["MemHostAlloc"]) == (1, 1)
    assert_close(np.asarray(array), X)


@pytest.mark.parametrize("limit", ["budget", "device"])
def test_runs_take_turns_where_memory_holds_only_one(driver, threads, limit):
    executable = loaded(driver, budget=1 << 20 if limit == "budget" else None)
    allocator, asked, polls = executable.allocator, threading.Semaphore(0), count()
    if limit == "device":
        driver.api.api.free_memory = X.nbytes
    peak, uploaded = allocator.peak_bytes, allocator.uploaded_bytes
    threads[0](executable.run, [X], RunContext()).result()
    with waiting(driver, threads[0], lambda: executable.run([X], RunContext())) as slow:
        with pytest.raises(DeviceError, match="told to stop"):  # while it waits for its turn
            executable.run([Y], RunContext(stop=lambda: allocator.concurrency == 1 and next(polls) > 2))
        second = threads[1](executable.run, [Y], RunContext(stop=asked.release))
        assert all(asked.acquire(timeout=PATIENCE) for _ in range(3)) and not second.done()
    check(*slow.result(), X)
    check(*second.result(), Y)
    assert allocator.uploaded_bytes == uploaded and allocator.peak_bytes <= peak + X.nbytes * (limit == "device")


@with_and_without_pools
def test_many_threads_mix_every_kind_of_run(driver):
    executables, shared = [loaded(driver, runs=0) for _ in range(2)], [upload(driver, X), upload(driver, Y)]
    wanted = [evaluate(TOWER, [x])[0] for x in (X, Y)]

    def work(number):
        which, source, stays, releases = np.random.default_rng(number).integers(0, (2, 4, 2, 8))
        (result,) = executables[which].run([[*shared, X, Y][source]], STAYS if stays else RunContext())
        assert isinstance(result, DeviceArray) == stays
        if releases == 0:
            executables[1 - which].release()
        return result, wanted[source % 2]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            for result, expected in pool.map(work, range(60)):
                assert_close(np.asarray(result), expected, 1e-4)
    finally:
        sys.setswitchinterval(interval)
