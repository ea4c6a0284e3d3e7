"""What the thread pool needs from the system and the processor: threads, and the floating-point mode.

glibc before 2.34 has threads in a library of their own. On Linux the object's references to them are therefore weak,
so that a program which starts none links without it.
"""

from pathlib import Path

from chervil.deploy.native.platforms import Platform

# Each takes so many pointers, and returns an int.
_PTHREAD_FUNCTIONS = {
    "pthread_create": 4,
    "pthread_join": 2,
    "pthread_mutex_init": 2,
    "pthread_mutex_destroy": 1,
    "pthread_mutex_lock": 1,
    "pthread_mutex_unlock": 1,
    "pthread_cond_init": 2,
    "pthread_cond_destroy": 1,
    "pthread_cond_wait": 2,
    "pthread_cond_broadcast": 1,
}
_STRONG_REFERENCES = """
/* The object refers to POSIX threads weakly, so that it links without -pthread where glibc is older than 2.34.
 * Everywhere else it needs these strong references, or a static link would leave the functions out. */
#if defined(__GNUC__) && (!defined(__GLIBC__) || __GLIBC__ > 2 || __GLIBC_MINOR__ >= 34 || defined(_REENTRANT))
__asm__(".pushsection .data\\n.balign 8\\n"
{directives}
        ".popsection");
#endif
"""
# How to read the control register into %word, and to write it from %mode; and its bits that are not exception flags.
_FLOAT_CONTROLS = {
    "x86_64": (
        "%at = alloca i32\ncall void @llvm.x86.sse.stmxcsr(ptr %at)\n%word = load i32, ptr %at",
        "%at = alloca i32\nstore i32 %mode, ptr %at\ncall void @llvm.x86.sse.ldmxcsr(ptr %at)",
        0xFFC0,
    ),
    "aarch64": (
        "%wide = call i64 @llvm.aarch64.get.fpcr()\n%word = trunc i64 %wide to i32",
        "%wide = zext i32 %mode to i64\ncall void @llvm.aarch64.set.fpcr(i64 %wide)",
        0x07FFFFFF,
    ),
    "armv7": ("%word = call i32 @llvm.arm.get.fpscr()", "call void @llvm.arm.set.fpscr(i32 %mode)", 0x07FFFF00),
}


def system_source(platform: Platform) -> str:
    if platform.system == "windows":
        threads = [Path(__file__).with_name("windows.ll").read_text("ascii")]
    else:
        threads = [Path(__file__).with_name("posix.ll").read_text("ascii"), _pthreads(platform.system == "linux")]
    return "\n".join([*threads, _float_mode(platform.architecture)])


def header_references(platform: Platform) -> str:
    """The header's part of linking threads."""
    if platform.system != "linux":
        return ""
    return _STRONG_REFERENCES.format(directives="\n".join(f'        ".dc.a {x}\\n"' for x in _PTHREAD_FUNCTIONS))


def _pthreads(weak: bool) -> str:
    """Their declarations, and the test of whether all were linked."""
    lines = [
        f"declare {'extern_weak ' * weak}i32 @{name}({', '.join(['ptr'] * count)}) nounwind"
        for name, count in _PTHREAD_FUNCTIONS.items()
    ]
    lines.append("define internal i1 @has_pthreads() #1 {")
    for name in _PTHREAD_FUNCTIONS:
        lines += [f"%{name}.found = icmp ne ptr @{name}, null", f"br i1 %{name}.found, label %{name}, label %lacking"]
        lines.append(f"{name}:")
    return "\n".join([*lines, "ret i1 1", "lacking:", "ret i1 0", "}"])


def _float_mode(architecture: str) -> str:
    read, write, mask = _FLOAT_CONTROLS[architecture]
    return f"""define internal i32 @float_mode() #1 {{
{read}
%mode = and i32 %word, {mask}
ret i32 %mode
}}
define internal void @set_float_mode(i32 %mode) #1 {{
{write}
ret void
}}"""
