"""Links exported models into one C program, and runs it natively, under qemu-user or under Wine."""

import io
import os
import platform
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest

from chervil.deploy.names import identifiers
from chervil.deploy.native import files_of
from chervil.deploy.native.platforms import platform_for
from chervil.deploy.native.status import Status
from chervil.lower import lower

# The triple, the compiler and what runs its programs.
MACHINES = {
    "host": ("host", "g++", None),
    "aarch64": ("aarch64-linux-gnu", "aarch64-linux-gnu-gcc", "qemu-aarch64"),
    "armv7": ("armv7-linux-gnueabihf", "arm-linux-gnueabihf-gcc", "qemu-arm"),
    "wine": ("x86_64-windows-gnu", "x86_64-w64-mingw32-gcc-win32", "wine"),
}

_PRELUDE = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <process.h>
#include <windows.h>
#else
#include <pthread.h>
#endif

typedef struct { void (*job)(void *); void *context; } Call;
#ifdef _WIN32
static unsigned __stdcall work(void *call) { ((Call *)call)->job(((Call *)call)->context); return 0; }
#else
static void *work(void *call) { ((Call *)call)->job(((Call *)call)->context); return 0; }
#endif

static void in_two_threads(void *pool, int count, void (*job)(void *), void *context) {
    Call call = {job, context};
    if (pool || count != 2) abort();
#ifdef _WIN32
    HANDLE other = (HANDLE)_beginthreadex(0, 0, work, &call, 0, 0);
    job(context);
    WaitForSingleObject(other, INFINITE);
#else
    pthread_t other;
    pthread_create(&other, 0, work, &call);
    job(context);
    pthread_join(other, 0);
#endif
}

static FILE *in, *out;
static int64_t take_number(void) { int64_t x; if (fread(&x, 8, 1, in) != 1) abort(); return x; }
static void give_number(int64_t x) { fwrite(&x, 8, 1, out); }

static void *take(int64_t *shape) {
    for (int64_t axis = 0, rank = take_number(); axis < rank; axis++) shape[axis] = take_number();
    size_t size = take_number();
    void *data = size ? malloc(size) : 0;
    if (size && fread(data, 1, size, in) != size) abort();
    return data;
}

static void give(const void *data, int64_t size, const int64_t *shape, int rank) {
    for (int axis = 0; axis < rank; axis++) give_number(shape[axis]), size *= shape[axis];
    if (size) fwrite(data, 1, size, out);
}
"""
_SERVING = """
static void serve_{name}(void) {{
    {name}_engine *engine;
    {name}_inputs x;
    {name}_outputs y;
    chervil_status status = {name}_load("{name}.weights", &engine);
    if (status != CHERVIL_OK) fputs({name}_status_text(status), stderr), exit(status);
    for (int64_t left = take_number(); left; left--) {{
        if ({name}_set_threads(engine, left % 2 ? {threads} : 1, left % 4 == 3 ? in_two_threads : 0, 0)) abort();
        {taking}
        give_number(status = {name}_run(engine, &x, &y));
        if (status == CHERVIL_OK) {{ {giving} }}
        else fprintf(out, "%s\\n", {name}_error(engine));
    }}
    {name}_unload(engine);
}}
"""


@dataclass
class Export:
    """`inputs` and `outputs` list each port's name and type."""

    name: str
    files: dict
    inputs: list
    outputs: list
    threads: int = 2  # of every other run, the last among them: the engine's own and the program's in turn


def exported(graph, triple, name, isa=None, **choices):
    chosen = platform_for(triple, isa)
    lowered = lower(graph, replace(chosen.target, **choices))
    ports = ([(x.name, x.type) for x in each] for each in (lowered.plan.inputs, lowered.plan.outputs))
    return Export(name, files_of(lowered, chosen, name), *ports)


class Machine:
    """Builds and runs programs in one folder."""

    def __init__(self, name, tool, folder):
        self.folder = folder
        self.triple, compiler, emulator = MACHINES[name]
        if name == "host" and sys.platform == "win32":
            self.triple = "x86_64-windows-gnu"
        if name != "host" and (sys.platform != "linux" or (name == "wine" and platform.machine() != "x86_64")):
            pytest.skip("qemu-user, Wine and the cross compilers are tools of Linux")
        self._compiler = [tool(compiler), *(["-static"] if emulator else [])]
        self._libraries = ["-lm"] if "windows" in self.triple else ["-lm", "-pthread"]
        self._emulator = [tool(emulator)] if emulator else []
        self._environment = {
            "WINEPREFIX": str(folder / "wine"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml=",
        }

    def build(self, source, files, *flags, language="c"):
        for name, data in files.items():
            (self.folder / name).write_bytes(data)
        (self.folder / "main.c").write_text(source, "utf-8")
        objects = [name for name in files if name.endswith(".o")]
        command = [*self._compiler, *flags, "-x", language, "main.c", "-x", "none", *objects, *self._libraries]
        subprocess.run([*command, "-o", "main.exe"], cwd=self.folder, check=True)

    def start(self, *arguments, emulator=None):
        # Files, since Wine's server would keep a pipe open for seconds after the program.
        with open(self.folder / "log", "w+", encoding="utf-8") as log:
            command = [*(emulator or self._emulator), self.folder / "main.exe", *arguments]
            status = subprocess.call(
                command, cwd=self.folder, env=os.environ | self._environment, stdout=log, stderr=log, timeout=600
            )
            log.seek(0)
            return status, log.read()

    def run(self, requests):
        """`requests` pairs exports with lists of inputs. An answer is the outputs, or a status and a message."""
        exports = [export for export, _ in requests]
        self.build(_source(exports), {k: v for export in exports for k, v in export.files.items()})
        with open(self.folder / "in", "wb") as file:
            for _, feeds in requests:
                file.write(np.int64(len(feeds)).tobytes())
                for array in (array for feed in feeds for array in feed):
                    file.write(np.array([array.ndim, *array.shape, array.nbytes], np.int64).tobytes() + array.tobytes())
        status, log = self.start()
        assert status == 0, log
        answers = io.BytesIO((self.folder / "out").read_bytes())
        return [[_answer(answers, export) for _ in feeds] for export, feeds in requests]


def _source(exports):
    parts = [_PRELUDE]
    for export in exports:
        taking = (
            f"x.{x}.data = take({f'x.{x}.shape' if rank else 0});" for x, rank in _members(export.inputs, "input")
        )
        giving = (
            f"give(y.{y}.data, sizeof *y.{y}.data, {f'y.{y}.shape' if rank else 0}, {rank});"
            for y, rank in _members(export.outputs, "output")
        )
        parts += [f'#include "{export.name}.h"']
        parts += [_SERVING.format(**vars(export), taking=" ".join(taking), giving=" ".join(giving))]
    calls = " ".join(f"serve_{export.name}();" for export in exports)
    opening = 'in = fopen("in", "rb"), out = fopen("out", "wb");'
    return "\n".join([*parts, f"int main(void) {{ {opening} {calls} return fclose(out); }}"])


def _members(ports, role):
    return zip(identifiers([name for name, _ in ports], role), [tensor.rank for _, tensor in ports])


def _answer(file, export):
    def read(dtype, count):
        return np.frombuffer(file.read(count * np.dtype(dtype).itemsize), dtype)

    if status := Status(read(np.int64, 1)[0]):
        return status, file.readline().decode().rstrip("\n")
    arrays = []
    for _, tensor in export.outputs:
        shape = read(np.int64, tensor.rank)
        arrays.append(read(tensor.dtype, int(shape.prod())).reshape(shape))
    return arrays
