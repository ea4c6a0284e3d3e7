#!/usr/bin/env python3
"""Runs the GPU tests and benchmarks on this machine's GPUs, beside PyTorch, and writes a report to send in.

It needs only Python 3.11 or later and the GPU's driver. Packages go to an environment of its own, which is kept for
the next run. Nothing is sent anywhere. With `--part compiled --no-install`, it needs no network.
"""

import argparse
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
BASELINES = ("tinygrad", "dawn-python", "onnxruntime-ep-webgpu")
PARTS = ("tests", "benchmark", "compiled")
NO_CARD = 2


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", help="for the benchmark; by default mobilenetv2, resnet50, vit and minilm")
    add("--part", action="append", choices=PARTS, help="only this; compiled is CUDA beside torch.compile and cuBLAS")
    add("--no-install", action="store_true", help="use this Python and the packages that it has")
    add("--allow-software", action="store_true", help="go on though the only drivers run on the CPU")
    add("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    add("--environment", type=Path, default=CHECKOUT / ".ci" / ".venv", help="default: .ci/.venv")
    add("--torch", default="torch", metavar="ARGUMENTS", help="what pip is given to install PyTorch")
    add("--tests", default="", metavar="ARGUMENTS", help='more for pytest, as in --tests="-k opencl"')
    add("--benchmark", default="", metavar="ARGUMENTS", help='more for the benchmark, as in --benchmark="--tune"')
    add("--compiled", default="", metavar="ARGUMENTS", help='likewise, as in --compiled="vit --precision fp16"')
    return parser.parse_args()


class Report:
    """Commands and what they printed. It is written as it grows, so a driver that hangs still leaves one."""

    def __init__(self, path, python):
        self.path, self.python, self.failures = path, python, []
        self.path.write_text("# Chervil on a GPU\n\n", encoding="utf-8")

    def add(self, text):
        print(text, end="", flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(text.replace(str(CHECKOUT), ".").replace(str(Path.home()), "~"))

    def run(self, title, *arguments):
        """Runs a module in the environment."""
        self.add(f"\n## {title}\n\n```\n$ python -m {shlex.join(arguments)}\n")
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
        with subprocess.Popen([self.python, "-u", "-X", "utf8", "-m", *arguments], cwd=CHECKOUT, **options) as process:
            for line in process.stdout:
                self.add(line)
        self.add(f"```\n\nExit status: {process.returncode}\n")
        if process.returncode:
            self.failures.append(title)


def install(python, *arguments):
    print(f"Installing {' '.join(arguments)}", flush=True)
    return subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], cwd=CHECKOUT).returncode == 0


def prepare(folder):
    """The environment's Python, with Chervil and its devices."""
    python = folder.absolute() / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    is_made = python.exists() and any(python.parent.glob("pip*"))
    if not is_made and subprocess.run([sys.executable, "-m", "venv", folder]).returncode:
        sys.exit("error: no environment could be made; on Debian and Ubuntu, install the package python3-venv")
    if not install(python, "--editable", ".[all]"):
        sys.exit("error: Chervil could not be installed")
    return python


def find_gpus(python):
    result = subprocess.run([python, "-m", "chervil", "devices", "--json"], stdout=subprocess.PIPE)
    if result.returncode:
        sys.exit(f"error: `chervil devices` ended with status {result.returncode}")
    return [x for x in json.loads(result.stdout)["devices"] if x["name"] != "cpu"]


def revision():
    if not shutil.which("git"):
        return "unknown"
    result = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=CHECKOUT, capture_output=True, text=True)
    return result.stdout.strip() or "unknown"


def main():
    options = parse_arguments()
    parts = options.part or PARTS
    if options.no_install:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(CHECKOUT / "src"), os.environ.get("PYTHONPATH"))))
    python = sys.executable if options.no_install else prepare(options.environment)
    found = find_gpus(python)
    real = [x["name"] for x in found if not x["software"]]
    if not found or not (real or options.allow_software):
        subprocess.run([python, "-m", "chervil", "devices"])
        problem = "only software drivers were found, whose times say nothing of a GPU" if found else "no GPU was found"
        advice = "Install the GPU's driver" + (", or give --allow-software to go on." if found else ".")
        print(f"\nerror: {problem}. {advice}", file=sys.stderr)
        return NO_CARD
    needs_tests = not options.no_install and ("tests" in parts or "benchmark" in parts)  # which has ONNX Runtime
    if needs_tests and not install(python, "--editable", ".[test]"):
        sys.exit("error: the tests' packages could not be installed")
    report = Report(options.report, python)
    report.add(f"{time.strftime('%Y-%m-%d')}, revision {revision()}\n\n")
    report.add(f"{platform.platform()}, Python {platform.python_version()}\n\n")
    if not real:
        report.add("**No real GPU was found. Everything here ran on software drivers.**\n\n")
    # Not every peer has a wheel for every platform. PyTorch is large, and of use only on a GPU.
    peers = [*BASELINES * ("benchmark" in parts), *[options.torch] * bool(real or options.compiled)]
    for peer in () if options.no_install else peers:
        if not install(python, *shlex.split(peer)):
            report.add(f"The peer `{peer}` could not be installed.\n\n")
    report.run("Devices", "chervil", "devices")
    report.run("Packages", "pip", "list")
    if "tests" in parts:
        selection = ["-m", "gpu", *["--exhaustive"] * bool(real)]  # a GPU is rare, so it gets every case
        report.run("Tests", "pytest", *selection, "-q", "--tb=short", *shlex.split(options.tests))
    if "benchmark" in parts:
        arguments = ["--device", ",".join(real or [x["name"] for x in found]), *shlex.split(options.benchmark)]
        report.run("Benchmark", "benchmarks", "gpu", *options.models, *arguments)
    # Where it was asked for by name, it says what is missing.
    if "compiled" in parts and ("cuda" in real or options.part or options.compiled):
        report.run("Beside torch.compile", "benchmarks.compiled", *shlex.split(options.compiled))
    report.add(f"\n## Result\n\n{'Failed: ' + ', '.join(report.failures) if report.failures else 'Passed'}.\n")
    print(f"\nThe report is in {options.report}. Read it, and send it in whether it passed or not.")
    return int(bool(report.failures))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"error: {error}")
