"""The standard's node tests on every device, the shared cases, and the page that lists the operators."""

import re
import warnings
from functools import partial
from pathlib import Path

import gpus
import numpy as np
import onnx
import pytest
from deploy.web import exported as web
from formats.onnx_support import assert_same, read, run
from onnx.backend.test.loader import load_model_tests
from selection import exhaustive

import chervil
from chervil.errors import UnsupportedError
from chervil.formats.onnx import manual

# Their stored answers are one generator's draws.
RANDOM = re.compile("bernoulli|training_dropout(?!_zero)")
PARTS = 64
# The CPU runs every part. Elsewhere compiling is slow, so by default each device runs one.
DEVICES = ("cpu", *gpus.KINDS, "xla", *(f"web-{backend}" for backend in web.BACKENDS))


def expected_refusals():
    lines = Path(__file__).with_name("expected_refusals.txt").read_text("utf-8").splitlines()
    rows = [line.split() for line in lines if line and not line.startswith("#")]
    return {name: set(DEVICES if devices == ["all"] else devices) for name, *devices in rows}


REFUSALS = expected_refusals()


@pytest.fixture(scope="session")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [case for case in load_model_tests(kind="node") if not RANDOM.search(case.name)]
    return sorted(found, key=lambda case: case.name)


def arrays(x):
    if isinstance(x, list):
        return list(map(arrays, x))
    return x if x is None else onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def compiled(model, feed, device="cpu", strict=True):
    return list(chervil.compile(model, device, strict=strict).run(feed).values())


def evaluated_with_symbolic_sizes(model, feed):
    read(model).check()
    return run(model, feed, symbolic=True)


def assert_right(cases, answer, refused_on):
    """Every case is right, but for those that the list says are refused on that device. Those must be."""
    refused, wrong = {}, []
    for case in cases:
        # The zeros of a Fourier transform are sums of large terms.
        atol = 1e-3 if re.search("dft|stft", case.name) else max(case.atol, 1e-6)
        try:
            for inputs, outputs in case.data_sets:
                feed = dict(zip((x.name for x in case.model.graph.input), map(arrays, inputs)))
                assert_same(answer(case.model, feed), list(map(arrays, outputs)), 1e-3, atol)
        except UnsupportedError as error:
            refused[case.name] = str(error)
        except Exception as error:
            wrong.append(f"{case.name}: {error!r:.300}")
    expected = {case.name for case in cases if refused_on in REFUSALS.get(case.name, ())}
    assert cases and not wrong
    assert not {name: reason for name, reason in refused.items() if name not in expected}
    assert not expected - set(refused), "these now run, so take them out of expected_refusals.txt"


@pytest.mark.filterwarnings("ignore:.*does not run wholly")
@pytest.mark.parametrize(
    ("part", "on"),
    [
        (part, on) if on == "cpu" or part == 7 * number else exhaustive(part, on)
        for number, on in enumerate(DEVICES)
        for part in range(PARTS)
    ],
)
def test_node_tests(cases, part, on, request):
    if on in gpus.KINDS:
        gpus.driver_for(on)
    if on.startswith("web-"):
        answer = partial(web.run_onnx, request.getfixturevalue("page"), on.removeprefix("web-"))
    else:
        answer = partial(compiled, device=on)
    assert_right(cases[part::PARTS], answer, on)


@pytest.mark.filterwarnings("ignore:.*does not run wholly")
@pytest.mark.parametrize("on", ["webgpu", exhaustive("opencl")])
@pytest.mark.parametrize("part", range(4))
def test_what_a_gpu_refuses_runs_with_a_cpu_fallback(cases, part, on):
    gpus.driver_for(on)
    refused = [case for case in cases if on in REFUSALS.get(case.name, ())]
    assert_right(refused[part::4], partial(compiled, device=on, strict=False), "cpu")


def test_with_symbolic_sizes(cases):
    assert_right([case for case in cases if "expanded" not in case.name], evaluated_with_symbolic_sizes, "cpu")


def test_the_list_of_refusals_names_only_tests_and_devices(cases):
    assert set(REFUSALS) <= {case.name for case in cases}
    assert set().union(*REFUSALS.values()) <= set(DEVICES)


@pytest.mark.filterwarnings("ignore:.*does not run wholly")
@pytest.mark.parametrize("device", ["cpu", *map(exhaustive, ["webgpu", "opencl", "xla"])])
def test_the_shared_cases(shared, device):
    if device in gpus.KINDS:
        gpus.driver_for(device)
    paths = sorted(shared.glob("cases/*/model.onnxtxt"))
    assert paths
    for path in paths:
        model = onnx.parser.parse_model(path.read_text("utf-8"))
        engine = chervil.compile(model, device)
        for data in map(np.load, sorted(path.parent.glob("data_*.npz"))):
            feed = {key.removeprefix("in:"): data[key] for key in data if key.startswith("in:")}
            expected = [data[f"out:{x.name}"] for x in model.graph.output]
            assert_same(list(engine.run(feed).values()), expected, 1e-3, 1e-4)


def test_the_page_of_operators_is_current():
    assert (Path(__file__).parents[2] / "docs/reference/operators.md").read_text("utf-8") == manual.page()
