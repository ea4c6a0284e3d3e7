"""The measure `gpu`: Chervil beside the baselines that can use the same driver or GPU."""

import sys
from contextlib import ExitStack
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import onnx

import chervil
from benchmarks import cases
from benchmarks.results import Row, agreement, timing
from chervil.cli.agreement import GPU_TOLERANCE, max_error
from chervil.cli.baselines import Runner, RuntimeFailed, take_turns
from chervil.devices import resolve
from chervil.devices.gpu.discovery import open_driver

BASELINES = ("tinygrad", "onnxruntime", "pytorch")
_SCRIPTS = Path(__file__).parent / "gpu_baselines"


def gpu(settings):
    """From host array to host array on each GPU. Speed-up is the fastest correct baseline's time over Chervil's."""
    devices = _chosen(settings.devices)
    for device in devices:
        print(f"- {device.name}: {device.description}{' (a software driver, not a GPU)' * device.is_software}")
    print()
    for name in settings.names("mobilenetv2", "resnet50", "vit", "minilm"):
        for case in settings.cases(name):
            with Runner("onnxruntime", case.model, [case.feed]) as oracle:
                expected = oracle.outputs()
            for device in devices:
                yield from _race(case, device, expected, settings)


def origin(rows, device_names):
    """The versions of the baselines that ran, and the devices."""
    peers = dict(row["Runtime"].split() for row in rows if " " in row["Runtime"])
    return peers, "; ".join(dict.fromkeys(device.description for device in _chosen(device_names)))


def is_our_failure(row):
    return row["Runtime"] == "chervil" and (row["Median, ms"] == "failed" or "DISAGREES" in row["Difference"])


def _chosen(names):
    found = {x.name: x for x in chervil.devices() if x.name != "cpu"}
    for name in map(resolve, names or ()):
        if name == "cpu":
            raise chervil.InputError("this measure is for GPUs; the measure `speed` times the CPU")
        if name not in found:
            open_driver(name)  # its error says what to install
    if not found:
        raise chervil.DeviceError("no GPU was found; `chervil devices` says what to install")
    return [found[name] for name in dict.fromkeys(map(resolve, names or found))]


def _peers(device, case):
    """For each baseline that could use the device: the modules that it needs, its script and that script's options."""
    # Only PyTorch can be told which GPU to use. The others use the first of a kind, so "opencl:1" has neither.
    if back_end := {"opencl": "CL", "webgpu": "WEBGPU", "cuda": "CUDA"}.get(device.name):
        needs = {"tinygrad": "tinygrad"} | ({"pydawn": "dawn-python"} if back_end == "WEBGPU" else {})
        yield "tinygrad", needs, "tinygrad_jit", {"back_end": back_end, "description": device.description}
    if device.name == "webgpu":
        needs = {"onnxruntime": "onnxruntime", "onnxruntime_ep_webgpu": "onnxruntime-ep-webgpu"}
        yield "onnxruntime", needs, "onnxruntime_webgpu", {"sizes": _sizes(case), "is_software": device.is_software}
    if not device.is_software:
        yield "pytorch", {"torch": "torch"}, "pytorch_eager", {"description": device.description}


def _sizes(case):
    inputs = [x for x in onnx.load(case.model, load_external_data=False).graph.input if x.name in case.feed]
    pairs = (pair for x in inputs for pair in zip(x.type.tensor_type.shape.dim, case.feed[x.name].shape))
    return {axis.dim_param: size for axis, size in pairs if axis.dim_param}


def _race(case, device, expected, settings):
    runtimes, absent = {"chervil": {"device": device.name, "tune": settings.tune}}, {}
    for peer, needs, script, options in _peers(device, case):
        if peer not in settings.peers:
            continue
        if missing := [package for module, package in needs.items() if not find_spec(module)]:
            absent[peer] = f"needs {' and '.join(missing)}"
        else:
            title = f"{peer} {version(next(iter(needs.values())))}"
            runtimes[title] = {"script": str(_SCRIPTS / f"{script}.py"), **options}
    with ExitStack() as stack:
        runners, errors = {}, {}
        for title, options in runtimes.items():
            try:
                runner = stack.enter_context(Runner(title, case.model, [case.feed], **options))
                errors[title], runners[title] = max_error(runner.outputs(), expected), runner
            except RuntimeFailed as failure:
                print(f"{case} on {device.name}: {failure}", file=sys.stderr)
                absent[title] = "failed"
        times = _medians(runners, settings.seconds, absent)
    allowed = max(cases.tolerance(case.model.parent.name), GPU_TOLERANCE)
    right = {title: seconds for title, seconds in times.items() if errors[title] <= allowed}
    ours = right.pop("chervil", None)
    seconds = {title.split()[0]: times[title] for title in times if title in right or title == "chervil"}
    verdict = agreement(errors.get("chervil"), allowed)
    measurement = timing(case.model.parent.name, case.name, None, seconds, device=device.name, **verdict)
    for title in runtimes | absent:
        timed = title in times
        cells = {
            "Model, case": case,
            "Device": device.name,
            "Runtime": title,
            "Median, ms": f"{times[title] * 1e3:.2f}" if timed else absent[title],
            "Start, s": f"{runners[title].start_seconds:.1f}" if timed else "-",
            "Difference": f"{errors[title]:.0e}{' DISAGREES' * (errors[title] > allowed)}" if timed else "-",
            "Speed-up": f"{min(right.values()) / ours:.2f}" if title == "chervil" and ours and right else "-",
        }
        yield Row(cells, measurement) if title == "chervil" else Row(cells)


def _medians(runners, seconds, absent):
    """A runtime that fails while it is timed is added to `absent`, and the others start over."""
    while racing := {title: runner for title, runner in runners.items() if title not in absent}:
        try:
            return {title: x.median for title, x in zip(racing, take_turns(list(racing.values()), seconds))}
        except RuntimeFailed as failure:
            print(failure, file=sys.stderr)
            absent[failure.runtime] = "failed"
    return {}
