"""A driver is trusted only with what it gets right."""

import os

import pytest
from openvx.support import error_of, feed_for, small_cnn

import chervil
from chervil.api.engine import compiled_model
from chervil.devices.openvx import device, examples, probe, process
from chervil.devices.openvx.session import Session


def probe_only(monkeypatch, *rules):
    monkeypatch.setattr(examples, "NODES", {rule: examples.NODES[rule][:2] for rule in rules})


def test_wrong_answers_and_crashes_are_found_once_and_avoided(faulty, tmp_path, monkeypatch):
    probe_only(monkeypatch, "convolution", "softmax", "add", "relu")
    library, graph = faulty("wrong-add softmax-crashes no-floats"), small_cnn()
    with pytest.warns(RuntimeWarning, match="add: the driver gives wrong answers.*softmax: .*crashed.*last words"):
        engine = chervil.compile(graph, "openvx", precision="q7.8", cache_dir=tmp_path)
    assert compiled_model(engine).device.target.distrusted == ("softmax", "add")
    assert error_of(engine.run(feed := feed_for(graph)), graph, feed) < 0.03
    with pytest.raises(chervil.DeviceError, match=r"in float32: .*VX_ERROR_NOT_SUPPORTED.* precision='q7.8'"):
        chervil.compile(graph, "openvx", cache_dir=tmp_path)

    def as_in_a_new_process():
        process._described.cache_clear()
        monkeypatch.setattr(device, "_probed", {})
        return chervil.compile(graph, "openvx", precision="q7.8", cache_dir=tmp_path)

    monkeypatch.setattr(probe, "faults_of", lambda *_: {})
    with pytest.warns(RuntimeWarning, match="the driver gives wrong answers"):
        assert as_in_a_new_process().stats.cache_hits == 1
    os.utime(library, (0, 0))  # as an update of the driver would
    assert compiled_model(as_in_a_new_process()).device.target.distrusted == ()


def test_a_driver_that_hides_overflow_is_not_trusted(faulty, monkeypatch):
    probe_only(monkeypatch, "convolution")
    faulty("always-wraps")
    with pytest.raises(chervil.DeviceError, match="convolution by vx_khr_nn, the driver is wrong on large values"):
        chervil.compile(small_cnn(), "openvx", precision="q7.8")


def test_a_driver_that_hangs_fails_only_that_rule(faulty, monkeypatch):
    faulty("softmax-hangs")
    probe_only(monkeypatch, "softmax", "relu")
    opened = Session(process.find_library())
    route_for = probe.route_for

    def timed(name, rule):
        """Only the rule that hangs has a short timeout, so a busy machine fails no other."""
        monkeypatch.setattr(process, "TIMEOUT_SECONDS", {"softmax": 0.5, "relu": 60}[rule])
        return route_for(name, rule)

    monkeypatch.setattr(probe, "route_for", timed)
    assert probe.faults_of(opened, "q7.8") == {"softmax": "the driver fails (it gave no answer in 0.5 s)"}


def test_the_faults_of_khronos_sample_are_found(real):
    if not (library := process.find_library()).is_software:
        pytest.skip("the driver is not Khronos's sample")
    assert list(probe.faults_of(Session(library), "q7.8")) == ["average pooling", "bounded relu"]
    floats = probe.faults_of(Session(library), "float32")
    assert "wrong answers" in floats["add"] and "vxVerifyGraph" in floats["convolution"]
    assert set(probe.faults_of(Session(library), "nnef")) <= {"strided slice"}
