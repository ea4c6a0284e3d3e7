"""CPU quotas, in the layouts of control groups that hosts and containers have."""

import sys

import pytest

from chervil.devices.cpu import system

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the mount table holds POSIX paths")

# The process's groups; each mount's root, folder, type and options; the folders' quotas; and those that apply.
LAYOUTS = {
    "controllers in another order": (
        "4:cpuacct,cpu:/",
        [("/", "cpu,cpuacct", "cgroup", "rw,cpuacct,cpu")],
        {"cpu,cpuacct": 3},
        [3],
    ),
    "the same without a mount table": ("4:cpuacct,cpu:/a", [], {"cpu,cpuacct": 3, "cpu,cpuacct/a": 2}, [2, 3]),
    "a container's own group at the top": (
        "4:cpu,cpuacct:/docker/1/job",
        [("/docker/1", "cpu", "cgroup", "rw,cpu,cpuacct"), ("/docker/10", "other", "cgroup", "rw,cpu,cpuacct")],
        {"cpu": 4, "cpu/job": 1.5, "cpu/docker": 1, "other": 1},
        [1.5, 4],
    ),
    "hybrid": (
        "3:cpuset:/b\n2:cpu:/a\n1:name=systemd:/b\n0::/b",
        [("/", "v1", "cgroup", "rw,cpu"), ("/", "set", "cgroup", "rw,cpuset"), ("/", "v2", "cgroup2", "rw")],
        {"v1/a": 2, "v1/b": 1, "set/a": 1},
        [2],
    ),
    "nested in version 2, at an unusual place": (
        "0::/pods/a:b c/app",
        [("/", "my groups", "cgroup2", "rw,nsdelegate")],
        {"my groups/pods": 8, "my groups/pods/a:b c": 0.5, "my groups/pods/b": 1},
        [0.5, 8],
    ),
    "a namespace": ("0::/", [("/", "v2", "cgroup2", "rw")], {"v2": 2}, [2]),
    "moved out of the namespace": ("0::/../x", [("/", "v2", "cgroup2", "rw")], {"v2": 2, "x": 1}, []),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_quotas_of_a_layout(tmp_path, layout):
    membership, mounts, quotas, expected = LAYOUTS[layout]
    lines = ["20 1 8:1 / / rw,relatime - ext4 /dev/sda1 rw"]
    for top, folder, kind, options in mounts:
        place = str(tmp_path / folder).replace(" ", r"\040")
        lines.append(f"31 20 0:27 {top} {place} ro,nosuid shared:9 master:2 - {kind} cgroup {options}")
    (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
    (tmp_path / "cgroup").write_text(membership + "\n")
    for folder, cores in quotas.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        first = {"cpu.cfs_quota_us": f"{cores * 1000:.0f}", "cpu.cfs_period_us": "1000"}
        for name, text in ({"cpu.max": " ".join(first.values())} if membership.startswith("0") else first).items():
            (tmp_path / folder / name).write_text(text + "\n")
    assert list(system.cpu_quotas(tmp_path / "cgroup", tmp_path)) == expected
