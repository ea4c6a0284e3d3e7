"""Graphs that call the host functions for which a GPU has kernels."""

import json

import numpy as np
from kernel_harness import noise

from chervil.ir import build, dims, ops
from chervil.ir.dims import Symbol
from chervil.ir.dtypes import INT32, INT64
from chervil.ir.graph import Graph, Node, TensorType
from chervil.ir.host import Host

FOUND = Symbol("$found")


def call(function, operands, *results, **attributes):
    types = tuple(TensorType(np.dtype(dtype), tuple(shape)) for dtype, shape in results)
    free = (FOUND,) if any(FOUND in x.shape for x in types) else ()
    return Node(Host(function, json.dumps(attributes), types, free), operands)


def top_k(shape, count, dtype=np.float32, largest=True):
    """A symbolic count is the length of a second input."""
    x, other = build.parameter("x", dtype, shape), build.parameter("k", bool, (count,))
    node = call("top_k", [x, build.sizes([count], ())], (INT64, (*shape[:-1], count)), largest=largest)
    return Graph(
        (x, other) if dims.symbols_of(count) - dims.symbols_of(*shape) else (x,), node.outputs, effects=(node,)
    )


def unique(shape, dtype, ascending):
    x = build.parameter("x", dtype, shape)
    node = call("unique", [x], *[(INT64, (n,)) for n in (FOUND, shape[0], FOUND)], ascending=ascending)
    return Graph((x,), node.outputs, effects=(node,))


def suppression(images, classes, length, dtype=np.float32, centred=False, has_floor=True):
    """Of (boxes, scores, max_boxes, max_iou) and any min_score."""
    types = [(dtype, (images, length, 4)), (dtype, (images, classes, length)), (INT64, ())]
    inputs = tuple(build.parameter(f"x{n}", *x) for n, x in enumerate(types + [(dtype, ())] * (1 + has_floor)))
    node = call("non_max_suppression", inputs, (INT64, (FOUND, 3)), centred=centred)
    return Graph(inputs, node.outputs, effects=(node,))


def detections(images, classes, length, per_class, total):
    """Of boxes [images * classes, length, 4] and scores [images, length, classes]."""
    boxes = build.parameter("boxes", np.float32, (images * classes, length, 4))
    scores = build.parameter("scores", np.float32, (images, length, classes))
    by_class = build.reshape(build.move_axis(scores, 2, 1), (images * classes, 1, length))
    limits = build.constant(per_class, INT32), build.constant(0.3, np.float32), build.constant(0.1, np.float32)
    rows = call("non_max_suppression", [boxes, by_class, *limits], (INT64, (FOUND, 3)), centred=False)
    best = call(
        "best_kept", [rows.output, scores, build.constant(total)], (INT64, (2, images, total)), (INT32, (images,))
    )
    return Graph((boxes, scores), best.outputs, effects=(rows, best))


def fourier(shape, length, inverse, halved, dtype=np.float32):
    x = build.parameter("x", dtype, shape)
    tail = (length, 1) if halved and inverse else (length // 2 + 1 if halved else length, 2)
    node = call("fourier", [x, build.constant(length)], (dtype, (*shape[:-2], *tail)), inverse=inverse, halved=halved)
    return Graph((x,), node.outputs, effects=(node,))


def awkward(shape, dtype, seed=0):
    """Many ties, with the type's extremes, and for floats both zeros, subnormals and NaNs of both signs."""
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    pool = np.frombuffer(rng.bytes(dtype.itemsize * max(shape[-1] // 3, 2)), np.uint8)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        special = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, np.iinfo(dtype).max // 2**32], dtype)
    else:
        special = np.array([0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-45, -1e-45, 1, 1 + 1e-12]).astype(dtype)
    return rng.choice(np.concatenate([pool.view(dtype), special]), shape)


def boxes_and_scores(images, classes, length, dtype=np.float32, seed=0):
    """On a coarse grid, so that scores tie and many overlaps are just 1/2 or 1/3. Some boxes are flipped or empty."""
    rng = np.random.default_rng([seed, images, classes, length])
    corners = rng.integers(0, 2 + int(length**0.5), (images, length, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-1, 7, corners.shape)], -1).astype(dtype)
    scores = (rng.integers(-20, 60, (images, classes, length)) / 50).astype(dtype)
    for x in (boxes, scores):
        odd = rng.random(x.shape) < 0.01
        x[odd] = rng.choice([np.nan, np.inf, -np.inf, -0.0], odd.sum())
    return boxes, scores


def samples():
    """Small graphs and their inputs, which reach every kernel of these schedules, for the tools that check code."""
    m, n, limits = Symbol("m"), Symbol("n"), [np.array(99), np.array(1 / 3, np.float32), np.array(0, np.float32)]
    x, updates = build.parameter("x", np.float32, (5, 2)), build.parameter("updates", np.float32, (70, 2))
    places, line = build.parameter("places", np.int64, (70,)), build.parameter("line", np.float32, (m, n))
    yield top_k((m, n), 9), [awkward((2, 1100), np.float32)]
    yield top_k((3, 40), 40), [awkward((3, 40), np.float32)]
    yield suppression(1, 2, n), [*boxes_and_scores(1, 2, 300), *limits]
    yield fourier((2, 24, 1), 24, False, True), [noise((2, 24, 1))]
    yield Graph((line,), (build.apply(ops.Cumulative("add", 1), line),)), [noise((1, 2100))]
    scatter = Graph((x, updates, places), (build.scatter(x, updates, [places], "add"),))
    yield scatter, [noise((5, 2)), noise((70, 2)), noise((70,), np.int64) // 2]
