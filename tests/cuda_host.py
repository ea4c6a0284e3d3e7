"""Runs a CUDA kernel's source on the host, compiled by g++, for the stand-in of CUDA's driver."""

import ctypes
import functools
import itertools
import re
import signal
import subprocess
import tempfile
from pathlib import Path

SHIM = Path(__file__).with_name("cuda_shim.h")
# Undefined behaviour, a misaligned vector included, stops the kernel.
_CHECKS = ("-fsanitize=undefined", "-fsanitize-undefined-trap-on-error", "-fno-sanitize=null,pointer-overflow,vptr")
FAULTS = {
    -1: "only some threads came to a barrier",
    signal.SIGILL: "undefined behaviour",
    signal.SIGTRAP: "undefined behaviour",
    signal.SIGFPE: "an integer division by zero",
}

_numbers = itertools.count()


class HostKernel:
    """A kernel's source as a function of the host. All that were loaded and not yet built share one call of g++."""

    unbuilt = []  # noqa: RUF012

    def __init__(self, source, capability):
        self.source, self.capability, self._library = source, capability, None
        threads, self.name, parameters = re.search(r"__launch_bounds__\((\d+).*?\) (\w+)\((.*)\) \{", source).groups()
        self.max_workgroup_size = int(threads)
        self.types = [x.rpartition(" ")[0].replace("__restrict__", "").strip() for x in parameters.split(", ")]

    def load(self):
        if self._library is None and self not in self.unbuilt:
            self.unbuilt.append(self)

    def run(self, values, workgroups, threads, dynamic_shared_bytes=0):
        """Gives 0, or a key of FAULTS, or the signal of an access out of bounds."""
        if self._library is None:
            self._build()
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self._library.poison_shared_memory()
        return _launcher().launch(self._entry, pointers, workgroups, threads, "__syncthreads" in self.source)

    def _build(self):
        # Kernels of one name may differ in their architecture, or in a test's changes.
        batch = list({x.name: x for x in [*self.unbuilt, self]}.values())
        self.unbuilt.clear()
        _launcher()  # the kernels link to it
        library = _library("".join(x._with_entry() for x in batch), "-O0", *_CHECKS)
        for kernel in batch:
            kernel._library, kernel._entry = library, library[f"enter_{kernel.name}"]

    def _with_entry(self):
        arguments = ", ".join(f"*({kind}*)p[{n}]" for n, kind in enumerate(self.types))
        entry = f'extern "C" void enter_{self.name}(void** p) {{ {self.name}({arguments}); }}'
        return f"namespace of_{self.name} {{\n{self.source}{entry}\n}}\n"


def _library(source, *options, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        # A loader takes a path that it has seen for the library that it has.
        path = Path(folder, f"{next(_numbers)}.so")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-ffp-contract=off", "-include", SHIM]
        done = subprocess.run(
            [*command, *options, "-o", path, "-xc++", "-"], input=source.encode(), capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()[:4000]
        return ctypes.CDLL(str(path), mode)


@functools.cache
def _launcher():
    # Fortified jumps refuse to change stacks.
    return _library("", "-DLAUNCHER", "-O1", "-U_FORTIFY_SOURCE", "-fcf-protection=none", mode=ctypes.RTLD_GLOBAL)
