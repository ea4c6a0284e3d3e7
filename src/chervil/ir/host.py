"""Rare, cold operators that run in NumPy on the host, between kernels, unless lowering has kernels for them."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from chervil.errors import InputError
from chervil.forking import cached_property
from chervil.frozen import frozen
from chervil.ir import dims
from chervil.ir.dims import Symbol
from chervil.ir.dtypes import Array
from chervil.ir.graph import Op, TensorType, describe_origin


@frozen
class Host(Op):
    """Calls a function of `hosted.FUNCTIONS` with the operands and, as keywords, the attributes: a JSON object.

    A size of `results` is known beforehand, or is a symbol of `free`, which the call binds. Tensors of objects
    (strings, sequences, optionals) are made and read only here; kernels just move them.
    """

    function: str
    attributes: str
    results: tuple[TensorType, ...]
    free: tuple[Symbol, ...] = ()
    is_effect: ClassVar[bool] = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.results

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.free

    @property
    def label(self) -> str:
        return f"host_{self.function}"

    @cached_property
    def _keywords(self) -> dict[str, Any]:
        """A seeded function also gets a `state` that lasts from call to call, so that it draws anew each time."""
        attributes: dict[str, Any] = json.loads(self.attributes)
        return {**attributes, "state": {}} if "seed" in attributes else attributes

    def call(self, arrays: Sequence[Array], sizes: dict[Symbol, int], origin: Sequence[str]) -> list[Array]:
        """The results, which have the declared types: kernels rely on that. The free symbols are set in `sizes`."""
        from chervil.ir.hosted import FUNCTIONS

        try:
            with np.errstate(all="ignore"):
                results = list(FUNCTIONS[self.function](*arrays, **self._keywords))
        except (InputError, ValueError, IndexError) as error:
            raise InputError(f"{describe_origin(origin)}: {error}") from None
        for declared, array in zip(self.results, results, strict=True):
            sizes.update(
                (n, size) for n, size in zip(declared.shape, array.shape) if isinstance(n, Symbol) and n in self.free
            )
        for declared, array in zip(self.results, results):
            got = TensorType(array.dtype, array.shape)
            fits = (got.dtype, got.rank) == (declared.dtype, declared.rank) and all(
                dims.substitute(n, sizes) == size and dims.bounds(n)[0] <= size <= dims.bounds(n)[1]
                for n, size in zip(declared.shape, array.shape)
            )
            if not fits:
                raise InputError(f"{describe_origin(origin)}: the result is {got}, but the model needs {declared}")
        return results
