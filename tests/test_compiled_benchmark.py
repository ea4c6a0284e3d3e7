"""The benchmark beside torch.compile, at toy sizes, with PyTorch on the CPU."""

import os
import subprocess
import sys
import time
from argparse import Namespace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import gpus
import pytest

from benchmarks import compiled
from benchmarks.compiled import Case


@pytest.fixture
def torch(lacking):
    return pytest.importorskip("torch") if find_spec("torch") else lacking("the peer PyTorch is not installed")


@pytest.mark.parametrize(
    "case", [Case("resnet50", "fp32"), Case("vit", "fp32"), Case("bert", "fp32", 32), Case("decoder", "fp32")], ids=str
)
def test_both_sides_run_the_same_network(case, torch, monkeypatch):
    from benchmarks.compiled_cases import Race

    monkeypatch.setattr(torch, "compile", lambda module, **_: module)  # Inductor takes a minute
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # restored afterwards
    race = Race(case, "cpu", "cpu", is_toy=True)
    assert 0 < race.difference < 1e-5
    assert min(race.medians(0.001)) > 0


def test_the_part_runs_alone(torch, tmp_path):
    gpus.driver_for("opencl")
    script, report = Path(__file__).parents[1] / ".ci" / "gpu.py", tmp_path / "report.md"
    flags = "--part", "compiled", "--no-install", "--allow-software", f"--report={report}"
    toy = "--compiled=matmul --toy --device opencl --torch-device cpu --seconds 0.01"
    subprocess.run([sys.executable, script, *flags, toy], check=True)
    [row] = (line.split(" | ") for line in report.read_text().splitlines() if line.startswith("| matmul"))
    assert float(row[5]) < 2e-3 and row[7] == "0.6" and "say nothing of a GPU" in report.read_text()


def fake_work(connection, case, options):
    if case.model == "dies":
        os._exit(1)
    time.sleep(600 * (case.model == "hangs"))
    connection.send(1.0 if case.model == "wrong" else 0.0)
    connection.recv()
    connection.send([1, 0.9])


def test_every_case_is_reported_by_the_deadline(monkeypatch):
    monkeypatch.setattr(compiled, "work", fake_work)
    monkeypatch.setattr(compiled, "_SPARE_SECONDS", 2)
    cases = [Case(name, "fp32") for name in ("dies", "wrong", "slow")] + [Case("fast", "fp32", 32)]
    measure = partial(compiled.measure, options=Namespace(jobs=2, seconds=0))
    rows = [compiled.row(*each) for each in measure(cases, deadline=time.monotonic() + 300)]
    assert [(x["Result"], x["Speed"]) for x in rows] == [
        ("crashed", "-"),
        ("DISAGREES", "0.90"),
        ("missed", "0.90"),
        ("met", "0.90"),
    ]
    late = measure([Case("hangs", "fp32")] * 3, deadline=time.monotonic() + 4.5)
    assert [compiled.row(*each)["Result"] for each in late] == ["unfinished"] * 3
