import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest

from chervil.cli.feeds import FeedOptions, make_feed
from chervil.errors import InputError
from chervil.formats.model import TensorInfo

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def info(name, shape, dtype=np.float32):
    return TensorInfo(name, np.dtype(dtype), shape)


def feed(infos, *inputs, shapes=(), optional=()):
    return make_feed(infos, optional, FeedOptions(inputs, shapes))


def shapes_of(result):
    return {name: x.shape for name, x in result.arrays.items()}


@pytest.mark.parametrize("saved", [X, X.astype(np.float64), X.astype(">f4"), np.asfortranarray(X), X.astype(np.int64)])
def test_arrays_as_people_save_them(saved):
    np.save("x.npy", saved)
    array = feed([info("x", ("n", 3))], "x=x.npy").arrays["x"]
    np.testing.assert_array_equal(array, X, strict=True)


def test_bfloat16_as_numpy_saves_it():
    np.save("x.npy", X.astype(ml_dtypes.bfloat16))
    assert feed([info("x", (2, 3), ml_dtypes.bfloat16)], "x.npy").arrays["x"].tolist() == X.tolist()


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "int64"),
        (np.nan, "int32"),
        (2**40, "int32"),
        (-1, "uint64"),
        (2, "bool"),
        (1e300, "float32"),
        ("a", "int8"),
    ],
)
def test_a_conversion_never_changes_a_value(value, dtype):
    np.save("x.npy", np.array([value]))
    with pytest.raises(InputError, match=f"x.npy: input 'x' takes {dtype}"):
        feed([info("x", (1,), dtype)], "x.npy")


def test_archives():
    infos = [info("a", ("n", 3)), info("b=c", ("n", 3))]
    np.savez_compressed("both.npz", **{"b=c": X + 1, "a": X})
    np.savez("lr=1.npz", X + 2)
    assert [x[0, 0] for x in feed(infos, "both.npz").arrays.values()] == [0, 1]
    assert [x[0, 0] for x in feed(infos, "b=c=both.npz", "a=lr=1.npz").arrays.values()] == [2, 1]
    assert feed(infos[:1], "lr=1.npz").arrays["a"][0, 0] == 2
    with pytest.raises(InputError, match="holds 'b=c', 'a', but the model takes 'a'"):
        feed(infos[:1], "both.npz")
    with pytest.raises(InputError, match="given twice"):
        feed(infos, "both.npz", "a=both.npz")


def test_numbers_on_the_command_line():
    arrays = feed([info("rate", (), np.int64), info("x", (2,))], "rate=16000", "x=[0.5, -1e2]").arrays
    assert {name: x.tolist() for name, x in arrays.items()} == {"rate": 16000, "x": [0.5, -100]}


def test_an_optional_input_is_taken_but_never_filled():
    assert list(feed([info("x", ())], optional=[info("w", ())]).arrays) == ["x"]
    assert feed([info("x", ())], "w=3", optional=[info("w", ())]).arrays["w"] == 3


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_pickles_are_never_loaded(tmp_path):
    np.save("a.npy", np.array([Trap()]))
    np.savez("b.npz", x=np.array([Trap()]))
    (tmp_path / "c.npy").write_bytes(pickle.dumps(Trap()))
    with zipfile.ZipFile("d.pt", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps(Trap()))
    for name, cause in (("a.npy", "pickled"), ("b.npz", "pickled"), ("c.npy", "is not a"), ("d.pt", "is not a")):
        with pytest.raises(InputError, match=f"{name}.* {cause}"):
            feed([info("x", (1,))], name)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_every_truncation_is_refused(save, tmp_path):
    with open("whole", "wb") as file:
        save(file, X)
    data = (tmp_path / "whole").read_bytes()
    for length in range(0, len(data), 7):
        (tmp_path / "part").write_bytes(data[:length])
        with pytest.raises(InputError, match="part"):
            feed([info("x", (2, 3))], "part")


@pytest.mark.parametrize(
    ("inputs", "shapes", "message"),
    [
        (["z=x.npy"], [], "no input 'z'; it has 'x', 'y'"),
        (["x.npy"], [], "say which input x.npy is for"),
        (["x=gone.npy"], [], "cannot read 'gone.npy'"),
        (["x=."], [], "cannot read '.'"),
        (["y=x.npy"], [], r"x.npy: input 'y' takes shape \[n\], not \[2, 3\]"),
        (["x=x.npy"], ["n=5"], r"takes shape \[5, 3\], not \[2, 3\]"),
        (["y=[1,[2]]"], [], "neither a file"),
        ([], ["m=5"], "one of 'x', 'y', 'n'"),
        ([], ["n=-1"], "whole numbers"),
        ([], ["n=2x2"], "one size"),
        ([], ["x=2x4"], r"takes shape \[n, 3\]"),
        ([], [f"n={10**17}"], "does not fit in memory"),
    ],
)
def test_mistakes_are_named(inputs, shapes, message):
    np.save("x.npy", X)
    with pytest.raises(InputError, match=message):
        feed([info("x", ("n", 3)), info("y", ("n",))], *inputs, shapes=shapes)


@pytest.mark.parametrize(
    ("declared", "guessed"),
    [
        (("batch_size", "sequence_length"), (1, 16)),
        (("batch_size", "num_channels", "height", "width"), (1, 3, 224, 224)),
        ((None, None, None, 3), (1, 224, 224, 3)),
        (("N", 1, "H", "W"), (1, 1, 224, 224)),
        (("seq", "batch", 8), (16, 1, 8)),
        (("batch", 3, "past_sequence_length", 64), (1, 3, 0, 64)),
        (("batch", "past_sequence_length + 1"), (1, 16)),
        ((), ()),
    ],
)
def test_free_sizes_are_guessed(declared, guessed):
    assert shapes_of(feed([info("x", declared)])) == {"x": guessed}


def test_filled_inputs_follow_given_sizes():
    infos = [info("ids", ("batch", "seq"), np.int64), info("attention_mask", ("batch", "seq"), np.int64)]
    result = feed(infos, "ids=[[4,5,6],[7,8,9]]")
    assert result.filled == ["attention_mask"]
    assert result.arrays["attention_mask"].tolist() == [[1] * 3] * 2
    assert shapes_of(feed(infos, shapes=["seq=7"])) == {"ids": (1, 7), "attention_mask": (1, 7)}
    assert shapes_of(feed(infos, shapes=["attention_mask=(2, 9)"])) == {"ids": (2, 9), "attention_mask": (2, 9)}


def test_filled_values_repeat_and_are_small_indices():
    infos = [info("a", (99,), np.int32), info("b", (99,)), info("c", (99,)), info("d", (99,), bool)]
    first, second = feed(infos).arrays, feed(infos).arrays
    assert all(np.array_equal(first[name], second[name]) for name in first)
    assert [x.dtype for x in first.values()] == [x.dtype for x in infos]
    assert set(first["a"]) == {0, 1}
    assert not np.array_equal(first["b"], first["c"])
