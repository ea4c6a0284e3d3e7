"""The partitioner, as a device that runs only some operators would use it."""

import numpy as np
import pytest
from graph_text import graph_of
from random_graphs import assert_close, random_graph

from chervil.ir import build
from chervil.ir.evaluate import evaluate
from chervil.ir.partition import partition
from chervil.ir.plan import CpuFallback

BRANCHES = graph_of(
    "%x: f[2]",
    """%a = erf(neg(%x)) from ("a")
    %b = erf(abs(%x)) from ("b")
    add(exp(%a), %b)""",
)


def lacks_erf(node):
    return "no erf" if node.op.label == "erf" else None


def labels(parts):
    return [" ".join(node.op.label for node in subgraph.nodes) for subgraph, _ in parts]


def test_parallel_branches_share_one_fallback():
    parts = list(partition(BRANCHES, lacks_erf))
    assert labels(parts) == ["neg abs", "erf erf", "exp add"]
    assert [fallback for _, fallback in parts] == [None, CpuFallback(("no erf",), ("a", "b")), None]


def test_without_reordering_the_cuts_follow_the_graph():
    assert labels(partition(BRANCHES, lacks_erf, reorder=False)) == ["neg", "erf", "exp abs", "erf", "add"]


def test_a_node_may_go_to_the_cpu_without_a_reason():
    parts = list(partition(BRANCHES, lambda node: "" if node.op.label == "exp" else lacks_erf(node)))
    assert labels(parts) == ["neg abs", "erf exp erf", "add"] and parts[1][1].reasons == ("no erf",)


def test_a_node_waits_for_the_size_that_a_fallback_computes():
    graph = graph_of(
        "%x: f[]",
        """readsize(cast(erf(%x), dtype=int64), symbol=m)
        neg(iota(length=m))""",
    )
    assert labels(partition(graph, lacks_erf)) == ["erf", "cast readsize iota neg"]


@pytest.mark.parametrize("reorder", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_the_subgraphs_in_turn_compute_the_graph(seed, reorder):
    def unsupported(node):
        return "only moves" if node.op.label in ("add", "mul", "cast", "reduce", "matmul") else None

    graph = (sample := random_graph(seed, symbolic=False, regions=False)).graph
    arrays = dict(zip(graph.inputs, inputs := sample.inputs({})))
    for subgraph, fallback in partition(graph, unsupported, reorder=reorder):
        assert fallback or not any(map(unsupported, subgraph.nodes))
        body = subgraph.to_graph([build.parameter("", x.dtype, x.shape) for x in subgraph.inputs])
        arrays.update(zip(subgraph.outputs, evaluate(body, [arrays[x] for x in subgraph.inputs])))
    results = [arrays[x] if x in arrays else np.asarray(x.op.array) for x in graph.outputs]
    assert_close(results, evaluate(graph, inputs))
