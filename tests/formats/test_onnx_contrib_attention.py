"""ONNX Runtime's attention operators, compiled, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from formats.contrib_support import Free, agree, assert_agrees, model_of, normal, run
from formats.onnx_support import run_onnxruntime

import chervil
from chervil.ir import composites, ops

HEADS, DEPTH = 4, 16


def tokens(width, length=5, name="sequence", seed=0, batch=2, dtype="f4"):
    return Free(normal(batch, length, width, seed=seed, dtype=dtype), f"batch {name}")


def mask_of(kind, queries, keys):
    dense = np.random.default_rng(0).integers(0, 2, (2, queries, keys), "i4")
    dense[..., 0] = 1
    return {
        "none": None,
        "ends": Free(np.array([keys, 2], "i4"), "batch"),
        "ends and starts": Free(np.array([keys, 3, 0, 1], "i4"), "twice"),
        "ends and sums": Free(np.array([keys, 3, 0, 5, 10, 0, keys, keys + 3], "i4"), "thrice"),
        "keys": Free(dense[:, 0].copy(), "batch total"),
        "pairs": Free(dense, "batch sequence total"),
    }[kind]


def scores(batch, heads, queries, keys):
    return Free(normal(batch, heads, queries, keys), "rows _ sequence total")


@pytest.mark.parametrize("mask", ["none", "ends", "ends and starts", "ends and sums", "keys", "pairs"])
@pytest.mark.parametrize("past", [0, 3])
def test_attention(past, mask):
    operands = tokens(12), normal(12, 3 * 32) / 3, normal(3 * 32), mask_of(mask, 5, past + 5)
    if past:
        state = Free(normal(2, 2, HEADS, past, 8), "_ batch _ past")
        agree("Attention", *operands, state, outputs=[0, 1], num_heads=HEADS, unidirectional=1)
    else:
        agree("Attention", *operands, num_heads=HEADS)


def test_attention_options():
    operands = tokens(12), normal(12, 80) / 3, normal(80), mask_of("keys", 5, 5), None, scores(1, HEADS, 5, 5)
    agree("Attention", *operands, num_heads=HEADS, qkv_hidden_sizes=[32, 32, 16], scale=0.2, mask_filter_value=-2.0)


@pytest.mark.parametrize("shape", [(), (96,)])
def test_quantized_attention(shape):
    rng = np.random.default_rng(0)
    x, weights = Free(rng.integers(0, 256, (2, 5, 12), "u1"), "batch sequence"), rng.integers(-60, 60, (12, 96), "i1")
    scales, zeros = (np.float32(0.01), abs(normal(*shape)) / 99), (np.uint8(120), rng.integers(-5, 5, shape, "i1"))
    operands = x, weights, normal(96), *scales, mask_of("ends", 5, 8), *zeros, Free(normal(2, 2, HEADS, 3, 8))
    agree("QAttention", *operands, outputs=[0, 1], num_heads=HEADS, unidirectional=1)


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "pairs"])
def test_cross_attention(mask):
    operands = tokens(32), tokens(32, 7, "total"), tokens(16, 7, "total"), normal(80), mask_of(mask, 5, 7)
    agree("MultiHeadAttention", *operands, scores(2, 1, 5, 7), num_heads=HEADS, scale=0.3)


@pytest.mark.parametrize("length", [1, 5])
def test_causal_cross_attention(length):
    operands = tokens(32, length), tokens(32, 7, "total"), tokens(32, 7, "total", seed=1)
    agree("MultiHeadAttention", *operands, num_heads=HEADS, unidirectional=1)


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("past", [0, 3])
def test_multi_head_attention_with_a_past(past, length):
    qkv = [tokens(32, length, seed=seed) for seed in range(3)]
    pasts = [Free(normal(2, HEADS, past, 8, seed=seed), "batch _ past") for seed in range(2)]
    operands = *qkv, normal(96), mask_of("keys", length, past + length), None, *pasts
    agree("MultiHeadAttention", *operands, outputs=[0, 1, 2], num_heads=HEADS, unidirectional=1)


def test_keys_that_are_already_split_and_the_scores():
    k, v = (Free(normal(2, HEADS, 7, 8, seed=seed), "batch _ total") for seed in range(2))
    agree("MultiHeadAttention", tokens(32), k, v, normal(96), num_heads=HEADS)
    operands = tokens(32), k, v, None, mask_of("keys", 5, 7), scores(1, HEADS, 5, 7)
    model, feed = model_of("MultiHeadAttention", operands, outputs=[0, 3], num_heads=HEADS, mask_filter_value=-3.0)
    model.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # ONNX Runtime cannot infer it
    assert_agrees(run(model, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("count", [2, 3])
def test_packed_heads_mean_the_same_as_separate_ones(count):
    qkv = [tokens(32, seed=seed) for seed in range(3)]
    packed = Free(np.stack([x.array.reshape(2, 5, HEADS, 8) for x in qkv[-count:]], 3), "batch sequence")
    got = run(*model_of("MultiHeadAttention", [*qkv[:-count], packed], num_heads=HEADS))
    assert_agrees(got, run_onnxruntime(*model_of("MultiHeadAttention", qkv, num_heads=HEADS)))


def tables(pairs, dtype="f4"):
    return [function(normal(20, pairs) * 3).astype(dtype) for function in (np.cos, np.sin)]


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize("part", [{}, {"rotary_embedding_dim": 8, "num_heads": HEADS}])
def test_rotary_embedding(part, rank, interleaved):
    x = tokens(HEADS * DEPTH) if rank == 3 else Free(normal(2, HEADS, 5, DEPTH), "batch _ sequence")
    for positions in Free(np.array([6])), Free(np.random.default_rng(0).integers(0, 20, (2, 5)), "batch sequence"):
        agree("RotaryEmbedding", x, positions, *tables(4 if part else 8), interleaved=interleaved, **part)


def grouped(length, past, lengths, total=None, is_packed=False, dtype="f4"):
    """The first seven operands, for 2 heads of keys. `lengths` has the number of keys in each row."""
    batch = len(lengths)
    widths = [(HEADS + 4) * DEPTH, 0, 0] if is_packed else [HEADS * DEPTH, 2 * DEPTH, 2 * DEPTH]
    qkv = [tokens(n, length, seed=i, batch=batch, dtype=dtype) if n else None for i, n in enumerate(widths)]
    pasts = [
        None if past is None else Free(normal(batch, 2, past, DEPTH, seed=seed, dtype=dtype), "batch _ past")
        for seed in range(2)
    ]
    return [*qkv, *pasts, Free(np.array(lengths, "i4") - 1, "batch"), Free(np.array(total or max(lengths), "i4"))]


GROUPED = {"outputs": [0, 1, 2], "num_heads": HEADS, "kv_num_heads": 2}
STEPS = {
    "prompt": (5, 0, [5, 5]),
    "padded prompt": (5, 0, [5, 3]),
    "one token": (1, 6, [7, 7]),
    "further tokens": (3, 4, [7]),
    "unequal rows": (1, 6, [7, 4]),
    "prompt into a buffer": (5, 12, [5, 5]),
    "token into a buffer": (1, 12, [7, 4]),
    "tokens into a buffer": (3, 12, [7]),
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_rotary": 1, "local_window_size": 3, "scale": 0.4},
        {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 1.5},
    ],
    ids=["plain", "window", "softcap"],
)
def test_group_query_attention(options):
    """One engine serves every kind of step."""
    engine = None
    for name, step in STEPS.items():
        operands = grouped(*step, is_packed="softcap" in options) + (tables(8) if options else [])
        model, feed = model_of("GroupQueryAttention", operands, **GROUPED, **options)
        engine = engine or chervil.compile(model, threads=1)
        print(name)
        assert_agrees(list(engine.run(feed).values()), run_onnxruntime(model, feed))


@pytest.mark.parametrize("step", ["prompt", "further tokens", "token into a buffer"])
def test_group_query_attention_with_positions_bias_and_sinks(step):
    length, _, lengths = STEPS[step]
    positions = Free(np.random.default_rng(0).integers(0, 15, (len(lengths), length)), "batch sequence")
    more = *tables(8), positions, scores(1, HEADS, length, max(lengths)), normal(HEADS)
    agree("GroupQueryAttention", *grouped(*STEPS[step]), *more, **GROUPED, do_rotary=1, softcap=2.0)


@pytest.mark.parametrize("options", [{"smooth_softmax": 1}, {"causal": 0}, {"local_window_size": 1}, {"softcap": -1.0}])
def test_group_query_attention_without_a_past(options):
    agree("GroupQueryAttention", *grouped(5, None, [5, 5]), **GROUPED, **options)


def test_group_query_attention_in_half_floats():
    agree("GroupQueryAttention", *grouped(1, 6, [7, 7], dtype="f2"), *tables(8, "f2"), **GROUPED, do_rotary=1)


def test_a_growing_cache_is_a_concatenation_and_compiles_once(tmp_path):
    models = [model_of("GroupQueryAttention", grouped(2, past, [past + 2]), **GROUPED) for past in range(2, 8)]
    graph = chervil.optimize(chervil.read(models[0][0]))
    assert [(x.op, x.node.inputs[0]) for x in graph.outputs[1:]] == [(ops.Concat(2), x) for x in graph.inputs[3:5]]
    assert sum(isinstance(node.op, composites.Attention) for node in graph.nodes) == 1
    engine = chervil.compile(models[0][0], cache_dir=tmp_path)
    engine.run(models[0][1])
    before = engine.stats.compilations
    for model, feed in models:
        assert_agrees(list(engine.run(feed).values()), run_onnxruntime(model, feed))
    assert engine.stats.compilations == before


def attention_of(model):
    (node,) = (x for x in chervil.optimize(chervil.read(model)).nodes if isinstance(x.op, composites.Attention))
    operands = node.op.operands(node.inputs)
    return node.op.groups, node.op.causal, node.op.window, bool(operands.lengths), bool(operands.bias)


def test_grouped_attention_needs_no_mask():
    growing, options = grouped(2, 6, [8]), {**GROUPED, "local_window_size": 3}
    assert attention_of(model_of("GroupQueryAttention", growing, **options)[0]) == (2, True, 3, False, False)
    for sliding in (0, 1):
        fixed = [Free(x.array) for x in grouped(2, 6, [5])]
        model, feed = model_of("GroupQueryAttention", fixed, **options, sliding_window_cache=sliding)
        assert attention_of(model) == (2, True, 3, True, False)
        assert_agrees(run(model, feed)[:1], run_onnxruntime(model, feed)[:1])


@pytest.mark.parametrize("keys", ["sequence", "total"])
def test_causality_is_kept_only_where_the_queries_are_the_last_keys(keys):
    operands, is_aligned = [tokens(32), *(tokens(32, 5, keys, seed) for seed in (1, 2))], keys == "sequence"
    standard = {"domain": "", "opset": 23, "q_num_heads": HEADS, "kv_num_heads": HEADS, "is_causal": 1}
    for op, options in ("MultiHeadAttention", {"num_heads": HEADS, "unidirectional": 1}), ("Attention", standard):
        assert attention_of(model_of(op, operands, **options)[0]) == (1, is_aligned, 0, False, not is_aligned)


def test_no_new_keys_with_fixed_sizes():
    qkv = [Free(normal(1, length, width)) for length, width in ((1, 32), (0, 16), (0, 16))]
    pasts = [Free(normal(1, 1, 5, DEPTH, seed=seed)) for seed in range(2)]
    lengths = Free(np.int32([4])), Free(np.array(5, "i4"))
    agree("GroupQueryAttention", *qkv, *pasts, *lengths, outputs=[0, 1, 2], num_heads=2, kv_num_heads=1)


def test_a_symbolic_head_size_is_that_of_the_new_keys():
    operands = grouped(1, 6, [7])
    operands[3:5] = (Free(x.array, "batch _ past kv_cache_dim") for x in operands[3:5])
    model, feed = model_of("GroupQueryAttention", operands, **GROUPED)
    graph, (_, _, _, past, *_) = chervil.optimize(chervil.read(model)), model.graph.input
    assert [(y.op, y.shape[3]) for y in graph.outputs[1:]] == [(ops.Concat(2), DEPTH)] * 2
    assert_agrees(run(model, feed), run_onnxruntime(model, feed))
    with pytest.raises(chervil.InputError, match="kv_cache_dim"):
        run(model, feed | {past.name: normal(1, 2, 6, 8), "x4": normal(1, 2, 6, 8)})


def test_the_layers_share_the_check_of_the_lengths_and_the_rows_of_the_tables():
    graph = chervil.optimize(chervil.read(decoder(layers=3)[0]))
    assert [x.op.label for x in graph.nodes if x.op.label in ("readsize", "gather")] == ["readsize", "gather", "gather"]


@pytest.mark.parametrize("step", [(1, 6, [9], 7), (1, 6, [0], 7), (1, 2, [7], 7), (3, 6, [2], 9), (2, None, [4], 4)])
def test_lengths_that_miss_the_keys_are_an_error(step):
    with pytest.raises(chervil.InputError, match="seqlens_k"):
        run(*model_of("GroupQueryAttention", grouped(*step), **GROUPED))


def test_what_is_not_implemented_is_refused():
    projected, step = [tokens(12), normal(12, 96)], grouped(1, 6, [7])
    shared = {"num_heads": HEADS, "past_present_share_buffer": 1}
    sliding = {"sliding_window_cache": 1, "local_window_size": 3}
    for cause, op, operands, options in [
        ("do_rotary", "Attention", projected, {"num_heads": HEADS, "do_rotary": 1}),
        ("share_buffer", "Attention", [*projected, None, None, normal(2, 2, HEADS, 9, 8)], shared),
        ("rank_4", "Attention", [*projected, None, np.ones((2, 1, 9, 9), "i4")], {"num_heads": HEADS}),
        ("sliding_cache", "GroupQueryAttention", step, {**GROUPED, **sliding, "outputs": [0, 1, 2, 3], "qk_output": 1}),
    ]:
        with pytest.raises(chervil.UnsupportedError, match=cause):
            run(*model_of(op, operands, **options))
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run_onnxruntime(*model_of(op, operands, **options))


def decoder(layers=2, width=64):
    """As language models are exported for ONNX Runtime: 4-bit weights, and lengths that come from the mask."""
    pasts = [f"past{i}{part}" for i in range(layers) for part in "kv"]
    rng, weights = np.random.default_rng(0), dict(zip(("cos", "sin"), tables(8)), gain=normal(width))
    body = ""
    for i in range(layers):
        weights |= {f"w{i}": rng.integers(0, 256, (2 * width, 2, 16), "u1"), f"s{i}": normal(2 * width, 2) / 30}
        body += f"""
            qkv{i} = com.microsoft.MatMulNBits <K = {width}, N = {2 * width}, block_size = 32> (x{i}, w{i}, s{i})
            a{i}, new_past{i}k, new_past{i}v = com.microsoft.GroupQueryAttention
                <num_heads = {HEADS}, kv_num_heads = 2, do_rotary = 1>
                (qkv{i}, , , past{i}k, past{i}v, last, n, cos, sin)
            x{i + 1} = com.microsoft.SkipSimplifiedLayerNormalization (a{i}, x{i}, gain)"""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        decoder (float[b, s, {width}] x0, int64[b, t] mask, {", ".join(f"float[b, 2, p, 16] {x}" for x in pasts)})
            => (float[b, s, {width}] x{layers}, {", ".join(f"float[b, 2, t, 16] new_{x}" for x in pasts)})
            <int64[1] axis = {{1}}, int64 one = {{1}}> {{
            count = ReduceSum (mask, axis)
            less = Sub (count, one)
            last = Cast <to = 6> (less)
            shape = Shape (mask)
            total = Gather (shape, one)
            n = Cast <to = 6> (total)
            {body}
        }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model, pasts


@pytest.mark.parametrize("prompts", [[4], [4, 4], [4, 2]])
def test_decoding(prompts):
    model, names = decoder()
    engine, batch = chervil.compile(model, threads=1), len(prompts)
    mask = (np.arange(4) < np.array(prompts)[:, None]).astype("i8")
    state = engine.state({f"new_{name}": name for name in names})
    ours = theirs = [np.zeros((batch, 2, 0, DEPTH), "f4")] * len(names)
    for step, length in enumerate((4, 1, 1, 1, 1)):
        feed = {"x0": normal(batch, length, 64, seed=step), "mask": mask}
        y, *ours = engine.run(feed | dict(zip(names, ours))).values()
        expected, *theirs = run_onnxruntime(model, feed | dict(zip(names, theirs)))
        assert_agrees([y, *ours], [expected, *theirs])
        assert_agrees(list(engine.run(feed, state=state).values()), [expected])
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    assert engine.stats.compilations <= 4  # plain and cautious, with and without the state
