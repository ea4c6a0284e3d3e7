"""Chooses the signature that serves a request: which sizes are numbers, which are symbols, and which are shared."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeAlias

import numpy as np

from chervil.devices.executable import Data
from chervil.errors import InputError, listed
from chervil.forking import cached_property
from chervil.formats.files import bytes_of, digest_of
from chervil.formats.model import Signature, TensorInfo
from chervil.frozen import frozen
from chervil.ir import dims
from chervil.ir.dims import Dim, Symbol
from chervil.ir.graph import CheckFailed, TensorType, describe_origin
from chervil.runtime.options import BucketSizes, Options
from chervil.runtime.request.inputs import Inputs, Sizes, show
from chervil.runtime.request.speculation import Observed

# Each axis of each input: its size, the name that the model gives it, or None.
Layout: TypeAlias = Mapping[str, tuple[int | str | None, ...]]
Pairs: TypeAlias = tuple[tuple[str, str], ...]

_MAX_CHOICES = 256


@frozen
class Variant:
    """What one plan is built for. A `singleton` is also built on the contents of inputs that carry shapes.

    `state` pairs outputs with the inputs that they may grow in place.
    """

    signature: Signature
    state: Pairs = ()
    singleton: bool = False

    @cached_property
    def key(self) -> str:
        types = [[name, *map(dims.to_json, x.shape)] for name, x in self.signature.types.items()]
        values = {name: digest_of(bytes_of(array)) for name, array in self.signature.values.items()}
        flags = self.singleton, self.signature.cautious
        observed = {site: [sorted(seen), seen[-1]] for site, seen in (self.signature.observed or {}).items()}
        text = json.dumps([types, values, observed, self.signature.outputs, self.state, *flags], sort_keys=True)
        return digest_of(text.encode())

    @property
    def is_static(self) -> bool:
        return not any(dims.symbols_of(*x.shape) for x in self.signature.types.values())

    def with_observed(self, observed: Observed) -> "Variant":
        if observed == self.signature.observed:
            return self
        return replace(self, signature=replace(self.signature, observed=observed))

    def with_values(self, values: Mapping[str, Data]) -> "Variant":
        """Inputs whose contents are known have known sizes too."""
        types = {**self.signature.types, **{name: TensorType(x.dtype, x.shape) for name, x in values.items()}}
        copies = {name: np.asarray(array).copy() for name, array in values.items()}
        signature = replace(self.signature, types=types, values={**self.signature.values, **copies})
        return replace(self, signature=signature)


class Signatures:
    def __init__(self, inputs: Inputs, options: Options, state: Pairs = (), may_speculate: bool = False) -> None:
        self._observed: Observed | None = {} if may_speculate else None
        self._inputs, self._options, self._state = inputs, options, state
        self._chosen: dict[object, Variant] = {}
        self._names = {size for x in inputs.accepted.values() for size in x.shape or () if isinstance(size, str)}
        # Fixing one input's batch size suggests the batch size of the others.
        self._suggested = inputs.named_sizes(inputs.accepted.values())
        if isinstance(options.buckets, Mapping) and (unknown := [x for x in options.buckets if x not in self._names]):
            known = listed(map(repr, sorted(self._names))) or "none"
            raise InputError(f"buckets: no dynamic size is named {listed(map(repr, unknown))}; the model has {known}")

    def default(self, share_names: bool = True) -> Variant | None:
        """The generic signature of the required inputs, or None if a rank is unknown."""
        layout = _required_layout(self._inputs.accepted, self._inputs.required)
        return None if layout is None else self._variant(layout, () if share_names else self._names, self._suggested)

    def widest(self) -> Variant | None:
        """The signature that assumes only what the model declares for each axis."""
        layout = _required_layout(self._inputs.declared, self._inputs.required)
        return None if layout is None else self._variant({k: _unnamed(v) for k, v in layout.items()})

    def exact(self, sizes: Sizes) -> Variant:
        return self._variant(sizes)

    def choose(self, sizes: Sizes, share_names: bool, generic: bool = False) -> Variant:
        """The singleton, bucket or generic signature, whichever the options ask for and the sizes allow."""
        layout = self._layout(sizes)
        distinct = set(zip(layout.values(), sizes.values()))
        dynamic = {(label, size) for pair in distinct for label, size in zip(*pair) if not isinstance(label, int)}
        if self._options.specialize_singletons and not generic and any(size == 1 for _, size in dynamic):
            return replace(self.exact(sizes), singleton=True)
        uses = Counter(label for label, _ in dynamic.union(self._suggested.items()))
        unshared = frozenset(x for x, count in uses.items() if isinstance(x, str) and (count > 1 or not share_names))
        capacities = {
            (x, size): _bucket(bucket_sizes, size) for x, size in dynamic if (bucket_sizes := self._bucket_sizes(x))
        }
        buckets = {}
        if capacities and not generic and None not in capacities.values():
            axes = ((name, axis, x) for name in layout for axis, x in enumerate(zip(layout[name], sizes[name])))
            buckets = {(name, axis): capacities[x] for name, axis, x in axes if x in capacities}
        key = (*layout.items(), unshared, *buckets.items())
        if (variant := self._chosen.get(key)) is None:
            if len(self._chosen) >= _MAX_CHOICES:
                self._chosen.clear()
            variant = self._chosen[key] = self._variant(layout, unshared, self._suggested, buckets)
        return variant

    def listed_buckets(self, share_names: bool) -> Iterator[Variant]:
        """A signature for each combination of the buckets that the options list."""
        buckets = self._options.buckets or {}
        layout = _required_layout(self._inputs.accepted, self._inputs.required)
        if isinstance(buckets, str) or "pow2" in buckets.values() or layout is None:
            raise InputError("warmup needs shapes when the buckets are 'pow2' or an input's rank is not declared")
        axes = {(name, axis): label for name, shape in layout.items() for axis, label in enumerate(shape)}
        for combination in product(*(map(int, bucket_sizes) for bucket_sizes in buckets.values())):
            chosen: dict[object, int] = dict(zip(buckets, combination))
            capacities = {place: chosen[label] for place, label in axes.items() if label in chosen}
            yield self._variant(layout, () if share_names else self._names, self._suggested, capacities)

    def _layout(self, sizes: Sizes) -> Layout:
        return {name: self._inputs.layout(name, shape) for name, shape in sizes.items()}

    def _bucket_sizes(self, label: int | str | None) -> BucketSizes | None:
        buckets = self._options.buckets
        if isinstance(buckets, Mapping):
            return buckets.get(label) if isinstance(label, str) else None
        return buckets

    def _variant(
        self,
        layout: Layout,
        unshared: Iterable[str] = (),
        suggested: Mapping[str, int] | None = None,
        buckets: Mapping[tuple[str, int], int | None] | None = None,
    ) -> Variant:
        """Axes with one name share a symbol, unless that name is `unshared`."""
        shared = self._names.difference(unshared)

        def dim(name: str, axis: int, label: int | str | None) -> Dim:
            if isinstance(label, int):
                return label
            if label is None or label not in shared:
                label = f"{name}.shape[{axis}]"
                while label in self._names:
                    label += "'"
            elif suggested and label in suggested:
                return suggested[label]
            capacity = buckets.get((name, axis)) if buckets else None
            return 1 if capacity == 1 else Symbol(label, high=capacity)

        types = {
            name: TensorType(self._inputs.declared[name].dtype, tuple(dim(name, *axis) for axis in enumerate(shape)))
            for name, shape in layout.items()
        }
        return Variant(Signature(types, outputs=self._options.outputs, observed=self._observed), self._state)


def explain_failure(failure: CheckFailed, signature: Signature, sizes: Sizes) -> str:
    """The broken relation, with the inputs and axes that its sizes come from."""
    check = failure.check
    involved = dims.symbols_of(check.left, check.right)
    places: dict[Dim, list[str]] = {}
    for name, x in signature.types.items():
        for axis, size in enumerate(x.shape):
            if size in involved:
                places.setdefault(size, []).append(f"axis {axis} of input {name!r} {show(sizes[name])}")
    sources = "; ".join(f"{symbol} is {listed(axes, 3)}" for symbol, axes in places.items())
    if not places or len(places) == 1 < len(sizes):
        sources += f"{'; ' if sources else ''}the inputs are {show_sizes(sizes)}"
    return f"{describe_origin(check.origin)}: {failure} ({sources})"


def show_sizes(sizes: Mapping[str, Sequence[object]]) -> str:
    return listed(f"{name!r} {show(shape)}" for name, shape in sizes.items())


def _required_layout(infos: Mapping[str, TensorInfo], required: Sequence[str]) -> Layout | None:
    layout = {name: shape for name in required if (shape := infos[name].shape) is not None}
    return layout if len(layout) == len(required) else None


def _unnamed(shape: Sequence[int | str | None]) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)


def _bucket(bucket_sizes: BucketSizes, size: int) -> int | None:
    """The smallest capacity that holds `size`. The bucket 1 is the literal 1, so it does not hold 0."""
    needed = size or 2
    if isinstance(bucket_sizes, str):
        return 1 << (needed - 1).bit_length()
    return next((capacity for capacity in bucket_sizes if capacity >= needed), None)
