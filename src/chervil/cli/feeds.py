"""A model's inputs, from files, from the command line, or made up."""

import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from chervil.cli import shapes
from chervil.cli.images import ImageOptions, image_array, open_image
from chervil.cli.results import describe, type_name
from chervil.errors import InputError, listed
from chervil.formats.model import TensorInfo
from chervil.frozen import frozen
from chervil.ir import dtypes
from chervil.ir.dtypes import Array
from chervil.ir.scalars import widened

_WORDS = ("a", "cat", "sat", "on", "the", "mat")


@frozen
class FeedOptions:
    inputs: Sequence[str] = ()
    shapes: Sequence[str] = ()
    image: ImageOptions = field(default_factory=ImageOptions)
    may_resize: bool = False  # a file's shape overrides that of a resizable input, with no --shape


@dataclass
class Feed:
    arrays: dict[str, Any] = field(default_factory=dict)  # a sequence is a list, and an empty optional is None
    infos: dict[str, TensorInfo] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)  # where each came from, for people
    filled: list[str] = field(default_factory=list)

    def add(self, info: TensorInfo, value: Any, source: str) -> None:
        self.arrays[info.name], self.sources[info.name] = value, source
        self.infos[info.name] = replace(info, shape=value.shape) if info.kind == "tensor" else info

    def describe(self) -> list[dict[str, Any]]:
        return [
            describe(self.infos[name]) | {"source": self.sources[name], "filled": name in self.filled}
            for name in self.arrays
        ]


def make_feed(required: Sequence[TensorInfo], optional: Sequence[TensorInfo], options: FeedOptions) -> Feed:
    inputs = {info.name: info for info in shapes.with_shapes([*required, *optional], options.shapes)}
    feed = Feed()
    sizes: dict[str, int] = {}
    for argument in options.inputs:
        name, text = split_argument(argument, list(inputs))
        default = inputs[name] if name is not None else inputs[required[0].name] if len(required) == 1 else None
        for info, array, source in _read(text, default, inputs if name is None else {}, options.image):
            if info.name in feed.arrays:
                raise InputError(f"input {info.name!r} is given twice")
            feed.add(info, array, source)
            if info.kind == "tensor" and not (options.may_resize and info.is_resizable):
                shapes.expect_shape(info, array.shape, text)
                sizes |= shapes.named_sizes(info, array.shape)
    for name in (info.name for info in required if info.name not in feed.arrays):
        shape = shapes.guess_shape(shapes.with_sizes(inputs[name], sizes))
        sizes |= shapes.named_sizes(inputs[name], shape)
        try:
            feed.add(inputs[name], *_fill(inputs[name], shape))
        except (MemoryError, ValueError):
            raise InputError(f"input {name!r} of shape {list(shape)} does not fit in memory") from None
        feed.filled.append(name)
    feed.arrays = {name: feed.arrays[name] for name in inputs if name in feed.arrays}
    return feed


def split_argument(argument: str, names: Sequence[str]) -> tuple[str | None, str]:
    """NAME=FILE or FILE, where both may hold an equals sign."""
    name = max((name for name in names if argument.startswith(name + "=")), key=len, default=None)
    if name is not None:
        return name, argument[len(name) + 1 :]
    if "=" in argument and not os.path.exists(argument):
        raise InputError(f"the model has no input {argument.partition('=')[0]!r}; it has {_names(names)}")
    return None, argument


def _read(
    text: str, default: TensorInfo | None, by_name: dict[str, TensorInfo], options: ImageOptions
) -> Iterator[tuple[TensorInfo, Any, str]]:
    """What one argument gives. An archive's members are matched with `by_name`; all else is for `default`."""
    content = _load(text)
    if default and default.kind != "tensor":
        if not isinstance(content, dict if default.kind == "sequence" else dict | np.ndarray):
            raise InputError(f"{text}: input {default.name!r} takes a .npz file of its elements")
        yield default, list(content.values()) if isinstance(content, dict) else content, text
        return
    if isinstance(content, dict):
        if default and default.name in content and not by_name:
            content = content[default.name]
        elif default and len(content) == 1 and not content.keys() <= by_name.keys():
            (content,) = content.values()
        elif content and content.keys() <= by_name.keys():
            yield from ((by_name[name], *_converted(x, by_name[name], text)) for name, x in content.items())
            return
        else:
            wanted = [default.name] if default and not by_name else list(by_name)
            raise InputError(f"{text} holds {_names(content)}, but the model takes {_names(wanted)}")
    if default is None:
        raise InputError(f"say which input {text} is for, with --input NAME={text}; the model has {_names(by_name)}")
    if isinstance(content, np.ndarray):
        yield default, *_converted(content, default, text)
        return
    try:
        array, treatment = image_array(content, default, options)
    except (InputError, ValueError, OverflowError) as error:
        raise InputError(f"{text}: {error}") from None
    yield default, array, f"{text} ({treatment})"


def _load(text: str) -> Any:
    """An array, a dict of arrays or an image. The content decides, not the file's name."""
    if not os.path.exists(text) and re.fullmatch(r'[-+.\deE]+|true|false|\s*["\[].*["\]]\s*', text, re.DOTALL):
        try:
            return np.array(json.loads(text))
        except (ValueError, RecursionError):
            raise InputError(f"{text!r} is neither a file, nor a number, nor a list such as [[1, 2], [3, 4]]") from None
    try:
        data = Path(os.path.expanduser(text)).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {text!r}: {error.strerror}") from None
    try:
        if data.startswith(b"\x93NUMPY"):
            content = np.load(BytesIO(data), allow_pickle=False)
        elif data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            content = dict(np.load(BytesIO(data), allow_pickle=False))
        else:
            content = open_image(BytesIO(data))
    except Exception as error:  # the decoders raise many kinds of error for a damaged file
        if "allow_pickle" in str(error):
            raise InputError(f"{text} holds pickled objects, which are never loaded; save plain arrays") from None
        raise InputError(f"{text} is damaged or too large: {error}") from None
    if content is None or (isinstance(content, dict) and any(isinstance(x, bytes) for x in content.values())):
        raise InputError(f"{text} is not a .npy file, a .npz file or an image of a known format")
    return content


def _converted(array: Array, info: TensorInfo, source: str) -> tuple[Array, str]:
    """Floats may be rounded to the input's type; any other change of a value is refused."""
    if array.dtype.str[1:] == "V2" and not array.dtype.names and info.dtype.name == "bfloat16":
        return array.view(info.dtype), source  # as NumPy saves bfloat16
    if info.kind != "tensor":
        raise InputError(f"{source}: the {info.kind} {info.name!r} needs a file of its own, as --input NAME=FILE")
    if info.dtype == dtypes.OBJECT and array.dtype.kind == "U":
        return array.astype(object), source
    refusal = (
        f"{source}: input {info.name!r} takes {type_name(info.dtype)}, which cannot hold these {array.dtype} values"
    )
    if array.dtype.kind not in "biuf" or info.dtype == dtypes.OBJECT:
        raise InputError(refusal)
    with np.errstate(all="ignore"):
        result = array.astype(info.dtype)
        wide = widened(result)
        kept = np.isfinite(wide) == np.isfinite(array) if dtypes.is_float(info.dtype) else wide == array
    if not kept.all():
        raise InputError(refusal)
    return result, source if array.dtype.name == info.dtype.name else f"{source} (from {array.dtype.name})"


def _fill(info: TensorInfo, shape: tuple[int, ...]) -> tuple[Any, str]:
    if info.kind != "tensor":
        return {"sequence": [], "map": {}}.get(info.kind), "left empty"
    random = np.random.default_rng(zlib.crc32(info.name.encode(errors="replace")))
    if info.dtype == dtypes.OBJECT:
        return np.array(_WORDS, object)[random.integers(len(_WORDS), size=shape), ...], "seeded words"
    is_float = dtypes.is_float(dtypes.compute_type(info.dtype))
    if "mask" in info.name.lower() or (not is_float and len(shape) < 2 and sum(shape) <= 1):
        return np.ones(shape, info.dtype), "ones"
    if is_float:
        return random.random(shape, np.float32).astype(info.dtype), "seeded values from 0 to 1"
    # Bytes are pixels or quantised numbers. Wider integers may index a table, and tables have two rows or more.
    high = int(np.iinfo(info.dtype).max) if info.dtype.name in ("uint8", "int8") else 1
    values = random.integers(0, high, shape, np.uint8, endpoint=True)
    return values.astype(info.dtype), f"seeded values from 0 to {high}"


def _names(names: Iterable[str]) -> str:
    return listed(map(repr, names)) or "nothing"
