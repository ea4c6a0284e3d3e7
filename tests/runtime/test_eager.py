"""Eager operators and views, with NumPy as the oracle."""

import gc
import operator as op
import random as choices
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gpus
import ml_dtypes
import numpy as np
import pytest
from runtime.models import random
from runtime.test_tensors import device, traffic

import chervil
from chervil import InputError, UnsupportedError
from chervil.devices.gpu.discovery import open_driver
from chervil.eager import compiled, handlers, registry

__all__ = ["device"]

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")

FLOATS = np.array([0, -0.0, 1, -1, 0.1, 2, -2, 3, -7.5, 0.5, 1000, np.inf, -np.inf, np.nan], np.float32)
INTEGERS = np.array([0, 1, -1, 2, -2, 3, 7, -7, 31, 100, -(2**31), 2**31 - 1], np.int32)


@pytest.fixture
def fresh(monkeypatch):
    """Handlers that have loaded nothing yet."""
    monkeypatch.setattr(registry, "_open", {})


def close(got, wanted, tolerance=1e-5):
    """NumPy's float64 stands for float32."""
    got, wanted = got.numpy(), np.asarray(wanted)
    assert (got.shape, got.dtype) == (wanted.shape, np.float32 if wanted.dtype == np.float64 else wanted.dtype)
    if got.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(got, wanted)


def agree(device, function, *arrays, tolerance=1e-5):
    result = function(*(chervil.tensor(array, device) for array in arrays))
    assert result.device == device
    close(result, function(*arrays), tolerance)
    return result


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@pytest.mark.parametrize("values", [FLOATS, INTEGERS], ids=["floats", "integers"])
def test_division_floors_as_numpy_does(device, values):
    for function in (op.floordiv, op.mod):
        got, wanted = agree(device, function, values[:, None], values).numpy(), function(values[:, None], values)
        assert np.array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.float32])
def test_every_binary_operator_on_awkward_values(dtype):
    values = (FLOATS if np.dtype(dtype).kind == "f" else INTEGERS).astype(dtype)
    functions = [op.add, op.sub, op.mul, op.truediv, op.floordiv, op.mod, op.and_, op.or_, op.xor, op.lshift, op.rshift]
    for function in (*functions, op.eq, op.ne, op.lt, op.le, op.gt, op.ge):
        try:
            function(values, values)
        except TypeError:
            with pytest.raises(InputError, match="does not take"):
                function(chervil.tensor(values), chervil.tensor(values))
        else:
            agree("cpu", function, values[:, None], values)
    x = chervil.tensor(values)
    close(x[:, None].maximum(x), np.maximum(values[:, None], values))
    close(x[:, None].minimum(x), np.minimum(values[:, None], values))


def test_powers():
    agree("cpu", op.pow, FLOATS[:, None], FLOATS)
    for exponents in ([0, 1, 5, 63], [64, 1001, 2**31 - 1]):  # these wrap
        agree("cpu", op.pow, INTEGERS[:, None], np.array(exponents, np.int32))
    for function in (lambda x: x**2, lambda x: x**3, lambda x: x**0.5, lambda x: x**-1.0, lambda x: 2 ** (x % 5)):
        agree("cpu", function, FLOATS)
        agree("cpu", function, INTEGERS)
    for exponent in (-1, [2, -1]):
        with pytest.raises(InputError, match="no power of -1"):
            chervil.tensor([1, 2]) ** exponent


def test_every_unary_operator():
    for values in (FLOATS, INTEGERS[:9]):
        x = chervil.tensor(values)
        for name in ("exp", "log", "sqrt", "sin", "cos", "tanh", "floor", "ceil", "round"):
            close(getattr(x, name)(), getattr(np, name)(values))
        close(x.sigmoid(), 1 / (1 + np.exp(-values)))
        for function in (op.neg, op.pos, abs, lambda x: ~(x > 0), lambda x: x.astype(bool)):
            agree("cpu", function, values)
    agree("cpu", op.invert, INTEGERS)
    close(chervil.tensor([0, 0.5, -2]).erf(), [0, 0.5204999, -0.9953223])
    close(chervil.tensor([1e9, np.nan, -1.5]).astype("int8"), np.array([127, 0, -1], np.int8))


@pytest.mark.parametrize(
    ("function", "operands", "wanted"),
    [
        (op.add, ("int8", "uint8"), "int16"),
        (op.add, ("int64", "float32"), "float32"),
        (op.add, ("int8", "float16"), "float16"),
        (op.add, ("int32", "float16"), "float32"),
        (op.add, ("bfloat16", "float16"), "float32"),
        (op.add, ("float32", "float64"), "float64"),
        (op.add, ("uint8", 1), "uint8"),
        (op.add, ("bool", 1), "int64"),
        (op.mul, (2.5, "int64"), "float32"),
        (op.mul, ("bfloat16", 2.5), "bfloat16"),
        (op.mul, (np.float64(2), "float32"), "float32"),
        (op.truediv, ("uint8", 256), "float32"),
        (chervil.Tensor.sum, ("uint8",), "uint64"),
        (chervil.Tensor.sum, ("bool",), "int64"),
        (chervil.Tensor.mean, ("int64",), "float32"),
    ],
)
def test_type_rules(function, operands, wanted):
    result = function(*(chervil.tensor([3], dtype=x) if isinstance(x, str) else x for x in operands))
    assert result.dtype.name == wanted


def test_numbers_arrays_and_lists_are_operands():
    array = np.array([0, 7, 255], np.uint8)
    for function in (lambda x: 9 - x, lambda x: x < 256, lambda x: x <= -1, lambda x: x != -1, lambda x: x == 7):
        agree("cpu", function, array)
    for function in (lambda x: array * x, lambda x: x + [1, 2, 3], lambda x: array @ x):  # noqa: RUF005
        agree("cpu", function, array)
    x = chervil.tensor(array)
    assert 7 in x and 8 not in x and (x == "text") is False
    for refused in (lambda: x + "text", lambda: np.exp(x), lambda: hash(x)):
        with pytest.raises(TypeError):
            refused()


def test_a_small_network_stays_on_the_device(device):
    x, w, picks = random(5, 33), random(17, 33, seed=1), np.array([[4, -1], [0, 2]])
    tx, tw, tpicks = (chervil.tensor(array, device) for array in (x, w, picks))

    def network():
        hidden = (tx @ tw.T).tanh()
        return chervil.where(hidden > 0, hidden, tx[:, ::-2]).softmax().mean(0, keepdims=True)

    if device != "cpu":
        with traffic(device) as seen:
            network()
        assert (seen.read, seen.written) == ([], [4])  # the number 0
    hidden = np.tanh(x @ w.T)
    close(network(), softmax(np.where(hidden > 0, hidden, x[:, ::-2]), -1).mean(0, keepdims=True))
    close(tx[tpicks], x[picks])
    with pytest.raises(InputError, match="index 5 is out of range for an axis of size 5"):
        tx[[0, 5]]


def test_products():
    shapes = [((3,), (3,)), ((4, 3), (3,)), ((3,), (2, 3, 5)), ((2, 4, 3), (3, 5)), ((4, 3), (2, 3, 5))]
    shapes += [
        ((2, 1, 4, 3), (3, 3, 1)),
        ((2, 1, 1), (2, 1, 5)),
        ((2, 0), (0, 3)),
        ((0, 2), (2, 3)),
        ((70, 90), (90, 80)),
    ]
    for a, b in shapes:
        agree("cpu", op.matmul, random(*a), random(*b, seed=1), tolerance=1e-4)
    agree("cpu", lambda a, b: a[:, ::-2].T @ b[::-1, ::3], random(6, 9), random(6, 8))
    agree("cpu", op.matmul, INTEGERS.reshape(3, 4), INTEGERS.reshape(4, 3))
    x = chervil.tensor(row := random(3)).broadcast_to((2, 3, 3))
    close(x @ x.transpose(0, 2, 1), np.full((2, 3, 3), row @ row))


def test_reductions():
    for axis in (None, 0, -1, (0, 2), ()):
        for name in ("sum", "mean", "max", "min", "any", "all"):
            agree("cpu", op.methodcaller(name, axis, keepdims=axis == 0), np.round(random(3, 4, 5)))
    for name in ("sum", "any", "all"):
        agree("cpu", op.methodcaller(name, 0), random(0, 3))
    assert np.isnan(chervil.tensor([]).mean().item())
    close(chervil.tensor(np.ones(5000, np.float16)).sum(), np.float16(5000))
    close(chervil.tensor(np.full(5000, 100, np.float16)).mean(), np.float16(100))
    close(chervil.tensor(0.1).broadcast_to(10**7).mean(), 0.1)
    for shape, axis in [((3, 4, 5), 1), ((3, 1), 1), ((1, 4), 0)]:
        close(chervil.tensor(x := random(*shape) * 50).softmax(axis), softmax(x, axis))


def test_where_takes_numbers_and_mixed_types():
    x = chervil.tensor(INTEGERS)
    close(chervil.where(x, 1.5, x[:, None]), np.where(INTEGERS, 1.5, INTEGERS[:, None]))
    close(chervil.where(x > 0, 1, 0), np.where(INTEGERS > 0, 1, 0))
    close(chervil.where(False, 1, x), INTEGERS)


def test_integer_arrays_index_as_in_numpy():
    array, pairs, at = random(3, 4, 5), np.array([[0, -1], [2, 1]], np.int8), np.s_
    keys = [at[pairs], at[:, [3]], at[..., abs(pairs).astype(np.uint16)], at[[0, 2], pairs], at[[0, 2], :, [1, 1]]]
    keys += [at[0, :, [1, 2]], at[:, 0, [1, 2]], at[None, ::-1, pairs, 1:], at[:, [1, 2], ..., 0], at[:, [1], None, 0]]
    for key in (*keys, at[[]], at[:0, [1]]):
        agree("cpu", op.itemgetter(key), array)
    close(chervil.tensor(array)[:, chervil.tensor(-1)], array[:, -1])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x + x.T, r"\[2, 3\] and \[3, 2\] do not broadcast"),
        (lambda x: x @ x, "inner sizes differ"),
        (lambda x: x.reshape(2, 1, 3) @ x.T.broadcast_to((3, 3, 2)), "leading axes"),
        (lambda x: x @ 2, r"use \*"),
        (lambda x: x[2], "index 2 is out of range for an axis of size 2"),
        (lambda x: x[:, -4], "index -4 is out of range"),
        (lambda x: x[:0][[0]], "out of range"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: x[..., ...], "one ellipsis"),
        (lambda x: x[::0], "step"),
        (lambda x: x[0.5], "an index is"),
        (lambda x: x[x], "must be integers"),
        (lambda x: x.reshape(4, -1), r"cannot reshape \[2, 3\] to \[4, -1\]"),
        (lambda x: x.reshape(-2, -3), "cannot reshape"),
        (lambda x: x.reshape(1.5), "in integers"),
        (lambda x: x.transpose(0), "each axis"),
        (lambda x: x.transpose(1, -1), "twice"),
        (lambda x: x.broadcast_to((3,)), "does not broadcast"),
        (lambda x: x.broadcast_to((4, 3)), "does not broadcast"),
        (lambda x: x.broadcast_to((2**40, 2**40, 2, 3)), "too large"),
        (lambda x: x.sum(2), "axis 2 is out of range"),
        (lambda x: x[:0].max(0), "no max of no elements"),
        (lambda x: x.astype("uint8") + 256, "out of range for uint8"),
        (lambda x: x.astype("uint64") + x.astype("int64"), "no integer type holds"),
        (lambda x: x.astype(ml_dtypes.float8_e5m2) + 1, "does not take float8_e5m2"),
        (lambda x: x.maximum("text"), "not str"),
        (lambda x: chervil.where(True, 1, 2), "needs a Tensor"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(InputError, match=message):
        misuse(chervil.tensor(random(2, 3)))


def test_masks_are_refused():
    x = chervil.tensor([1, 2])
    for key in (x > 1, [True, False], True):
        with pytest.raises(UnsupportedError, match="bools"):
            x[key]


@gpus.rotate
def test_devices_do_not_mix(gpu):
    here, there = chervil.tensor([0]), chervil.tensor([0], gpu)
    for function in (op.add, op.matmul, op.getitem, lambda a, b: chervil.where(a, a, b)):
        with pytest.raises(InputError, match=f"on '{gpu}' and 'cpu'"):
            function(there, here)


def random_view(rng, x, array):
    """The same view of a tensor and of an array."""
    kind = rng.choice(["index", "index", "transpose", "reshape", "broadcast"])
    if kind == "index":
        key = []
        for size in array.shape:
            ends = [rng.choice([None, None, None, rng.randint(-size - 1, size + 1)]) for _ in range(2)]
            key.append(
                rng.randrange(-size, size)
                if size and rng.random() < 0.15
                else slice(*ends, rng.choice([1, 1, -1, 2, -3]))
            )
        key = (*key[: rng.randint(0, len(key))], *[None] * (rng.random() < 0.2), ...)
        return x[key], array[key]
    if kind == "transpose":
        axes = rng.sample(range(array.ndim), array.ndim)
        return x.transpose(axes), array.transpose(axes)
    if kind == "broadcast":
        shape = [*[2] * rng.randint(0, 1), *(3 if size == 1 else size for size in array.shape)]
        return x.broadcast_to(shape), np.broadcast_to(array, shape)
    first = rng.choice([n for n in range(1, 13) if array.size % n == 0])
    shape = rng.choice([(-1,), (first, -1), (-1, 1, first)])
    return x.reshape(shape), array.reshape(shape)


def test_random_views_are_numpys():
    rng = choices.Random(0)
    for _ in range(500):
        shape = [rng.choice([1, 2, 4, 6]) for _ in range(rng.randint(0, 3))]
        x = root = chervil.tensor(array := (base := random(*shape)))
        for _ in range(3):
            x, array = random_view(rng, x, array)
            close(x, array)
            if array.size:
                assert np.shares_memory(np.asarray(x), np.asarray(root)) == np.shares_memory(array, base)
                assert all(n == 1 or 4 * a == b for n, a, b in zip(x.shape, x.strides, array.strides))


def test_random_operators_on_random_views(device):
    rng = choices.Random(device)
    functions = [
        lambda x: x - x[..., ::-1],
        lambda x: x * x[:1],
        lambda x: x.sum(-1),
        lambda x: x.max(0),
        lambda x: x[..., [-1, 0]],
        lambda x: x @ x[(0,) * (x.ndim - 2)].T,
    ]
    for function in functions * (12 if device == "cpu" else 1):
        array = np.empty(0)
        while array.size < 2:
            x = chervil.tensor(array := random(*(rng.choice([1, 3, 6, 19]) for _ in range(3))), device)
            for _ in range(2):
                x, array = random_view(rng, x, array)
        close(function(x), function(array), 1e-4)


def test_new_shapes_numbers_and_offsets_compile_nothing(device, fresh):
    for rows, columns, step in [(2, 5, 2), (7, 31, 3), (200, 191, 5)]:
        x = chervil.tensor(array := random(rows + step, columns), device)
        close(x[step:] * columns, array[step:] * columns)
        close(x[step:, ::step].sum(), array[step:, ::step].sum(), 1e-3)
        close(x @ x.T, array @ array.T, 1e-4)
    assert (x._view.handler.compilations, x._view.handler.cache_hits) == (3, 0)


@gpus.rotate
def test_views_are_read_in_place(gpu):
    x, driver = chervil.tensor(array := random(9, 8), gpu), open_driver(gpu)
    with mock.patch.object(driver, "launch", wraps=driver.launch) as launch:
        view = x[::-2, 1::3].T.reshape(3, 1, 5)
        result = -view
    ((_, blocks, _),) = [call.args for call in launch.call_args_list]
    assert x._view.storage.block in blocks
    close(result, -array[::-2, 1::3].T.reshape(3, 1, 5))


def test_memory_stays_bounded_and_the_disk_cache_serves(fresh, monkeypatch):
    monkeypatch.setattr(compiled, "MAX_LOADED_OPERATORS", 2)
    handler, loaded = registry.open_handler("cpu"), weakref.WeakSet()
    execute = handler._execute
    monkeypatch.setattr(handler, "_execute", lambda *args: loaded.add(args[1]) or execute(*args))
    for function in (op.add, op.sub, op.mul, op.truediv) * 2:
        agree("cpu", function, FLOATS, FLOATS)
    gc.collect()
    assert (len(loaded), handler.compilations, handler.cache_hits) == (2, 4, 4)


def test_only_the_last_large_operator_keeps_working_memory(device, fresh):
    x = chervil.tensor(random(512, 512), device)
    x[:2] @ x.T
    first = x._view.handler._last_large

    def held():
        return sum(frame.nbytes for frame in first._idle) if device == "cpu" else first[0].allocator.allocated_bytes

    assert held() >= 4 * x.size
    x[:2] @ x
    assert held() == 0


@gpus.rotate
def test_the_host_does_not_run_far_ahead(gpu, fresh, monkeypatch):
    monkeypatch.setattr(handlers, "_MAX_QUEUED_BYTES", 1 << 20)
    x, driver = chervil.tensor(random(1 << 16), gpu), open_driver(gpu)
    with mock.patch.object(driver, "finish_own", wraps=driver.finish_own) as finish:
        results = [-x for _ in range(10)]
    assert len(results) // 5 <= finish.call_count <= 3


def test_float64_on_webgpu_is_no_silent_fallback(fresh):
    gpus.driver_for("webgpu")
    x = chervil.tensor(array := np.arange(12.0).reshape(3, 4) / 7, "webgpu")
    with pytest.warns(RuntimeWarning, match="eager operator 'add' does not run wholly on webgpu.*no float64"):
        total = x.T + 0.1
    np.testing.assert_array_equal(total.numpy(), array.T + 0.1, strict=True)
    with traffic("webgpu") as seen:  # moving them needs no arithmetic
        chosen = chervil.where(np.array([True, False, True]), x.T, total)
    assert seen.read == []
    np.testing.assert_array_equal(chosen.numpy(), np.where([True, False, True], array.T, array.T + 0.1), strict=True)


def test_threads_share_a_device(device):
    def work(seed):
        x = chervil.tensor(array := random(seed + 2), device)
        for _ in range(20):
            x = x * -1
        close(x, array)

    work(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))
