"""Runs a CUDA kernel's source on the host, compiled by g++, for the stand-in of CUDA's driver."""

import ctypes
import functools
import itertools
import re
import signal
import subprocess
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from cuda_ptx import DECLARATIONS, OPCODES, translate

SHIM, LAUNCHER = Path(__file__).with_name("cuda_shim.h"), Path(__file__).with_name("cuda_launcher.cpp")
# Undefined behaviour, a misaligned vector included, stops the kernel.
_CHECKS = ("-fsanitize=undefined", "-fsanitize-undefined-trap-on-error", "-fno-sanitize=null,pointer-overflow,vptr")
FAULTS = {
    -1: "only some threads came to a barrier",
    -2: "only some threads of a warp came to a warp-level instruction",
    -3: "a mask names only some threads of a warp",
    -4: "an address of ldmatrix or cp.async is outside shared memory",
    -5: "an address of ldmatrix or cp.async is misaligned",
    -6: "a thread exited before its cp.async had landed",
    -7: "two pending cp.async of a thread have one destination",
    -8: "the src-size of a cp.async is over its cp-size",
    -9: "a thread has more pending cp.async than the stand-in can hold",
    signal.SIGILL: "undefined behaviour",
    signal.SIGTRAP: "undefined behaviour",
    signal.SIGFPE: "an integer division by zero",
}
_NEEDS_FIBRES = re.compile(r"__sync|__shfl|\.sync\.|cp\.async")
_DYNAMIC_SHARED = re.compile(r"extern __shared__ (?:__align__\(\d+\) )?([\w ]+) (\w+)\[\];")

_numbers = itertools.count()
_lock = threading.Lock()  # the launcher runs one grid at a time


class HostKernel:
    """A kernel's source as a function of the host. All that were loaded and not yet built share one call of g++."""

    unbuilt = []  # noqa: RUF012

    def __init__(self, source, capability):
        self.source, self.capability, self._library = source, capability, None
        threads, self.name, parameters = re.search(r"__launch_bounds__\((\d+).*?\) (\w+)\((.*)\) \{", source).groups()
        self.max_workgroup_size = int(threads)
        self.types = [x.rpartition(" ")[0].replace("__restrict__", "").strip() for x in parameters.split(", ")]
        self._needs_fibres = bool(_NEEDS_FIBRES.search(source))

    def load(self):
        if self._library is None and self not in self.unbuilt:
            self._host_source = self._translate()
            self.unbuilt.append(self)

    def run(self, values, workgroups, threads, dynamic_shared_bytes=0):
        """Gives 0, or a key of FAULTS, or the signal of an access out of bounds."""
        with _lock:
            if self._library is None:
                self._build()
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            sizes = workgroups, threads, dynamic_shared_bytes
            return _launcher().launch(self._entry, pointers, *sizes, self._needs_fibres)

    def _build(self):
        self.load()
        # Kernels of one name may differ in their architecture, or in a test's changes.
        batch = list({x.name: x for x in [*self.unbuilt, self]}.values())
        self.unbuilt.clear()
        _launcher()  # the kernels link to it
        library = _library(DECLARATIONS + "".join(x._host_source for x in batch), "-O0", *_CHECKS)
        for kernel in batch:
            kernel._library, kernel._entry = library, library[f"launch_{kernel.name}"]

    def _translate(self):
        name, arguments = self.name, ", ".join(f"*({kind}*)p[{n}]" for n, kind in enumerate(self.types))
        source = _DYNAMIC_SHARED.sub(r"\1*& \2 = (\1*&)dynamic_shared_memory;", translate(self.source))
        # The linker marks both ends of a section, here that of the kernel's static shared arrays.
        return f"""#define SHARED_SECTION "shared_{name}"
namespace of_{name} {{
{source}
__shared__ char no_shared_memory[0] __attribute__((used));
extern "C" __attribute__((visibility("hidden"))) char __start_shared_{name}[], __stop_shared_{name}[];
static void enter(void** p) {{ {name}({arguments}); }}
extern "C" {{ void* launch_{name}[] = {{(void*)enter, __start_shared_{name}, __stop_shared_{name}}}; }}
}}
#undef SHARED_SECTION
"""


def counters():
    """What all kernels have executed so far. Subtract an earlier result to get what ran in between.

    The keys are each opcode, each opcode's first word ("mma", "ldmatrix"), and "ldmatrix bank conflicts" and
    "cp.async bank conflicts", which count the extra passes. A warp-level instruction counts once for its warp.
    """
    counts = Counter()
    for opcode, count in zip(OPCODES, _variable(ctypes.c_longlong * len(OPCODES), "executed")):
        counts.update({opcode: count, re.match(r"cp\.async|\w+", opcode)[0]: count})
    counts["ldmatrix bank conflicts"] = _variable(ctypes.c_longlong, "ldmatrix_conflicts").value
    counts["cp.async bank conflicts"] = _variable(ctypes.c_longlong, "copy_conflicts").value
    return +counts


@contextmanager
def faulty(text):
    """Instructions whose opcode contains the text give slightly wrong results, in kernels that run meanwhile.

    An mma swaps B[0, 0] and B[1, 0], an ldmatrix swaps its first two rows, and any other flips a bit.
    """
    assert any(text in opcode for opcode in OPCODES), f"no opcode contains {text!r}"
    flags = _variable(ctypes.c_bool * len(OPCODES), "is_faulty")
    before = list(flags)
    flags[:] = [flag or text in opcode for flag, opcode in zip(before, OPCODES)]
    try:
        yield
    finally:
        flags[:] = before


def _variable(kind, name):
    return kind.in_dll(_launcher(), f"ptx_{name}")


def _library(source, *options, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        # A loader takes a path that it has seen for the library that it has.
        path = Path(folder, f"{next(_numbers)}.so")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-include", SHIM, "-Wl,-Bsymbolic"]
        done = subprocess.run(
            [*command, "-ffp-contract=off", *options, "-o", path, "-xc++", "-"],
            input=source.encode(),
            capture_output=True,
        )
        assert done.returncode == 0, done.stderr.decode()[:4000]
        return ctypes.CDLL(str(path), mode)


@functools.cache
def _launcher():
    # Fortified or protected jumps refuse to change stacks.
    options = "-O2", "-march=native", "-fno-semantic-interposition", "-U_FORTIFY_SOURCE", "-fcf-protection=none"
    return _library(f'#include "{LAUNCHER}"', *options, mode=ctypes.RTLD_GLOBAL)
