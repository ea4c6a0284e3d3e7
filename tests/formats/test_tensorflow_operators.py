"""Each operator against TensorFlow or LiteRT."""

from itertools import chain

import pytest
import tensorflow_oracle as oracle
from tensorflow_oracle.cases import CASES

from chervil.formats.source import open_source
from chervil.formats.tensorflow import operators
from chervil.formats.tensorflow.program import TfFunction
from chervil.formats.tensorflow.registry import OPERATORS


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return oracle.made(tmp_path_factory, "operators")


@pytest.mark.parametrize(("name", "form"), [(name, form) for name, case in CASES.items() for form in case.formats])
def test_a_case_agrees(files, name, form):
    oracle.assert_agrees(files / name / form, CASES[name].tolerance)


def test_every_operator_of_tensorflow_has_a_case(files, tmp_path_factory):
    def used(function):
        return {op for node in function.schedule for op in (node.op, *chain(*map(used, node.functions)))}

    networks = oracle.made(tmp_path_factory, "networks")
    unused = {name for name, x in OPERATORS.items() if x.convert.__module__.startswith(operators.__name__)}
    unused.remove("Placeholder")  # an input, and no node of a schedule
    assert len(unused) > 200
    others = chain(*map(networks.glob, ("version1/*.npz", "several*.npz", "jax.npz", "streams/*/saved_model.npz")))
    for answers in (*files.rglob("*.npz"), *others):
        model = open_source(str(answers).removesuffix(".npz")).model()
        results = [model.named_ports[x.name] for x in model.outputs]
        unused -= used(TfFunction(model.nodes, list(model.input_ports.values()), results))
    assert not unused, " ".join(sorted(unused))
