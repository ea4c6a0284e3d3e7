import numpy as np
import pytest
from PIL import Image

from chervil.cli.feeds import FeedOptions, make_feed
from chervil.cli.images import ImageOptions
from chervil.errors import InputError
from chervil.formats.model import TensorInfo

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
GREY = RGB[..., 0]
PLANES = ("n", 3, "h", "w")


@pytest.fixture
def read(tmp_path):
    def read(image, shape=PLANES, dtype=np.float32, name="p.png", saving=None, **options):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.save(tmp_path / name, **saving or {})
        infos = [TensorInfo("x", np.dtype(dtype), shape)]
        return make_feed(infos, [], FeedOptions([str(tmp_path / name)], [], ImageOptions(**options))).arrays["x"]

    return read


def assert_shows(array, pixels):
    np.testing.assert_allclose(array, np.atleast_3d(pixels).transpose(2, 0, 1)[None] / 255 * np.ones((3, 1, 1)), 1e-6)


@pytest.mark.parametrize("name", ["p.png", "p.bmp", "p.tiff", "p.ppm", "p.gif"])
def test_formats(read, name):
    assert_shows(read(RGB, name=name), RGB)


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "p.png"), ("CMYK", "p.tiff"), ("RGBX", "p.tiff")])
def test_colour_modes(read, mode, name):
    assert_shows(read(Image.fromarray(RGB).convert(mode), name=name), RGB)


def test_palette(read):
    assert_shows(read(Image.fromarray(RGB).quantize(256)), RGB)


@pytest.mark.parametrize(
    ("pixels", "name"),
    [
        (GREY, "p.png"),
        (np.stack([GREY, np.full_like(GREY, 255)], -1), "p.png"),
        *((GREY.astype(np.uint16) * 257, name) for name in ("p.png", "p.tiff", "p.pgm")),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "p.tiff"),
        (GREY.astype(np.float32) / 255, "p.tiff"),
    ],
)
def test_grey_of_every_depth(read, pixels, name):
    assert_shows(read(pixels, name=name), GREY)


def test_transparent_pixels_are_white_unless_the_model_takes_alpha(read):
    clear = np.dstack([RGB, np.zeros_like(GREY)])
    assert (read(clear) == 1).all()
    np.testing.assert_array_equal(read(clear, (1, 5, 7, 4), np.uint8)[0], clear)


@pytest.mark.parametrize("name", ["p.png", "p.tiff"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_camera_s_rotation_is_undone(read, orientation, turns, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_shows(read(np.rot90(RGB, turns), name=name, saving={"exif": exif}), RGB)


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ((1, 3, 8, 6), (1, 3, 8, 6)),
        (("n", 8, 6, 3), (1, 8, 6, 3)),
        (("n", "h", "w", 1), (1, 5, 7, 1)),
        (("batch", "channels", "height", "width"), (1, 3, 5, 7)),
        (("batch", "height", "width", "channels"), (1, 5, 7, 3)),
        (("n", 28, 28), (1, 28, 28)),
        ((28, 28), (28, 28)),
        ((3, None, None), (3, 5, 7)),
        ((2, 3, 8, 6), (2, 3, 8, 6)),
    ],
)
def test_layouts(read, declared, shape):
    assert read(RGB, declared).shape == shape


def test_size_and_normalisation(read):
    array = read(Image.new("RGB", (9, 9), (255, 51, 0)), size=(2, 4), mean=(0.5, 0.1, 0.2), std=(0.5,))
    assert array.shape == (1, 3, 2, 4)
    np.testing.assert_allclose(array[0, :, 1, 3], [1, 0.2, -0.4], 1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (1, 3, 8, 8), "size": (4, 4)}, "takes images of 8x8"),
        ({"shape": (1, 784)}, "colour planes"),
        ({"shape": (1, 7, 8, 8)}, "colour planes"),
        ({"mean": (1, 2)}, "each of 3 channels"),
        ({"dtype": np.uint8, "std": (2,)}, "do not apply"),
        ({"dtype": np.int8}, "cannot hold pixels"),
    ],
)
def test_misfits_are_named(read, arguments, message):
    with pytest.raises(InputError, match=f"p.png: .*{message}"):
        read(RGB, **arguments)


def test_a_truncated_image_is_refused(tmp_path):
    path = tmp_path / "p.jpg"
    Image.fromarray(RGB).resize((200, 200)).save(path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"p\.jpg is damaged"):
        make_feed([TensorInfo("x", np.dtype("f4"), PLANES)], [], FeedOptions([str(path)]))
