"""NEON kernels and the native interpreter, linked into a small C program and run under qemu-user."""

import subprocess
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from kernel_harness import assert_close, graph_of, inputs_for, weights
from random_graphs import random_graph

from chervil.devices.cpu import Cpu, host, program, split_objects
from chervil.ir import build, composites, dims, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.lower import lower

N = Symbol("n")
# One block of memory, at an address that is fixed so that the image can hold pointers into itself.
BASE, ARENA_BYTES, BOARD_BYTES = 0x4000_0000_00, 1 << 24, 4096

DRIVER = """
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
long execute(long *, long);
void serve(long *, long, long);
void %(declarations)s;
static void *work(void *board) { serve(board, 1, 1L << 62); return 0; }
int main(void) {
    char *memory = mmap((void *)%(base)dL, %(size)d + %(arena)d, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    long *board = (long *)memory, *r = (long *)%(registers)dL;
    pthread_t worker;
    if (fread(memory, 1, %(size)d, stdin) != %(size)d) return 1;
    board[48] = (long)sched_yield;
    %(links)s
    pthread_create(&worker, 0, work, board);
    if (execute(r, 0) != %(start)d - 1 || r[%(needed)d] > %(arena)d || execute(r, %(start)d) != %(end)d) return 2;
    fwrite(memory, 1, %(size)d, stdout);
}
"""


def run_on_arm(graph, inputs, shapes, folder, tool, isa="neon", **choices):
    cpu = Cpu(host.target_for(isa, "aarch64-unknown-linux-gnu"))
    lowered = lower(graph, replace(cpu.target, **choices))
    plan, names = lowered.plan, [kernel.name for kernel in lowered.kernels]
    stand_ins = {name: 0x7E57 << 40 | number for number, name in enumerate(names)}
    code, image = program.Program(plan, stand_ins.__getitem__), bytearray(BOARD_BYTES)

    def place(data):
        image.extend(bytes(-len(image) % 64) + data)
        return BASE + len(image) - len(data)

    r = code.registers.copy()
    links = [f"r[{r.tolist().index(stand_ins[name])}] = (long){name};" for name in names]
    blank = [np.zeros(shape, port.type.dtype) for port, shape in zip(plan.outputs, shapes)]
    arrays = {"input": inputs, "constant": plan.constants, "output": blank}
    for buffer, register in zip(plan.buffers, code.addresses):
        if buffer.kind != "arena":
            r[register] = place(arrays[buffer.kind][buffer.place].tobytes())
    for port, array in zip(plan.inputs, inputs):
        for size, given in zip(port.type.shape, array.shape):
            if isinstance(size, Symbol):
                r[code.symbols[size]] = given
    r[[program.CODE, program.BOARD, program.THREADS]] = place(code.code.tobytes()), BASE, 2
    address = place(b"")
    r[[program.FAULT_ADDRESS, program.ARENA]] = address + 8 * program.FAULT, address + dims.ceildiv(r.nbytes, 64) * 64
    place(r.tobytes())
    place(b"")

    fields = SimpleNamespace(base=BASE, size=len(image), arena=ARENA_BYTES, registers=address, links=" ".join(links))
    fields.start, fields.end, fields.needed = code.start, len(code.code) - 1, code.arena_bytes
    fields.declarations = ", ".join(f"{name}()" for name in names)
    (folder / "main.c").write_text(DRIVER % vars(fields))
    for number, data in enumerate(split_objects(cpu.compile(lowered.kernels))):
        (folder / f"{number}.o").write_bytes(data)
    link = [tool("aarch64-linux-gnu-gcc"), "-static", "-pthread", "main.c", *folder.glob("*.o"), "-lm", "-o", "main"]
    subprocess.run(link, cwd=folder, check=True)
    after = subprocess.run([tool("qemu-aarch64"), folder / "main"], input=image, capture_output=True, check=True).stdout
    starts = (r[code.addresses[port.buffer]] - BASE for port in plan.outputs)
    return [np.frombuffer(after, x.dtype, x.size, start).reshape(x.shape) for x, start in zip(blank, starts)]


def every_schedule(x):
    def conv(y, w, stride=1, groups=1):
        return build.apply(ops.Conv(ops.Window((stride,) * 2, (1, 1), ((1, 1),) * 2), groups, True), y, w)

    dense = build.maximum(conv(x, weights(18, 3, 3, 3), stride=2), 0)
    winograd = build.elementwise("tanh", build.mul(conv(dense, weights(21, 18, 3, 3)), 0.02))
    depthwise = conv(winograd, weights(21, 1, 3, 3), groups=21)
    window = ops.Window((1, 2, 2, 1), (1,) * 4, ((0, 0), (1, 1), (1, 1), (0, 0)))
    pooled = build.apply(ops.Pool("max", (1, 3, 3, 1), window), depthwise)
    tokens = build.apply(composites.Normalize(2, 1e-5), build.reshape(pooled, (N, 30, 21)))
    attended = build.apply(composites.Attention(0.2), tokens, tokens, tokens)
    hidden = build.elementwise("gelu", build.matmul(attended, weights(21, 70)))
    return dense, winograd, depthwise, attended, hidden, build.apply(composites.Softmax(2), hidden)


def test_every_schedule(tmp_path, tool):
    graph = graph_of(every_schedule, (N, 19, 23, 3))
    inputs = inputs_for(graph, {N: 3})
    expected = evaluate(graph, inputs)
    for got, wanted in zip(run_on_arm(graph, inputs, [x.shape for x in expected], tmp_path, tool), expected):
        assert_close(got, wanted, 1e-4)


@pytest.mark.parametrize("isa", ["neon", "neondot"])
def test_products_of_bytes(isa, tmp_path, tool):
    codes = np.random.default_rng(0).choice(np.array([-128, -1, 127], np.int8), (37, 70))

    def product(x):
        return build.matmul(build.sub(build.cast(x, np.int32), 9), build.cast(build.constant(codes), np.int32))

    x = codes.T.view(np.uint8).copy()
    (got,) = run_on_arm(graph_of(product, (N, 37), dtype=np.uint8), [x], [(70, 70)], tmp_path, tool, isa)
    np.testing.assert_array_equal(got, (x.astype(int) - 9) @ codes)


def test_products_of_bfloat16(tmp_path, tool):
    w = weights(37, 70)
    graph = graph_of(lambda x: build.matmul(x, w), (N, 37))
    (x,) = inputs_for(graph, {N: 13})
    (got,) = run_on_arm(graph, [x], [(13, 70)], tmp_path, tool, "neonbf16", multiplies_bfloat16=True)
    a, b = (y.astype(ml_dtypes.bfloat16).astype(np.float32) for y in (x, w.op.array))
    assert_close(got, a @ b, 2e-6)


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs(seed, tmp_path, tool):
    case = random_graph(seed, regions=False)
    inputs = case.inputs({"n": 3, "m": 18}, special=seed % 2)
    expected = evaluate(case.graph, inputs)
    for got, wanted in zip(run_on_arm(case.graph, inputs, [x.shape for x in expected], tmp_path, tool), expected):
        assert_close(got, wanted, 1e-4)
