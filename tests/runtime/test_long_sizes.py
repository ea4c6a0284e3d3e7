"""Shape arithmetic that feeds on itself. The work is counted, not timed: it must grow as the model does."""

import json

import numpy as np
import pytest
from onnx import ValueInfoProto, compose, helper
from runtime.models import agrees, counts, random

import chervil
from benchmarks.networks import Builder
from chervil.api.engine import compiled_model
from chervil.ir import plan

ZEROS = [0, 0, 0, 0]


def window(net, x):
    shape, size = net.Shape(x), [1, 1, 7, 7]
    extra = net.Mod(net.Sub(size, net.Mod(shape, size)), size)
    return net.Slice(net.Tanh(net.Pad(x, net.Concat(ZEROS, extra, axis=0), 0.5)), ZEROS, shape)


def crop(net, x):
    margin = net.Div(shape := net.Shape(x), [99, 99, 8, 8])
    return net.Pad(net.Tanh(net.Slice(x, margin, net.Sub(shape, margin))), [0, 0, 2, 3, 0, 0, 3, 3], 0.5)


def resize(net, x):
    sizes = net.Add(net.Div(net.Mul(net.Shape(x), [4, 4, 2, 2]), [4, 4, 3, 3]), [0, 0, 7, 9])
    return net.Add(net.Resize(x, "", "", sizes, nearest_mode="floor", coordinate_transformation_mode="asymmetric"), 1.0)


def same_padding(net, x):
    steps = net.Div(net.Sub(shape := net.Shape(x), [0, 0, 1, 1]), [1, 1, 2, 2])
    total = net.Max(net.Sub(net.Add(net.Mul(steps, [1, 1, 2, 2]), [0, 0, 3, 3]), shape), ZEROS)
    before = net.Div(total, [2, 2, 2, 2])
    x = net.Pad(x, net.Concat(before, net.Sub(total, before), axis=0))
    return net.Pad(net.Conv(x, net.normal(2, 2, 3, 3, spread=0.3), strides=[2, 2]), [0, 0, 3, 3, 0, 0, 4, 4], 0.5)


def chain(step, count):
    net = Builder()
    x = net.input("x", (1, 2, "h", "w"))
    for _ in range(count):
        x = step(net, x)
    net.output("y", x, None)
    return net.model()


def joined(count):
    net = Builder()
    net.output("y", net.Concat(*(net.input(f"x{i}", (f"n{i}", 4)) for i in range(count)), axis=0), None)
    return net.model()


def plan_length(engine):
    """A plan holds every size that the compiler worked on."""
    return len(json.dumps(compiled_model(engine).default.record["plan"]))


@pytest.mark.parametrize(("step", "count"), [(window, 12), (crop, 12), (resize, 14), (same_padding, 36)])
def test_a_plan_grows_as_a_chain_of_computed_sizes_does(step, count):
    short, long = chervil.compile(chain(step, count)), chervil.compile(proto := chain(step, 2 * count))
    assert plan_length(long) < 3 * plan_length(short)
    for shape in [(20, 30), (7, 57), (3, 3)]:
        agrees(long, proto, x=random(1, 2, *shape))
    assert counts(long) == (1, 0)


def test_a_named_size_needs_no_kernel_and_no_heap():
    engine = chervil.compile(chain(crop, 12))
    built = compiled_model(engine).explain().lowered.plan
    assert any(isinstance(step, plan.Assign) and step.symbols[0].name.startswith("$size") for step in built.setup)
    assert {type(step) for step in built.steps} == {plan.Launch}


def test_named_sizes_work_on_a_gpu(gpu):
    agrees(chervil.compile(proto := chain(crop, 8), gpu, strict=True), proto, x=random(1, 2, 20, 30))


def test_named_sizes_work_in_a_branch_and_in_a_written_graph(tmp_path):
    inner, net = compose.add_prefix_graph(chain(crop, 8).graph, "inner", rename_inputs=False), Builder()
    inner.ClearField("input")
    other = helper.make_graph([helper.make_node("Neg", ["x"], ["z"])], "other", [], [ValueInfoProto(name="z")])
    flag = net.Less(net.ReduceMax(net.input("x", (1, 2, "h", "w")), keepdims=0), 9.0)
    net.output("out", crop(net, net.If(flag, then_branch=inner, else_branch=other)), None)
    chervil.write(chervil.read(proto := net.model()), tmp_path / "written.onnx")
    for source in (proto, tmp_path / "written.onnx"):
        engine = chervil.compile(source)
        for scale in (1, 99):
            agrees(engine, proto, x=random(1, 2, 20, 30) * scale)


def test_a_plan_grows_as_a_concatenation_of_many_lengths_does():
    short, long = chervil.compile(joined(100)), chervil.compile(joined(300))
    assert plan_length(long) < 3.5 * plan_length(short)
    agrees(long, joined(300), **{f"x{i}": np.full((i % 3, 4), i, "f") for i in range(300)})
    assert len({launch.kernel for launch in compiled_model(long).explain().lowered.plan.launches}) <= 32


def swin(depths=(2, 2, 2, 2), width=8, side=7):
    """Swin's shape arithmetic: shifted windows over a padded image, and patch merging."""
    net = Builder()

    def shape(*sizes):
        return net.Concat(*(x if isinstance(x, str) else [x] for x in sizes), axis=0)

    def rolled(x, shift):
        for axis in (1, 2):
            x = net.Concat(net.Slice(x, [shift], [2**62], [axis]), net.Slice(x, [0], [shift], [axis]), axis=axis)
        return x

    def block(x, channels, shift):
        b, h, w = (net.size(x, axis) for axis in range(3))
        below, right = (net.Mod(net.Sub([side], net.Mod(n, [side])), [side]) for n in (h, w))
        y = net.Pad(net.LayerNormalization(x, np.ones(channels)), shape(0, 0, 0, 0, 0, below, right, 0))
        tall, wide = net.size(y, 1), net.size(y, 2)
        rows, columns = net.Div(tall, [side]), net.Div(wide, [side])
        y = net.Reshape(rolled(y, shift) if shift else y, shape(b, rows, side, columns, side, channels))
        y = net.Reshape(net.Transpose(y, perm=[0, 1, 3, 2, 4, 5]), [-1, side * side, channels])
        scores = net.MatMul(net.Div(y, float(channels)), net.Transpose(y, perm=[0, 2, 1]))
        y = net.Reshape(net.MatMul(net.Softmax(scores), y), shape(b, rows, columns, side, side, channels))
        y = net.Reshape(net.Transpose(y, perm=[0, 1, 3, 2, 4, 5]), shape(b, tall, wide, channels))
        return net.Add(x, net.Slice(rolled(y, -shift) if shift else y, [0, 0], shape(h, w), [1, 2]))

    def merged(x, channels):
        x = net.Pad(x, shape(0, 0, 0, 0, 0, *(net.Mod(net.size(x, axis), [2]) for axis in (1, 2)), 0))
        parts = (net.Slice(x, [i, j], [2**62] * 2, [1, 2], [2, 2]) for j in range(2) for i in range(2))
        return net.linear(net.Concat(*parts, axis=3), 4 * channels, 2 * channels)

    x = net.Transpose(net.conv(net.input("x", ("b", 3, "h", "w")), 3, width, 4, 4), perm=[0, 2, 3, 1])
    for stage, depth in enumerate(depths):
        x = merged(x, width << stage - 1) if stage else x
        for number in range(depth):
            x = block(x, width << stage, number % 2 * (side // 2))
    net.output("y", x, None)
    return net.model()


def test_swin_with_a_free_height_and_width():
    engine = chervil.compile(proto := swin())
    for shape in [(1, 3, 224, 224), (2, 3, 70, 131)]:
        agrees(engine, proto, x=random(*shape))
    assert counts(engine) == (1, 0)
