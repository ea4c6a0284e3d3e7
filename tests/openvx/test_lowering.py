"""Rules and partitioning, with no driver."""

import nnef
import numpy as np
import pytest
from openvx.support import conv, given, graph_of, named, noise, small_cnn, split, weights
from quantized_blocks import linear
from quantized_blocks import table as packed_table
from random_graphs import assert_close, random_graph
from selection import seeds

from chervil.devices.openvx import examples, probe
from chervil.devices.openvx.network import Network
from chervil.devices.openvx.partition import whole
from chervil.devices.openvx.routes import MAX_NODES, MAX_PARAMETERS, route_of
from chervil.ir import build, hosted, ops
from chervil.ir.composites import Attention
from chervil.ir.evaluate import evaluate


def functions(subgraph):
    return [call.function for call in subgraph.network.calls]


def reasons(partition):
    return [(list(x.origin), list(x.reasons)) for x in partition.fallbacks]


@pytest.mark.parametrize(("route", "table"), [("q7.8", examples.NODES), ("nnef", examples.IMPORTS)])
def test_every_rule_has_examples_that_use_it(route, table):
    assert list(table) == list(route_of(route, {}).rules)
    for rule, own in table.items():
        pieces = [whole(examples.graph_of(example), probe.route_for(route, rule))[0] for example in own]
        assert any(rule in subgraph.network.rules for subgraph in pieces), rule


@pytest.mark.parametrize("route", ["nnef", "q7.8", "float32"])
def test_a_small_cnn_is_one_graph(route):
    partition = split(small_cnn(), route)
    assert (len(partition.pieces), partition.fallbacks) == (1, [])
    if route != "nnef":
        assert [name.removeprefix("vx") for name in functions(partition.pieces[0])] == [
            *("ConvolutionLayer", "ActivationLayer", "ConvolutionLayer", "TensorAddNode", "PoolingLayer"),
            *("PoolingLayer", "TensorMultiplyNode", "FullyConnectedLayer", "SoftmaxLayer"),
        ]


def test_a_rule_that_the_driver_failed_gives_way_to_the_next_or_to_the_cpu():
    (subgraph,) = split(small_cnn(), "q7.8", bounded_relu="no", average_pooling="no").pieces
    assert {"relu", "minimum or maximum", "average pooling by convolution"} <= set(subgraph.network.rules)
    assert reasons(split(small_cnn(), "nnef", softmax="it crashed")) == [(["classifier"], ["softmax: it crashed"])]


def test_parallel_branches_share_their_graphs_and_their_cpu_fallback():
    x = conv(given(1, 4, 6, 6), 4, name="stem")
    branches = [conv(named(f"erf{n}", "erf", conv(x, 2 + n, name=f"a{n}")), 4, name=f"b{n}") for n in range(3)]
    partition = split(graph_of(build.add(build.add(*branches[:2]), branches[2])), "q7.8")
    assert [subgraph.network.origin for subgraph in partition.pieces] == [
        ["stem", "a0", "a1", "a2"],
        ["b0", "b1", "b2"],
    ]
    assert reasons(partition) == [(["erf0", "erf1", "erf2"], ["vx_khr_nn has no erf"])]


def test_a_depthwise_layer_keeps_its_epilogue_and_the_dense_ones_need_no_transpose_between():
    x = conv(conv(given(1, 6, 6, 3), 8, name="a", channels_last=True), 16, 1, pads=(0, 0), name="b", channels_last=True)
    x = named("relu", "max", conv(x, 16, groups=16, name="depthwise", channels_last=True), 0)
    partition = split(graph_of(conv(x, 4, name="c", channels_last=True)), "q7.8")
    assert reasons(partition) == [(["depthwise", "relu"], ["vx_khr_nn has no depthwise or grouped convolution"])]
    assert [x.network.rules for x in partition.pieces] == [
        ["transpose", "convolution", "convolution"],
        ["convolution", "transpose"],
    ]


def test_what_a_driver_would_get_wrong_stays_on_the_cpu():
    window = ops.Window((1, 1, 4, 4), (1,) * 4, ((0, 0),) * 4)  # from 7 to 2, a driver infers a stride of 3 or 5
    pooled = build.apply(ops.Pool("max", (1, 1, 2, 2), window), given(1, 2, 7, 7))
    assert "stride" in split(graph_of(pooled), "q7.8").fallbacks[0].reasons[0]
    assert "infinity" in split(graph_of(build.add(given(4), -np.inf)), "q7.8").fallbacks[0].reasons[0]
    indexed = build.gather(weights(5, 3), [build.parameter("i", np.int64, (2,))])
    assert "int64" in split(graph_of(indexed), "nnef").fallbacks[0].reasons[0]


def test_a_subgraph_is_cut_to_a_drivers_limits():
    x = given(3)
    for n in range(MAX_NODES + 4):
        x = build.elementwise(("tanh", "sigmoid")[n % 2], x)
    assert [len(functions(subgraph)) for subgraph in split(graph_of(x), "q7.8").pieces] == [130, 130]
    wide = split(graph_of(*(build.exp(given(2, name=f"x{n}")) for n in range(10))), "nnef")
    assert [len(x.network.tensors) for x in wide.pieces] == [10, 10] and not wide.fallbacks
    joined = split(graph_of(build.concat([given(2, name=f"x{n}") for n in range(MAX_PARAMETERS)], 0)), "nnef")
    assert not joined.pieces and joined.fallbacks


def test_a_layer_after_a_sum_of_many_keeps_its_digits():
    graph = graph_of(conv(build.reduce("add", given(1, 4, 4, 4), (2, 3)), 4, 1, pads=(0, 0)))
    (port,) = whole(graph, route_of("q7.8", {}))[0].network.outputs
    assert port.scale == 1


def test_quantised_weights_are_written_out():
    quantized = build.constant((noise(300, 300) * 100).astype(np.int8))
    partition = split(graph_of(build.matmul(given(1, 300), build.mul(build.cast(quantized, np.float32), 0.01))), "q7.8")
    assert [functions(subgraph) for subgraph in partition.pieces] == [
        ["vxFullyConnectedLayer"]
    ] and not partition.fallbacks


def test_packed_weights_are_written_out_and_a_causal_mask_needs_a_trusted_where(monkeypatch, tmp_path):
    x = given(4, 3, 32)
    k = linear(build.slice_axis(x, 0, 0, 2), packed_table(32, 32, 4, 16, 8)[0])
    graph = graph_of(build.apply(Attention(0.01, groups=2, causal=True, window=2), x, k, k))
    assert not split(graph, "nnef").fallbacks and split(graph, "nnef", where="it crashed").fallbacks
    assert_right_in_khronos_interpreter(graph, [noise(4, 3, 32)], monkeypatch, tmp_path)


@pytest.mark.parametrize("seed", seeds(4))
def test_imported_subgraphs_of_random_graphs_are_right_in_khronos_interpreter(seed, monkeypatch, tmp_path):
    case = random_graph(seed, symbolic=False, element_types=("float32", "float32", "float32", "bool", "int32"))
    assert_right_in_khronos_interpreter(case.graph, case.inputs({}), monkeypatch, tmp_path)


def assert_right_in_khronos_interpreter(graph, inputs, monkeypatch, tmp_path):
    partition = split(graph, "nnef")

    def run(*arrays, subgraph, network):
        network, data = Network.from_json(network), partition.pieces[subgraph].weights
        for name, start, end in network.files:
            (tmp_path / name).write_bytes(data[start:end])
        inputs = [np.array(x, np.float32, order="C").reshape(y.dims[::-1]) for x, y in zip(arrays, network.tensors)]
        with nnef.Session(str(tmp_path), lowered=[]) as session:
            return [y.reshape(port.shape).astype(port.dtype) for y, port in zip(session(*inputs), network.outputs)]

    monkeypatch.setitem(hosted.FUNCTIONS, "openvx", run)
    assert partition.pieces
    assert_close(evaluate(partition.graph, inputs), evaluate(graph, inputs))
