"""Exported models give the right answers in a C program: natively, under qemu-user and under Wine."""

import shutil

import numpy as np
import onnx
import pytest
from kernel_harness import graph_of, inputs_for
from native_programs import MACHINES, Export, Machine, exported
from random_graphs import FOCUS, SIZES, assert_close, random_graph

import chervil
from benchmarks import cases, networks
from chervil.cli.subprocess_runner import open_onnxruntime
from chervil.deploy.export_model import ExportModel
from chervil.deploy.native import export
from chervil.deploy.native.status import Status
from chervil.ir import build
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import originating

N = Symbol("n")
FLOW = {"kinds": ["branch", "loop", "read_size", "binary", "gather"], "steps": 5}


@pytest.fixture(scope="session")
def mobilenet(tmp_path_factory):
    onnx.save(networks.mobilenetv2(), path := tmp_path_factory.mktemp("native") / "mobilenet.onnx")
    feed = cases.images(1)
    return path, list(feed.values()), open_onnxruntime(str(path), threads=1)(feed)["logits"]


def large_frame(x):
    """So many vectors are alive at once that the kernel's frame passes a page, which Windows wants probed."""

    def total(terms):
        return terms[0] if len(terms) == 1 else build.add(total(terms[::2]), total(terms[1::2]))

    terms = [build.mul(x, 1 + n / 8) for n in range(160)]
    bound = total(terms)
    return total([build.maximum(term, bound) for term in terms])


def graphs_with_feeds(on):
    """Each machine gets seeds of its own."""
    kinds = [FLOW, *({**focus, "steps": 5} for focus in FOCUS.values())]
    for number in range(len(kinds) if on != "host" else 2):
        case = random_graph(1000 * list(MACHINES).index(on) + number, **kinds[number])
        yield case.graph, [case.inputs(sizes) for sizes in SIZES]
    if on == "host":  # its sizes are so long that the plan names them
        graph = chervil.read(networks.crops(120))
        yield graph, [inputs_for(graph, {Symbol("batch"): rows}) for rows in (2, 90)]
    if on == "wine":
        graph = graph_of(large_frame, (N,))
        yield graph, [inputs_for(graph, {N: 20_000})]


def lookup(table, indices):
    with originating("look up"):
        return build.gather(table, [build.cast(indices, np.int64)]), build.broadcast(table, (N, N, N, N))


@pytest.mark.parametrize("on", MACHINES)
def test_one_program_with_many_models(on, mobilenet, tool, tmp_path):
    """One test for each machine, since Wine takes seconds to start."""
    machine, (path, images, logits) = Machine(on, tool, tmp_path), mobilenet
    subject = ExportModel(path)
    graph = subject.optimized()
    ports = [(x.op.name, x.type) for x in graph.inputs], [("logits", graph.outputs[0].type)]
    requests = [(Export("mobilenet", export(subject, machine.triple), *ports, threads=1), [images])]
    graphs = list(graphs_with_feeds(on))
    requests += [(exported(graph, machine.triple, f"g{n}"), feeds) for n, (graph, feeds) in enumerate(graphs)]
    assert on != "wine" or b"chkstk" in requests[-1][0].files[f"g{len(graphs) - 1}.o"]
    # To the fourth power, 2^16 is 0 in 64 bits, and 256 is 0 in 32.
    sizes = [(2, -3), (1 << 16, 0), (1 << 14 if on != "armv7" else 256, 0), (2, -1)]
    feeds = [[np.arange(size, dtype=np.float32), np.array([index], np.float32)] for size, index in sizes]
    requests += [(exported(graph_of(lookup, (N,), (1,)), machine.triple, "faulty"), feeds)]

    ((classes,),), *answers, (outside, overflow, too_large, (found, _)) = machine.run(requests)
    shutil.rmtree(tmp_path / "wine", ignore_errors=True)  # hundreds of megabytes

    np.testing.assert_allclose(classes, logits, 0, 1e-4 * np.abs(logits).max(), strict=True)
    for (graph, feeds), results in zip(graphs, answers, strict=True):
        for feed, result in zip(feeds, results, strict=True):
            assert_close(result, evaluate(graph, feed))
    assert outside == (Status.ERROR_INDEX, "node 'look up': index -3 is out of range for an axis of size 2")
    assert overflow == (Status.ERROR_SHAPE, "the inputs lead to a size that does not fit 64 bits")
    needed = 4 * sizes[2][0] ** 4
    assert too_large == (
        Status.ERROR_MEMORY,
        f"the run needs a block of {needed} bytes, and there is not enough memory",
    )
    assert found.tolist() == [1]
