"""Sizes that the user sets with --shape, and guesses for those that stay free."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from chervil.errors import InputError, listed
from chervil.formats.model import TensorInfo
from chervil.runtime.request.inputs import show


def parse_sizes(text: str, flag: str) -> tuple[int, ...]:
    """Reads 1x3x224x224, and the forms in which NumPy and this program print a shape."""
    parts = [part for part in re.split(r"[x,\s]+", text.strip("[]() ").lower()) if part]
    if not all(re.fullmatch(r"[0-9]{1,18}", part) for part in parts):
        raise InputError(f"{flag}: {text!r} is not a list of whole numbers")
    return tuple(map(int, parts))


def with_shapes(inputs: Sequence[TensorInfo], flags: Sequence[str]) -> list[TensorInfo]:
    """The inputs with the sizes that each INPUT=SHAPE or DIMENSION=SIZE fixes."""
    by_name = {info.name: info for info in inputs}
    free = dimension_names(inputs)
    sizes: dict[str, int] = {}
    for flag in flags:
        name, _, text = flag.rpartition("=")
        if name not in by_name and name not in free:
            choices = listed(map(repr, [*by_name, *free]), 16)
            raise InputError(f"--shape {flag}: expected NAME=SIZES, where NAME is one of {choices}")
        shape = parse_sizes(text, f"--shape {name}")
        if name in by_name:
            if not by_name[name].is_resizable:
                expect_shape(by_name[name], shape, f"--shape {name}")
            sizes = named_sizes(by_name[name], shape) | sizes
            by_name[name] = replace(by_name[name], shape=shape)
        elif len(shape) == 1:
            sizes[name] = shape[0]
        else:
            raise InputError(f"--shape {flag}: {name!r} is one dimension, so it takes one size")
    return [with_sizes(info, sizes) for info in by_name.values()]


def dimension_names(inputs: Sequence[TensorInfo]) -> list[str]:
    return list(dict.fromkeys(size for info in inputs for size in info.shape or () if isinstance(size, str)))


def named_sizes(info: TensorInfo, shape: Sequence[int]) -> dict[str, int]:
    return {name: size for name, size in zip(info.shape or (), shape) if isinstance(name, str)}


def with_sizes(info: TensorInfo, sizes: Mapping[str, int]) -> TensorInfo:
    return replace(info, shape=info.shape and tuple(sizes.get(n, n) if isinstance(n, str) else n for n in info.shape))


def fits(info: TensorInfo, shape: Sequence[int | str | None]) -> bool:
    if info.shape is None:
        return True
    return len(shape) == len(info.shape) and not any(isinstance(a, int) and a != b for a, b in zip(info.shape, shape))


def expect_shape(info: TensorInfo, shape: Sequence[int], source: str) -> None:
    if not fits(info, shape):
        problem = f"{source}: input {info.name!r} takes shape {show(info.shape or ())}, not {list(shape)}"
        hint = f"; to override the model's sizes, give --shape {info.name}={'x'.join(map(str, shape))}"
        raise InputError(problem + hint * info.is_resizable)


def guess_shape(info: TensorInfo) -> tuple[int, ...]:
    if info.shape is None:
        raise InputError(f"the model does not say what shape input {info.name!r} has: give --shape or --input")
    return tuple(size if isinstance(size, int) else _guess(info.shape, axis) for axis, size in enumerate(info.shape))


def _guess(shape: Sequence[int | str | None], axis: int) -> int:
    name = str(shape[axis] or "").lower()
    if "batch" in name:
        return 1
    if "past" in name and "+" not in name:
        return 0  # with an empty past, a decoder's total length is that of its new tokens
    if axis == 0 and len(shape) > 1 and not re.search("seq|len|time|height", name):
        return 1
    image = len(shape) == 4 and (3 in (shape[1], shape[3]) or not any(isinstance(n, int) for n in shape[2:]))
    if "channel" in name or (image and axis == 1 and not isinstance(shape[3], int)):
        return 3
    return 224 if image or name in ("height", "width") else 16
