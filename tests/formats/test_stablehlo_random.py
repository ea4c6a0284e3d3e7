"""Gathers, scatters, convolutions and windows with seeded attributes, against XLA or NumPy."""

import random
from functools import partial

import numpy as np
import pytest
from formats.stablehlo_support import assert_agree, check, exported, jax, noise, results_of
from selection import seeds

import chervil

lax = jax.lax


def some(rng, items):
    return sorted(rng.sample(list(items), rng.randint(0, len(items))))


def indexing(rng):
    """The operand, the indices, the slice's sizes, the rank of the slices together, and the dimension numbers."""
    shape, batch = [rng.randint(1, 4) for _ in range(rng.randint(1, 4))], [rng.randint(1, 3) for _ in range(2)]
    first, *axes = rng.sample(range(len(shape)), len(shape))
    shared, twins = ([axes.pop()], [rng.randrange(2)]) if axes and rng.random() < 0.4 else ([], [])
    for axis, twin in zip(shared, twins):
        batch[twin] = shape[axis]
    mapped, collapsed = [first, *some(rng, axes)], some(rng, [first, *axes])
    sizes = [1 if axis in collapsed + shared else rng.randint(1, size) for axis, size in enumerate(shape)]
    kept = [size for axis, size in enumerate(sizes) if axis not in collapsed + shared]
    offsets = sorted(rng.sample(range(2 + len(kept)), len(kept)))
    slices = [
        kept.pop(0) if axis in offsets else batch[axis - sum(x < axis for x in offsets)]
        for axis in range(2 + len(kept))
    ]
    # A window is wholly inside or wholly outside, since XLA departs from the specification between them.
    choices = [[-9, 9, *list(range(shape[axis] - sizes[axis] + 1)) * 4] for axis in mapped]
    indices = np.int32([[[rng.choice(x) for x in choices] for _ in range(batch[1])] for _ in range(batch[0])])
    return noise(*shape), indices, sizes, slices, list(map(tuple, (offsets, collapsed, mapped, shared, twins)))


def gather(rng):
    x, indices, sizes, _, numbers = indexing(rng)
    options = {"dimension_numbers": lax.GatherDimensionNumbers(*numbers), "slice_sizes": sizes}
    return partial(lax.gather, **options, mode="promise_in_bounds"), (x, indices)


def scatter(rng):
    x, indices, _, slices, numbers = indexing(rng)
    function = rng.choice([lax.scatter_add, lax.scatter_max, lax.scatter_sub])
    return partial(function, dimension_numbers=lax.ScatterDimensionNumbers(*numbers)), (x, indices, noise(*slices))


def steps(rng, count):
    return [rng.choice([1, 1, 2, 3]) for _ in range(count)]


def pads(rng, count):
    return [(rng.randint(-1, 3), rng.randint(-1, 3)) for _ in range(count)]


def convolution(rng):
    count, (features, batches) = rng.randint(0, 3), rng.choice([(1, 1), (2, 1), (4, 1), (1, 2)])
    numbers = [tuple(rng.sample(range(count + 2), count + 2)) for _ in range(3)]
    shapes = [2, 4, *(rng.randint(3, 6) for _ in range(count))], [4, 4 // features, *steps(rng, count)]
    options = {name: steps(rng, count) for name in ("window_strides", "lhs_dilation", "rhs_dilation")}
    options |= {"feature_group_count": features, "batch_group_count": batches, "padding": pads(rng, count)}
    function = partial(lax.conv_general_dilated, dimension_numbers=lax.ConvDimensionNumbers(*numbers), **options)
    return function, tuple(noise(*shape).transpose(np.argsort(order)) for shape, order in zip(shapes, numbers))


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("make", [gather, scatter, convolution])
def test_agrees_with_xla(make, seed):
    functions, arguments = zip(*(make(random.Random(5 * seed + case)) for case in range(5)))
    check(lambda *groups: [function(*group) for function, group in zip(functions, groups)], *arguments)


@pytest.mark.parametrize("seed", seeds(6))
def test_windows_agree_with_numpy(seed):
    """XLA aborts on some of these."""
    rng = random.Random(seed)
    x = noise(*(rng.randint(3, 6) for _ in range(rng.randint(1, 3))))
    bodies = (0.0, lax.add, np.sum), (-np.inf, lax.max, np.max), (-np.inf, lambda a, b: lax.select(a > b, a, b), np.max)
    initial, body, reduction = bodies[seed % 3]
    taps, strides, gaps, dilations = (steps(rng, x.ndim) for _ in range(4))
    padding, wanted = pads(rng, x.ndim), x
    for axis, (before, after) in enumerate(padding):
        rows, length = np.moveaxis(wanted, axis, -1), (x.shape[axis] - 1) * gaps[axis] + 1
        line = np.full((*rows.shape[:-1], length + 6), initial, np.float32)
        line[..., 3:-3][..., :: gaps[axis]] = rows
        offsets = dilations[axis] * np.arange(taps[axis])
        starts = np.arange(3 - before, 3 + length + after - offsets[-1], strides[axis])
        wanted = np.moveaxis(reduction(line[..., starts[:, None] + offsets], -1), -1, axis)
    model = exported(lambda x: lax.reduce_window(x, initial, body, taps, strides, padding, gaps, dilations), x)
    assert_agree(results_of(chervil.compile(model.serialize()), x), [wanted])
