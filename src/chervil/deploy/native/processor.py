"""Writes `processor_fits`, the exported code's test of whether this processor has the kernels' instruction set."""

from collections.abc import Mapping, Sequence

from chervil.deploy.native.platforms import Platform
from chervil.deploy.native.tables import text_constant
from chervil.devices.cpu.system import ARM_FEATURES

_EAX, _EBX, _ECX = range(3)
# CPUID's leaf, subleaf, register and bit.
_CPUID = {
    "fma": (1, 0, _ECX, 12),
    "osxsave": (1, 0, _ECX, 27),
    "avx": (1, 0, _ECX, 28),
    "f16c": (1, 0, _ECX, 29),
    "bmi": (7, 0, _EBX, 3),
    "avx2": (7, 0, _EBX, 5),
    "bmi2": (7, 0, _EBX, 8),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11),
    "avxvnni": (7, 1, _EAX, 4),
    "avx512bf16": (7, 1, _EAX, 5),
}
# `cpuid(leaf, subleaf, words)` as bytes, since llvmlite has an assembler only for the machine that it runs on.
_CPUID_CODE = (
    "53",  # push rbx
    "49 89 d0",  # mov r8, rdx
    "89 f8",  # mov eax, edi
    "89 f1",  # mov ecx, esi
    "0f a2",  # cpuid
    "41 89 00",  # mov [r8], eax
    "41 89 58 04",  # mov [r8 + 4], ebx
    "41 89 48 08",  # mov [r8 + 8], ecx
    "5b",  # pop rbx
    "c3",  # ret
)
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# Linux's word of capabilities, and the bit in it.
_HWCAPS = {"neon": (_AT_HWCAP, 12), "dotprod": (_AT_HWCAP, 20), "bf16": (_AT_HWCAP2, 14), "i8mm": (_AT_HWCAP2, 13)}
_TEST = """%{name}.word = {call}
%{name}.bits = and i32 %{name}.word, {mask}
%{name}.set = icmp eq i32 %{name}.bits, {mask}
br i1 %{name}.set, label %{name}, label %lacking
{name}:"""


def check_source(platform: Platform) -> str:
    features = platform.target.features.replace("+", "").split(",")
    given = {platform.baseline.removeprefix("+"), "use-misched"}  # a compiler option, not a processor's feature
    if platform.target.triple.startswith("arm64-apple-macos"):
        given.add("dotprod")
    needed = [feature for feature in features if feature not in given]
    if not needed:
        return _function({})
    if platform.architecture == "x86_64":
        return _x86(["osxsave", *needed])
    return _apple(needed) if platform.system == "apple" else _linux(needed)


def _x86(features: Sequence[str]) -> str:
    tests = {}
    for feature in features:
        leaf, subleaf, register, bit = _CPUID[feature]
        tests[feature] = f"call i32 @cpuid_word(i32 {leaf}, i32 {subleaf}, i32 {register})", 1 << bit
    # The system must also save the wider registers. Only with OSXSAVE may it be asked.
    tests["saved"] = "call i32 @saved_registers()", 0xE6 if "avx512f" in features else 0x06
    code = bytes.fromhex(" ".join(_CPUID_CODE))
    prologue = f"[{len(code)} x i8] [{', '.join(f'i8 {byte}' for byte in code)}]"
    return f"""{_function(tests)}
define internal x86_64_sysvcc void @cpuid(i32, i32, ptr) naked noinline nounwind prologue {prologue} {{
  unreachable
}}
define internal i32 @cpuid_word(i32 %leaf, i32 %subleaf, i32 %register) #1 {{
  %words = alloca [3 x i32]
  call x86_64_sysvcc void @cpuid(i32 %leaf, i32 %subleaf, ptr %words)
  %word.at = getelementptr i32, ptr %words, i32 %register
  %word = load i32, ptr %word.at
  ret i32 %word
}}
define internal i32 @saved_registers() #1 "target-features"="+xsave" {{
  %wide = call i64 @llvm.x86.xgetbv(i32 0)
  %word = trunc i64 %wide to i32
  ret i32 %word
}}
declare i64 @llvm.x86.xgetbv(i32)
"""


def _linux(features: Sequence[str]) -> str:
    tests = {x: (f"call i32 @capabilities(i32 {_HWCAPS[x][0]})", 1 << _HWCAPS[x][1]) for x in features}
    return f"""{_function(tests)}
define internal i32 @capabilities(i32 %which) #1 {{
  %long = inttoptr i32 %which to ptr
  %found = call ptr @getauxval(ptr %long)
  %word = ptrtoint ptr %found to i32
  ret i32 %word
}}
declare ptr @getauxval(ptr)
"""


def _apple(features: Sequence[str]) -> str:
    tests = {feature: (f"call i32 @system_flag(ptr @sysctl.{feature})", 1) for feature in features}
    names = "\n".join(text_constant(f"sysctl.{feature}", ARM_FEATURES[feature][1]) for feature in features)
    return f"""{_function(tests)}
{names}
define internal i32 @system_flag(ptr %name) #1 {{
  %flag.at = alloca i32
  %size.at = alloca i64
  store i32 0, ptr %flag.at
  store i64 4, ptr %size.at
  call i32 @sysctlbyname(ptr %name, ptr %flag.at, ptr %size.at, ptr null, i64 0)
  %flag = load i32, ptr %flag.at
  ret i32 %flag
}}
declare i32 @sysctlbyname(ptr, ptr, ptr, ptr, i64)
"""


def _function(tests: Mapping[str, tuple[str, int]]) -> str:
    """Each call's result must have the bits of its mask. The first that lacks one ends the test."""
    lines = [_TEST.format(name=name, call=call, mask=mask) for name, (call, mask) in tests.items()]
    return "\n".join(["define internal i1 @processor_fits() #1 {", *lines, "ret i1 1", "lacking:", "ret i1 0", "}"])
