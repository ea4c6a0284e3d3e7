"""When a file's timestamps prove that its content is unchanged."""

import ctypes
import os
import sys

# A write this soon after the last may leave the timestamps as they were: one tick, and FAT's two seconds.
_TICK_NS, _COARSE_NS = 20_000_000, 2_000_000_000
# Linux's ext4, XFS, Btrfs, F2FS, ZFS and overlayfs. Others take times from elsewhere, or miss writes to a mapping.
_LOCAL_FILE_SYSTEMS = (0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1, 0x794C7630)


def change_stamp(status: os.stat_result) -> tuple[int, ...]:
    """No program can set the last of these, the time of the last change."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_settled(status: os.stat_result, now_ns: int) -> bool:
    """Whether a write from now on gets another timestamp."""
    return now_ns - status.st_ctime_ns > (_TICK_NS if status.st_ctime_ns % 1_000_000 else _COARSE_NS)


def stamps_next_write(descriptor: int) -> bool:
    """False if that is unsure. A process that already has the file mapped may write to it and leave no trace."""
    if sys.platform != "linux":
        return False
    statfs = (ctypes.c_ulong * 64)()  # its first field is the type
    is_local = not ctypes.CDLL(None).fstatfs(descriptor, statfs) and statfs[0] in _LOCAL_FILE_SYSTEMS
    return is_local and lease(descriptor, is_wanted=True) and lease(descriptor, is_wanted=False)


def lease(descriptor: int, is_wanted: bool) -> bool:
    """Makes writers wait, or lets them go on. Only the file's owner can, and only while nobody has it open to write."""
    if sys.platform != "linux":
        return False
    import fcntl
    import signal

    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # ignored, where SIGIO would end the process
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK if is_wanted else fcntl.F_UNLCK)
    except OSError:
        return False
    return True
