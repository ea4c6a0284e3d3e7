"""Transparency in every colour type and depth of PNG, which Pillow cannot all write, and in the other formats."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from chervil.cli.images import ImageOptions, image_array, open_image
from chervil.formats.model import TensorInfo
from chervil.ir.hosted.numeric import decode_image

GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6


def png(samples, kind, depth, **chunks):
    """Of one row of [pixels, channels]."""
    samples = np.asarray(samples, ">u2").reshape(len(samples), -1)
    bits = np.unpackbits(samples.reshape(-1, 1).view(np.uint8), axis=1)[:, -depth:]
    header = struct.pack(">IIBBBBB", len(samples), 1, depth, kind, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"\0" + np.packbits(bits).tobytes()), "IEND": b""}
    named = (name.encode() + data for name, data in parts.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(struct.pack(f">I{len(x)}sI", len(x) - 4, x, zlib.crc32(x)) for x in named)


def pixels(data, channels, size=None):
    info = TensorInfo("x", np.dtype("float32"), (1, channels, "h", "w"))
    return image_array(open_image(io.BytesIO(data)), info, ImageOptions(size))[0][0].reshape(channels, -1).T


def assert_shows(data, colours, alpha, tolerance=1.01 / 255):
    colours, alpha = np.broadcast_to(np.reshape(colours, (len(alpha), -1)), (len(alpha), 3)), np.array(alpha)[:, None]
    on_white = colours * alpha + 1 - alpha
    np.testing.assert_allclose(pixels(data, 3), on_white, 0, tolerance)
    np.testing.assert_allclose(pixels(data, 1)[:, 0], on_white @ [0.299, 0.587, 0.114], 0, 1.5 * tolerance)
    np.testing.assert_allclose(pixels(data, 4), np.hstack([colours, alpha]), 0, tolerance)


@pytest.mark.parametrize("depth", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("key", [0, 1])
def test_a_transparent_grey_level(depth, key):
    white = 2**depth - 1
    levels = np.array([0, 1, white // 2, 256 % white, white])
    assert_shows(png(levels, GREY, depth, tRNS=struct.pack(">H", key)), levels / white, levels != key)


@pytest.mark.parametrize(
    ("depth", "key"), [(8, (1, 2, 3)), (16, (0, 0, 0)), (16, (1, 2, 3)), (16, (0x1234, 0x5678, 9))]
)
def test_a_transparent_colour(depth, key):
    white, key = 2**depth - 1, np.array(key)
    colours = np.array([key, key ^ [0, 0, 1], key ^ [256, 0, 0], key << 8 | 7, key | 8]) & white
    data = png(colours, RGB, depth, tRNS=struct.pack(">3H", *key))
    assert_shows(data, colours / white, (colours != key).any(1))


@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize(("kind", "channels"), [(GREY_ALPHA, 2), (RGBA, 4)])
def test_an_alpha_channel(depth, kind, channels):
    samples = np.random.default_rng(0).integers(2**depth, size=(6, channels))
    shares = samples / (2**depth - 1)
    assert_shows(png(samples, kind, depth), shares[:, :-1], shares[:, -1], 2 / 255)


@pytest.mark.parametrize("depth", [2, 4, 8])
@pytest.mark.parametrize("alpha", [[0], [255, 0], [0, 128, 255]])
def test_a_palette(depth, alpha):
    colours = np.arange(12, dtype=np.uint8) * 20
    data = png(range(4), PALETTE, depth, PLTE=colours.tobytes(), tRNS=bytes(alpha))
    assert_shows(data, colours / 255, np.array([*alpha, 255, 255, 255][:4]) / 255)


def test_16_bit_grey_keeps_its_precision_and_is_composited_before_resizing():
    data = png([1000, 7], GREY, 16, tRNS=struct.pack(">H", 7))
    np.testing.assert_allclose(pixels(data, 1), [[1000 / 65535], [1]], 1e-6)
    np.testing.assert_allclose(pixels(data, 1, (1, 1)), [[(1000 / 65535 + 1) / 2]], 1e-6)
    np.testing.assert_allclose(pixels(data, 4, (1, 1)), [[*[1000 / 65535] * 3, 0.5]], 1e-6)


def test_transparency_turns_with_the_image():
    exif = Image.Exif()
    exif[0x0112] = 2  # mirrored
    chunks = {"tRNS": struct.pack(">3H", 1, 2, 3), "eXIf": exif.tobytes().removeprefix(b"Exif\0\0")}
    assert_shows(png([[1, 2, 3], [1, 2, 4]], RGB, 16, **chunks), [0, 0], [1, 0])


@pytest.mark.parametrize(
    ("form", "mode"),
    [("GIF", "RGBA"), ("WEBP", "RGBA"), *((x, mode) for x in ("TIFF", "JPEG2000") for mode in ("LA", "RGBA"))],
)
def test_other_formats(form, mode):
    image = Image.fromarray(np.uint8([[[0, 0], [51, 255]]])).convert(mode)
    image.save(file := io.BytesIO(), form, lossless=True, exact=True)
    assert_shows(file.getvalue(), [0, 0.2], [0, 1])


@pytest.mark.parametrize("pixel_format", ["Grayscale", "RGB"])
def test_the_image_decoder_scales_16_bit_grey(pixel_format):
    data = np.frombuffer(png([0x0100, 0x8000, 0xFFFF], GREY, 16), np.uint8)
    assert decode_image(data, pixel_format=pixel_format)[0][0, :, -1].tolist() == [1, 128, 255]
