"""The life of an exported engine's own thread pool. test_native_runs.py checks its answers on every machine."""

import shutil
import sys

import pytest
from kernel_harness import graph_of
from native_programs import Machine, exported
from selection import exhaustive

from chervil.ir import build
from chervil.ir.dims import Symbol

# The linker sends the engine's calls of tanf and of the function that starts a thread through this program.
SOURCE = r"""
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "net.h"
#define EXPECT(x) if (!(x)) printf("line %d: %s\n", __LINE__, #x), exit(1)
#define LENGTH 50000

static _Atomic int alive, allowed = 99, arrived, awaited, turn;
static _Thread_local int last_turn;
static void *(*worker)(void *);
static void *counted(void *pool) { worker(pool); alive--; return 0; }

#ifdef _WIN32
#include <windows.h>
HANDLE __real_CreateThread(void *, size_t, void *(*)(void *), void *, DWORD, DWORD *);
HANDLE __wrap_CreateThread(void *security, size_t stack, void *(*start)(void *), void *pool, DWORD flags, DWORD *id) {
    if (alive == allowed) return 0;
    if (!alive++) worker = start;
    return __real_CreateThread(security, stack, counted, pool, flags, id);
}
static double cpu_seconds(void) {
    FILETIME unused, kernel, user;
    GetProcessTimes(GetCurrentProcess(), &unused, &unused, &kernel, &user);
    return (kernel.dwLowDateTime + user.dwLowDateTime) * 1e-7;
}
#else
#include <errno.h>
#include <sys/wait.h>
#include <time.h>
int __real_pthread_create(void *, void *, void *(*)(void *), void *);
int __wrap_pthread_create(void *thread, void *attributes, void *(*start)(void *), void *pool) {
    if (alive == allowed) return EAGAIN;
    if (!alive++) worker = start;
    return __real_pthread_create(thread, attributes, counted, pool);
}
static double cpu_seconds(void) { return (double)clock() / CLOCKS_PER_SEC; }
#endif

/* No thread passes until all have taken a task. The sum depends on the thread's rounding mode. */
float __wrap_tanf(float x) {
    if (last_turn != turn) last_turn = turn, arrived++;
    for (int patience = 20000; arrived < awaited; usleep(1000)) EXPECT(patience--);
    return x + 0.1f;
}

static float x[LENGTH], right[LENGTH];
static net_engine *e;
static net_inputs inputs = {{x, {LENGTH}}};
static net_outputs outputs;

static void runs_on(int threads) {
    turn++, arrived = 0, awaited = threads;
    EXPECT(net_run(e, &inputs, &outputs) == CHERVIL_OK && arrived == threads);
    for (int i = 0; i < LENGTH; i++) right[i] = __wrap_tanf(x[i]);
    EXPECT(!memcmp(outputs.output0.data, right, sizeof right));
}

static void in_turn(void *pool, int count, void (*job)(void *), void *context) { while (count--) job(context); }

int main(void) {
    for (int i = 0; i < LENGTH; i++) x[i] = i;
    EXPECT(net_load("net.weights", &e) == CHERVIL_OK && alive == 0);
    for (int threads = 4; threads; threads--) {
        EXPECT(net_set_threads(e, threads, NULL, NULL) == CHERVIL_OK && alive == threads - 1);
        runs_on(threads), runs_on(threads);
    }

    /* The workers go to sleep, and the next run wakes them. */
    EXPECT(net_set_threads(e, 3, NULL, NULL) == CHERVIL_OK);
    runs_on(3);
    int sleeps = 0;
    for (int patience = 100; !sleeps && patience; patience--) {
        double before = cpu_seconds();
        usleep(100000);
        sleeps = cpu_seconds() - before < 0.002;
    }
    EXPECT(sleeps);
    runs_on(3);

    /* They round as the caller does. */
    fesetround(FE_TOWARDZERO), runs_on(3);
    fesetround(FE_TONEAREST), runs_on(3);

#ifdef FORKS
    for (int runs = 0, status; runs < 2; runs++) {
        if (!fork()) {
            alive = 0;
            if (runs) {
                allowed = 1;
                EXPECT(net_run(e, &inputs, &outputs) == CHERVIL_ERROR_THREADS && strstr(net_error(e), "thread"));
                allowed = 2;
                runs_on(3), runs_on(3);
            }
            net_unload(e);
            _exit(alive);
        }
        EXPECT(wait(&status) > 0 && status == 0);
    }
#endif

    /* A wrong argument changes nothing, and a thread that does not start leaves the engine with one. */
    EXPECT(net_set_threads(e, 257, NULL, NULL) == CHERVIL_ERROR_ARGUMENT && alive == 2);
    allowed = 2;
    EXPECT(net_set_threads(e, 4, NULL, NULL) == CHERVIL_ERROR_THREADS && alive == 0);
    runs_on(1);

    EXPECT(net_set_threads(e, 2, NULL, NULL) == CHERVIL_OK && net_set_threads(e, 2, in_turn, NULL) == CHERVIL_OK);
    EXPECT(alive == 0 && net_set_threads(e, 3, NULL, NULL) == CHERVIL_OK);
    runs_on(3);
    net_unload(e);
    return alive;
}
"""


def tangent(triple):
    return exported(graph_of(lambda x: build.elementwise("tan", x), (Symbol("n"),)), triple, "net").files


@pytest.mark.skipif(sys.platform != "linux", reason="it needs GNU ld's --wrap, and AddressSanitizer")
@pytest.mark.parametrize("on", ["host", "aarch64", "armv7", exhaustive("wine")])
def test_workers_start_work_sleep_and_end(on, tool, tmp_path):
    machine = Machine(on, tool, tmp_path)
    flags = ["-Wl,--wrap=tanf", f"-Wl,--wrap={'CreateThread' if on == 'wine' else 'pthread_create'}"]
    # qemu-user cannot start a thread in the child of a fork.
    flags += ["-DFORKS", "-fsanitize=address", "-no-pie"] if on == "host" else []
    machine.build(SOURCE, tangent(machine.triple), *flags)
    status, log = machine.start()
    shutil.rmtree(tmp_path / "wine", ignore_errors=True)
    assert status == 0, log


def test_a_static_link_has_threads_through_the_header(tool, tmp_path):
    """A program that does not include it stands in for an old glibc without -pthread."""
    machine = Machine("aarch64", tool, tmp_path)
    files = tangent(machine.triple)
    declarations = "int net_load(const char *, void *), net_set_threads(void *, int, void *, void *);"
    main = 'int main(void) { void *e; return net_load("net.weights", (void *)&e) | net_set_threads(e, 2, 0, 0); }'
    for prelude, status in (('#include "net.h"', 0), (declarations, 10)):
        machine.build(f"{prelude}\n{main}", files, "-Wl,--gc-sections")
        assert machine.start() == (status, "")
