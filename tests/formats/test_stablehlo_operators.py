"""StableHLO's operators against XLA. A case checks many results at once, since each compilation takes a while."""

from functools import partial

import gpus
import numpy as np
import pytest
from formats.stablehlo_support import assert_agree, check, check_text, jax, module, noise, results_of

import chervil
from chervil.ir import dtypes

jnp, lax = jax.numpy, jax.lax
EDGES = np.float32([0, -0.0, np.nan, np.inf, -np.inf, 1, -1, 0.5, -0.5, 2.5, -3.5, 0.49999997, 1e-9, 27, -8e6, 8388609])


def every_pair(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_functions_of_floats(dtype):
    names = "abs neg sign ceil floor round sqrt rsqrt cbrt exp expm1 log log1p tanh logistic is_finite erf atan asinh"
    x = np.concatenate([EDGES, noise(16)]).astype(dtypes.from_name(dtype))
    check(lambda x: [getattr(lax, name)(x) for name in names.split()] + [jnp.rint(x)], x)


def test_pairs_of_floats():
    names = "add sub mul div rem max min atan2 eq ne lt le gt ge"
    check(lambda a, b: [getattr(lax, name)(a, b) for name in names.split()], *every_pair(EDGES))


def test_a_row_meets_a_column():
    names = "add div rem pow max atan2 lt nextafter zeta"
    column, row = np.float32([[1.5], [2.25], [3]]), np.float32([[0.5, 1.25, 2, 7]])
    check(lambda a, b: [getattr(lax, name)(a, b) for name in names.split()], column, row)


def test_the_sign_of_zero_is_kept():
    check(lambda x: [jnp.signbit(f(x)) for f in (lax.sign, lax.round, lax.cbrt, lax.neg)], np.float32([0, -0.0, -0.2]))


def test_chlo_before_and_after_jax_expands_it():
    def function(x):
        names = "erfc erf_inv lgamma digamma bessel_i1e sin cos tan asin acos sinh cosh atanh square"
        return [getattr(lax, name)(x) for name in names.split()] + [lax.acosh(x + 1), lax.nextafter(x, -x)]

    x = np.linspace(0.05, 0.95, 10, dtype=np.float32)
    expanded, text = check(function, x), jax.jit(function).lower(x).as_text()
    assert "chlo.sinh" in text
    np.testing.assert_allclose(*(results_of(chervil.compile(m), x) for m in (text.encode(), expanded)), 1e-6, 5e-7)


def test_base_2_and_fma_as_jax_lowers_them():
    """JAX 0.12 has an operator for each. Earlier releases spell out the first two, and lack the third."""

    def function(x):
        results = [lax.exp2(x / 8), jnp.log2(x), jax.nn.gelu(x - 3, approximate=False)]
        return results + ([lax.fma(x, x, x), lax.fma(x, x, -(x * x)) * 2**24] if hasattr(lax, "fma") else [])

    x = np.float32([0.1, 0.25, 1, 1.7, 3.3, 8, 32])
    assert_agree(results_of(chervil.compile(jax.jit(function).lower(x).as_text().encode()), x), function(x))


@pytest.mark.parametrize("dtype", ["int8", "uint64", "uint16", "int32", "int4"])
def test_integers(dtype):
    edges = np.array([0, 1, -1, 2, 3, -7, 8, 31, 33, 64, -128, -(2**31), 2**31 - 1]).astype(dtypes.from_name(dtype))
    names = "add sub mul div rem max bitwise_xor shift_left shift_right_logical shift_right_arithmetic lt"
    # XLA counts the bits of the byte that holds an int4.
    singles = (lax.sign, lax.bitwise_not, lax.population_count, lax.clz)[: 2 if dtype == "int4" else 4]
    check(
        lambda a, b: [getattr(lax, name)(a, b) for name in names.split()] + [f(a) for f in singles], *every_pair(edges)
    )


def test_integer_powers_wrap():
    bases, exponents = every_pair(np.int32([0, 1, -1, 2, 3, -3, 40, 63]))
    check_text("%r0 = stablehlo.power %a, %b : $a", ["$a"], bases, exponents)
    text = module("%r0 = stablehlo.power %a, %b : $a", ["$a"], bases[:1], bases[:1])
    assert results_of(chervil.compile(text.encode()), np.int32([3]), np.int32([1000]))[0] == np.uint32(
        pow(3, 1000, 2**32)
    ).view("i")


def test_conversions_and_bits():
    def function(x, words):
        casts = [x.astype(dtype) for dtype in ("int8", "uint32", "bool", "float16", jnp.int4)]
        bits = [lax.bitcast_convert_type(x, dtype) for dtype in ("uint32", "uint8")]
        joined = [lax.bitcast_convert_type(words, "int32"), lax.bitcast_convert_type(words & 0x3FFF, "float16")]
        rounded = [lax.reduce_precision(x * 1.2345, *form) for form in ((8, 7), (5, 10), (3, 1), (8, 23))]
        return casts, bits, joined, [lax.bitcast_convert_type(jnp.nan_to_num(y), "int32") for y in rounded]

    check(function, EDGES, noise(5, 2, dtype="uint16"))


def test_total_order():
    x = np.concatenate([EDGES[:6], -EDGES[2:3]])
    body = "%r0 = stablehlo.compare LT, %a, %b, TOTALORDER : ($a, $b) -> tensor<49xi1>"
    check_text(body, ["tensor<49xi1>"], *every_pair(x))


def test_random_numbers_that_are_plain_arithmetic():
    check(lambda seed: jax.random.normal(jax.random.key(seed), (3, 5)), np.int32(7))


def test_movement():
    def function(x):
        padded = [lax.pad(x, 9.0, config) for config in ([(1, 2, 1), (-1, 0, 2), (0, -2, 0)], [(-4, 5, 0)] * 3)]
        spread = lax.broadcast_in_dim(x[:, :1], (3, 2, 6, 5), (0, 2, 3))
        return padded, spread, x[::-1, 1::2].T, jnp.concatenate([x, x[:0], x]), lax.broadcasted_iota("int8", (2, 3), 1)

    check(function, noise(3, 4, 5))


def test_dynamic_slices_are_clamped():
    def function(x, at):
        starts = {"start_indices": list(at), "allow_negative_indices": False}
        updates = (x[:2, :3, :1] + 9, x[:1] + 9, x[:, :, :2] + 9)
        return lax.dynamic_slice(x, slice_sizes=(2, 4, 3), **starts), [
            lax.dynamic_update_slice(x, y, **starts) for y in updates
        ]

    x = noise(3, 4, 5)
    check(
        function, x, np.int32([1, 0, 2]), others=[(x, np.int32([-5, 9, 2**31 - 1])), (x, np.int32([7, -1, -(2**31)]))]
    )


def test_gathers_are_clamped():
    def function(x, at):
        def gather(sizes, *numbers, **batching):
            return lax.gather(x, at, lax.GatherDimensionNumbers(*numbers, **batching), sizes, mode="promise_in_bounds")

        return (
            gather((2, 1, 3), (0, 3), (1,), (2, 0)),
            gather((1, 4, 1), (1,), (0, 2), (0, 2)),
            gather((1, 2, 5), (2, 3), (), (1, 2), operand_batching_dims=(0,), start_indices_batching_dims=(1,)),
            jnp.take(x, at, axis=1),
            jnp.take_along_axis(x[:2, :3], at, axis=2),
        )

    check(function, noise(3, 4, 5), np.int32([0, 1, -3, 9, 2, 2, 2**31 - 1, -(2**31), 1, 4, 3, 0]).reshape(2, 3, 2))


@pytest.mark.parametrize("kind", [np.int64, np.uint64])
def test_indices_of_64_bits_are_clamped(kind):
    body = "%r0 = stablehlo.dynamic_slice %a, %b, %c, sizes = [1, 2] : ($a, $b, $c) -> tensor<1x2xf32>"
    x, indices = noise(3, 4), (kind(np.iinfo(kind).max), kind(np.iinfo(kind).min))
    (got,) = results_of(chervil.compile(module(body, ["tensor<1x2xf32>"], x, *indices).encode()), x, *indices)
    np.testing.assert_array_equal(got, x[2:, :2])


def test_scatters_drop_what_is_outside():
    def function(x, at, y):
        once = at[:4]
        return (
            [getattr(x.at[at], name)(y) for name in ("add", "mul", "min", "max", "subtract")],
            [x.at[once].set(y[:4]), x.at[1:3, once].add(y[:2, :4]), x.at[at, at[::-1]].add(y[:, 0])],
            [x.at[at].apply(lambda v: v * 2 + 1), x.at[once].subtract(y[:4], unique_indices=True)],
            [(x > 0).at[at].max(y > 0), jax.vmap(lambda row, i: row.at[i].set(7))(x, at[:4])],
        )

    check(function, noise(4, 5), np.int32([1, 9, -1, -20, 1, 1, 3]), noise(7, 5))


def test_a_scattered_window_keeps_the_part_that_is_inside():
    """As the specification says. XLA drops the whole window."""
    body = """%r0 = "stablehlo.scatter"(%a, %b, %c) ({ ^bb0(%x: tensor<f32>, %y: tensor<f32>):
        stablehlo.return %y : tensor<f32> }) {scatter_dimension_numbers = #stablehlo.scatter<
        update_window_dims = [1], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>} : ($a, $b, $c) -> $a"""
    arguments = np.zeros(5, np.float32), np.int64([-1, 4, 2**63 - 1]), np.float32([[1, 2], [3, 4], [5, 6]])
    (got,) = results_of(chervil.compile(module(body, ["$a"], *arguments).encode()), *arguments)
    assert got.tolist() == [2, 0, 0, 0, 3]


def test_matmuls():
    def function(a, b, codes):
        specifications = "bij,bjk->bik", "bij,cjk->kicb", "bij,bjk->b", "bij,bjk->jkib"
        whole = lax.dot_general(codes, codes, (((1,), (1,)), ((), ())), preferred_element_type=jnp.int32)
        halves = jnp.matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)
        outer = lax.dot_general(a[0], b[0, 0], (((), ()), ((), ())))
        weights = noise(6, 3) @ a
        return [jnp.einsum(x, a, b) for x in specifications], whole, halves, outer, weights, (a > 1) @ (b > 0)

    check(function, noise(2, 3, 4), noise(2, 4, 5), noise(3, 9, dtype="int8"))


CONVOLUTIONS = {
    "strided": {"window_strides": (2, 1), "padding": ((1, 2), (0, 1)), "rhs_dilation": (1, 2)},
    "cropped": {"padding": ((-1, 2), (1, -2)), "dimension_numbers": ("CHWN", "WIOH", "WNCH")},
    "grouped": {"feature_group_count": 2, "dimension_numbers": ("NHWC", "HWIO", "NHWC")},
    "batches": {"batch_group_count": 2},
    "transposed": {
        "lhs_dilation": (2, 3),
        "padding": ((2, 1), (-1, 6)),
        "rhs_dilation": (2, 1),
        "feature_group_count": 2,
    },
    "both": {"lhs_dilation": (2, 1), "window_strides": (3, 2), "dimension_numbers": ("NHWC", "OIHW", "NCHW")},
    "empty": {"rhs_dilation": (9, 1)},
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    options = {
        "window_strides": (1, 1),
        "padding": "VALID",
        "dimension_numbers": ("NCHW", "OIHW", "NCHW"),
    } | CONVOLUTIONS[name]
    options["padding"] = ((0, 0), (0, 0)) if options["padding"] == "VALID" else options["padding"]
    sizes = {"N": 4, "C": 4, "H": 7, "W": 6}, {"O": 6, "I": 4 // options.get("feature_group_count", 1), "H": 3, "W": 2}
    x, w = (noise(*map(each.get, layout)) for each, layout in zip(sizes, options["dimension_numbers"]))
    check(partial(lax.conv_general_dilated, **options), x, w)


def test_a_reversed_window():
    body = """%r0 = stablehlo.convolution(%a, %b) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {reverse = [1]}
        {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : ($a, $b) -> tensor<1x4x2xf32>"""
    x, w = noise(1, 6, 3), noise(3, 3, 2)
    (got,) = results_of(chervil.compile(module(body, ["tensor<1x4x2xf32>"], x, w).encode()), x, w)
    np.testing.assert_allclose(got, sum(x[:, tap : tap + 4] @ w[2 - tap] for tap in range(3)), atol=1e-5)


def test_reductions():
    def function(x, bits):
        plain = x.sum((0, 2)), x.max(1), x.prod(), (x > 0).any(0), x[:0].sum(0), lax.reduce(x, 0.5, lax.min, (1,))
        pair = lax.reduce((x, bits), (0.0, 1), lambda a, b: (a[0] + b[0], a[1] * b[1]), (2,))
        last_positive = lax.reduce(x, 0.0, lambda a, b: jnp.where(b > 0, b, a), (2,))
        return plain, pair, last_positive, jnp.bitwise_xor.reduce(bits, (0, 1))

    check(function, noise(2, 3, 7), noise(2, 3, 7, dtype="int32"))


def test_argmax_takes_the_first_and_nan_before_all():
    x = np.float32([[1, 3, 3, 0, 0], [2, np.nan, 9, np.nan, -1], [-np.inf] * 5, [0, -0.0, 0, np.inf, np.inf]])
    model = check(lambda x: (x.argmax(1), x.argmin(1), x.argmax(0), (x > 0).argmax(1), x.astype("int8").argmin()), x)
    assert "slice" not in [node.op.label for node in chervil.read(model).nodes]


def test_a_search_for_the_last_is_not_taken_for_argmax():
    def function(x):
        def later(a, b):
            keeps = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))
            return lax.select(keeps, a[0], b[0]), lax.select(keeps, a[1], b[1])

        return lax.reduce((x, lax.iota("int32", 5)), (-np.inf, 0), later, (0,))

    check(function, np.float32([1, 3, 3, 0, 3]))


def test_windows():
    def function(x):
        window = (2, 3), (2, 1), ((1, 0), (-1, 2)), (1, 2), (2, 1)
        pooled = [lax.reduce_window(x, *how, *window) for how in ((0.0, lax.add), (-np.inf, lax.max), (0.2, lax.min))]
        general = lax.reduce_window(x, -np.inf, jnp.logaddexp, *window)
        sums = lax.reduce_window(x, 0.0, lax.add, (1, 6), (1, 1), ((0, 0), (0, 5)))
        return pooled, general, sums, lax.cummax(x, 0), lax.reduce_window(x, 0.0, lax.add, (9, 1), (1, 1), "VALID")

    check(function, noise(5, 6))


def test_select_and_scatter():
    def loss(x, function, initial):
        y = lax.reduce_window(x, initial, function, (3, 2), (2, 1), "SAME")
        return (y * jnp.arange(y.size).reshape(y.shape)).sum()

    check(lambda x: [jax.grad(loss)(x, *how) for how in ((lax.max, -np.inf), (lax.min, np.inf))], noise(5, 6).round())


def test_sorting():
    def function(x, keys):
        by_two = lax.sort((keys % 3, keys % 2, x), dimension=0, num_keys=2)
        return jnp.sort(x), jnp.argsort(x, descending=True), by_two, lax.top_k(x, 4), jnp.sort(x[:, :1])

    x = noise(5, 21).round()
    x[0, :16] = EDGES
    check(function, x, noise(5, 21, dtype="int32"))


@gpus.rotate
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_sort_by_keys_neither_waits_nor_falls_back(gpu):
    def function(x, keys):
        return lax.sort((keys % 3, x, keys), num_keys=2), lax.top_k(x, 4)

    x = noise(2, 300).round()
    x[0, :16] = EDGES
    model = check(function, x, noise(2, 300, dtype="int32"), device=gpu)
    assert not chervil.read(model).has_regions


@pytest.mark.parametrize(
    ("body", "is_by_keys"),
    [
        ("%p = stablehlo.abs %x : T\n %q = stablehlo.abs %y : T\n %r = stablehlo.compare GT, %p, %q : P", True),
        ("%p = stablehlo.negate %x : T\n %q = stablehlo.negate %y : T\n %r = stablehlo.compare LT, %q, %p : P", False),
        (
            "%p = stablehlo.add %x, %y : T\n %q = stablehlo.add %y, %y : T\n %r = stablehlo.compare LT, %p, %q : P",
            False,
        ),
        (
            "%c = stablehlo.constant dense<3> : T\n %d = stablehlo.constant dense<2> : T\n"
            "%s = stablehlo.multiply %x, %c : T\n %t = stablehlo.multiply %y, %d : T\n"
            "%p = stablehlo.subtract %s, %x : T\n %r = stablehlo.compare LT, %p, %t : P",
            False,
        ),
    ],
)
def test_comparators(body, is_by_keys):
    body = (
        body.replace(": P", ": (T, T) -> tensor<i1>")
        .replace(": T", ": tensor<i32>")
        .replace("(T, T)", "(tensor<i32>, tensor<i32>)")
    )
    sort = f"""%r0 = "stablehlo.sort"(%a) <{{dimension = 0 : i64, is_stable = true}}> ({{
        ^bb0(%x: tensor<i32>, %y: tensor<i32>):\n {body}\n stablehlo.return %r : tensor<i1> }}) : ($a) -> $a"""
    x = noise(37, 2, dtype="int32") >> 27
    check_text(sort, ["$a"], x)
    assert chervil.read(module(sort, ["$a"], x).encode()).has_regions != is_by_keys


def test_branches():
    def function(x, index):
        arms = [lambda y, n=n: y * n + x[0] for n in range(3)]
        return lax.switch(index, arms, x), lax.cond(x.sum() > index, jnp.sin, jnp.cos, x)

    check(function, noise(4), np.int32(0), others=[(noise(4), np.int32(n)) for n in (-9, 1, 2, 7)])


@pytest.mark.parametrize("index", [-1, 0, 1, 3])
def test_an_index_out_of_range_takes_the_last_branch(index):
    arms = ", ".join(f"{{ %y = stablehlo.{f} %b : $b\nstablehlo.return %y : $b }}" for f in ("abs", "negate", "sign"))
    check_text(f'%r0 = "stablehlo.case"(%a) ({arms}) : ($a) -> $b', ["$b"], np.int32(index), noise(4))


def test_loops():
    def function(x, n):
        nested = lax.fori_loop(0, n, lambda i, y: lax.fori_loop(0, i, lambda j, z: z.at[j].add(x[i]), y), x)
        swapped = lax.while_loop(lambda s: s[0].sum() < 50, lambda s: (abs(s[1]) * 2, s[0]), (x, x + 1))
        # This one reads what it stacks, so it must stay carried.
        return nested, swapped, lax.fori_loop(0, 4, lambda i, y: lax.dynamic_update_index_in_dim(y, y.sum(), i, 0), x)

    check(function, noise(4), np.int32(3), others=[(noise(4) + 99, np.int32(0))])


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_stacks_its_outputs_without_copying_them_all_each_time(reverse):
    def function(xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ noise(3, 3) + x), h.sum()), jnp.ones(3), xs, reverse=reverse)

    model = check(function, noise(5, 3), shapes=["t, _"], others=[(noise(1, 3),), (noise(2, 3),)])
    (loop,) = (node.op for node in chervil.read(model).effects if node.op.regions)
    assert "scatter" not in [node.op.label for node in loop.body.nodes]


def test_a_scan_over_layers_is_unrolled():
    model = check(lambda x: lax.scan(lambda h, w: (jnp.tanh(h @ w), h[0]), x, noise(3, 4, 4)), noise(2, 4))
    assert not any(node.op.regions for node in chervil.read(model).effects)


def test_operators_that_jax_does_not_emit():
    body = """
        %r0 = "stablehlo.batch_norm_inference"(%a, %b, %b, %b, %b) {epsilon = 0.1 : f32, feature_index = 1 : i64}
            : ($a, $b, $b, $b, $b) -> $a
        %r1, %r2, %r3 = "stablehlo.batch_norm_training"(%a, %b, %b) {epsilon = 0.1 : f32, feature_index = 1 : i64}
            : ($a, $b, $b) -> ($a, $b, $b)
        %t = stablehlo.tuple %b, %a : tuple<$b, $a>
        %u = stablehlo.get_tuple_element %t[1] : (tuple<$b, $a>) -> $a
        %r4 = "stablehlo.map"(%u, %a) ({ ^bb0(%x: tensor<f32>, %y: tensor<f32>):
            %z = stablehlo.atan2 %x, %y : tensor<f32>
            stablehlo.return %z : tensor<f32> }) {dimensions = array<i64: 0, 1>} : ($a, $a) -> $a
        %r5 = stablehlo.dot %a, %b : ($a, $b) -> tensor<2xf32>
        %r6 = stablehlo.broadcast %b, sizes = [2] : ($b) -> $a
        %r7 = chlo.broadcast_subtract %a, %b {broadcast_dimensions = array<i64: 1>} : ($a, $b) -> $a
        %r8 = stablehlo.broadcast_in_dim %a, dims = [1, 0] : ($a) -> tensor<3x2xf32>
        %r9 = stablehlo.einsum %a, %a, config = "ij,kj->ik" : ($a, $a) -> tensor<2x2xf32>
        %r10 = "stablehlo.torch_index_select"(%a, %c) {dim = 1 : i64, batch_dims = 1 : i64}
            : ($a, $c) -> tensor<2x2xf32>
    """
    results = "$a $a $b $b $a tensor<2xf32> $a $a tensor<3x2xf32> tensor<2x2xf32> tensor<2x2xf32>"
    check_text(body, results.split(), noise(2, 3), abs(noise(3)), np.int32([[2, 0], [1, 1]]))


def test_dynamic_dimensions():
    def function(x, ids):
        y = jnp.pad(x, ((0, 0), (1, x.shape[0]), (0, 0)))[:, ::2].reshape(x.shape[0], -1)
        pooled = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "SAME")
        convolved = lax.conv_general_dilated(x, noise(3, 4, 2), (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
        searched = x.argmax(1), jnp.sort(x, 1), lax.top_k(x, 2), x.cumsum(1), x.mean(1)
        return y, pooled, convolved, searched, x[ids], x.at[ids].add(1), x[:, -1], jnp.arange(x.shape[1]) + ids[:, None]

    others = [(noise(1, 1, 4), np.int32([0])), (noise(3, 6, 4), np.int32([2, 2, 7]))]
    check(function, noise(2, 5, 4), np.int32([1, 0]), shapes=["b, n, _", "b"], others=others)


def test_strided_layers_keep_their_sizes_simple():
    def function(x):
        for _ in range(4):
            x = lax.reduce_window(x, -np.inf, lax.max, (3,), (2,), "SAME")
        return x

    model = check(function, noise(37), shapes=["n"], others=[(noise(1),), (noise(32),)])
    assert chervil.compile(model).outputs[0].shape == ("(n+15)//16",)


def test_on_a_gpu(gpu):
    def function(x, at):
        steps = lax.scan(lambda h, row: (h * 0.5 + row, h), x[0], x)
        return jnp.sort(x), x.argmax(1), x[at], x.at[at].add(1), steps, lax.population_count(at), lax.round(x * 9)

    check(function, noise(4, 6), np.int32([3, 9, 3]), device=gpu)
