"""Routes a request to its plan, narrowing the signature until the model can be built for it."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from chervil.devices.executable import Data, InputTypes
from chervil.errors import ChervilError, InputError, ModelError, UnsupportedError, listed
from chervil.ir.graph import CheckFailed, describe_origin
from chervil.runtime.cache.plan_store import Entry, PlanStore
from chervil.runtime.options import Options
from chervil.runtime.request.inputs import Inputs, Sizes
from chervil.runtime.request.signatures import Pairs, Signatures, Variant, explain_failure, show_sizes
from chervil.runtime.request.speculation import merged, observations_after

InputShapes: TypeAlias = list[tuple[int, ...]]
# Gives the input at a position. Few plans depend on any, and a KV cache would have to be copied.
Reader: TypeAlias = Callable[[int], Data]
# The names of the inputs, then the shape of each.
Request: TypeAlias = tuple[Any, ...]
# A plan's key, which unlike the plan keeps nothing alive, and the position and bytes of each input that it is built on.
Route: TypeAlias = tuple[str, tuple[tuple[int, bytes], ...]]

# Counted in shapes, since a decoder's request has dozens.
_MAX_CACHED_ROUTES = 4096


class Router:
    def __init__(self, store: PlanStore, inputs: Inputs, options: Options, state: Pairs = ()) -> None:
        self._store, self._inputs, self._options = store, inputs, options
        self._entries, self._clock = store.entries, store.clock
        self._signatures = Signatures(inputs, options, state, may_speculate=True)
        self._routes: dict[Request, Route] = {}
        self._warmed: dict[Request, Variant] = {}
        self._label = store.compiler.source.label
        self._share_names = True
        # The default plan's key and types, if it serves every request that fits them.
        self._generic: tuple[str, InputTypes] | None = None
        saved = store.archive.index["records"].values() if store.archive else ()
        self._observed = merged(record["observed"] for record in saved if "observed" in record)

    def start(self) -> Entry | None:
        """The default signature's plan, only its outline if plans wait for sizes, or None if it needs a request."""
        for share_names in (True, False):  # names are hints, and may not suit any size at all
            self._share_names, variant = share_names, self._signatures.default(share_names)
            if variant is None:
                self._store.check(self._options.outputs)
                return None
            waits = self._options.buckets or self._store.compiler.needs_sizes(variant)
            entry = self._store.outline(variant) if waits else self._store.plan(variant)
            if "mismatch" not in entry.record:
                entry.is_pinned = True
                if entry.executable and not self._options.specialize_singletons:
                    self._generic = variant.key, InputTypes(variant.signature.types.items())
                return entry if entry.outputs or entry.executable else None
        if not self._options.shapes:
            raise ModelError(f"{self._label}: {entry.record['mismatch']}")
        raise self._mismatch_error(entry, f"the shapes {show_sizes(self._options.shapes)}")

    def find(self, names: tuple[str, ...], shapes: InputShapes, read: Reader) -> Entry:
        """The plan for a request."""
        request = (names, *shapes)
        if route := self._routes.get(request):
            key, contents = route
            if (entry := self._entries.get(key)) and (
                not contents or all(np.asarray(read(position)).tobytes() == data for position, data in contents)
            ):
                entry.last_used = next(self._clock)
                return entry
        if self._generic and names == self._inputs.required and not self._observed and not self._is_warmed(request):
            key, types = self._generic
            try:  # a decoder has new shapes at every step
                types.sizes(shapes)
            except InputError:
                pass
            else:
                self._remember(request, (key, ()))
                return self._entries[key]
        sizes = dict(zip(names, shapes))
        self._inputs.expect_shapes(sizes)
        variant = self._warmed.get(request) or self._signatures.choose(sizes, self._share_names)
        if self._store.cache is None and not self._store.has(variant):
            variant = self._signatures.choose(sizes, self._share_names, generic=True)
        if self._observed:
            informed = variant.with_observed(self._observed)
            variant = informed if self._store.cache or self._store.has(informed) else variant
        return self._route(variant, sizes, read)

    def recover(self, failure: CheckFailed, entry: Entry, sizes: Sizes, read: Reader, misses: Counter[str]) -> Entry:
        """The plan to try after a check failed, or else the user's error. `misses` lasts for one run.

        A speculation gets a plan that also has the value that arrived. Another assumed check gets a cautious plan,
        and then a static one.
        """
        variant, check = entry.variant, failure.check
        assert variant is not None
        observed = variant.signature.observed or {}
        if check.site:
            new = observations_after(failure, observed, entry.has_run, misses)
            self._observed = observed = merged([self._observed, observed, new])
            return self._route(variant.with_observed(observed), sizes, read)
        if check.error == "unsupported":
            raise UnsupportedError(check.what) from None
        if check.error:
            raise InputError(f"{check.what} (the inputs are {show_sizes(sizes)})") from None
        if not check.assumed:
            raise InputError(explain_failure(failure, variant.signature, sizes)) from None
        if not variant.signature.cautious:
            return self.cautious(variant, sizes, read)
        if not variant.is_static:
            return self._route(self._signatures.exact(sizes).with_observed(observed), sizes, read)
        origin = describe_origin(check.origin)
        raise UnsupportedError(f"{origin}: this release supports only the case where {failure}") from None

    def cautious(self, variant: Variant, sizes: Sizes, read: Reader) -> Entry:
        """The plan that assumes less."""
        return self._route(replace(variant, signature=replace(variant.signature, cautious=True)), sizes, read)

    def warm(self, sizes: Sizes | None) -> None:
        """Build and pin the plan for these sizes, or without any, the plan of each listed bucket."""
        if sizes is None:
            for variant in self._signatures.listed_buckets(self._share_names):
                entry = self._store.plan(variant)
                if entry.executable is None and "mismatch" not in entry.record:  # a bucket may be too small to use
                    raise InputError(f"{self._label} cannot be compiled until its inputs are given")
                entry.is_pinned = True
            return
        variant = self._signatures.choose(sizes, self._share_names)
        if not (self._options.buckets or variant.singleton):
            variant = self._signatures.exact(sizes)
        entry = self._specialize(variant, sizes, None)
        entry.is_pinned = True
        self._warmed[tuple(sizes), *sizes.values()] = entry.variant or variant
        self._routes.clear()

    def _is_warmed(self, request: Request) -> bool:
        return bool(self._warmed) and request in self._warmed

    def _route(self, variant: Variant, sizes: Sizes, read: Reader) -> Entry:
        try:
            entry = self._specialize(variant, sizes, read)
        finally:
            self._store.compiler.release()
        variant, names = entry.variant or variant, tuple(sizes)
        contents = tuple((names.index(name), array.tobytes()) for name, array in variant.signature.values.items())
        self._remember((names, *sizes.values()), (variant.key, contents))
        return entry

    def _remember(self, request: Request, route: Route) -> None:
        if len(self._routes) * (len(request) - 1) >= _MAX_CACHED_ROUTES:
            self._routes.clear()
        self._routes[request] = route

    def _specialize(self, variant: Variant, sizes: Sizes, read: Reader | None) -> Entry:
        """Fixes input values, and then sizes, until the variant has a plan."""
        while (entry := self._store.plan(variant)).executable is None:
            known, needed = variant.signature.values, entry.record.get("needs_values", ())
            if "mismatch" in entry.record:
                values = "".join(f", where {name!r} is {array.tolist()!r:.60}" for name, array in known.items())
                raise self._mismatch_error(entry, f"the inputs {show_sizes(sizes)}{values}")
            if needed and not read:
                if variant.singleton:
                    return self._specialize(self._signatures.exact(sizes), sizes, read)
                raise InputError(f"the plan depends on the contents of {listed(map(repr, needed))}, so run it instead")
            if read and (fresh := {x: read([*sizes].index(x)) for x in needed if x in sizes and x not in known}):
                variant = variant.with_values(fresh)
            elif not variant.is_static:
                variant = self._signatures.exact(sizes).with_values(known).with_observed(self._observed)
            else:
                raise UnsupportedError(f"{self._label} has a rank or an axis that depends on data")
        return entry

    def _mismatch_error(self, entry: Entry, request: str) -> ChervilError:
        """Operands do not fit some node: that is the model's fault if they would fit for no input at all."""
        widest = self._signatures.widest()
        with suppress(UnsupportedError):
            if widest and "mismatch" in (record := self._store.outline(widest).record):
                return ModelError(f"{self._label}: {record['mismatch']}")
        return InputError(f"{request} do not fit the model: {entry.record['mismatch']}")
