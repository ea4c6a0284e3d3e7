"""Models from TensorFlow's own tools that assign variables or take Fourier transforms."""

import numpy as np
import pytest
import tensorflow_oracle as oracle
from tensorflow_oracle.cases import FROZEN, LITE, SAVED

import chervil
from chervil.deploy.export_model import ExportModel


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return oracle.made(tmp_path_factory, "networks") / "streams"


@pytest.mark.parametrize(
    ("name", "form"),
    [("assignments", SAVED), ("control_flow", SAVED), ("control_flow", LITE), ("stateful_layer", SAVED)],
)
def test_a_state_follows_tensorflow_over_several_runs(files, name, form):
    engine = chervil.compile(files / name / form)
    state = engine.state()
    for (x,), expected in oracle.answers(files / name / form):
        outputs = engine.run({engine.inputs[0].name: x}, state=state)
        for key, wanted in zip(sorted(outputs), expected, strict=True):
            np.testing.assert_allclose(outputs[key], wanted, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("name", ["assignments", "control_flow", "stateful_layer"])
def test_an_export_finds_the_first_values_of_the_variables(files, name):
    first = {x.info.name: x.initial for x in ExportModel(files / name / SAVED).expose_variables()}
    engine, ((x,), expected) = chervil.compile(files / name / SAVED), next(iter(oracle.answers(files / name / SAVED)))
    outputs = engine.run({engine.inputs[0].name: x, **first}, state=(state := engine.state()))
    assert first.keys() == set(state)
    for key, wanted in zip(sorted(outputs), expected, strict=True):
        np.testing.assert_allclose(outputs[key], wanted, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("name", "form"), [*(("spectrogram", x) for x in (SAVED, FROZEN, LITE)), ("transforms", SAVED)]
)
def test_fourier_transforms_agree(files, name, form):
    oracle.assert_agrees(files / name / form)


def test_an_assignment_among_the_frames_of_tensorflow_1_is_refused(files):
    with pytest.raises(chervil.UnsupportedError, match="AssignAddVariableOp, which keeps state"):
        chervil.compile(files / "frames")
