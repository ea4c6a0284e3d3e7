"""Tensors as data: making them, exchanging them, and passing them between engines."""

import copy
import gc
import pickle
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import gpus
import ml_dtypes
import numpy as np
import onnx
import pytest
from runtime.models import assert_same, counts, expected, model, node, pair, python, random, summing

import chervil
from chervil import InputError, UnsupportedError
from chervil.devices.gpu.discovery import open_driver
from chervil.devices.gpu.driver import OutOfMemory

VERSIONED = {"max_version": (1, 0)}


@pytest.fixture(params=("cpu", *gpus.KINDS))
def device(request):
    if request.param != "cpu":
        gpus.driver_for(request.param)
    return request.param


@contextmanager
def traffic(gpu):
    """The size of each transfer to and from the device."""
    driver, seen = open_driver(gpu), SimpleNamespace(written=[], read=[])
    write, read = driver.write, driver.read

    def writing(block, data):
        seen.written.append(data.size)
        write(block, data)

    def reading(parts):
        seen.read += [nbytes for _, nbytes in parts]
        return read(parts)

    with mock.patch.object(driver, "write", writing), mock.patch.object(driver, "read", reading):
        yield seen


def same(got, wanted):
    np.testing.assert_array_equal(got.numpy() if isinstance(got, chervil.Tensor) else got, wanted, strict=True)


class Foreign:
    """Speaks DLPack and nothing else."""

    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class Legacy(Foreign):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda stream=None: inner.__dlpack__(stream=stream)


def through(x, **arguments):
    """What a consumer on the host gets from one call of `__dlpack__`."""
    capsule = x.__dlpack__(**arguments)
    return np.from_dlpack(type("Offer", (), {"__dlpack__": lambda *_, **__: capsule})())


def test_arrays_of_every_type_and_layout_come_back(device):
    base = np.arange(24).reshape(2, 3, 4)
    arrays = [base.astype(dtype) for dtype in (bool, np.int8, np.uint64, np.float16, np.float64, ml_dtypes.bfloat16)]
    arrays += [base.astype(ml_dtypes.int4), base.T, base[:, ::-2], base[:0], np.array(3, np.uint8), base[0, 0, :3]]
    for array in arrays:
        x = chervil.tensor(array, device)
        assert (x.dtype, x.shape, x.ndim, x.size, x.device) == (
            array.dtype,
            array.shape,
            array.ndim,
            array.size,
            device,
        )
        same(x, array)
        same(np.asarray(x), array)
    same(chervil.tensor(base.astype(">i4"), device), base.astype(np.int32))
    assert chervil.tensor(base.T, device).strides == (6, 2, 1)


@pytest.mark.parametrize(
    ("data", "dtype", "wanted"),
    [
        ([1.5, 2], None, np.array([1.5, 2], np.float32)),
        (0.1, None, np.array(0.1, np.float32)),
        (0.1, "float64", np.array(0.1)),
        (np.float64(0.1), None, np.array(0.1)),
        ([[1], [2]], None, np.array([[1], [2]])),
        (True, None, np.array(True)),
        ([], None, np.zeros(0, np.float32)),
        ([1], float, np.ones(1, np.float32)),
        ([1, 2**64 - 1], np.uint64, np.array([1, 2**64 - 1], np.uint64)),
        ([1, 2], "bfloat16", np.array([1, 2], ml_dtypes.bfloat16)),
        (np.array([1e9, np.nan, -1.5]), np.int8, np.array([127, 0, -1], np.int8)),
    ],
)
def test_the_type_of_new_data(data, dtype, wanted):
    same(chervil.tensor(data, dtype=dtype), wanted)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([[1], [2, 3]],), InputError, "cannot be made from this list"),
        (([300], "cpu", np.uint8), InputError, "300"),
        (("text",), InputError, "not 'text'"),
        ((None,), InputError, "not None"),
        ((2**70,), InputError, "64 bits"),
        ((np.ones(2, complex),), UnsupportedError, "complex128"),
        ((np.array(["a"], object),), UnsupportedError, "object"),
        (([1], "cpu", "real"), InputError, "'real' is not an element type"),
        (([1], np.float32), InputError, "device must be a name"),
        (([1], "abacus"), chervil.DeviceError, "no device 'abacus'"),
    ],
)
def test_bad_data_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        chervil.tensor(*arguments)


def test_nothing_changes_a_tensor(device):
    array = random(3, 4)
    wanted, made = array.copy(), [chervil.tensor(array, device), chervil.tensor(Foreign(array), device)]
    array[:] = 0
    for x in made:
        x.numpy()[:] = 0
        np.array(x)[:] = 0
        through(x, dl_device=(1, 0), copy=True, **VERSIONED)[:] = 0
        with pytest.raises(InputError, match="cannot be changed"):
            x[0] = 0
        same(x, wanted)


def test_the_cpu_shares_its_memory_only_for_reading():
    x = chervil.tensor(random(3, 4))[1:, ::2].T
    shared = [np.asarray(x), np.asarray(x, copy=False), through(x, **VERSIONED), through(x, copy=False, **VERSIONED)]
    for array in shared:
        same(x, array)
        assert np.shares_memory(array, shared[0])
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
    assert not np.shares_memory(through(x), shared[0])  # the old capsule cannot say that it is read-only
    assert min(through(x[::-1], **VERSIONED).strides) > 0
    with pytest.raises(BufferError, match="only as a copy"):
        x.__dlpack__(copy=False)
    wanted, array = x.numpy(), shared[2]
    del x, shared
    gc.collect()
    same(array, wanted)


def test_dlpack_goes_there_and_back(device):
    for array in (random(3, 4), random(3, 4).astype(ml_dtypes.bfloat16), random(2, 0), np.array(True)):
        x = chervil.tensor(array, device)
        for producer in (Foreign(x), Legacy(x)):
            same(chervil.tensor(producer, device), array)
        same(chervil.tensor(Foreign(x)), array)
    x = chervil.tensor(array := random(3, 4), device)
    same(np.from_dlpack(x[1:, ::-2], device="cpu"), array[1:, ::-2])
    same(chervil.tensor(Foreign(x[1:, ::-2]), device), array[1:, ::-2])
    with pytest.raises(BufferError, match="DLPack device"):
        x.__dlpack__(dl_device=(10, 0))
    with pytest.raises(BufferError, match="int4"):
        chervil.tensor(np.ones(2, ml_dtypes.int4), device).__dlpack__()


@gpus.rotate
def test_a_gpu_says_when_it_must_copy(gpu):
    x = chervil.tensor(array := random(3, 4), gpu)
    with pytest.raises(BufferError, match="only as a copy"):
        x.__dlpack__(dl_device=(1, 0), copy=False, **VERSIONED)
    with pytest.raises(ValueError, match="only by a copy"):
        np.asarray(x, copy=False)
    assert x.__dlpack_device__() == ((2, 0) if gpu == "cuda" else (1, 0))
    if gpu == "cuda":
        engine = chervil.compile(pair(a=("n", 4), b=("n", 4)), gpu)
        with traffic(gpu) as seen:
            x.__dlpack__(stream=1, copy=False, **VERSIONED)
            y = engine.run({"a": Foreign(x), "b": chervil.tensor(Foreign(x), gpu)}, as_tensors=True)["y"]
        assert seen.read == seen.written == []
        same(y, array + array)
    else:
        same(np.from_dlpack(x), array)
        with pytest.raises(BufferError, match="stream must be None"):
            x.__dlpack__(stream=1)


@gpus.rotate
def test_a_full_gpu_says_so(gpu):
    with mock.patch.object(open_driver(gpu), "_allocate", side_effect=OutOfMemory):
        with pytest.raises(chervil.DeviceError, match="out of memory: a tensor needs 8 bytes"):
            chervil.tensor([1], gpu)


def test_a_tensor_moves_and_acts_as_a_python_value(device):
    x = chervil.tensor(array := np.array([[1.5, 0], [3, 4]], np.float32), device)
    assert x.to(device) is x and x._view is chervil.tensor(x, device)._view is copy.deepcopy(x)._view
    for moved in (x.T.to("cpu"), chervil.tensor(x.T)):
        assert moved.device == "cpu"
        same(moved.to(device), array.T)
    same(chervil.tensor(x, dtype=np.int8), array.astype(np.int8))
    revived = pickle.loads(pickle.dumps(x.T))
    assert revived.device == device
    same(revived, array.T)
    assert (len(x), x[0, 0].item(), int(x[0, 0]), float(x[1, :1]), bool(x[0, 1])) == (2, 1.5, 1, 3.0, False)
    assert [row.numpy().tolist() for row in x] == array.tolist()
    assert repr(x[1]) == f"Tensor([3., 4.], shape=(2,), dtype=float32, device={device!r})"
    assert repr(x.broadcast_to((10**9, 2, 2))).startswith("Tensor(..., shape=(1000000000, 2, 2)")
    for misuse in (bool, float, chervil.Tensor.item, lambda x: len(x[0, 0]), lambda x: chervil.Tensor([1])):
        with pytest.raises(InputError):
            misuse(x)


@gpus.rotate
def test_engines_chain_on_the_device(gpu):
    first, second = (chervil.compile(pair(name, (None, 4), (None, 4)), gpu) for name in ("Add", "Mul"))
    a, b = random(4, 4), random(5, 4, seed=1)
    x, y, driver = chervil.tensor(a, gpu), chervil.tensor(b, gpu), open_driver(gpu)
    with traffic(gpu) as seen:
        total = first.run({"a": x.T, "b": y[1:]}, as_tensors=True)["y"]
        before = driver.submissions
        product = second.run({"a": total, "b": x}, as_tensors=True)["y"]
        assert driver.submissions - before <= 1
        later = first.run({"a": x, "b": x}, as_tensors=True)["y"]  # must not reuse the memory of `total`
        assert seen.read == seen.written == []
        same(first.run({"a": product, "b": later})["y"], (a.T + b[1:]) * a + (a + a))
        assert (seen.read, seen.written) == ([a.nbytes], [])
    assert total.device == gpu
    same(total, a.T + b[1:])


def test_an_engine_takes_tensors_from_anywhere(device):
    a, b = random(2, 3), random(3, 4, seed=1)
    for engine in (chervil.compile(pair(), name) for name in {"cpu", device}):
        for given in (chervil.tensor(b, device), chervil.tensor(b)):
            for other in (a, Foreign(a), Legacy(a), Foreign(chervil.tensor(a, device))):
                y = engine.run({"a": other, "b": given.T[1::2]}, as_tensors=True)["y"]
                assert y.device == engine.device
                same(y, a + b.T[1::2])
        same(engine.run({"a": chervil.tensor(a[:0], device), "b": a[:0]}, as_tensors=True)["y"], a[:0])
        with pytest.raises(InputError, match="'a' must be an array of float32, not int32"):
            engine.run({"a": chervil.tensor(a, device, np.int32), "b": a})
        with pytest.raises(InputError, match=r"'a' must have the shape \[n, 3\], not \[3, 4\]"):
            engine.run({"a": chervil.tensor(b, device), "b": a})


def test_a_producer_that_refuses_is_explained():
    broken = mock.Mock(spec=[], __dlpack__=mock.Mock(side_effect=BufferError("no")), __dlpack_device__=lambda: (2, 0))
    with pytest.raises(InputError, match=r"input 'a' .* cannot be read through DLPack: no"):
        chervil.compile(pair()).run({"a": broken, "b": random(1, 3)})


def test_the_contents_of_a_tensor_decide_the_plan(device):
    engine, x = chervil.compile(summing(), device), random(2, 3, 4)
    for axis in (1, 2, 1):
        feed = {"x": chervil.tensor(x, device), "axes": chervil.tensor([axis], device)}
        np.testing.assert_allclose(engine.run(feed, as_tensors=True)["y"].numpy(), x.sum(axis), atol=1e-5)
    assert counts(engine) == (2, 0)


@pytest.mark.filterwarnings("ignore:.*does not run wholly")
def test_objects_stay_as_they_are(device):
    nodes = [node("Identity", ["s"], ["t"]), node("SequenceInsert", ["items", "x"], ["more"])]
    proto = model(
        [*nodes, node("Identity", ["x"], ["y"])], {"s": (object, [1]), "x": [2]}, {"t": (object, [1]), "y": [2]}
    )
    for ports, name in ((proto.graph.input, "items"), (proto.graph.output, "more")):
        ports.append(onnx.helper.make_tensor_sequence_value_info(name, onnx.TensorProto.FLOAT, None))
    x = chervil.tensor(array := random(2), device)
    outputs = chervil.compile(proto, device).run({"s": ["a"], "x": x, "items": [x]}, as_tensors=True)
    assert [type(value) for value in outputs.values()] == [np.ndarray, chervil.Tensor, list]
    assert outputs["t"].tolist() == ["a"]
    same(np.stack([*outputs["more"], outputs["y"].numpy()]), np.stack([array] * 3))


def growing():
    nodes = [
        node("Concat", ["past", "x"], ["present"], axis=0),
        node("Gather", ["present", "pick"], ["y"]),
    ]
    return model(nodes, {"past": ["p", 64], "x": ["n", 64], "pick": (np.int64, [])}, {"y": [64], "present": None})


def test_a_state_keeps_its_promises(device):
    engine = chervil.compile(growing(), device)
    state, past = engine.state({"present": "past"}), random(0, 64)
    for step in range(4):
        feed = {"x": random(step + 1, 64, seed=step), "pick": np.array(step)}
        wanted = expected(growing(), {**feed, "past": past})
        outputs = engine.run({**feed, "x": chervil.tensor(feed["x"], device)}, state=state, as_tensors=step % 2)
        assert type(outputs["y"]) is (chervil.Tensor if step % 2 else np.ndarray)
        past = wanted.pop("present")
        assert_same({name: np.asarray(value) for name, value in outputs.items()}, wanted)
        with pytest.raises(InputError, match="index 99"):
            engine.run({**feed, "pick": 99}, state=state, as_tensors=step % 2)
        state["past"][:] = 0
        same(state["past"], past)
    given = chervil.tensor(past[:2], device)
    engine.run({**feed, "past": given}, state=state)
    same(state["past"], np.concatenate([past[:2], feed["x"]]))
    same(given, past[:2])
    state.reset()
    assert dict(state) == {}
    assert counts(engine) == (2, 0)


@gpus.rotate
def test_a_state_never_visits_the_host(gpu):
    engine = chervil.compile(growing(), gpu)
    state = engine.state({"present": "past"})
    engine.run({"x": (first := random(50, 64)), "pick": 0}, state=state)
    with traffic(gpu) as seen:
        for step in range(5):
            same(engine.run({"x": random(1, 64), "pick": step}, state=state)["y"], first[step])
    assert max(seen.read) == max(seen.written) == 64 * 4


def test_running_a_model_does_not_import_eager_mode(tmp_path):
    (tmp_path / "model.onnx").write_bytes(pair().SerializeToString())
    code = """
        chervil.compile(sys.argv[1]).run({"a": [[1, 2, 3]], "b": np.ones((2, 3), "f")[:1]})
        print([name for name in sys.modules if "eager" in name or "devices.gpu" in name], "Tensor" in dir(chervil))
        from chervil import *
        print(isinstance(tensor(1), Tensor), hasattr(chervil, "tensors"))
    """
    assert python(code, tmp_path / "model.onnx") == "[] True\nTrue False"
