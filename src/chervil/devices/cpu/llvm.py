"""The only module that talks to llvmlite."""

import ctypes
import functools
import mmap
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import llvmlite.binding as binding

from chervil.errors import DeviceError
from chervil.forking import llvm_guard
from chervil.ir.target import CpuTarget

# From this size of weights on, dropping LLVM's pages is worth the milliseconds that it takes to fetch them again.
LARGE_WEIGHTS = 16 << 20
_C_MATH = "acos acosh asin asinh atan atanh ceil cos cosh erf exp floor fmod log log1p pow rint sin sinh tan tanh"
_READ_ONLY_MAPPING = rb"(?m)^(\w+)-(\w+) r-.p .*/libllvmlite\.so\n(?:.*\n)*?Anonymous: +(\d+) kB"

_idle_machines: dict[str, list[Any]] = {}


def host() -> tuple[str, str, set[str]]:
    """The process's triple, the processor's name and its features."""
    try:
        features = {name for name, present in binding.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot ask every operating system
        features = set()
    return _process_triple(), binding.get_host_cpu_name(), features


def compile_object(source: str, target: CpuTarget) -> bytes:
    return object_job(source, target)()


def object_job(source: str, target: CpuTarget) -> Callable[[], bytes]:
    """Parses the source, and returns the slow part, which any number of threads may run at once."""
    with _borrowed_machine(target) as machine:
        return partial(_emit, _module(source, machine), target)


def assembly(source: str, target: CpuTarget) -> str:
    machine = _machine(target)
    return str(machine.emit_assembly(_module(source, machine)))


class JitLibrary:
    """Object files, linked into this process for as long as this lives."""

    def __init__(self, objects: Sequence[bytes], names: Iterable[str], target: CpuTarget) -> None:
        _load_c_math()
        # JITLink keeps code within reach of its constants. llvmlite has none for Windows.
        linker = binding.create_lljit_compiler(_machine(target), use_jit_link=sys.platform != "win32")
        builder = binding.JITLibraryBuilder().add_current_process()
        for name, address in _windows_c_math().items():
            builder.import_symbol(name, address)
        for data in objects:
            builder.add_object_img(data)
        for name in names:
            builder.export_symbol(name)
        try:
            self._linked = builder.link(linker, "chervil")
        except RuntimeError as error:
            raise DeviceError(f"the compiled code does not link: {error}") from None
        weakref.finalize(self, _unlink, self._linked, linker).atexit = False

    def address(self, name: str) -> int:
        return int(self._linked[name])


def drop_pages() -> None:
    """Give Linux back LLVM's code and tables, about 40 MB. They return from the file when they are next touched."""
    if sys.platform == "linux":
        for address, size in _unmodified_mappings():
            ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


@functools.cache
def _unmodified_mappings() -> list[tuple[int, int]]:
    """Not those that the loader relocated: their changes would be lost."""
    try:
        with open("/proc/self/smaps", "rb") as file:
            mappings = re.findall(_READ_ONLY_MAPPING, file.read())
    except OSError:
        return []
    return [(int(start, 16), int(end, 16) - int(start, 16)) for start, end, modified in mappings if modified == b"0"]


def _process_triple() -> str:
    triple: str = binding.get_process_triple()
    if sys.platform == "win32":
        return f"{triple}-elf"  # the older linker ends the process if COFF's sections do not lie in order
    return re.sub(r"darwin[0-9.]+$", "darwin20", triple)  # or each update of macOS would outdate saved engines


def _unlink(linked: Any, linker: Any) -> None:
    linked.close()  # it must go before its linker
    linker.close()


@functools.cache
def _initialize(every_target: bool) -> None:
    if every_target:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    else:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()


@functools.cache
def _load_c_math() -> None:
    if sys.platform == "linux":  # Python may have it only through a module, where the linker does not look
        ctypes.CDLL("libm.so.6" if "gnu" in binding.get_process_triple() else None, ctypes.RTLD_GLOBAL)


@functools.cache
def _windows_c_math() -> dict[str, int]:
    """Older libraries in the process have functions of the same names, and the linker would take the first."""
    if sys.platform != "win32":
        return {}
    library = ctypes.CDLL("ucrtbase")
    names = (name + suffix for name in _C_MATH.split() for suffix in ("", "f"))
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names}


@contextmanager
def _borrowed_machine(target: CpuTarget) -> Iterator[Any]:
    """A target machine keeps tables that take milliseconds to build, and serves one thread at a time."""
    idle = _idle_machines.setdefault(target.triple + target.features, [])
    try:
        machine = idle.pop()
    except IndexError:
        machine = _machine(target)
    yield machine
    idle.append(machine)


def _emit(module: Any, target: CpuTarget) -> bytes:
    """`emit_object` without llvmlite's lock. That guards LLVM's global context, and each module here has its own."""
    library = binding.ffi.lib
    with _borrowed_machine(target) as machine, binding.ffi.OutputString() as error:
        with llvm_guard.unlocked_calls:
            buffer = library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise DeviceError(f"LLVM could not generate code: {error}")
    code = ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    library.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def _machine(target: CpuTarget) -> Any:
    _initialize(target.triple != _process_triple())
    architecture = binding.Target.from_triple(target.triple)
    # The older linker may put constants gigabytes from their code. WebAssembly's object is run without being linked.
    is_far = target.triple.endswith("-elf")
    relocation = "static" if is_far or target.triple.startswith("wasm") else "pic"
    model = "large" if is_far else "small"
    return architecture.create_target_machine("", target.features, opt=2, reloc=relocation, codemodel=model)


def _module(source: str, machine: Any) -> Any:
    module = binding.parse_assembly(source, binding.create_context())  # its own context, which is freed with it
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    if os.environ.get("CHERVIL_VERIFY_KERNELS"):
        module.verify()
    # Kernels arrive vectorised and unrolled. They need only their variables in registers.
    passes = binding.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=1)))
    return module
