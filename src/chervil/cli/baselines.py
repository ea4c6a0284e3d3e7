"""Chervil and other runtimes side by side, each in a process of its own."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, Self

import numpy as np

from chervil.cli import subprocess_runner
from chervil.compat.substitution import without_substitution
from chervil.errors import ChervilError, InputError
from chervil.frozen import frozen
from chervil.installing import install_command
from chervil.ir.dtypes import Array

BASELINES = ("onnxruntime", "openvino")
# The baselines that read each format.
READERS: Mapping[str, Sequence[str]] = {
    "onnx": BASELINES,
    "saved_model": ("tensorflow",),
    "tensorflow": ("tensorflow",),
    "tflite": ("litert",),
}
_PACKAGES = {"litert": "ai_edge_litert", **{name: name for name in (*BASELINES, "tensorflow")}}
_TURN_SECONDS = 0.25


class RuntimeFailed(ChervilError):
    """A runtime's process refused the model or died."""

    def __init__(self, runtime: str, problem: str) -> None:
        super().__init__(f"{runtime} could not run the model: {problem}")
        self.runtime = runtime


def is_installed(runtime: str) -> bool:
    return runtime not in _PACKAGES or find_spec(_PACKAGES[runtime]) is not None


def require(runtime: str, choices: Sequence[str] = BASELINES) -> None:
    if not choices:
        raise InputError(f"{runtime} cannot read a model in this format; `chervil convert` writes it as ONNX")
    if runtime not in choices:
        raise InputError(f"--against takes {' or '.join(choices)} for this model, not {runtime!r}")
    if not is_installed(runtime):
        raise InputError(f"{runtime} is not installed; install it with: {install_command(_PACKAGES[runtime])}")


class Runner:
    """A model that is open in a new process, which has answered the first feed.

    A runtime that is not built in comes from `script`, a Python file with a function `open_model(path, **options)`.
    """

    def __init__(
        self,
        runtime: str,
        path: object,
        feeds: Sequence[Mapping[str, Array]],
        script: str | None = None,
        **options: Any,
    ) -> None:
        self.runtime = runtime
        start = time.perf_counter()
        # -P keeps this folder's modules from hiding the standard library's.
        command = [sys.executable, "-P", subprocess_runner.__file__]
        environment = without_substitution(os.environ)  # or else Chervil might be compared with itself
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        try:
            self._ask("open", runtime, script, str(path), options, [dict(feed) for feed in feeds])
            self.start_seconds = time.perf_counter() - start
            self._ask("rest")
        except BaseException:
            self.close()
            raise

    def outputs(self, index: int = 0) -> dict[str, Array]:
        return dict(self._ask("outputs", index))

    def times(self, seconds: float) -> list[float]:
        """Each is the time of one pass over the feeds."""
        return list(self._ask("times", seconds))

    def rest(self) -> None:
        self._ask("rest")

    def memory(self) -> tuple[int, int]:
        """Resident bytes, now and at their peak."""
        now, peak = self._ask("memory")
        return now, peak

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, method: str, *arguments: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((method, arguments), self._process.stdin)
            self._process.stdin.flush()
            result, error = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            error = f"its process ended with status {self._process.wait()}"
        if error is not None:
            raise RuntimeFailed(self.runtime, error)
        return result


@frozen
class Latency:
    median: float
    p99: float
    runs: int


def take_turns(runners: Sequence[Runner], seconds: float) -> list[Latency]:
    """Times each runner for about this long, in short turns, so that the machine's noise falls on all alike."""
    times: list[list[float]] = [[] for _ in runners]
    for runner in runners:
        runner.rest()
    while min(map(len, times)) < 3 or min(map(sum, times)) < seconds:
        for runner, own in zip(runners, times):
            own += runner.times(min(seconds / 2, _TURN_SECONDS))
            runner.rest()
    return [Latency(float(np.median(own)), float(np.percentile(own, 99)), len(own)) for own in times]
