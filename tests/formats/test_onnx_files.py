"""How weights are stored, and files that are damaged or are something else."""

import contextlib
import io
import pickle
import random
import zipfile

import numpy as np
import onnx
import pytest
from formats.onnx_support import declared_signature, read
from onnx import TensorProto, helper, numpy_helper

import chervil
from chervil.errors import ChervilError, ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.model import NeedsSizes, NeedsValues, Signature
from chervil.formats.onnx.operators import OPERATORS
from chervil.ir import dtypes
from chervil.ir.graph import TypeMismatch

HEAD = '<ir_version: 10, opset_import: ["": 20, "local": 1]> '
WEIGHTS = np.arange(2000, dtype="f4").reshape(40, 50)


def convert(source, **options):
    model = read(source, **options)
    return model.graph(declared_signature(model))


def holding(tensor, as_attribute=False):
    tensor.name = "w"
    nodes = [helper.make_node("Constant", [], ["w"], value=tensor)] if as_attribute else []
    graph = helper.make_graph(nodes, "g", [], [helper.make_empty_tensor_value_info("w")], [] if nodes else [tensor])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()


def external(**entries):
    tensor = TensorProto(data_type=TensorProto.FLOAT, dims=WEIGHTS.shape, data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return holding(tensor)


@pytest.mark.parametrize("name", dtypes.NAMES + dtypes.NARROW_NAMES)
def test_every_type_in_every_encoding(name):
    for shape in [(), (0, 2), (3,), (50, 100)]:
        array = np.random.default_rng(0).integers(-100, 100, shape)
        array = np.asarray(2.0 ** (array % 5) if "e8m0" in name else array).astype(dtypes.from_name(name))
        listed = helper.make_tensor("", helper.np_dtype_to_tensor_dtype(array.dtype), shape, array.ravel())
        for tensor in (numpy_helper.from_array(array), listed):
            found = convert(holding(tensor)).outputs[0].op.array
            assert found.dtype == array.dtype and found.tolist() == array.tolist()


@pytest.mark.parametrize("as_attribute", [False, True])
def test_large_weights_are_views_of_the_file(as_attribute):
    for tensor in (numpy_helper.from_array(WEIGHTS), helper.make_tensor("", 1, WEIGHTS.shape, WEIGHTS.ravel())):
        data = holding(tensor, as_attribute)
        array = convert(data).outputs[0].op.array
        assert np.shares_memory(array, np.frombuffer(data, "u1")) and np.array_equal(array, WEIGHTS)


@pytest.mark.parametrize("entries", [{"offset": 3, "length": 8000}, {"offset": 3}])
def test_external_weights_are_views_even_when_unaligned(entries):
    file = bytearray(b"abc" + WEIGHTS.tobytes() + b"more")
    graph = convert(external(location="w.bin", **entries), open_external={"w.bin": memoryview(file)}.get)
    array = graph.outputs[0].op.array
    assert np.shares_memory(array, file) and np.array_equal(array, WEIGHTS) and not array.flags.writeable


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (external(location="w.bin", offset=1), "ends at byte 8,001 of 'w.bin', which has only 8,000"),
        (external(location="w.bin", length=16), "needs 8,000 bytes, but its data has 16"),
        (external(location="w.bin", offset=-4), "counts"),
        (external(offset=0), "needs a location"),
        (holding(TensorProto(data_type=1, dims=[4], raw_data=b"1234")), "needs 16 bytes, but its data has 4"),
        (holding(TensorProto(data_type=7, dims=[1 << 30], int64_data=[1])), "but its data has 8"),
        (holding(TensorProto(data_type=1, dims=[-1])), r"shape \[-1\]"),
    ],
    ids=range(7),
)
def test_bad_weights(data, message):
    with pytest.raises(ModelError, match=f"m.onnx: initializer 'w': .*{message}"):
        read(data, lambda location: memoryview(WEIGHTS.tobytes()))


def test_other_files_are_named(tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("data.pkl", "x")
    for data, message in [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (archive.getvalue(), "zip archive, such as a PyTorch checkpoint"),
        (pickle.dumps({"a": 1}), "pickle"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"plain words", "not an ONNX model"),
        (holding(numpy_helper.from_array(WEIGHTS))[:5000], "truncated"),
    ]:
        (tmp_path / "m.onnx").write_bytes(data)
        with pytest.raises(ModelError, match=f"m.onnx: .*{message}"):
            chervil.read(tmp_path / "m.onnx")


def test_every_truncation_is_refused():
    data = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
    ).SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ModelError):
            convert(data[:length])


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("a = Neg(y) y = Neg(a)", ModelError, "cycle"),
        ("y = Add(x, ghost)", ModelError, "reads 'ghost', which nothing defines"),
        ("y = Neg(x) y = Abs(x)", ModelError, "defined twice"),
        ("y = Add(x)", ModelError, "number of inputs is 1, but must be at least 2"),
        ('y = Add("", x)', ModelError, "input A is missing"),
        ("y, z = Neg(x)", ModelError, "number of outputs"),
        ("y = Concat(x, x)", ModelError, "attribute 'axis' is missing"),
        ("y = Softmax<axis = 1.5>(x)", ModelError, "must be INT, not FLOAT"),
        ("y = Softmax<axes = 1>(x)", ModelError, "no attribute 'axes'"),
        ('y = DepthToSpace<blocksize = 1, mode = "X">(x)', ModelError, "one of DCR, CRD"),
        ("y = MaxPool<kernel_shape = [1, 1], strides = [0, 1]>(x)", ModelError, "'strides'"),
        ('y = Einsum<equation = "abcd->e">(x)', ModelError, "label"),
        ("y = Softmax<axis = 4>(x)", TypeMismatch, "axis 4 is out of range"),
        ("y = MatMul(x, x)", TypeMismatch, "3 must equal 2"),
        ("s = Shape(x) y = Add(x, s)", TypeMismatch, ""),
        ("s = Constant<value_ints = [1000000, 1000000]>() y = ConstantOfShape(s)", UnsupportedError, "limit"),
        (f"s = Constant<value_ints = {[1] * 99}>() y = ConstantOfShape(s)", UnsupportedError, "99 axes"),
    ],
)
def test_bad_nodes(body, error, message):
    with pytest.raises(error, match=rf"m.onnx: node '\w+:y' \(\w+\).*{message}") as raised:
        convert(HEAD + f"g (float[1,1,2,3] x) => (float[] y) {{ {body} }}")
    assert type(raised.value) is error


def test_all_that_is_unsupported_is_listed_before_any_signature():
    model = read(
        HEAD
        + """g (float[] x, bool c) => (float[] y) {
        [first] a = Mystery(x) [second] b = Mystery(a) d = local.Thing(b) [narrow] e = Cast<to = 14>(d)
        y = If<then_branch = t () => (float[] f) { [deep] f = Riddle(e) },
            else_branch = u () => (float[] h) { h = Neg(x) }>(c)
        }"""
    )
    for attempt in (model.check, lambda: model.graph(Signature({}))):
        with pytest.raises(UnsupportedError) as raised:
            attempt()
        assert str(raised.value).splitlines()[1:] == [
            "  operator Mystery: node 'first', node 'second'",
            "  operator local.Thing: node 'Thing:d'",
            "  element type complex64: node 'narrow'",
            "  operator Riddle: node 'deep'",
        ]


def test_versions():
    text = '<ir_version: {}, opset_import: ["": {}]> g (float[2] x) => (float[2] y) {{ y = Add(x, x) }}'
    assert convert(text.format(999, 18)).outputs[0].shape == (2,)
    for opset in (0, 999):
        with pytest.raises(UnsupportedError, match=f"Add of .* {opset}"):
            convert(text.format(10, opset))


def test_functions_without_end_are_refused():
    def functions(count, body):
        head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
        texts = (f"{head} F{i} (p) => (q) {{ {body.format(f'local.F{i + 1}')} }}" for i in range(count))
        last = f"{head} F{count} (p) => (q) {{ q = Neg(p) }}"
        return HEAD + "g (float[2] x) => (float[2] y) { y = local.F0(x) }" + " ".join(texts) + last

    with pytest.raises(ModelError, match="calls itself"):
        convert(functions(1, "q = local.F0(p)"))
    with pytest.raises(UnsupportedError, match="nested"):
        convert(functions(limits.MAX_NESTING + 1, "q = {0}(p)"))
    with pytest.raises(UnsupportedError, match="1,000,000 nodes"):
        convert(functions(20, "a = {0}(p) b = {0}(a) q = {0}(b)"))


SEEDS = [
    """g (float[n,2,h,6] x) => (float[] y)
        <float[2,2,1,2] w = {1,2,3,4,5,6,7,8}, float[2] b = {1,2}, float[4] s = {1,1,2,2}> {
        c = Conv<strides = [1, 2], pads = [0, 1, 0, 1], group = 1>(x, w, b) t = ConvTranspose<strides = [2, 2]>(c, w)
        p, i = MaxPool<kernel_shape = [2, 2], ceil_mode = 1>(t) r = Resize<mode = "linear">(p, "", s)
        m = BatchNormalization(r, b, b, b, b) f = Flatten<axis = 2>(m) y = Softmax<axis = -1>(f) }""",
    """g (float[n,4] x, int64[2] k) => (float[] y) <int64[1] z = {0}, int64[1] e = {-1}, int64[4] p = {1,0,0,2}> {
        s = Shape(x) a = Gather(s, z) t = Concat<axis = 0>(e, a) r = Reshape(x, t) u = Tile(r, k) v = Slice(u, z, e, z)
        q = Pad<mode = "edge">(v, p) l, m = Split<num_outputs = 2>(q) y = Einsum<equation = "ij,kj">(l, m) }""",
    """g (float[n,1,2] x, int64 t) => (float[] y) <float[1,2,2] w = {1,2,3,4}, bool go = {1}> {
        a, h = RNN<hidden_size = 2>(x, w, w)
        y, all = Loop<body = b (int64 i, bool c, float[] p) => (bool d, float[] q, float[] r) {
            d = Not(c) r = local.F<k = 1>(h)
            q = If<then_branch = t () => (float[] u) { u = Neg(p) },
                else_branch = e () => (float[] v) { v = Add(p, r) }>(d)
        }>(t, go, h) }
        <domain: "local", opset_import: ["": 18]> F <k> (p) => (q) { q = LogSoftmax<axis: int = @k>(p) }""",
    """g (float[n,4] x, string[2] t, int64 i) => (float[] y) <int64[1] k = {2}, string[1] w = {"1"}> {
        s = SplitToSequence<axis = 0>(x) u = SequenceInsert(s, x, i) a = SequenceAt(u, i) v, p = TopK<axis = 1>(a, k)
        c = StringConcat(t, w) d = Cast<to = 17>(c) e = Cast<to = 1>(d) r = RandomUniformLike<seed = 1.0>(e)
        q = Unique<sorted = 0>(r) y = Add(v, q) }""",
]
NUMBERS = [0, 1, -1, 2, 3, -5, 64, 10**6, 2**31, 2**40, 2**63 - 1, -(2**63)]


def mutated(rng, seed):
    model = onnx.parser.parse_model(HEAD + seed)
    node, tensor = rng.choice(model.graph.node), rng.choice(model.graph.initializer)
    match rng.randrange(7):
        case 0:
            node.op_type = rng.choice(sorted(OPERATORS))
            del node.attribute[rng.choice([0, 9]) :]
        case 1:
            names = [name for other in model.graph.node for name in (*other.input, "")]
            node.input[rng.randrange(len(node.input))] = rng.choice(names)
        case 2:
            for attribute in node.attribute:
                attribute.i = rng.choice(NUMBERS)
                attribute.ints[:] = [rng.choice([n, n, rng.choice(NUMBERS)]) for n in attribute.ints]
        case 3:
            tensor.int64_data[:] = rng.choices(NUMBERS, k=len(tensor.int64_data))
            tensor.float_data[:] = rng.choices([*NUMBERS, np.nan, np.inf, 1e-30], k=len(tensor.float_data))
        case 4:
            model.opset_import[0].version = rng.randrange(32)
        case _:
            data = bytearray(model.SerializeToString())
            for _ in range(rng.choice([1, 1, 3])):
                data[rng.randrange(len(data))] = rng.randrange(256)
            return bytes(data)
    return model.SerializeToString()


@pytest.mark.parametrize("position", range(len(SEEDS)))
def test_mutated_models_convert_or_raise_our_errors(position):
    convert(HEAD + SEEDS[position])
    rng, converted = random.Random(position), 0
    for _ in range(600):
        with contextlib.suppress(ChervilError, NeedsSizes, NeedsValues):
            model = read(mutated(rng, SEEDS[position]))
            if all(x.shape is not None for x in model.inputs):
                model.graph(declared_signature(model))
                converted += 1
    assert 30 < converted < 570
