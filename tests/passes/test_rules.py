"""Each rule on text where it fires, with the text that must come out, and on near misses where it must not."""

import re
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
from graph_text import TARGET, canonical, graph_of, optimized

from chervil.ir import dtypes
from chervil.passes import RULE_NAMES

FIRES, MISSES = [], []
ARRAYS = [
    np.broadcast_to(np.float32([[1], [2]]), (2, 20000)),
    np.arange(40000).astype(np.int8).reshape(2, 20000),
    np.linspace(-1, 1, 40000, dtype=np.float32).reshape(2, 20000),
    np.arange(80000).astype(dtypes.from_name("int4")).reshape(2, 40000),
    np.arange(40000).astype(np.uint8).reshape(2, 2, 10000),
    np.arange(40000).astype(np.uint8).reshape(2, 20000),
]


def cases(name, parameters, fires, misses):
    """`fires` maps a body to the optimised one. A body is as in `graph_of`."""
    FIRES.extend((name, parameters, before, after) for before, after in fires.items())
    MISSES.extend((name, parameters, body) for body in misses)


X = "%x: f[n, 4]"
XY = "%x: f[n, 4], %y: f[n, 4]"

cases(
    "fold_constants",
    X,
    {
        "add(%x, mul(#2, #3))": "add(%x, #6)",
        "transpose(f[1, 2]{1, 2}, perm=(1, 0))": "f[2, 1]{1, 2}",
        "div(int64[2]{-7, 7}, int64[2]{2, 0})": "int64[2]{-3, 0}",
        "iota(length=3)": "int64[3]{0, 1, 2}",
    },
    [
        "broadcast(f[1]{1}, shape=(100000))",
        "iota(length=100000)",
        "pad(f[1]{1}, #0, pads=((0, 100000)))",
        "cast(int8[2, 20000]@1, dtype=float32)",
        "slice(f[9]{1, 2, 3, 4, 5, 6, 7, 8, 9}, starts=(min(n, 5)), steps=(1), shape=(2))",
    ],
)
cases(
    "fold_sizes",
    X,
    {"mul(sizes(elements=(n, 4), shape=(2)), int64[]{2})": "sizes(elements=(2*n, 8), shape=(2))"},
    ["mul(cast(sizes(elements=(n), shape=()), dtype=int8), int8[]{100})"],
)
cases(
    "expose_broadcast",
    X,
    {"f[2, 20000]@0": "broadcast(f[2, 1]{1, 2}, shape=(2, 20000))"},
    ["f[2, 20000]@2"],
)

cases(
    "drop_times_one",
    "%x: f[1, 4]",
    {"mul(#1, %x)": "%x", "div(%x, #1)": "%x", "mul(%x, f[2, 1]{1, 1})": "broadcast(%x, shape=(2, 4))"},
    ["div(#1, %x)", "mul(%x, #0)", "mul(%x, f[1, 4]{1, 1, 2, 1})", "mul(%x, #1.0000001)"],
)
cases(
    "drop_plus_zero",
    X,
    {"add(#0, %x)": "%x", "sub(%x, #0)": "%x"},
    ["sub(#0, %x)", "add(%x, #1e-12)", "sub(%x, %x)"],
)
cases("drop_double_negation", X, {"neg(neg(%x))": "%x", "not(not(lt(%x, #0)))": "lt(%x, #0)"}, ["neg(abs(%x))"])
cases(
    "drop_neutral_logic",
    "%b: bool[n], %i: int32[n]",
    {"and(%b, bool[]{true})": "%b", "or(bool[]{false}, %b)": "%b"},
    ["and(%i, int32[]{1})", "or(%b, bool[]{true})"],
)
cases(
    "drop_open_bound",
    X + ", %u: uint8[n]",
    {"max(%x, #-inf)": "%x", "min(%u, uint8[]{255})": "%u"},
    ["min(%x, #-inf)", "min(%x, #3.4028235e38)", "min(%u, uint8[]{254})"],
)
cases(
    "merge_bounds",
    X,
    {"max(max(%x, #0), #-1)": "max(%x, #0)", "min(min(%x, #1), #0.5)": "min(%x, #0.5)"},
    ["min(max(%x, #0), #-1)"],
)
cases(
    "decide_where",
    XY,
    {"where(bool[]{true}, %x, %y)": "%x", "where(bool[]{false}, %x, %y)": "%y", "where(lt(%x, %y), %y, %y)": "%y"},
    ["where(bool[1, 4]{true, false, true, true}, %x, %y)", "where(eq(%x, %x), %x, %y)"],
)
cases(
    "expand_power",
    X,
    {
        "pow(%x, #2)": "mul(%x, %x)",
        "pow(%x, #3)": "mul(mul(%x, %x), %x)",
        "pow(%x, #-1)": "div(#1, %x)",
        "pow(%x, #0)": "broadcast(f[1, 1]{1}, shape=(n, 4))",
    },
    ["pow(%x, #2.5)", "pow(#2, %x)", "pow(%x, #-2)"],
)
cases(
    "expand_half_power",
    X,
    {
        "pow(%x, #0.5)": "where(eq(%x, #-inf), #inf, abs(sqrt(%x)))",
        "pow(%x, #-0.5)": "div(#1, where(eq(%x, #-inf), #inf, abs(sqrt(%x))))",
    },
    ["pow(%x, #1.5)"],
)
cases(
    "multiply_by_exact_reciprocal",
    X + ", %i: int32[n]",
    {"div(%x, #-8)": "mul(%x, #-0.125)"},
    ["floor(div(%x, #3))", "div(%i, int32[]{4})", "div(%x, #0)", "div(%x, #1.4e-45)"],
)
cases("drop_cast", X, {"cast(%x, dtype=float32)": "%x"}, ["cast(%x, dtype=float16)"])
cases(
    "merge_casts",
    X + ", %i: int32[n, 30], %l: int64[n, 30]",
    {
        "cast(cast(%x, dtype=float64), dtype=float32)": "%x",
        "cast(cast(%i, dtype=int64), dtype=uint8)": "cast(%i, dtype=uint8)",
        "cast(cast(cast(%x, dtype=int4), dtype=int8), dtype=int32)": "cast(cast(%x, dtype=int4), dtype=int32)",
    },
    [
        "cast(cast(%x, dtype=float16), dtype=float32)",
        "cast(cast(%x, dtype=int64), dtype=bool)",
        "cast(cast(%i, dtype=float64), dtype=int8)",
        "cast(cast(%i, dtype=float64), dtype=int4)",
        "cast(cast(lt(%x, #0), dtype=float8_e8m0fnu), dtype=float32)",
        "cast(cast(%i, dtype=uint64), dtype=float32)",
        "cast(cast(%l, dtype=float64), dtype=int64)",
    ],
)
cases(
    "drop_reduction",
    "%x: f[n, 1]",
    {'reduce(%x, function="max", axes=(1))': "%x"},
    ['reduce(%x, function="max", axes=(0))'],
)

ROW = "%x: f[1, 4], %y: f[n, 4]"
WIDE = "broadcast(%x, shape=(n, 4))"
cases(
    "merge_broadcasts",
    "%x: f[1, 1], %y: f[n]",
    {"broadcast(broadcast(%x, shape=(1, 4)), shape=(n, 4))": WIDE},
    ["broadcast(concat(broadcast(%x, shape=(1, 2)), %x, axis=1), shape=(n, 3))"],
)
cases(
    "sink_broadcast",
    ROW,
    {f"exp({WIDE})": "broadcast(exp(%x), shape=(n, 4))", f"add({WIDE}, %y)": "add(%x, %y)"},
    ["exp(broadcast(%y, shape=(3, 4)))", f'reduce({WIDE}, function="add", axes=(0))'],
)
cases(
    "shrink_uniform_operand",
    X,
    {"add(%x, f[1, 4]{2, 2, 2, 2})": "add(%x, #2)"},
    ["add(%x, f[1, 4]{2, 3, 2, 2})", "div(%x, f[1, 4]{0, -0.0, 0, 0})"],
)
cases(
    "transpose_before_broadcast",
    ROW,
    {f"transpose({WIDE}, perm=(1, 0))": "broadcast(reshape(%x, shape=(4, 1)), shape=(4, n))"},
    ["transpose(%y, perm=(1, 0))"],
)
cases(
    "reshape_before_broadcast",
    ROW,
    {f"reshape({WIDE}, shape=(n, 1, 4))": "broadcast(reshape(%x, shape=(1, 1, 4)), shape=(n, 1, 4))"},
    [f"reshape({WIDE}, shape=(4, n))"],
)
cases(
    "slice_before_broadcast",
    ROW,
    {
        f"slice({WIDE}, starts=(0, 1), steps=(1, 2), shape=(n, 2))": (
            "broadcast(slice(%x, starts=(0, 1), steps=(1, 2), shape=(1, 2)), shape=(n, 2))"
        )
    },
    ["slice(broadcast(%y, shape=(3, 4)), starts=(1, 0), steps=(1, 1), shape=(2, 4))"],
)

CUBE = "%x: f[n, 4, 6]"
cases(
    "drop_same_shape",
    X,
    {"reshape(%x, shape=(n, 4))": "%x", "pad(%x, #7, pads=((0, 0), (0, 0)))": "%x"},
    ["reshape(%x, shape=(4, n))", "pad(%x, #0, pads=((0, 0), (0, 1)))"],
)
cases(
    "merge_reshapes",
    X,
    {"reshape(reshape(%x, shape=(4*n)), shape=(2, 2*n))": "reshape(%x, shape=(2, 2*n))"},
    ["reshape(transpose(reshape(%x, shape=(2, 2*n)), perm=(1, 0)), shape=(4*n))"],
)
cases(
    "merge_transposes",
    CUBE,
    {"transpose(transpose(%x, perm=(1, 2, 0)), perm=(0, 2, 1))": "transpose(%x, perm=(1, 0, 2))"},
    ["transpose(softmax(transpose(%x, perm=(1, 2, 0)), axis=0), perm=(0, 2, 1))"],
)
cases(
    "transpose_as_reshape",
    "%x: f[n, 1, 4]",
    {"transpose(%x, perm=(1, 0, 2))": "reshape(%x, shape=(1, n, 4))", "transpose(%x, perm=(0, 1, 2))": "%x"},
    ["transpose(%x, perm=(2, 1, 0))"],
)
cases(
    "reshape_before_transpose",
    CUBE,
    {
        "reshape(transpose(%x, perm=(2, 0, 1)), shape=(2, 3, 4*n))": (
            "transpose(reshape(%x, shape=(4*n, 2, 3)), perm=(1, 2, 0))"
        )
    },
    ["reshape(transpose(%x, perm=(2, 0, 1)), shape=(6*n, 4))"],
)
cases(
    "merge_transposes_across_reshape",
    "%x: f[n, 5, 2, 3]",
    {
        "%k = transpose(reshape(transpose(%x, perm=(0, 2, 1, 3)), shape=(2*n, 5, 3)), perm=(0, 2, 1))\n"
        "reshape(%k, shape=(n, 2, 3, 5))": "transpose(%x, perm=(0, 2, 3, 1))"
    },
    ["transpose(reshape(transpose(%x, perm=(0, 2, 1, 3)), shape=(n, 5, 6)), perm=(0, 2, 1))"],
)

cases(
    "drop_whole_slice",
    X,
    {"slice(%x, starts=(0, 0), steps=(1, 1), shape=(n, 4))": "%x"},
    ["slice(%x, starts=(0, 3), steps=(1, -1), shape=(n, 4))"],
)
cases(
    "merge_slices",
    "%x: f[9]",
    {
        "slice(slice(%x, starts=(8), steps=(-2), shape=(5)), starts=(1), steps=(2), shape=(2))": (
            "slice(%x, starts=(6), steps=(-4), shape=(2))"
        )
    },
    [
        "slice(reshape(slice(%x, starts=(1), steps=(1), shape=(6)), shape=(2, 3)), starts=(0, 1), steps=(1, 1), "
        "shape=(2, 2))"
    ],
)
cases(
    "slice_before_transpose",
    CUBE,
    {
        "slice(transpose(%x, perm=(1, 2, 0)), starts=(1, 0, 0), steps=(1, 2, 1), shape=(2, 3, n))": (
            "transpose(slice(%x, starts=(0, 1, 0), steps=(1, 1, 2), shape=(n, 2, 3)), perm=(1, 2, 0))"
        )
    },
    ["transpose(slice(%x, starts=(0, 1, 0), steps=(1, 1, 2), shape=(n, 2, 3)), perm=(1, 2, 0))"],
)
cases(
    "slice_of_one_part",
    XY,
    {"slice(concat(%x, %y, axis=0), starts=(n, 0), steps=(1, 1), shape=(n, 4))": "%y"},
    ["slice(concat(%x, %y, axis=1), starts=(0, 1), steps=(1, 1), shape=(n, 4))"],
)
cases(
    "drop_empty_parts",
    "%x: f[n], %e: f[0]",
    {"concat(%e, %x, axis=0)": "%x", "concat(%x, %e, %x, axis=0)": "concat(%x, %x, axis=0)"},
    ["concat(%x, f[1]{0}, axis=0)"],
)
cases(
    "gather_as_slice",
    X,
    {
        "gather(%x, int64[]{-1}, axis=1)": "reshape(slice(%x, starts=(0, 3), steps=(1, 1), shape=(n, 1)), shape=(n))",
        "gather(%x, int32[2]{3, 1}, axis=1)": "slice(%x, starts=(0, 3), steps=(1, -2), shape=(n, 2))",
        "gather(%x, iota(length=n), axis=0)": "%x",
        "gather(%x, slice(int64[1, 4]{0, 1, 2, 3}, starts=(0, 0), steps=(1, 1), shape=(1, min(n, 4))), axis=1)": (
            "reshape(slice(%x, starts=(0, 0), steps=(1, 1), shape=(n, min(n, 4))), shape=(n, 1, min(n, 4)))"
        ),
    },
    [
        "gather(%x, int64[3]{0, 1, 3}, axis=1)",
        "gather(%x, int64[2]{-1, 0}, axis=1)",
        "gather(%x, int64[2]{1, 1}, axis=1)",
        "gather(%x, int64[]{0}, axis=0)",
        "gather(%x, iota(length=n), int64[]{1}, axis=0)",
    ],
)


def conv(x, w="f[2, 1, 2]{1, 2, 3, 4}", pads="(0, 0)", more=""):
    return f"conv({x}, {w}, window=window(strides=(1), dilations=(1), pads=({pads})){more})"


SIGNAL = "%x: f[n, 1, 5]"
cases(
    "pad_in_convolution",
    SIGNAL,
    {conv("pad(%x, #0, pads=((0, 0), (0, 0), (1, 2)))", pads="(1, 0)"): conv("%x", pads="(2, 2)")},
    [
        conv("pad(%x, #2.5, pads=((0, 0), (0, 0), (1, 2)))"),
        conv("pad(%x, #0, pads=((1, 0), (0, 0), (1, 2)))"),
        'pool(pad(%x, #0, pads=((0, 0), (0, 0), (1, 1))), function="max", taps=(1, 1, 2), '
        "window=window(strides=(1, 1, 1), dilations=(1, 1, 1), pads=((0, 0), (0, 0), (0, 0))))",
    ],
)
TAPS = "f[1, 1, 3]{1, 2, 3}"
cases(
    "drop_idle_taps",
    "%x: f[n, 1, 1], %two: f[n, 1, 2]",
    {
        conv("%x", TAPS, "(1, 1)"): conv("%x", "f[1, 1, 1]{2}"),
        conv("%two", TAPS, "(1, 0)"): conv("%two", "f[1, 1, 2]{2, 3}"),
    },
    [conv("%two", TAPS, "(1, 1)"), conv("%x", TAPS, "(2, 2)"), conv("%x", "f[1, 1, 3]{inf, 2, 3}", "(1, 1)")],
)
cases(
    "channels_last",
    "%x: f[n, 2, 2]",
    {
        conv("%x", "f[2, 2, 1]{1, 2, 3, 4}"): "transpose({}, perm=(0, 2, 1))".format(
            conv("transpose(%x, perm=(0, 2, 1))", "f[2, 2, 1]{1, 2, 3, 4}", more=", channels_last=true")
        )
    },
    [conv("%x", "f[2, 2, 1]{1, 2, 3, 4}", more=", channels_last=true")],
)

IMAGE = conv("%x", "f[2, 2, 1]{1, 2, 3, 4}", more=", channels_last=true")  # whose axis 1 is taken as the channels
RMS = "normalize(reshape({}, shape={}), axis=2, epsilon=0.5, centred=false)"
CHANNELS = f'reshape(reduce(mul({IMAGE}, {IMAGE}), function="add", axes=(2)), shape=(n, 1, 3))'
SQUARES = f'reduce({CHANNELS}, function="add", axes=(2))'
cases(
    "group_norms_by_channel",
    "%x: f[n, 3, 2]",
    {
        RMS.format(
            IMAGE, "(n, 1, 6)"
        ): f"reshape(mul({IMAGE}, div(f[]{{1}}, sqrt(add(div({SQUARES}, f[]{{6}}), f[]{{0.5}})))), shape=(n, 1, 6))"
    },
    [RMS.format("%x", "(n, 1, 6)"), RMS.format(IMAGE, "(n, 2, 3)")],
)

HOT = "matmul(cast(eq(%i, int64[1, 3]{{{}}}), dtype=float32), f[3, 2]{{1, 2, 3, 4, 5, {}}})"
ROW = "min(max(%i, int64[]{0}), int64[]{2})"
cases(
    "look_up_one_hot",
    "%i: int64[n, 1]",
    {
        HOT.format(
            "0, 1, 2", 6
        ): f"where(eq({ROW}, %i), gather(f[3, 2]{{1, 2, 3, 4, 5, 6}}, reshape({ROW}, shape=(n)), axis=0), f[]{{0}})"
    },
    [HOT.format("0, 1, 2", "inf"), HOT.format("0, 1, 1", 6)],
)

PAIRS = "%x: f[n, 2]"
MATMUL = "matmul(%x, f[2, 2]{1, 2, 3, 4})"
BIASED = f"add({MATMUL}, f[1, 2]{{1, 3}})"
cases(
    "scale_weights",
    PAIRS + ", %s: f[n, 1, 5], %w: f[2, 2]",
    {
        f"mul({MATMUL}, f[1, 2]{{2, -1}})": "matmul(%x, f[2, 2]{2, -2, 6, -4})",
        f"mul(f[1, 2, 1]{{2, -1}}, {conv('%s')})": conv("%s", "f[2, 1, 2]{2, 4, -3, -4}"),
    },
    [
        f"mul({conv('%s')}, f[1, 1, 4]{{1, 2, 3, 4}})",
        f"mul({MATMUL}, #inf)",
        f"%p = {MATMUL}\n%p, mul(%p, #2)",
        "mul(matmul(%x, %w), #2)",
        "mul(matmul(%x, f[2, 1]{1, 2}), f[1, 2]{2, 3})",
        "%w2 = constant(array=f[2, 20000]@2)\nmul(matmul(%x, %w2), #2), %w2",
        "mul(matmul(cast(%x, dtype=float16), float16[2, 2]{1, 2, 3, 4}), float16[]{3})",
    ],
)
cases(
    "scale_before_bias",
    PAIRS,
    {f"mul({BIASED}, #2)": "add(matmul(%x, f[2, 2]{2, 4, 6, 8}), f[1, 2]{2, 6})"},
    [f"mul(max({BIASED}, #0), #-2)", f"mul(add({MATMUL}, f[1, 2]{{-inf, 1}}), #0)"],
)
cases(
    "merge_biases",
    PAIRS,
    {f"add({BIASED}, #2)": f"add({MATMUL}, f[1, 2]{{3, 5}})"},
    [f"%b = {BIASED}\n%b, add(%b, #2)", "add(add(%x, #1e10), #-1e10)"],
)
cases(
    "subtract_as_bias",
    PAIRS,
    {f"sub({BIASED}, #2)": f"add({MATMUL}, f[1, 2]{{-1, 1}})"},
    [f"sub(#2, {BIASED})"],
)
cases(
    "divide_as_scale",
    PAIRS,
    {f"div({BIASED}, f[1, 2]{{2, 4}})": "add(matmul(%x, f[2, 2]{0.5, 0.5, 1.5, 1}), f[1, 2]{0.5, 0.75})"},
    [f"div({BIASED}, f[1, 2]{{0, 4}})", f"div(#3, {BIASED})"],
)
cases(
    "merge_parallel_matmuls",
    PAIRS + ", %w: f[2, 2]",
    {
        f"{BIASED}, matmul(%x, f[2, 1]{{5, 6}})": (
            "%all = add(matmul(%x, f[2, 3]{1, 2, 5, 3, 4, 6}), f[1, 3]{1, 3, -0.0})\n"
            "slice(%all, starts=(0, 0), steps=(1, 1), shape=(n, 2)), "
            "slice(%all, starts=(0, 2), steps=(1, 1), shape=(n, 1))"
        )
    },
    [
        f"{MATMUL}, matmul(%x, %w)",
        f"{MATMUL}, matmul(neg(%x), f[2, 1]{{5, 6}})",
        f"mul(sigmoid({MATMUL}), matmul(%x, f[2, 2]{{5, 6, 7, 8}}))",
    ],
)


QUANTIZED = "%a: uint8[n, 2], %b: int8[2, 3], %z: uint8[], %s: f[], %x: f[n, 2], %i: int8[n, 2, 3]"


def centred(quantized, zero="int32[]{3}"):
    return f"sub(cast({quantized}, dtype=int32), {zero})"


def real(quantized, scale="#0.5", zero="int32[]{3}"):
    return f"mul(cast({centred(quantized, zero)}, dtype=float32), {scale})"


def quantised(x, scale="#0.5", zero="#3", dtype="uint8"):
    return f"cast(add(round(div({x}, {scale})), {zero}), dtype={dtype})"


def rescaled(sums, scale):
    return f"mul(cast({sums}, dtype=float32), {scale})"


COLUMNS, ZEROS, DYNAMIC = "f[1, 3]{1, 2, 4}", "int32[1, 3]{1, 0, -2}", "cast(%z, dtype=int32)"
FILTERS = "int8[2, 2, 1]{1, -2, 3, 127}"
cases(
    "multiply_as_integers",
    QUANTIZED + ", %long: uint8[1, 40000], %open: uint8[n, m]",
    {
        f"matmul({real('%a', zero=DYNAMIC)}, {real('%b', COLUMNS, ZEROS)})": rescaled(
            f"matmul({centred('%a', DYNAMIC)}, {centred('%b', ZEROS)})", "f[1, 3]{0.5, 1, 2}"
        ),
        f"matmul({real('%a', '#1', 'int32[]{0}')}, {real('int4[2, 2]{1, -8, 7, 4}')})": rescaled(
            "matmul(cast(%a, dtype=int32), int32[2, 2]{-2, -11, 4, 1})", "#0.5"
        ),
        conv(real("%i"), real(FILTERS, "f[2, 1, 1]{1, 4}", "int32[]{0}"), "(1, 1)"): rescaled(
            conv(centred("%i"), FILTERS.replace("int8", "int32"), "(1, 1)"), "f[1, 2, 1]{0.5, 2}"
        ),
    },
    [
        f"matmul(%x, {real('%b')})",
        f"matmul({real('%a', 'f[1, 2]{1, 2}')}, {real('%b')})",
        f"matmul({real('%a')}, {real('%b', 'f[2, 1]{1, 2}')})",
        f"matmul({real('%a')}, {real('%b', zero='int32[2, 1]{1, 2}')})",
        f"matmul({real('%a', '%s')}, {real('%b')})",
        f"matmul({real('%a', '#inf')}, {real('%b')})",
        f"matmul({real('%a', zero='int32[]{2000000000}')}, {real('%b')})",
        f"matmul({real('%long', zero=DYNAMIC)}, {real('reshape(%long, shape=(40000, 1))', zero=DYNAMIC)})",
        f"matmul({real('%open')}, {real('transpose(%open, perm=(1, 0))')})",
        conv(real("%i", "f[1, 2, 1]{1, 2}"), real(FILTERS)),
        conv(real("%i"), real(FILTERS, "f[1, 2, 1]{1, 2}")),
    ],
)
cases(
    "widen_small_weights",
    QUANTIZED,
    {f"matmul(%x, {real('int8[2, 2]{5, 7, 9, 11}')})": MATMUL},
    [f"matmul(%x, {real('int8[2, 20000]@1')})", "cast(int4[2, 40000]@3, dtype=int8)"],
)
cases(
    "move_codes",
    QUANTIZED,
    {
        f"transpose({centred('%a', DYNAMIC)}, perm=(1, 0))": centred("transpose(%a, perm=(1, 0))", DYNAMIC),
        f"transpose({real('%b', COLUMNS)}, perm=(1, 0))": real("transpose(%b, perm=(1, 0))", "f[3, 1]{1, 2, 4}"),
        f"reshape({real('%b', COLUMNS)}, shape=(6))": real("reshape(%b, shape=(6))", "f[6]{1, 2, 4, 1, 2, 4}"),
        f"slice({real('%b', COLUMNS)}, starts=(0, 2), steps=(1, -2), shape=(2, 2))": real(
            "slice(%b, starts=(0, 2), steps=(1, -2), shape=(2, 2))", "f[1, 2]{4, 1}"
        ),
        f"gather({real('%b')}, int64[3]{{0, 0, 1}}, axis=0)": real("gather(%b, int64[3]{0, 0, 1}, axis=0)"),
    },
    [
        f"reshape({real('%b', COLUMNS)}, shape=(3, 2))",
        f"reshape({real('%b', 'f[2, 3]{1, 2, 3, 4, 5, 6}')}, shape=(6))",
        f"gather({real('%b', COLUMNS)}, int64[3]{{0, 0, 1}}, axis=1)",
        f"transpose({centred('cast(%x, dtype=int16)')}, perm=(1, 0))",
    ],
)
ROWS = "pads=((1, 0), (0, 0))"
cases(
    "pad_codes",
    QUANTIZED,
    {f"pad({real('%b', COLUMNS)}, #0, {ROWS})": real(f"pad(%b, int8[]{{3}}, {ROWS})", COLUMNS)},
    [
        f"pad({real('%b')}, #1, {ROWS})",
        f"pad({real('%b', '#inf')}, #0, {ROWS})",
        f"pad({real('%b', zero=DYNAMIC)}, #0, {ROWS})",
        f"pad({real('%b', 'f[2, 1]{1, 2}')}, #0, {ROWS})",
    ],
)
cases(
    "concatenate_codes",
    QUANTIZED,
    {f"concat({real('%b')}, {real('not(%b)')}, axis=1)": real("concat(%b, not(%b), axis=1)")},
    [
        f"concat({real('%b')}, {real('%b', '#2')}, axis=1)",
        f"concat({real('%b', COLUMNS)}, {real('%b', COLUMNS)}, axis=1)",
        f"concat({real('%a')}, %x, axis=1)",
    ],
)


def pool(x, function="max", pads="(1, 1)"):
    window = f"window(strides=(1, 1), dilations=(1, 1), pads=((0, 0), {pads}))"
    return f'pool({x}, function="{function}", taps=(1, 2), window={window})'


cases(
    "pool_codes",
    QUANTIZED,
    {pool(real("%a")): real(pool("%a")), quantised(pool(real("%a"), "min")): pool("%a", "min")},
    [pool(real("%a", "#-1")), pool(real("%a"), "add"), pool(real("%a"), pads="(2, 0)"), pool(real("%b", COLUMNS))],
)
cases(
    "drop_round_trip",
    QUANTIZED,
    {
        quantised(real("%a", "#0.0123"), "#0.0123"): "%a",
        quantised(real("%b", COLUMNS, ZEROS), COLUMNS, "f[1, 3]{1, 0, -2}", "int8"): "%b",
        quantised(f"reshape({real('%a')}, shape=(2*n))"): "reshape(%a, shape=(2*n))",
    },
    [
        quantised(real("%a"), "#0.502"),
        quantised(real("%a"), zero="#4"),
        quantised(real("%a"), dtype="int8"),
        quantised(real("%a", "#3e37"), "#3e37"),
        quantised(f"max({real('%a')}, #0)"),
        real(quantised("%x")),
    ],
)
SUMS = f"matmul({centred('%a')}, {centred('%b')})"
cases(
    "merge_scales",
    QUANTIZED,
    {
        f"div(add({rescaled(SUMS, COLUMNS)}, #3), #0.5)": f"add({rescaled(SUMS, 'f[1, 3]{2, 4, 8}')}, #6)",
        f"mul({rescaled(SUMS, '#3')}, {COLUMNS})": rescaled(SUMS, "f[1, 3]{3, 6, 12}"),
    },
    [f"div(add({rescaled(SUMS, COLUMNS)}, #3), #0)", f"mul(max({rescaled(SUMS, COLUMNS)}, #0), #-3)"],
)


def projection(weights, scales):
    """As dynamic quantisation writes it."""
    factor = f"reshape(mul(%s, f[{scales.count(',') + 1}]{{{scales}}}), shape=(1, {scales.count(',') + 1}))"
    return rescaled(f"matmul({centred('%a', DYNAMIC)}, {weights})", factor)


def halves(whole):
    slices = (f"slice(%all, starts=(0, {start}), steps=(1, 1), shape=(n, 2))" for start in (0, 2))
    return f"%all = {whole}\n{', '.join(slices)}"


FIRST, SECOND = "int32[2, 2]{1, 2, 3, 4}", "int32[2, 2]{5, 6, 7, 8}"
BOTH = "int32[2, 4]{1, 2, 5, 6, 3, 4, 7, 8}"
cases(
    "merge_parallel_matmuls",
    QUANTIZED,
    {
        f"add({projection(FIRST, '1, 2')}, #9), {projection(SECOND, '3, 4')}": halves(
            f"add({projection(BOTH, '1, 2, 3, 4')}, f[1, 4]{{9, 9, -0.0, -0.0}})"
        ),
        f"tanh({MATMUL}), tanh(matmul(%x, {SECOND.replace('int32', 'f')}))": halves(
            f"tanh(matmul(%x, {BOTH.replace('int32', 'f')}))"
        ),
    },
    [
        f"{projection(FIRST, '1, 2')}, {projection(SECOND, '3, 4').replace('%s', 'neg(%s)')}",
        f"{projection(FIRST, '1, 2')}, mul({projection(SECOND, '3, 4')}, %x)",
    ],
)


def shuffled(w="1, 2, 3, 4, 5, 6", bias="1, 2, 3, 4, 5, 6", parts="2, 3", perm="0, 3, 1, 2", groups=1):
    y = conv("%x", f"f[6, 1, 1]{{{w}}}", more=f", groups={groups}, channels_last=true")
    return f"transpose(reshape(add({y}, f[1, 1, 6]{{{bias}}}), shape=(n, 5, {parts})), perm=({perm}))"


cases(
    "shuffle_weights",
    "%x: f[n, 5, 1], %y: f[n, 5, 2]",
    {shuffled(): shuffled("1, 4, 2, 5, 3, 6", "1, 4, 2, 5, 3, 6", "3, 2", "0, 2, 1, 3")},
    [shuffled(perm="0, 2, 1, 3"), shuffled(groups=2).replace("%x", "%y")],
)


def branch(condition):
    arms = "then_branch=graph(%a: f[n, 4]) { return (exp(%a)) }, else_branch=graph(%a: f[n, 4]) { return (neg(%a)) }"
    return f"%y = if({condition}, %x, results=(f[n, 4]), {arms})\nneg(%y)"


cases(
    "inline_branches",
    X + ", %c: bool[]",
    {branch("lt(#1, #2)"): "neg(exp(%x))", branch("bool[]{false}"): "%x"},
    [branch("%c")],
)


def gate(divisor="1.4142135"):
    return f"add(erf(div(%x, #{divisor})), #1)"


cases(
    "recognise_gelu",
    XY,
    dict.fromkeys(
        [
            f"mul(mul(%x, {gate()}), #0.5)",
            f"mul(%x, mul(#0.5, {gate()}))",
            "mul(mul(%x, #0.5), add(#1, erf(mul(#0.70710677, %x))))",
        ],
        "gelu(%x)",
    ),
    [f"mul(mul(%x, {gate('1.414')}), #0.5)", f"mul(mul(%x, {gate()}), #0.55)", f"mul(mul(%y, {gate()}), #0.5)"],
)


def tanh_gelu(cubic):
    return f"mul(mul(#0.5, %x), add(#1, tanh(mul(#0.7978846, add(%x, {cubic})))))"


cases(
    "recognise_gelu_tanh",
    XY,
    dict.fromkeys(
        [
            tanh_gelu("mul(#0.044715, pow(%x, #3))"),
            tanh_gelu("mul(mul(mul(#0.044715, %x), %x), %x)"),
            "mul(mul(#0.5, %x), add(#1, tanh(mul(mul(%x, #0.7978846), add(#1, mul(mul(#0.044715, %x), %x))))))",
        ],
        "gelu_tanh(%x)",
    ),
    [tanh_gelu("mul(#0.044715, pow(%x, #2))"), tanh_gelu("mul(#0.045, pow(%x, #3))")],
)


def mean(x, axis=1, count="#4", function="add"):
    return f'div(reduce({x}, function="{function}", axes=({axis})), {count})'


def rms(x, power=2, **how):
    return f"div({x}, sqrt(add({mean(f'pow({x}, #{power})', **how)}, #0.25)))"


RMS = "normalize(%x, axis=1, epsilon=0.25, centred=false)"
cases(
    "recognise_rms_norm",
    X,
    {
        rms("%x"): RMS,
        f"mul(%x, div(#1, sqrt(add({mean('mul(%x, %x)')}, #0.25))))": RMS,
        'mul(%x, pow(add(#0.25, mul(reduce(mul(%x, %x), function="add", axes=(1)), #0.25)), #-0.5))': RMS,
        rms("%x", axis=0, count="cast(sizes(elements=(n), shape=()), dtype=float32)"): RMS.replace("=1", "=0"),
    },
    [rms("%x", power=4), rms("%x", count="#3"), rms("%x", function="max"), rms("%x", axis=0)],
)
cases(
    "recognise_layer_norm",
    "%x: f[4, 4]",
    {rms(f"sub(%x, {mean('%x')})"): "normalize(%x, axis=1, epsilon=0.25)"},
    [
        rms(f"sub(%x, {mean('%x', axis=0)})"),
        rms(f"sub(%x, reshape({mean('%x')}, shape=(1, 4)))"),
        rms(f"sub(%x, {mean('%x', count='#3')})"),
    ],
)


def moments(bounded="max(#0, {})", **how):
    variance = bounded.format(f"sub({mean('mul(%x, %x)', **how)}, mul(%m, %m))")
    return f"%m = {mean('%x')}\nmul(sub(%x, %m), div(#1, sqrt(add({variance}, #0.25))))"


cases(
    "recognise_moments_norm",
    "%x: f[4, 4]",
    dict.fromkeys([moments(), moments("{}")], "normalize(%x, axis=1, epsilon=0.25)"),
    [moments(axis=0), moments(count="#3"), moments("max(#1, {})")],
)
INVERSE = f"div(#1, sqrt(add({mean('mul(%x, %x)')}, #0.25)))"
cases(
    "normalize_before_scale",
    "%x: f[n, 4], %s: f[1, 4]",
    {f"mul(%x, mul({INVERSE}, %s))": f"mul({RMS}, %s)"},
    [f"mul(%x, mul({INVERSE}, #3))", "mul(%x, mul(div(#1, sqrt(add(%s, #0.25))), %x))"],
)
SUMS = 'reduce(%x, function="add", axes=(1))'
cases(
    "keep_reduced_axes",
    "%x: f[4, 4], %y: f[4]",
    {f"reshape(tanh(div(reshape({SUMS}, shape=(4)), #3)), shape=(4, 1))": f"tanh(div({SUMS}, #3))"},
    [
        f"reshape(tanh(reshape({SUMS}, shape=(4))), shape=(1, 4))",
        f"reshape(add(reshape({SUMS}, shape=(4)), %y), shape=(4, 1))",
    ],
)


def horner(x, first, *rest):
    return reduce(lambda total, term: f"add(mul({total}, {x}), #{term})", rest, f"#{first}")


def erfc_gelu(last=0.5641895, sign="neg(%x)"):
    near = horner("%s", 7.853861e-5, -8.010194e-4, 5.188328e-3, -0.02685381, 0.1128358, -0.3761263, 1.128379)
    low = horner(
        "%r", 0.0232682, -0.1387039, 0.3687424, -0.5824733, 0.6210004, -0.4944515, 0.340488, -0.2741127, 0.5638259
    )
    high = horner("%r", -10.47766, 12.97719, -7.495518, 2.921019, -1.015265, 0.4218463, -0.2820767, last)
    return f"""
        %z = mul({sign}, #0.70710677) %s = mul(%z, %z) %r = div(#1, %s)
        %d = mul(mul(exp(neg(%s)), div(#1, abs(%z))), where(lt(abs(%z), #2), {low}, {high}))
        %t = where(lt(neg(%s), #-88.72284), #0, %d)
        mul(mul(#0.5, %x), where(lt(abs(%z), #1), sub(#1, mul(%z, {near})), where(lt(%z, #0), sub(#2, %t), %t)))"""


def split_erfc_gelu(last=0.5641759, limit=10.5):
    series = horner(
        "%r", -29.737734, 71.75746, -61.370052, 17.306908, -0.70904815, 3.217843, 1.9474115, 1.1293609, last
    )
    return f"""
        %z = mul(neg(%x), #0.70710677) %a = min(abs(%z), #{limit}) %c = sub(add(%a, #49152), #49152)
        %r = div(#1, add(%a, #2)) %s = mul(%r, {series}) %e = neg(mul(sub(%a, %c), add(%a, %c)))
        %t = mul(exp(neg(mul(%c, %c))), add(%s, mul(%s, mul(%e, {horner("%e", 0.16667373, 0.5000528, 1)}))))
        mul(mul(#0.5, %x), where(lt(%z, #0), sub(#2, %t), %t))"""


cases(
    "recognise_gelu_erfc",
    XY,
    {erfc_gelu(): "gelu(%x)", split_erfc_gelu(): "gelu(%x)"},
    [erfc_gelu(0.57), erfc_gelu(sign="%x"), split_erfc_gelu(0.57), split_erfc_gelu(limit=2)],
)


def softmax(shifted, axis=1):
    return f'%e = exp({shifted})\ndiv(%e, reduce(%e, function="add", axes=({axis})))'


cases(
    "recognise_softmax",
    X,
    {softmax('sub(%x, reduce(%x, function="max", axes=(1)))'): "softmax(%x, axis=1)"},
    [
        softmax("%x"),
        softmax('sub(%x, reduce(%x, function="min", axes=(1)))'),
        softmax('sub(%x, reduce(%x, function="max", axes=(0)))'),
    ],
)

QKV = "%q: f[2, n, 4], %k: f[2, m, 4], %v: f[2, m, 3], %b: f[1, n, m], %one: f[1, m, 4]"
KEYS = "transpose(%k, perm=(0, 2, 1))"
DOTS = f"matmul(%q, {KEYS})"
WEIGHTS = f"%w = softmax(add(%b, div({DOTS}, #4)), axis=2)\n"
cases(
    "recognise_attention",
    QKV,
    {
        f"matmul(softmax({DOTS}, axis=2), %v)": "attention(%q, %k, %v, scale=1.0)",
        f"matmul(softmax(add(add({DOTS}, %b), abs(%b)), axis=2), %v)": (
            "attention(%q, %k, %v, add(%b, abs(%b)), scale=1.0)"
        ),
        WEIGHTS + "matmul(%w, %v)": "attention(%q, %k, %v, %b, scale=0.25)",
        WEIGHTS + "matmul(where(not(eq(%w, %w)), #0, %w), %v)": (
            "attention(%q, %k, %v, %b, scale=0.25, nan_to_zero=true)"
        ),
        "matmul(softmax(matmul(%q, transpose(%one, perm=(0, 2, 1))), axis=2), %v)": (
            "attention(%q, broadcast(%one, shape=(2, m, 4)), %v, scale=1.0)"
        ),
    },
    [
        f"matmul(softmax({DOTS}, axis=1), %v)",
        f"matmul(softmax(mul({DOTS}, #0), axis=2), %v)",
        f"matmul(softmax(mul({DOTS}, %b), axis=2), %v)",
        WEIGHTS + "matmul(%w, %v), %w",
        WEIGHTS + "matmul(where(not(eq(%w, %w)), #1, %w), %v)",
    ],
)
HALF = "%q: float16[n, 4], %k: float16[4, m], %v: float16[m, 3], %b: f[n, m]"


def wide(x):
    return f"cast({x}, dtype=float32, implicit=true)"


HALF_OPERANDS = f"{wide('%q')}, transpose({wide('%k')}, perm=(1, 0)), {wide('%v')}"


def upcast(scores="{}", wide="float32"):
    weights = f"softmax({scores.format(f'cast(matmul(%q, %k), dtype={wide})')}, axis=1)"
    return f"matmul(cast({weights}, dtype=float16), %v)"


cases(
    "recognise_attention",
    HALF,
    {
        upcast(): f"cast(attention({HALF_OPERANDS}, scale=1.0), dtype=float16)",
        upcast("add(mul({}, #0.5), %b)"): f"cast(attention({HALF_OPERANDS}, %b, scale=0.5), dtype=float16)",
    },
    [
        upcast(wide="float64"),
        upcast(wide="bfloat16"),
        upcast("cast({}, dtype=float32)", "int8"),
        upcast("cast(cast({}, dtype=float16), dtype=float32)"),  # the model's own cast of the scores may overflow
    ],
)
HALVES, ADD = "%x: float16[n, 4]", '"add"'
UPCAST = "cast(%x, dtype=float32)"
HALF_RMS = "cast(normalize({}, axis=1, epsilon=0.25, centred=false), dtype=float16)"


def rms(x, dtype="float16", epsilon=0.25, count=4):
    mean = f"div(reduce(mul({x}, {x}), function={ADD}, axes=(1)), {dtype}[]{{{count}}})"
    return f"sqrt(add({mean}, {dtype}[]{{{epsilon}}}))"


def rounded_reciprocal(epsilon=0.25):
    return f"mul(%x, cast(div(#1, {rms(UPCAST, 'float32', epsilon)}), dtype=float16))"


def half_layer_norm(count=4):
    return f"%d = sub(%x, div(reduce(%x, function={ADD}, axes=(1)), float16[]{{{count}}}))\ndiv(%d, {rms('%d')})"


def half_gelu(root=1.414, dtype="float16"):
    return f"mul(mul(%x, add(erf(div(%x, {dtype}[]{{{root}}})), {dtype}[]{{1}})), {dtype}[]{{0.5}})"


def half_softmax(total="{}"):
    exponentials = '%e = exp(sub(%x, reduce(%x, function="max", axes=(1))))'
    return f"{exponentials}\ndiv(%e, cast(reduce({total.format('%e')}, function={ADD}, axes=(1)), dtype=float16))"


cases(
    "recognise_rms_norm",
    HALVES,
    {
        f"div(%x, {rms('%x')})": HALF_RMS.format(wide("%x")),
        f"cast(div({UPCAST}, {rms(UPCAST, 'float32')}), dtype=float16)": HALF_RMS.format(UPCAST),
        f"div(%x, {rms('%x', epsilon=1e-12)})": HALF_RMS.format(wide("%x")).replace("0.25", "0.0"),
        rounded_reciprocal(): HALF_RMS.format(wide("%x")),
    },
    [rounded_reciprocal(1e-12), f"div(%x, cast({rms(UPCAST, 'float32')}, dtype=float16))"],
)
cases(
    "recognise_layer_norm",
    HALVES,
    {half_layer_norm(): f"cast(normalize({wide('%x')}, axis=1, epsilon=0.25), dtype=float16)"},
    [half_layer_norm(count=3)],
)


def in_float64(result="float16", epsilon=0.25):
    centred = f"cast(sub(%x, div(reduce(%x, function={ADD}, axes=(1)), float16[]{{4}})), dtype=float64)"
    return f"%d = {centred}\ncast(div(%d, {rms('%d', 'float64', epsilon)}), dtype={result})"


cases(
    "normalize_in_float32",
    HALVES,
    {in_float64(): f"cast(normalize({wide('%x')}, axis=1, epsilon=0.25), dtype=float16)"},
    [in_float64("float32"), in_float64(epsilon=1e-60)],
)
cases("recognise_gelu", HALVES, {half_gelu(): f"cast(gelu({wide('%x')}), dtype=float16)"}, [half_gelu(1.416)])
cases("recognise_gelu", X, {}, [half_gelu(1.4140625, "float32")])
cases(
    "recognise_softmax",
    HALVES,
    {half_softmax("cast({}, dtype=float32)"): f"cast(softmax({wide('%x')}, axis=1), dtype=float16)"},
    [half_softmax("cast({}, dtype=int32)")],
)
cases(
    "widen_small_vectors",
    "%x: float16[2, 2]",
    {"add(%x, float16[1, 2]{1, 2})": f"cast(add({wide('%x')}, f[1, 2]{{1, 2}}), dtype=float16)"},
    ["matmul(%x, float16[2, 2]{1, 2, 3, 4})"],
)

TOKENS = "%t: bool[n], %keep: bool[n, n], %x: f[n, 2]"
EMBEDDED = "gather(f[2, 2]{1, -2, 0.5, 3}, cast(%t, dtype=int64), axis=0)"


def masked(x=EMBEDDED, where="%keep, {}, #-3.4028235e38"):
    scores = "matmul(%e, transpose(%e, perm=(1, 0)))"
    return f"%e = normalize({x}, axis=1, epsilon=0.25)\nmatmul(softmax(where({where.format(scores)}), axis=1), %e)"


def biased(where):
    return f"%e = normalize({EMBEDDED}, axis=1, epsilon=0.25)\nattention(%e, %e, %e, where({where}), scale=1.0)"


cases(
    "mask_as_bias",
    TOKENS,
    {masked(): biased("%keep, #0, #-3.4028235e38"), masked(where="%keep, #-inf, {}"): biased("%keep, #-inf, #0")},
    [
        masked("%x"),
        masked("tanh(%x)"),
        masked(EMBEDDED.replace("0.5", "nan")),
        masked(EMBEDDED.replace("0.5", "3e38")),
        masked(f"log({EMBEDDED})"),
        masked(where="%keep, {}, #-10000"),
    ],
)
REPLACED = "%e = normalize(%x, axis=1, epsilon=0.25)\nattention(%e, %e, %e, where({}), scale=1.0, masks=true)"
cases(
    "recognise_masked_attention",
    TOKENS,
    {
        masked("%x"): REPLACED.format("%keep, #0, #-3.4028235e38"),
        masked("%x", "%keep, #-2, {}"): REPLACED.format("%keep, #-2, #0"),
    },
    [masked(), masked("%x", "%keep, {}, #0"), masked("%x", "%keep, {}, cast(%keep, dtype=float32)")],
)


def regrouped(first="(1, 0, 2)", axis=2):
    return f"matmul(softmax(transpose(matmul(%q, %k), perm={first}), axis={axis}), %v)"


cases(
    "align_scores",
    "%q: f[3, 3, 3], %k: f[1, 3, 3], %v: f[3, 3, 3]",
    {
        regrouped(): "attention(transpose(%q, perm=(1, 0, 2)), "
        "broadcast(transpose(%k, perm=(0, 2, 1)), shape=(3, 3, 3)), %v, scale=1.0)"
    },
    [regrouped("(0, 2, 1)"), regrouped(axis=1), regrouped().replace("%k", "%v")],
)
cases(
    "scale_in_attention",
    QKV,
    {
        f"matmul(softmax(matmul(mul(%q, #0.5), mul({KEYS}, #0.5)), axis=2), %v)": "attention(%q, %k, %v, scale=0.25)",
        "attention(%q, div(%k, #4), %v, %b, scale=2.0)": "attention(%q, %k, %v, %b, scale=0.5)",
    },
    ["attention(%q, %k, mul(%v, #2), scale=1.0)", "attention(mul(%q, f[1, 1, 4]{1, 2, 3, 4}), %k, %v, scale=1.0)"],
)


def repeated(x, shape="2, 3, m, 4", spread="2, 1, m, 4"):
    return f"reshape(broadcast(reshape({x}, shape=({spread})), shape=({shape})), shape=(6, m, 4))"


cases(
    "group_heads",
    "%q: f[6, n, 4], %k: f[2, m, 4], %v: f[2, m, 4], %all: f[6, m, 4]",
    {f"attention(%q, {repeated('%k')}, {repeated('%v')}, scale=1.0)": "attention(%q, %k, %v, scale=1.0, groups=3)"},
    [
        f"attention(%q, {repeated('%k')}, %all, scale=1.0)",
        f"attention(%q, {repeated('%k')}, {repeated('%v', '3, 2, m, 4', '1, 2, m, 4')}, scale=1.0)",
    ],
)
FINITE = "%e = cast(%x, dtype=float32)\nattention(%e, %e, %e, "


def hiding(comparison="le", fill="-inf"):
    key, query = (f"reshape(iota(length=n), shape=({shape}))" for shape in ("1, n", "n, 1"))
    return f"{FINITE}where({comparison}({key}, {query}), #0, #{fill}), scale=1.0)"


cases(
    "limit_keys",
    "%x: bool[n, 4]",
    {hiding(): f"{FINITE}scale=1.0, causal=true)"},
    [hiding("lt"), hiding(fill=-10000)],
)


def in_blocks(scales="f[2, 2, 1]{1, 2, 3, 4}"):
    weights = f"reshape(mul(cast(uint8[2, 2, 10000]@4, dtype=float32), {scales}), shape=(2, 20000))"
    return f"gather({weights}, int64[3]{{1, 0, 1}}, axis=0)"


cases(
    "recognise_blocks",
    X,
    {
        in_blocks(): "gather(dequantize(uint8[2, 20000]@5, f[2, 2]{1, 2, 3, 4}, bits=8, block=10000), "
        "int64[3]{1, 0, 1}, axis=0)"
    },
    [in_blocks("f[2, 1, 1]{1, 2}"), in_blocks("f[2, 2, 1]{1, 2, 3, inf}")],
)


def wide_pool(x, taps, pads):
    window = f"window(strides=(1, 9), dilations=(1, 1), pads=((0, 0), {pads}))"
    return f'pool({x}, function="add", taps=(1, {taps}), window={window})'


cases(
    "clip_pool_window",
    "%x: f[n, 3], %free: f[2, n]",
    {wide_pool("%x", 9, (2, 4)): wide_pool("%x", 3, (0, 0))},
    [wide_pool("%x", 2, (0, 0)), wide_pool("%free", 9, (0, 9))],
)


def run(name, parameters, body):
    return optimized(graph_of(parameters, body, ARRAYS), TARGET if "channel" in name else None)


@pytest.mark.parametrize(("name", "parameters", "before", "after"), FIRES, ids=[case[0] for case in FIRES])
def test_rule_fires(name, parameters, before, after):
    result, fired = run(name, parameters, before)
    assert name in fired
    assert canonical(result) == canonical(graph_of(parameters, after, ARRAYS))


@pytest.mark.parametrize(("name", "parameters", "body"), MISSES, ids=[case[0] for case in MISSES])
def test_near_miss(name, parameters, body):
    assert name not in run(name, parameters, body)[1]


@pytest.mark.parametrize(("name", "parameters", "before", "after"), FIRES, ids=[case[0] for case in FIRES])
def test_skipped_rule_does_not_fire(name, parameters, before, after):
    assert name not in optimized(graph_of(parameters, before, ARRAYS), skip=[name])[1]


def test_every_rule_has_both_kinds_of_case():
    assert {case[0] for case in FIRES} == {case[0] for case in MISSES} == set(RULE_NAMES)


def test_every_rule_is_documented():
    manual = (Path(__file__).parents[2] / "docs/internals/rules.md").read_text()
    assert sorted(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)) == sorted(RULE_NAMES)
