"""The thread pool, the host's limits, and the code for each instruction set."""

import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from kernel_harness import Compiled, cpu_for, graph_of, noise, weights

from chervil.devices.cpu import Cpu, frame, host, peak, system
from chervil.errors import DeviceError
from chervil.ir import build
from chervil.ir.composites import Attention
from chervil.ir.dims import Symbol
from chervil.lower import lower


def two_matmuls(x):
    return build.matmul(build.elementwise("tanh", build.matmul(x, weights(96, 200))), weights(200, 64))


def test_callers_with_any_number_of_threads_get_the_same_bits():
    compiled = Compiled(graph_of(two_matmuls, (Symbol("n"), 96)))
    inputs = [noise((rows, 96)) for rows in (1, 40, 333, 900)]
    expected = [compiled.run([x])[0] for x in inputs]

    def call(number):
        return all(np.array_equal(compiled.run([x], 1 + number % 5)[0], y) for x, y in zip(inputs, expected))

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(call, range(120)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_pool_threads_sleep_when_there_is_no_run():
    compiled = Compiled(graph_of(two_matmuls, (900, 96)))

    def look():
        """Each pool thread's state, and how often it has left a core. One that polls would raise the counts."""
        ids = [thread.native_id for thread in threading.enumerate() if thread.name.startswith("chervil-")]
        statuses = [Path(f"/proc/self/task/{each}/status").read_text() for each in ids]
        return [re.findall(r"(?:State|ctxt_switches):\s+(\w+)", status) for status in statuses]

    def asleep():
        for _ in range(300):  # however slow the machine, they get there
            before = look()
            time.sleep(0.1)
            if before == look() and {state for state, *_ in before} == {"S"}:
                return before
        pytest.fail("the pool's threads are still awake")

    compiled.run([noise((900, 96))], 4)
    first = asleep()
    compiled.run([noise((900, 96))], 4)
    assert sum(old != new for old, new in zip(first, asleep())) >= 3  # the run woke them


def test_the_measured_bandwidth_reads_every_element():
    target = Cpu().target
    loop, nbytes = peak._reading(target, peak._STREAMS * 5 * target.cache_line_bytes)
    values = np.random.default_rng(0).integers(1 << 40, size=nbytes // 8)
    total = values.sum()
    loop.seconds(values, 1)  # it leaves a vector of sums for each stream at the start
    assert values[: peak._STREAMS * target.lanes(values.dtype)].sum() == total


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, [2.5]),
        ("0::/outside/the/container", {"cpu.max": "50000 100000"}, [0.5]),
        (
            "4:cpu,cpuacct:/\n3:memory:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            [3],
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_quotas(tmp_path, membership, files, quotas):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(system.cpu_quotas(tmp_path / "membership", tmp_path)) == quotas


def test_an_instruction_set_that_the_host_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("CHERVIL_CPU_ISA", "sse2" if "neon" in host.instruction_sets() else "neon")
    with pytest.raises(DeviceError, match="CHERVIL_CPU_ISA"):
        Cpu()
    monkeypatch.delenv("CHERVIL_CPU_ISA")
    assert Cpu().target.can_run(cpu_for().target.to_json())
    assert not Cpu().target.can_run(host.target_for("avx2", "x86_64-some-other-system").to_json())


@pytest.mark.parametrize(
    ("isa", "max_weight_bytes", "multiply_add", "tile"),
    [
        ("avx512", None, r"vfmadd\w+ps.*zmm", 6 * 4),
        ("avx2", None, r"vfmadd\w+ps.*ymm", 6 * 2),
        ("neon", None, r"fmla\s+v\d+\.4s", 6 * 4),
        ("avx512vnni", 127, r"vpdpbusd.*zmm", 6 * 4),
        ("avx512", 127, r"vpmaddwd.*zmm", 6 * 4),
        ("avx512", 64, r"vpmaddubsw.*zmm", 4 * 4),
        ("avxvnni", 127, r"vpdpbusd.*ymm", 6 * 2),
        ("avx2", 127, r"vpmaddwd.*ymm", 6 * 2),
        ("neondot", 127, r"sdot\s+v\d+\.4s", 6 * 4),
    ],
)
def test_the_register_tile_uses_whole_vectors_and_stays_in_registers(isa, max_weight_bytes, multiply_add, tile):
    cpu = Cpu(host.target_for(isa, f"{'aarch64' if 'neon' in isa else 'x86_64'}-unknown-linux-gnu"))
    if max_weight_bytes:
        w = build.constant(np.full((512, 256), max_weight_bytes, np.int32))
        graph = graph_of(lambda x: build.matmul(build.cast(x, np.int32), w), (120, 512), dtype=np.uint8)
    else:
        graph = graph_of(lambda x: build.matmul(x, weights(512, 256)), (120, 512))
    blocks = re.split(r"\n\.LBB\w+:|\n\s*(?:j|b\.|cb)\w+\s", cpu.assembly(lower(graph, cpu.target).kernels[-1]))
    (loop,) = (block for block in blocks if re.search(multiply_add, block))
    assert len(re.findall(multiply_add, loop)) == 4 * tile
    assert not re.findall(r"mm.*\(%rsp\)|\(%rsp\).*mm|\bq\d+, \[sp", loop)


def test_avx512_keeps_the_mask_of_every_masked_access():
    """Without it, the last row's load would pass the end of its buffer."""
    cpu, keys = Cpu(host.target_for("avx512", "x86_64-unknown-linux-gnu")), Symbol("keys")
    graph = graph_of(lambda *x: build.apply(Attention(0.3), *x), (3, 1, 10), (3, keys, 10), (3, keys, 21))
    kernel = lower(graph, cpu.target).kernels[0]
    loads = len(re.findall(r"call .*llvm\.masked\.load", cpu.render(kernel)))
    assert 0 < loads == len(re.findall(r"vmovups\s.*\), %zmm\d+ \{%k\d\} \{z\}", cpu.assembly(kernel)))


def test_an_array_address_is_the_one_that_numpy_gives():
    x = noise((5, 7))
    assert [frame.address(view) for view in (x, x[2:], x[0, 3, ...])] == [x.ctypes.data + n for n in (0, 56, 12)]
    with pytest.raises(TypeError):
        frame.address(x[0, 0])
