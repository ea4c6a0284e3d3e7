"""The triples that an export takes, and the instruction sets of each."""

import re
from dataclasses import replace

from chervil.devices.cpu import host, llvm
from chervil.errors import InputError
from chervil.frozen import frozen
from chervil.ir.target import CpuTarget

# By architecture and system: the triple that LLVM is given, with the oldest release unless the user names one.
_TRIPLES = {
    ("x86_64", "linux"): "x86_64-unknown-linux-gnu",
    ("aarch64", "linux"): "aarch64-unknown-linux-gnu",
    ("armv7", "linux"): "armv7a-unknown-linux-gnueabihf",
    ("x86_64", "android"): "x86_64-unknown-linux-android21",
    ("aarch64", "android"): "aarch64-unknown-linux-android21",
    ("armv7", "android"): "armv7a-unknown-linux-androideabi21",
    ("x86_64", "macos"): "x86_64-apple-macosx10.13",
    ("aarch64", "macos"): "arm64-apple-macosx11.0",
    ("aarch64", "ios"): "arm64-apple-ios12.0",
    ("x86_64", "simulator"): "x86_64-apple-ios12.0-simulator",
    ("aarch64", "simulator"): "arm64-apple-ios14.0-simulator",
    ("x86_64", "windows"): "x86_64-pc-windows-msvc",
    ("aarch64", "windows"): "aarch64-pc-windows-msvc",
    ("x86_64", "mingw"): "x86_64-w64-windows-gnu",
    ("aarch64", "mingw"): "aarch64-w64-windows-gnu",
}
# How compilers and their users spell them.
_ARCHITECTURES = {"x86_64": "x86_64|amd64|x64", "aarch64": "aarch64|arm64", "armv7": "arm|armv7[al]?|thumbv7neon"}
_RELEASE = r"([0-9]{1,2}(?:\.[0-9]{1,2}){0,2})?"
_SYSTEMS = {
    "linux": "linux(?:-(?:gnu|musl)(?:eabihf)?)?",
    "android": "(?:linux-)?android(?:eabi)?([0-9]{2})?",
    "macos": f"darwin[0-9.]*|macosx?{_RELEASE}",
    "ios": f"ios{_RELEASE}",
    "simulator": f"ios{_RELEASE}-sim(?:ulator)?",
    "windows": "windows(?:-msvc)?",
    "mingw": "windows-gnu(?:llvm)?|mingw32",
}
_EXAMPLES = (
    "x86_64-linux-gnu, aarch64-linux-gnu, armv7-linux-gnueabihf, aarch64-linux-android, arm64-apple-macos, "
    "arm64-apple-ios, x86_64-windows-msvc or x86_64-windows-gnu"
)
_BASELINES = {"x86_64": "+sse2", "aarch64": "+neon", "armv7": "+vfp3d16,-neon"}


@frozen
class Platform:
    architecture: str
    system: str  # linux, android, apple or windows
    target: CpuTarget
    baseline: str  # the features that every processor of the architecture has

    @property
    def max_bytes(self) -> int:
        """Of one block of memory, with space for its alignment."""
        return 2**31 - 256 if self.architecture == "armv7" else 2**62

    def object_file(self, name: str) -> str:
        return f"{name}.obj" if self.target.triple.endswith("msvc") else f"{name}.o"


def platform_for(spelled: str, isa: str | None = None) -> Platform:
    architecture, system, triple = _parsed(llvm.host()[0].removesuffix("-elf") if spelled == "host" else spelled)
    choices = _instruction_sets(architecture, system)
    if isa is not None and isa not in choices:
        raise InputError(f"{spelled} has no instruction set {isa!r}; it has {', '.join(choices)}")
    if architecture == "armv7":
        features = "+neon,+use-misched"  # LLVM's older scheduler spills the register tile
        neon = host.target_for("neon", triple, "cortex-a7", cache_bytes=256 << 10)
        target = replace(neon, features=features, vector_registers=16, converts_float16=False)
    else:
        target = host.target_for(isa or _default_isa(architecture, system), triple)
    target = replace(target, has_host_functions=False)
    families = {"macos": "apple", "ios": "apple", "simulator": "apple", "mingw": "windows"}
    return Platform(architecture, families.get(system, system), target, _BASELINES[architecture])


def _parsed(spelled: str) -> tuple[str, str, str]:
    for (architecture, system), triple in _TRIPLES.items():
        vendor = "(?:(?:unknown|none|pc|w64|apple|alpine|conda|redhat|suse)-)?"
        if match := re.fullmatch(f"(?:{_ARCHITECTURES[architecture]})-{vendor}(?:{_SYSTEMS[system]})", spelled.lower()):
            release = match[1] if match.lastindex else None
            return architecture, system, re.sub(r"[0-9.]+(?=(-simulator)?$)", release, triple) if release else triple
    raise InputError(f"there is no target {spelled!r}; expected web, openvx, host, or a triple such as {_EXAMPLES}")


def _instruction_sets(architecture: str, system: str) -> tuple[str, ...]:
    """Only those that the exported code can look for when it loads."""
    if architecture == "armv7" or (architecture == "aarch64" and system in ("windows", "mingw")):
        return ("neon",)
    return tuple(isa for isa in host.instruction_sets_of(architecture) if isa != "amx")  # which the system must grant


def _default_isa(architecture: str, system: str) -> str:
    if architecture == "aarch64":
        return "neondot" if system == "macos" else "neon"
    # Emulators and simulators may lack AVX2.
    return "sse2" if system in ("android", "simulator") else "avx2"
