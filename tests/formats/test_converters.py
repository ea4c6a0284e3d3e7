"""The base that the front ends share, used as a new front end would use it."""

from dataclasses import dataclass

import numpy as np
import pytest

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import attention, limits
from chervil.formats.building.converters import NodeCall, Registry, optional, required
from chervil.formats.building.region import Region
from chervil.formats.building.validate import Validator
from chervil.ir import build
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import TypeMismatch

HALF = build.parameter("x", np.dtype("float16"), (2, 3))


class StrictCall(NodeCall):
    choice_error = UnsupportedError
    invalid_node_errors = (KeyError,)


def test_a_registry_keeps_a_converter_and_its_options_under_each_name():
    @dataclass
    class Entry:
        convert: object
        widened: bool = False

    registry = Registry(Entry)
    assert registry.register("a", "b", widened=True)(abs) is abs
    assert registry == {"a": Entry(abs, True), "b": Entry(abs, True)}


@pytest.mark.parametrize(("kind", "error"), [(NodeCall, ModelError), (StrictCall, UnsupportedError)])
def test_a_format_chooses_the_error_for_an_unknown_choice(kind, error):
    call = kind("op", {"mode": "c"}, Region())
    assert call.choice("mode", "abc") == "c" and call.choice("other", "abc", "a") == "a"
    with pytest.raises(error, match="'mode' is 'c', but must be one of a, b"):
        call.choice("mode", "ab")
    with pytest.raises(ModelError, match="'other' is missing"):
        call.choice("other", "ab")


def test_only_the_listed_exceptions_mean_an_invalid_node():
    def convert(call, x, missing):
        return x.shape[2]

    with pytest.raises(TypeMismatch, match=r"do not fit its inputs float16\[2, 3\] "):
        NodeCall("op", {}, Region()).apply(convert, [HALF, None])
    with pytest.raises(IndexError):
        StrictCall("op", {}, Region()).apply(convert, [HALF, None])


@pytest.mark.parametrize("is_cast", [False, True])
def test_only_a_cast_node_makes_an_explicit_cast(is_cast):
    call = NodeCall("op", {}, Region())
    (y,) = call.apply(lambda call, x: build.cast(x, HALF.dtype), [HALF], widened=True, is_cast=is_cast)
    assert y.node.inputs[0].dtype == np.float32 and y.op.implicit != is_cast


def test_optional_and_required_inputs():
    assert optional([HALF], 3) == [HALF, None, None] and required([None, HALF], [1]) == [HALF]
    with pytest.raises(ModelError, match="its input 0 is missing"):
        required([None, HALF], [0])


def test_a_validator_lists_all_that_is_unsupported_and_counts_nodes():
    validator = Validator()
    assert validator.node_count("f", lambda: 3 if validator.node_count("f", int) is None else 0) == 3
    assert validator.node_count("f", int) == 3
    with pytest.raises(UnsupportedError, match="nodes"):
        validator.finish(limits.MAX_NODES + 1)
    for place in "abcdefg":
        validator.note("operator X", place)
    validator.note("type Y", "h")
    with pytest.raises(UnsupportedError, match="operator X: a, b, c, d, e and 2 more\n  type Y: h"):
        validator.finish()


def test_causal_grouped_query_attention_from_its_parts():
    arrays = [np.random.default_rng(n).standard_normal((1, 5, n)).astype("f4") for n in (12, 6, 4)]
    region, inputs = Region(), [build.parameter(name, x.dtype, x.shape) for name, x in zip("qkv", arrays)]
    q, k, v = map(attention.split_heads, inputs, (4, 2, 2))
    groups, limits = attention.head_groups(region, q, k), attention.KeyLimits(causal=True)
    y = attention.scaled_dot_product(q, k, v, 3**-0.5, groups, limits, None, None)
    (got,) = evaluate(region.graph(inputs, [attention.merge_heads(y)]), arrays)

    q, k, v = (x.reshape(5, n, -1).repeat(4 // n, 1) for x, n in zip(arrays, (4, 2, 2)))
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / 3**0.5))
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
    np.testing.assert_allclose(got, expected.reshape(1, 5, 8), atol=1e-5)
