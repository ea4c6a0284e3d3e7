"""Image files as model inputs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from chervil.errors import InputError
from chervil.formats.model import TensorInfo
from chervil.frozen import frozen
from chervil.ir import dtypes
from chervil.ir.dtypes import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Not every format of Pillow's: some start other programs, and some claim files that are no images.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
_PNG_DEPTH_OFFSET = 24  # in IHDR, which is the first chunk


@frozen
class ImageOptions:
    size: tuple[int, int] | None = None  # height and width
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)

    @property
    def is_normalised(self) -> bool:
        return any(self.mean) or set(self.std) != {1}


def open_image(file: BinaryIO) -> "Image | None":
    """The first frame, upright, or None when the file is no image."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.init()
    try:
        image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        return None
    if image.format == "PNG" and "transparency" in image.info:
        _apply_color_key(image, file)
    return ImageOps.exif_transpose(image)


def _apply_color_key(image: "Image", file: BinaryIO) -> None:
    """Pillow scales a PNG's samples to 8 bits, but not the one colour that is transparent."""
    from PIL import Image

    file.seek(_PNG_DEPTH_OFFSET)
    depth, key = file.read(1)[0], image.info["transparency"]
    if image.mode == "L" and key < 2**depth:
        image.info["transparency"] = key * 255 // (2**depth - 1)
    elif image.mode == "RGB" and depth == 16:
        high, low = np.asarray(image, np.uint16), Image.open(file, formats=["PNG"])
        low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]  # read as little-endian, it keeps the low bytes
        del image.info["transparency"]
        image.putalpha(Image.fromarray(((high << 8 | np.asarray(low)) != key).any(-1)))


def image_array(image: "Image", info: TensorInfo, options: ImageOptions) -> tuple[Array, str]:
    """The image as the input takes it, and what was done to it."""
    shape = (None, 3, None, None) if info.shape is None else info.shape
    channels, last = _channels(shape, info)
    declared = shape[-3:-1] if last else shape[-2:]
    wanted = options.size or (image.height, image.width)
    height, width = (fixed if isinstance(fixed, int) else free for fixed, free in zip(declared, wanted))
    if options.size not in (None, (height, width)):
        raise InputError(f"input {info.name!r} takes images of {height}x{width}, not {wanted[0]}x{wanted[1]}")
    pixels, scale = _scaled(_pixels(image, channels, height, width), info, options)
    pixels = pixels if last else pixels.transpose(2, 0, 1) if len(shape) > 2 else pixels[..., 0]
    batch = tuple(size if isinstance(size, int) else 1 for size in shape[:-3])
    size = f"{image.height}x{image.width}"
    size += "" if (height, width) == (image.height, image.width) else f" resized to {height}x{width}"
    return np.array(np.broadcast_to(pixels, batch + pixels.shape), order="C"), f"{size}, {_MODES[channels]}, {scale}"


def _channels(shape: Sequence[int | str | None], info: TensorInfo) -> tuple[int, bool]:
    """How many channels the input has, and whether they are its last axis."""
    if len(shape) == 2 and shape[0] != 1 and isinstance(shape[0], int):
        return 1, False
    if len(shape) >= 3:
        first, last = shape[-3], shape[-1]
        if isinstance(last, int) and last in _MODES and first != 3 and (last == 3 or first not in _MODES):
            return last, True
        if isinstance(first, int) and first in _MODES:
            return first, False
        if "channel" in str(last).lower():
            return 3, True
        if not isinstance(first, int):
            # Of three axes, a free one before a fixed height and width is a batch of grey images.
            return (1 if len(shape) == 3 and isinstance(last, int) else 3), False
    raise InputError(f"input {info.name!r} has shape {list(shape)}, which is not that of 1, 3 or 4 colour planes")


def _pixels(image: "Image", channels: int, height: int, width: int) -> Array:
    """[height, width, channels], from 0 to 1."""
    from PIL import Image

    if image.mode == "F" or image.mode.startswith("I"):
        return _deep_grey_pixels(image, channels, height, width)
    if image.has_transparency_data and channels < 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(_MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image, np.float32).reshape(height, width, channels) / 255


def _deep_grey_pixels(image: "Image", channels: int, height: int, width: int) -> Array:
    """Of more than 8 bits, which Pillow's own conversions would clip at 255."""
    from PIL import Image

    def resized(plane: Array) -> Array:
        return np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))

    white, levels = 1 if image.mode == "F" else 65535, np.asarray(image)
    grey = levels.astype(np.float32) / white
    if not 0 <= grey.min() <= grey.max() <= 1:
        raise InputError(f"its values are not all from 0 to {white}; save them as a .npy file instead")
    is_opaque = levels != image.info.get("transparency", -1)
    if channels < 4:
        return np.stack([resized(np.where(is_opaque, grey, 1))] * channels, -1)
    # As Pillow resizes RGBA, a transparent pixel lends its neighbours no colour.
    alpha = resized(is_opaque.astype(np.float32))
    grey = np.divide(resized(grey * is_opaque), alpha, out=resized(grey).copy(), where=alpha > 0)
    return np.stack([grey, grey, grey, alpha], -1)


def _scaled(pixels: Array, info: TensorInfo, options: ImageOptions) -> tuple[Array, str]:
    normalised = options.is_normalised
    if dtypes.is_float(info.dtype):
        if {len(options.mean), len(options.std)} - {1, pixels.shape[-1]}:
            raise InputError(f"--mean and --std take one number, or one for each of {pixels.shape[-1]} channels")
        pixels = (pixels - np.array(options.mean, np.float32)) / np.array(options.std, np.float32)
        return pixels.astype(info.dtype), "normalised" if normalised else "values from 0 to 1"
    if not np.can_cast(np.uint8, info.dtype):
        raise InputError(f"input {info.name!r} is {info.dtype.name}, which cannot hold pixels from 0 to 255")
    if normalised:
        raise InputError(f"input {info.name!r} is {info.dtype.name}, so --mean and --std do not apply")
    return np.rint(pixels * 255).astype(info.dtype), "values from 0 to 255"
