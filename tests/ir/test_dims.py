"""The size algebra against plain Python integers."""

import json
import operator
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from chervil.ir import dims
from chervil.ir.dims import Symbol

A, B = Symbol("a"), Symbol("b", 1, 6)
C, D = Symbol("c", None), Symbol("d", 0, A)
POINTS = [
    {A: a, B: b, C: c, D: d}
    for a, b, c in product((0, 1, 2, 7, 24), (1, 2, 5, 6), (-9, -1, 0, 1, 4))
    for d in sorted({0, a // 2, a})
]


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# Each function on dims, with its meaning on ints.
FUNCTIONS = [
    *[(operator.add, operator.add), (operator.mul, operator.mul), (dims.floordiv, operator.floordiv)] * 3,
    (operator.sub, operator.sub),
    (dims.mod, operator.mod),
    (dims.truncdiv, truncated),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.less, operator.lt),
    (dims.equal, operator.eq),
]


def expression(source, depth):
    """A dim, and a plain function from the symbols' values to its value."""
    if depth == 0 or source.random() < 0.15:
        leaf = source.choice([A, A, B, C, D, -3, -1, 1, 2, 3, 4, 8])
        return leaf, lambda point: point.get(leaf, leaf)
    symbolic, plain = source.choice(FUNCTIONS)
    (a, left), (b, right) = expression(source, depth - 1), expression(source, source.randrange(depth))
    return symbolic(a, b), lambda point: int(plain(left(point), right(point)))


def samples(source, *functions):
    """Points at which no divisor is zero, with each function's value there."""
    for point in source.sample(POINTS, 12):
        try:
            yield point, *[function(point) for function in functions]
        except ZeroDivisionError:
            continue


@pytest.mark.parametrize("seed", range(10))
def test_simplification_and_bounds_are_sound(seed):
    source = random.Random(seed)
    for _ in range(100):
        dim, plain = expression(source, 3)
        low, high = dims.bounds(dim)
        for point, value in samples(source, plain):
            assert dims.evaluate(dim, point) == value, (dim, point)
            assert low <= value <= high, (dim, point)


@pytest.mark.parametrize("seed", range(10))
def test_at_most_proves_only_what_is_true(seed):
    source, proven = random.Random(seed), 0
    for _ in range(200):
        (a, left), (b, right) = expression(source, 2), expression(source, 2)
        if dims.at_most(a, b):
            proven += 1
            assert all(x <= y for _, x, y in samples(source, left, right)), (a, b)
    assert proven > 10


@pytest.mark.parametrize("seed", range(5))
def test_substitution_in_steps_and_json_keep_the_value(seed):
    source = random.Random(seed)
    for _ in range(60):
        dim, plain = expression(source, 3)
        copy = dims.from_json(json.loads(json.dumps(dims.to_json(dim))))
        assert copy == dim
        for point, value in samples(source, plain):
            assert dims.evaluate(dims.substitute(dim, {B: point[B], C: point[C]}), point) == value, (dim, point)
            assert dims.evaluate(copy, point) == value, (dim, point)


@pytest.mark.parametrize("seed", range(5))
def test_splitting_an_index_and_joining_it_again(seed):
    source = random.Random(seed)
    for _ in range(40):
        sizes = [source.choice([2, 3, 4, B, A + 1]) for _ in range(3)]
        index = A * source.choice([1, 2, 6, B]) + source.choice([0, 1, D, B - 1])
        parts = [index // (sizes[1] * sizes[2]), index // sizes[2] % sizes[1], index % sizes[2]]
        for point in source.sample(POINTS, 8):
            whole, (_, middle, inner) = dims.evaluate(index, point), [dims.evaluate(size, point) for size in sizes]
            expected = [whole // (middle * inner), whole // inner % middle, whole % inner]
            assert [dims.evaluate(part, point) for part in parts] == expected, (index, sizes, point)


def test_broadcast_gives_the_size_that_is_not_one():
    sizes = [1, 2, A, B, D, dims.minimum(A, 2), dims.minimum(A, B), A + 1]
    for (a, b), point in product(product(sizes, sizes), POINTS[::5]):
        real = {dims.evaluate(a, point), dims.evaluate(b, point)} - {1}
        if len(real) < 2:
            assert dims.evaluate(dims.broadcast(a, b), point) == next(iter(real), 1), (a, b, point)


@pytest.mark.parametrize(
    ("dim", "simple"),
    [
        ((A + B) * (A - B), A * A - B * B),
        (12 * A * B // (4 * B), 3 * A),
        (A // 4 * 4 + A % 4, A),
        (A // 2 // 3, A // 6),
        ((8 * A + B) // 8, A),
        (dims.minimum(D, A), D),
        (dims.maximum(B, 1), B),
        (dims.broadcast(A, dims.minimum(A, 512)), A),
    ],
    ids=str,
)
def test_what_must_simplify(dim, simple):
    assert dim == simple


def test_stride_of():
    assert dims.stride_of(3 * A * B + A + C // 2, A) == 3 * B + 1
    assert dims.stride_of(B, A) == 0
    assert dims.stride_of(A * A, A) is None
    assert dims.stride_of(A // 2, A) is None


@pytest.mark.parametrize("seed", range(6))
def test_proofs_about_remainders_are_sound(seed):
    source, proven = random.Random(seed), 0
    for _ in range(300):
        k, m, shift = source.choice([2, 3, 7]), source.choice([2, 4, 7]), source.randint(-8, 8)
        inner = source.choice([A, C, 2 * A + B, A - C, A // m, (k - A % k)])
        dim = source.choice([1, -1, 2]) * (inner % k) + source.choice([0, A - m * (A // m), A // m - A, D]) + shift
        if dims.at_most(0, dim):
            proven += dims.bounds(dim)[0] < 0
            assert all(dims.evaluate(dim, point) >= 0 for point in POINTS), dim
    assert proven > 30


def test_padding_to_a_multiple_and_cropping_gives_the_size_back():
    assert dims.minimum(A, A + (7 - A % 7) % 7) is A


def test_equal_sizes_are_one_object_on_every_thread_and_after_pickling():
    def sizes(_):
        return [(Symbol(f"s{n}") + 1) // 3 * A for n in range(3000)]

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(sizes, range(4))
    assert all(a is b for other in [*others, pickle.loads(pickle.dumps(first))] for a, b in zip(first, other))
