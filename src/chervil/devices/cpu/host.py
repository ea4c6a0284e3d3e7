"""What this machine's processor is, and how much of it this process may use."""

import functools
import math
import os
import sys
from dataclasses import replace
from pathlib import Path

from chervil.devices.cpu import llvm, system
from chervil.errors import DeviceError
from chervil.ir.target.cpu import CpuTarget
from chervil.ir.target.matrix import (
    AMX_BFLOAT16,
    AMX_UINT8,
    DOT_BFLOAT16,
    DOT_INT8,
    DOT_UINT8,
    DOT_UINT8_SMALL,
    MMLA_INT8,
)

_AVX2 = ("sse2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_AVX512_BF16 = (*_AVX512, "avx512vnni", "avx512bf16")
# Best first: the architecture, the features, the bytes of a vector, the vector registers, and the microkernels.
_INSTRUCTION_SETS = {
    "amx": ("x86_64", (*_AVX512_BF16, "amx-tile", "amx-int8", "amx-bf16"), 64, 32, (DOT_UINT8, DOT_BFLOAT16)),
    "avx512bf16": ("x86_64", _AVX512_BF16, 64, 32, (DOT_UINT8, DOT_BFLOAT16)),
    "avx512vnni": ("x86_64", (*_AVX512, "avx512vnni"), 64, 32, (DOT_UINT8,)),
    "avx512": ("x86_64", _AVX512, 64, 32, (DOT_UINT8_SMALL,)),
    "avxvnni": ("x86_64", (*_AVX2, "avxvnni"), 32, 16, (DOT_UINT8,)),
    "avx2": ("x86_64", _AVX2, 32, 16, (DOT_UINT8_SMALL,)),
    "sse2": ("x86_64", ("sse2",), 16, 16, ()),
    "neoni8mm": ("aarch64", ("neon", "dotprod", "bf16", "i8mm"), 16, 32, (DOT_INT8, DOT_BFLOAT16)),
    "neonbf16": ("aarch64", ("neon", "dotprod", "bf16"), 16, 32, (DOT_INT8, DOT_BFLOAT16)),
    "neondot": ("aarch64", ("neon", "dotprod"), 16, 32, (DOT_INT8,)),
    "neon": ("aarch64", ("neon",), 16, 32, ()),
}
_MATRIX_UNITS = {"amx": (AMX_UINT8, AMX_BFLOAT16), "neoni8mm": (MMLA_INT8,)}
_DEFAULT_CACHE_BYTES = 512 * 1024


def target_for(isa: str, triple: str, cpu: str = "generic", cache_bytes: int = _DEFAULT_CACHE_BYTES) -> CpuTarget:
    """Only the set's own features are on, so the code runs on every processor that has the set."""
    _, features, vector_bytes, registers, microkernels = _INSTRUCTION_SETS[isa]
    if cpu == "generic":  # for a processor that it does not know, LLVM orders the register tile so that it spills
        cpu = "neoverse-n1" if "neon" in features else "skylake"
    flags = ",".join(f"+{feature}" for feature in features)
    return CpuTarget(
        isa=isa,
        triple=triple,
        cpu=cpu,
        features=flags,
        vector_bytes=vector_bytes,
        vector_registers=registers,
        cache_bytes=cache_bytes,
        converts_float16=isa != "sse2",
        microkernels=microkernels,
        matrix_units=_MATRIX_UNITS.get(isa, ()),
    )


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, best first."""
    triple, _, features = llvm.host()
    present = features | {"sse2", "neon"}  # each is a part of its architecture
    architecture = triple.split("-")[0].replace("arm64", "aarch64")
    if architecture == "aarch64":
        present |= system.arm_features()
    if "amx-tile" in present and not system.enable_amx():
        present.remove("amx-tile")
    return tuple(isa for isa in instruction_sets_of(architecture) if {*_INSTRUCTION_SETS[isa][1]} <= present)


def instruction_sets_of(architecture: str) -> tuple[str, ...]:
    return tuple(isa for isa, (own, *_) in _INSTRUCTION_SETS.items() if own == architecture)


def host_target() -> CpuTarget:
    triple, cpu, _ = llvm.host()
    if not (available := instruction_sets()):
        raise DeviceError(f"the CPU device needs x86-64 or 64-bit Arm, and this is {triple}")
    isa = os.environ.get("CHERVIL_CPU_ISA") or available[0]
    if isa not in available:
        raise DeviceError(f"CHERVIL_CPU_ISA is {isa!r}, but this processor runs only {', '.join(available)}")
    cache = system.private_cache_bytes() or _DEFAULT_CACHE_BYTES
    target = target_for(isa, triple, cpu, min(max(cache, _DEFAULT_CACHE_BYTES // 2), 4 * _DEFAULT_CACHE_BYTES))
    # Unrolling costs compile time. It gains nothing where one step's FMAs leave issue slots for the loop's counters.
    return replace(target, unroll=1 if target.vector_bytes == 64 or cpu.startswith("znver") else 2)


def usable_cores() -> int:
    """What the affinity mask and the container's quota allow."""
    quotas = system.cpu_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")) if sys.platform == "linux" else ()
    return max(1, min([system.cores_in_mask() or os.cpu_count() or 1, *map(math.ceil, quotas)]))
