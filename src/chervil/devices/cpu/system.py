"""Asks Linux, macOS or Windows about the processor's features, caches and usable cores."""

import ctypes
import os
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

# LLVM's name of a feature, then Linux's and macOS's.
ARM_FEATURES = {
    "dotprod": ("asimddp", "hw.optional.arm.FEAT_DotProd"),
    "bf16": ("bf16", "hw.optional.arm.FEAT_BF16"),
    "i8mm": ("i8mm", "hw.optional.arm.FEAT_I8MM"),
}
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18  # of Linux on x86-64
# Windows's SYSTEM_LOGICAL_PROCESSOR_INFORMATION: the relation, and for a cache its level and size.
_RELATION = struct.Struct("<8xI4xB3xI8x")
_CACHE_RELATION = 2
# A line of mountinfo, as proc(5) gives it: the root, the mount point and, after a dash, the type and its options.
_CGROUP_MOUNT = re.compile(r"^(?:[^ \n]+ ){3}([^ ]+) ([^ ]+) .* - cgroup(2?) [^ ]* (.*)$", re.MULTILINE)
_QUOTA_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")


def arm_features() -> set[str]:
    """LLVM does not report all that the system does."""
    if sys.platform == "darwin":
        return {feature for feature, (_, name) in ARM_FEATURES.items() if _sysctl(name)}
    flags = _read(Path("/proc/cpuinfo")).split()
    return {feature for feature, (flag, _) in ARM_FEATURES.items() if flag in flags}


def enable_amx() -> bool:
    """Linux ends a process that uses the tile registers without asking. On other systems they stay unused."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


def private_cache_bytes() -> int:
    """One core's share of the L2 cache, or 0 if that is not known."""
    if sys.platform == "darwin":
        shared, cores = _sysctl("hw.perflevel0.l2cachesize"), _sysctl("hw.perflevel0.cpusperl2")
        return shared // cores if cores and os.uname().machine == "arm64" else _sysctl("hw.l2cachesize")
    if sys.platform == "win32":
        table, length = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(1 << 16)
        is_known = ctypes.WinDLL("kernel32").GetLogicalProcessorInformation(table, ctypes.byref(length))
        rows = _RELATION.iter_unpack(table.raw[: length.value] if is_known else b"")
        return next((int(size) for relation, level, size in rows if (relation, level) == (_CACHE_RELATION, 2)), 0)
    size = _read(Path("/sys/devices/system/cpu/cpu0/cache/index2/size")).strip().removesuffix("K")
    return int(size) * 1024 if size.isdigit() else 0


def cpu_quotas(membership: Path, root: Path) -> Iterator[float]:
    """The limit, in cores, of each control group that this process is under. `membership` is /proc/self/cgroup."""
    mounts = list(_cgroup_mounts(membership.with_name("mountinfo"))) or _usual_cgroup_mounts(root)
    for controllers, group in re.findall(r"^\d+:([^:\n]*):(.*)$", _read(membership), re.MULTILINE):
        wanted = {"cpu", ""} & {*controllers.split(",")}  # version 2 lists no controller
        for mounted, top, place in mounts:
            if not wanted & mounted or not Path(group).is_relative_to(top):
                continue
            relative = Path(group).relative_to(top)
            for part in () if ".." in relative.parts else (relative, *relative.parents):
                fields = " ".join(_read(place / part / name) for name in _QUOTA_FILES).split()
                if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
                    yield int(fields[0]) / int(fields[1])


def _cgroup_mounts(mountinfo: Path) -> Iterator[tuple[set[str], str, Path]]:
    """Each one's controllers, the group at its top (in a container, often the container's own), and its folder."""
    for top, place, is_unified, options in _CGROUP_MOUNT.findall(_read(mountinfo)):
        top, place = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path) for path in (top, place))
        yield {""} if is_unified else {*options.split(",")}, top, Path(place)


def _usual_cgroup_mounts(root: Path) -> list[tuple[set[str], str, Path]]:
    """For a sandbox whose mount table does not show them."""
    names = ("", "cpu,cpuacct", "cpuacct,cpu", "cpu")
    return [({*name.split(",")}, "/", root / name) for name in names if not os.path.islink(root / name)]


def cores_in_mask() -> int:
    """0 where there is no mask: on macOS, and on Windows for a process that spans groups of 64."""
    if sys.platform == "win32":
        own, whole, this_process = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p(-1)
        ctypes.WinDLL("kernel32").GetProcessAffinityMask(this_process, ctypes.byref(own), ctypes.byref(whole))
        return own.value.bit_count()
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0


def _sysctl(name: str) -> int:
    """0 for a name that this release of macOS lacks."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
