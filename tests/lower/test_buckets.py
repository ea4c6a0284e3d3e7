"""Bounds on a symbol let the algebra decide much that is otherwise left to the run. No schedule may overreach."""

import random

import pytest
from kernel_harness import check, on_each, weights

from chervil.ir import build, composites, ops
from chervil.ir.dims import Symbol


def conv(x, w, groups=1, stride=1):
    x = build.pad(x, [(0, 0), (1, 0), (1, 0), (0, 0)])  # no image is empty
    return build.apply(ops.Conv(ops.Window((1, stride), (1, 1), ((1, 1), (1, 1))), groups, True), x, w)


def pool(x):
    return build.apply(ops.Pool("max", (1, 3), ops.Window((1, 2), (1, 1), ((0, 0), (2, 1)))), x)


# Each takes three sizes, and gives a function and its operands' shapes.
KINDS = {
    "matmul": lambda a, b, c: (build.matmul, (a, b), (b, c)),
    "attention": lambda a, b, c: (
        lambda *x: build.apply(composites.Attention(0.2), *x),
        (a, c),
        (b, c),
        (b, c),
        (a, b),
    ),
    "depthwise": lambda a, b, c: (lambda x: conv(x, weights(9, 1, 3, 3), 9, 2), (2, a, b, 9)),
    "winograd": lambda a, b, c: (lambda x: conv(x, weights(16, 16, 3, 3)), (c, a, b, 16)),
    "rows": lambda a, b, c: (
        lambda x: (build.apply(composites.Softmax(1), x), build.apply(composites.Normalize(1, 0.1), x), pool(x)),
        (a, b),
    ),
    "maps": lambda a, b, c: (
        lambda x: (
            build.pad(build.transpose(x, (2, 0, 1)), [(0, 0), (1, 0), (b, 3)]),
            build.concat([x, build.exp(x)], 2),
            *(build.reduce("add", x, axes) for axes in ([0], [2], [1, 2])),
        ),
        (a, b, c),
    ),
}


def check_kind(kind, rng, on=None):
    symbols = [Symbol(name, 0, rng.choice([2, 3, 4, 5, 6, 7, 8, 12, 14, 15, 16, 17, 27, 32, 33])) for name in "abc"]
    function, *shapes = KINDS[kind](*symbols)
    sizes = [{x: rng.choice([0, 1, x.high, x.high - 1, rng.randint(1, x.high)]) for x in symbols} for _ in range(8)]
    check(function, *shapes, on=on or rng.choice(["avx512", "avx2", "sse2"]), sizes=sizes, tolerance=1e-4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_every_size_up_to_a_bound(kind, seed):
    check_kind(kind, random.Random(f"{kind} {seed}"))


@on_each()
@pytest.mark.parametrize("kind", KINDS)
def test_every_size_up_to_a_bound_on_a_gpu(kind, on):
    check_kind(kind, random.Random(f"{kind} {on}"), on)


def test_a_line_that_is_one_run_at_most_may_be_shorter():
    width = Symbol("width", 0, 7)
    sizes = [{width: size} for size in (0, 4, 7)]
    check(lambda x: conv(x, weights(9, 1, 3, 3), 9), (1, 2, width, 9), on="avx2", sizes=sizes)
