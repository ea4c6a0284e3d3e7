"""Exported models give the right answers in a C program: natively, under qemu-user and under Wine."""

import shutil

import numpy as np
import onnx
import pytest
from kernel_harness import graph_of, inputs_for
from native_programs import MACHINES, Export, Machine, exported
from random_graphs import FOCUS, SIZES, assert_close, random_graph
from selection import exhaustive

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


def detector():
    """A small head with decoding and NMS, and inputs that give many boxes and none, each twice in a row."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        g (float[1, 8, h, w] features, float[1] threshold) => (int64[k, 3] kept, float[k] score, float[k, 4] box)
        <int64[3] flat = {1, 7, -1}, int64[2] parts = {4, 3}, float[4] scale = {100, 100, 20, 20},
         int64[1] most = {200}, float[1] iou = {0.45}, int64[2] image_and_box = {0, 2}> {
            maps = Conv<pads = [1, 1, 1, 1]>(features, filters)
            unit = Sigmoid(maps)
            cells = Reshape(unit, flat)
            places, scores = Split<axis = 1>(cells, parts)
            rows = Transpose<perm = [0, 2, 1]>(places)
            boxes = Mul(rows, scale)
            kept = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, iou, threshold)
            score = GatherND(scores, kept)
            which = Gather<axis = 1>(kept, image_and_box)
            box = GatherND(boxes, which)
        }""")
    random = np.random.default_rng(0)
    filters, features = (random.standard_normal(shape, np.float32) for shape in ((7, 8, 3, 3), (1, 8, 24, 20)))
    model.graph.initializer.append(onnx.numpy_helper.from_array(filters / 8, "filters"))
    return model, [[features, np.array([threshold], np.float32)] for threshold in (0.7, 0.7, 1, 1)]


@pytest.mark.parametrize("on", ["host", "aarch64", exhaustive("armv7"), exhaustive("wine")])
def test_a_whole_detector(on, tool, tmp_path):
    machine, (model, feeds) = Machine(on, tool, tmp_path), detector()
    onnx.save(model, path := tmp_path / "detector.onnx")
    subject = ExportModel(path)
    graph = subject.optimized()
    outputs = [(port.name, x.type) for port, x in zip(model.graph.output, graph.outputs)]
    library = Export("detector", export(subject, machine.triple), [(x.op.name, x.type) for x in graph.inputs], outputs)
    (answers,) = machine.run([(library, feeds)])
    shutil.rmtree(tmp_path / "wine", ignore_errors=True)

    oracle = open_onnxruntime(str(path), threads=1)
    assert len(answers[0][0]) > 200 and len(answers[2][0]) == 0
    for (features, threshold), alone, together in zip(feeds[::2], answers[::2], answers[1::2]):
        expected = oracle({"features": features, "threshold": threshold})
        for (name, _), one, two in zip(outputs, alone, together, strict=True):
            np.testing.assert_allclose(one, expected[name], 0, 1e-4, strict=True)
            np.testing.assert_array_equal(two, one, strict=True)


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
