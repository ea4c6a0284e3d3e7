"""The arguments of `compile`, checked and in one plain form."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, TypeAlias

from chervil.errors import InputError
from chervil.frozen import frozen

Shapes: TypeAlias = Mapping[str, Sequence[int | None]]
BucketSizes: TypeAlias = Sequence[int] | Literal["pow2"]
Buckets: TypeAlias = Mapping[str, BucketSizes] | Literal["pow2"]

_PRECISIONS = ("exact", "tf32", "bf16", "fp16", "int8", "q7.8")
_MAX_SIZE = 2**62


@dataclass
class Options:
    """What a saved engine remembers. Every field is JSON, and its name is part of the .chv format."""

    device: str = "cpu"
    strict: bool = False
    precision: str = "exact"
    shapes: Shapes | None = None
    outputs: Sequence[str] | None = None
    buckets: Buckets | None = None
    memory_budget: int | None = None
    specialize_singletons: bool = False
    tune: bool = False
    ranges: Mapping[str, str] | None = None  # what calibration found
    winograd: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise InputError(f"device must be a name such as 'cpu', not {self.device!r}")
        known = f"this release has {', '.join(map(repr, _PRECISIONS))}"
        if self.precision not in _PRECISIONS:
            raise InputError(f"unknown precision {self.precision!r}; {known}")
        self.memory_budget = None if self.memory_budget is None else _checked_budget(self.memory_budget)
        self.strict, self.specialize_singletons = bool(self.strict), bool(self.specialize_singletons)
        self.tune, self.winograd = bool(self.tune), bool(self.winograd)
        self.shapes = None if self.shapes is None else checked_shapes(self.shapes)
        self.outputs = None if self.outputs is None else _checked_outputs(self.outputs)
        self.buckets = None if self.buckets is None else _checked_buckets(self.buckets)


@frozen
class Settings:
    """What belongs to this process and machine, and is not saved."""

    threads: int | None = None
    cache_dir: str | None = None
    may_compile: bool = True
    skipped_rules: tuple[str, ...] = ()
    finds_ranges: str = ""  # the precision whose calibration the model serves


def checked_threads(threads: Any) -> int | None:
    if threads is not None and not _is_count(threads, 1):
        raise InputError(f"threads must be a positive integer or None, not {threads!r}")
    return None if threads is None else int(threads)


def checked_path(path: Any, what: str) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise InputError(f"{what} must be a path, not {path!r:.80}")
    return os.path.abspath(os.fsdecode(path))


def checked_shapes(shapes: Any) -> dict[str, tuple[int | None, ...]]:
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes must map input names to shapes, as in {{'x': (1, 3)}}, not {shapes!r:.80}")
    checked = {}
    for name, shape in shapes.items():
        sizes = _items(shape)
        if sizes is None or not all(size is None or _is_count(size, 0) for size in sizes):
            raise InputError(f"the shape of {name!r} must be a sequence of sizes from 0 up, not {shape!r:.80}")
        checked[name] = tuple(None if size is None else int(size) for size in sizes)
    return checked


def _checked_budget(budget: Any) -> int:
    count = int(budget) if isinstance(budget, float) and budget.is_integer() else budget  # as in 32e6
    if not _is_count(count, 1):
        raise InputError(f"memory_budget must be a positive number of bytes or None, not {budget!r:.80}")
    return int(count)


def _checked_outputs(outputs: Any) -> list[str]:
    names = [outputs] if isinstance(outputs, str) else _items(outputs)
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"outputs must be one or more tensor names, not {outputs!r:.80}")
    return list(dict.fromkeys(names))


def _checked_buckets(buckets: Any) -> Buckets | None:
    if isinstance(buckets, Mapping):
        return {name: _checked_bucket_sizes(name, given) for name, given in buckets.items()} or None
    if isinstance(buckets, str) and buckets == "pow2":
        return "pow2"
    raise InputError(f"buckets must be 'pow2' or map size names to lists, as in {{'n': [1, 32]}}, not {buckets!r:.80}")


def _checked_bucket_sizes(name: str, given: Any) -> BucketSizes:
    if isinstance(given, str) and given == "pow2":
        return "pow2"
    sizes = _items(given)
    if not sizes or not all(_is_count(size, 1) for size in sizes):
        raise InputError(f"the buckets of {name!r} must be 'pow2' or a list of positive sizes, not {given!r:.80}")
    return sorted(set(map(int, sizes)))


def _items(value: Any) -> list[Any] | None:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) == 1
    return list(value) if is_list else None


def _is_count(value: Any, minimum: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and minimum <= int(value) <= _MAX_SIZE
