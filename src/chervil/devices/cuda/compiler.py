"""Compiles CUDA C with NVRTC, which needs no driver. A capability is a number such as 86, for 8.6."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from cuda.bindings import nvrtc

from chervil.devices.cuda import versions
from chervil.errors import DeviceError
from chervil.frozen import frozen

# Each operation rounds as IEEE 754 says. The kernel's own `fma` is the only fused one.
_EXACT = ("--fmad=false", "--prec-div=true", "--prec-sqrt=true", "--ftz=false")
_OPTIONS = ("--std=c++17", "--minimal", "--disable-warnings", *_EXACT)


@frozen
class Compiled:
    image: bytes  # what a driver loads: a cubin, or PTX with its closing zero
    ptx: str
    log: str

    @property
    def is_ptx(self) -> bool:
        return not self.image.startswith(b"\x7fELF")


def compile_source(source: str, capability: int, options: Sequence[str] = ()) -> Compiled:
    """A GPU that NVRTC does not know gets PTX, which its driver compiles."""
    known = [x for x in _capabilities() if x <= capability]
    if not known:
        raise DeviceError(f"the installed NVRTC needs sm_{min(_capabilities())} or newer, not sm_{capability}")
    is_native = capability in known
    architecture = f"--gpu-architecture={'sm' if is_native else 'compute'}_{max(known)}"
    arguments = [x.encode() for x in (architecture, *_OPTIONS, *options)]
    program = _checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(arguments), arguments)
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise DeviceError(f"NVRTC could not compile a kernel ({status.name}): {log.strip()}")
        ptx = _output(program, "PTX")
        return Compiled(_output(program, "CUBIN") if is_native else ptx, ptx.rstrip(b"\0").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _capabilities() -> list[int]:
    versions.expect_nvrtc()
    try:
        return list(_checked(*nvrtc.nvrtcGetSupportedArchs()))
    except (RuntimeError, OSError):  # the first call loads the library
        raise versions.missing_nvrtc() from None


def _output(program: Any, kind: str) -> bytes:
    output = bytearray(_checked(*getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
    _checked(*getattr(nvrtc, f"nvrtcGet{kind}")(program, output))
    return bytes(output)


def _checked(status: Any, result: Any = None) -> Any:
    if status:
        raise DeviceError(f"NVRTC failed with {status.name}")
    return result
