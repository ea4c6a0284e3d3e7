"""Linear algebra, signals, bits and images."""

import io

import numpy as np

from chervil.ir import dtypes
from chervil.ir.dtypes import Array

__all__ = ["bit_cast", "decode_image", "determinant", "fourier", "mel_weights"]


def bit_cast(x: Array, *, dtype: str) -> list[Array]:
    return [np.asarray(x.view(np.uint8) != 0) if dtype == "bool" else x.view(dtypes.from_name(dtype)).copy()]


def determinant(x: Array) -> list[Array]:
    return [np.asarray(np.linalg.det(x), x.dtype)]


def fourier(x: Array, length: Array, *, inverse: bool, halved: bool) -> list[Array]:
    """Along the last axis but one. The last holds the real part, then any imaginary one."""
    signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
    if inverse and halved:
        return [np.fft.irfft(signal, int(length))[..., None].astype(x.dtype)]
    y = (np.fft.ifft if inverse else np.fft.fft)(signal, int(length))[..., : int(length) // 2 + 1 if halved else None]
    return [np.stack([y.real, y.imag], -1).astype(x.dtype)]


def mel_weights(bands: Array, length: Array, rate: Array, lowest: Array, highest: Array) -> list[Array]:
    """A triangle over the frequency bins for each band, with its corners on whole bins."""
    if rate <= 0 or not 0 <= lowest <= highest:
        raise ValueError(f"a rate of {rate} and edges at {lowest} and {highest} Hz make no filter bank")
    low, high = (2595 * np.log10(1 + float(edge) / 700) for edge in (lowest, highest))
    mels = low + np.arange(int(bands) + 2) * ((high - low) / (bands + 2))
    corners = (length + 1) * (700 * (10 ** (mels / 2595) - 1)) // rate
    bins, left, peak, right = np.arange(int(length) // 2 + 1)[:, None], corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return [np.where(bins == peak, 1, np.maximum(slopes, 0)).astype(np.float32)]


def decode_image(data: Array, *, pixel_format: str) -> list[Array]:
    """[height, width, channels], with no pixels when the data cannot be decoded."""
    from PIL import Image

    channels = 1 if pixel_format == "Grayscale" else 3
    try:
        with Image.open(
            io.BytesIO(data.tobytes()), formats=["BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM"]
        ) as image:
            # Pillow would clip 16-bit grey at 255.
            is_deep = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
            narrow = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if is_deep else image
            pixels = np.atleast_3d(np.array(narrow.convert("L" if channels == 1 else "RGB")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return [np.zeros((0, 0, channels), np.uint8)]
    return [pixels[..., ::-1] if pixel_format == "BGR" else pixels]
