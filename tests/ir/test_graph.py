"""Nodes refuse operands that can never fit, and keep as checks what only a run can tell."""

import numpy as np
import pytest
from graph_text import graph_of

from chervil.errors import ModelError
from chervil.ir import build
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Check, CheckFailed, Graph, TypeMismatch, originating

N, M = Symbol("n"), Symbol("m")
PARAMETERS = "%x: f[2, 3], %i: int32[2, 3], %b: bool[2, 3], %s: f[1, 2, 5], %w: f[4, 2, 3], %n: f[n, 3]"
WINDOW = "window=window(strides=(1), dilations=(1), pads=((0, 0)))"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("add(%x, %i)", "element types differ"),
        ("add(%x)", "takes 2 operands"),
        ("add(%x, %n)", "do not line up"),
        ("add(%x, %s)", "do not line up"),
        ("exp(%i)", "does not take int32"),
        ("add(%b, %b)", "does not take bool"),
        ("where(%x, %x, %x)", "must be bool"),
        ("reshape(%x, shape=(7))", "6 must equal 7"),
        ("reshape(%x, shape=(-2, -3))", "must be at most"),
        ("transpose(%x, perm=(0, 0))", "does not permute"),
        ("broadcast(%x, shape=(4, 3))", "2 must be 1 or 4"),
        ("slice(%x, starts=(0, 1), steps=(1, 2), shape=(2, 2))", "bounds of a slice"),
        ("slice(%x, starts=(0, 0), steps=(1, -1), shape=(2, 2))", "bounds of a slice"),
        ("slice(%x, starts=(0, 0), steps=(1, 0), shape=(2, 2))", "step cannot be 0"),
        ("pad(%x, #0, pads=((0, 0), (-1, 0)))", "amount of padding"),
        ("concat(%x, %x, axis=2)", "axis 2 is out of range"),
        ("concat(%x, transpose(%x, perm=(1, 0)), axis=0)", "3 must equal 2"),
        ("gather(%x, %x, axis=0)", "signed integers"),
        ("gather(%x, %i, %i, axis=1)", "too many indices"),
        ("scatter(%x, %x, int64[1]{0}, function=none)", "scattered updates"),
        ('reduce(%x, function="add", axes=(1, 0))', "bad axes"),
        ("matmul(%x, %x)", "inner sizes"),
        (f"conv(%s, %w, {WINDOW}, groups=2)", "input channels"),
        (f"conv(%w, %s, {WINDOW})", "a window and its padded input"),
        ("softmax(%i, axis=0)", "does not take int32"),
        ("attention(%s, %s, %w, scale=1.0)", "queries, keys and values"),
        ("readsize(%i, symbol=m)\n%x", "int64 scalar"),
    ],
)
def test_operands_that_cannot_fit_are_refused(body, message):
    with pytest.raises(ModelError, match=message) as failure:
        graph_of(PARAMETERS, body)
    assert isinstance(failure.value.__cause__, TypeMismatch)


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ("reshape(%x, shape=(2, 3))", [2], [0, 3]),
        ("broadcast(%x, shape=(4, 3))", [1, 4], [0, 2]),
        ("slice(%x, starts=(1, 0), steps=(2, 1), shape=(2, 3))", [4, 5], [0, 3]),
        ("slice(%x, starts=(1, 0), steps=(1, 1), shape=(n-1, 3))", [1, 2], [0]),
        ("slice(%x, starts=(5, 0), steps=(1, 1), shape=(max(n-5, 0), 3))", [0, 5, 7], []),
        ("matmul(f[1, 2]{1, 2}, %x)", [2], [1, 3]),
        ("concat(%x, f[2, 1]{1, 2}, axis=1)", [2], [1]),
    ],
)
def test_what_depends_on_sizes_is_checked_in_the_run(body, good, bad):
    graph = graph_of("%x: f[n, 3]", body)
    for n in good:
        assert evaluate(graph, [np.ones((n, 3), np.float32)])[0].dtype == np.float32
    for n in bad:
        with pytest.raises(CheckFailed):
            evaluate(graph, [np.ones((n, 3), np.float32)])


@pytest.mark.parametrize(
    ("left", "relation", "right", "verdict"),
    [
        (N, "equals", N, True),
        (N, "equals", N + 1, False),
        (N, "equals", M, None),
        (0, "at_most", N, True),
        (N + 1, "at_most", N, False),
        (N, "at_most", 5, None),
        (1, "broadcasts_to", N, True),
        (2, "broadcasts_to", 3, False),
        (N + 1, "broadcasts_to", N, None),
    ],
    ids=str,
)
def test_a_check_is_decided_only_when_all_sizes_agree(left, relation, right, verdict):
    assert Check(left, relation, right).decided() is verdict


def test_a_node_keeps_undecided_checks_with_its_origin():
    x = build.parameter("x", np.float32, (N, 4))
    with originating("flatten"):
        assert build.reshape(x, [2 * N, 2]).node.checks == ()
        (check,) = build.reshape(x, [M]).node.checks
    assert (check, check.origin) == (Check(4 * N, "equals", M), ("flatten",))


def test_nodes_are_listed_once_and_after_their_operands_at_any_depth():
    x = y = build.parameter("x", np.float32, ())
    for _ in range(5000):
        y = build.add(y, y)
    graph = Graph((x,), (y, y))
    assert len(graph.nodes) == 5001
    assert all(graph.users[node.output] == [following] for node, following in zip(graph.nodes, graph.nodes[1:]))
