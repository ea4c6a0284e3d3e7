"""The binding against the specification's headers, and the driver's process."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from openvx.support import given, graph_of

import chervil
from chervil.devices.openvx import api, process, session
from chervil.devices.openvx.partition import whole
from chervil.devices.openvx.routes import route_of
from chervil.ir import build

_PROTOTYPE = r"VX_API_ENTRY\s+(\w+)\s+VX_API_CALL\s+(\w+)\s*\(([^)]*)\)"
_NUMBERS = {
    **dict.fromkeys(("vx_enum", "vx_status"), ctypes.c_int32),
    "vx_size": ctypes.c_size_t,
    "vx_uint32": ctypes.c_uint32,
    "vx_int8": ctypes.c_int8,
    "vx_float32": ctypes.c_float,
}


def c_type(declaration):
    tokens = re.findall(r"\w+", declaration.replace("const ", ""))
    if "*" in declaration:
        return ctypes.c_char_p if tokens[0] == "vx_char" else ctypes.c_void_p
    return _NUMBERS.get(tokens[0], ctypes.c_void_p)  # the rest are handles


def test_constants_and_the_structure_are_those_of_the_specification(khronos_headers, tool):
    ours = api.CONSTANTS | {name: -number for number, name in enumerate(api.ERRORS, 1)}
    stand_in = (Path(__file__).parent / "VX/vx.h").read_text()
    ours |= dict(re.findall(r"(VX_\w+) = ([-\w]+)", stand_in)) | {"sizeof(P)": ctypes.sizeof(api.ConvolutionParameters)}
    ours |= {
        f"offsetof(P, {x})": getattr(api.ConvolutionParameters, x).offset for x, _ in api.ConvolutionParameters._fields_
    }
    facts = [*ours.items(), *api.CONSTANTS.items()]
    lines = ["#include <VX/vx_khr_nn.h>", "typedef vx_nn_convolution_params_t P;"]
    source = "\n".join([*lines, *(f'_Static_assert({name} == {value}, "");' for name, value in facts)])
    command = [tool("gcc"), "-fsyntax-only", f"-I{khronos_headers}", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_signatures_are_those_of_the_specification(khronos_headers):
    text = "".join(path.read_text(errors="replace") for path in khronos_headers.glob("VX/*.h"))
    found = {name: (result, parameters) for result, name, parameters in re.findall(_PROTOTYPE, text)}
    for name, signature in api.SIGNATURES.items():
        result, parameters = found[name]
        assert signature == tuple(c_type(x) for x in (result, *parameters.split(",")) if x != "void"), name


def doubling():
    """A session on the driver in hand, and a function that doubles a number with it."""
    opened = session.Session(process.find_library())
    subgraph, _ = whole(graph_of(build.mul(given(1), 0.5)), route_of("q7.8", {}))
    return opened, lambda x: opened.run(subgraph, [np.float32([x])], lambda: None)[0][0] * 4


def test_a_missing_or_broken_library_says_so(monkeypatch, tmp_path, faulty):
    graph = graph_of(build.exp(given(2)))
    (tmp_path / "text.so").write_text("no library")
    for path, problem in [
        (tmp_path / "none.so", "cannot be loaded"),
        (tmp_path / "text.so", "cannot be loaded"),
        ("libm.so.6", "no function vxCreateContext"),
        (faulty("no-context"), "vxCreateContext gave no object"),
    ]:
        monkeypatch.setenv("CHERVIL_OPENVX_LIBRARY", str(path))
        with pytest.raises(chervil.DeviceError, match=f"is no working OpenVX library: .*{problem}"):
            chervil.compile(graph, "openvx")
    monkeypatch.delenv("CHERVIL_OPENVX_LIBRARY")
    monkeypatch.setattr(process, "_on_search_path", lambda: None)
    with pytest.raises(chervil.DeviceError, match=r"no OpenVX library .* set CHERVIL_OPENVX_LIBRARY"):
        chervil.tensor([1.0], device="openvx")


@pytest.mark.parametrize(("precision", "extension"), [("exact", "vx_khr_import_kernel"), ("q7.8", "vx_khr_nn")])
def test_a_missing_extension_says_so(precision, extension, without_nn, monkeypatch):
    monkeypatch.setenv("CHERVIL_OPENVX_LIBRARY", str(without_nn))
    with pytest.raises(chervil.DeviceError, match=f"lacks the extension {extension}"):
        chervil.compile(graph_of(build.exp(given(2))), "openvx", precision=precision)


@pytest.fixture(scope="module")
def without_nn(build_stand_in):
    return build_stand_in("-DWITHOUT_NN")


def test_a_crash_is_an_error_and_the_next_run_works(faulty, capfd):
    faulty("77-crashes")
    opened, double = doubling()
    with pytest.raises(chervil.DeviceError, match=r"stand-in cannot run .* it crashed \(Abort"):
        double(77)
    assert (double(3), double(4), opened.verifications) == (6, 8, 2)
    assert capfd.readouterr() == ("", "")  # though the driver prints


def test_a_process_that_leaks_is_replaced(faulty, monkeypatch):
    faulty("leaks")
    monkeypatch.setattr(session, "MAX_GROWTH", 10 << 20)
    opened, double = doubling()
    assert [double(n) for n in range(6)] == [0, 2, 4, 6, 8, 10] and opened.verifications == 2


def test_graphs_that_do_not_fit_one_context_get_another(faulty):
    faulty("few-tensors")
    opened = session.Session(process.find_library())
    pieces = [whole(graph_of(build.add(given(1), n)), route_of("q7.8", {}))[0] for n in range(1, 5)] * 2
    assert [opened.run(x, [np.float32([1])], lambda: None)[0][0] for x in pieces] == [2, 3, 4, 5] * 2
    assert opened.verifications == 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_gets_a_driver_of_its_own(stand_in):
    opened, double = doubling()
    double(1)
    if not (child := os.fork()):
        os._exit((double(2), opened.verifications) != (4, 2))
    assert (os.waitpid(child, 0)[1], double(3), opened.verifications) == (0, 6, 1)
