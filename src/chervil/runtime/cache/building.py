"""Compiles a plan into a record and its blobs, with each weight packed straight into its final place."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from chervil.formats.files import bytes_of, digest_of
from chervil.ir.dtypes import Array
from chervil.ir.graph import Graph
from chervil.runtime.cache.blobs import BlobPool, allocate_blobs
from chervil.runtime.cache.disk import Cache
from chervil.runtime.cache.kernels import KernelStore
from chervil.runtime.cache.serialize import Blobs, Record, encode, is_shared, lay_out
from chervil.runtime.compile.compiler import Compiler, trim_heap
from chervil.runtime.compile.workers import Workers
from chervil.runtime.request.signatures import Variant

# The memory of the weights' sources is given back each time that this much has been packed.
_RELEASE_BYTES = 24 << 20
_SAMPLES = 16


def build_plan(
    compiler: Compiler,
    variant: Variant,
    on_graph: Callable[[Graph], None],
    cache: Cache,
    pool: BlobPool,
    workers: Workers,
) -> tuple[Record, Blobs]:
    store = KernelStore(compiler.device, cache, workers)
    workers.submit(compiler.device.start_compiler)
    plan, kernels, groups = compiler.build(variant, on_graph, store.request)
    rows, small = lay_out(plan.constants)
    weights = _Weights({n: x for n, x in enumerate(plan.constants) if is_shared(x)}, compiler)
    plan = replace(plan, constants=())
    reused = f"{len(kernels) - len(store.generated):,} of {len(kernels):,} kernels were in the cache"
    compiler.log(f"{reused}; packing {weights.nbytes / 1e6:,.0f} MB of weights")
    code = store.linked(kernels)
    blobs = weights.pack(pool, workers)
    for number, digest in weights.digests.items():
        rows[number][0] = digest
    record: Record = {"plan": encode(plan), "constants": rows, "groups": encode(groups)}
    record |= {"small": digest_of(small), "code": digest_of(code)}
    others = {record["small"]: small, record["code"]: code}

    def fill(missing: dict[str, Array]) -> None:
        for digest, destination in missing.items():
            destination[:] = np.frombuffer(others[digest], np.uint8)

    blobs |= pool.gather({digest: len(data) for digest, data in others.items()}, fill)
    return record | {"blobs": {digest: blob.size for digest, blob in blobs.items()}}, blobs


class _Weights:
    """Holds the only references to the sources, and drops each when it is packed."""

    def __init__(self, sources: dict[int, Array], compiler: Compiler) -> None:
        self._sources = sources
        self._drop_pages, self._unreleased = compiler.files.drop_pages, 0
        self.nbytes = sum(x.nbytes for x in sources.values())
        self.digests: dict[int, str] = {}

    def pack(self, pool: BlobPool, workers: Workers) -> dict[str, Array]:
        if self.nbytes > 4 * _RELEASE_BYTES:
            gc.collect(1)  # a front end's objects are cycles, which hold its graph
        self._release(self.nbytes)
        samples = {(x.dtype, x.shape, x.flat[:: x.size // _SAMPLES].tobytes()) for x in self._sources.values()}
        if not pool and len(samples) == len(self._sources):
            places = allocate_blobs({number: x.nbytes for number, x in self._sources.items()})
            workers.finish(self._copies(places))
            blobs = {self.digests[number]: place for number, place in places.items()}
            pool.share(blobs)
            return blobs
        # Some may be stored already, which only their digests can tell.
        workers.finish(partial(self._hash, number) for number in self._sources)
        numbers = {self.digests[number]: number for number in self._sources}
        sizes = {digest: self._sources[number].nbytes for digest, number in numbers.items()}
        return pool.gather(
            sizes, lambda missing: workers.finish(self._copies({numbers[k]: x for k, x in missing.items()}))
        )

    def _copies(self, places: dict[int, Array]) -> Iterator[Callable[[], None]]:
        """The largest go first, while little else is resident."""
        return (partial(self._copy, *item) for item in sorted(places.items(), key=lambda item: -item[1].size))

    def _hash(self, number: int) -> None:
        self.digests[number] = digest_of(bytes_of(self._sources[number]))
        self._release(self._sources[number].nbytes)

    def _copy(self, number: int, place: Array) -> None:
        source = self._sources.pop(number)
        np.copyto(place.view(source.dtype).reshape(source.shape), source)
        del source
        self._release(place.size)
        if number not in self.digests:
            self.digests[number] = digest_of(place.data)

    def _release(self, nbytes: int) -> None:
        self._unreleased += nbytes
        if self._unreleased > _RELEASE_BYTES:
            self._unreleased = 0
            self._drop_pages()
            trim_heap()
