"""Builds the graph of a whole model for a signature."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.messages import blaming
from chervil.formats.building.region import Region
from chervil.formats.building.unranked import Unranked, packed
from chervil.formats.model import NeedsSizes, Signature
from chervil.ir import build, dims
from chervil.ir.graph import RANK_SUFFIX, Graph, TypeMismatch, Value

# Gives the outputs, from the inputs by name. An input that the signature has the content of is a constant.
Convert: TypeAlias = Callable[[Region, dict[str, Value]], Sequence[Value]]


def model_graph(signature: Signature, inputs: Mapping[str, Value], names: Sequence[str], convert: Convert) -> Graph:
    region = top_region(signature, inputs)
    try:
        return _graph(region, signature, inputs, names, convert)
    except UnsupportedError as error:
        if signature.observed is not None or not region.sources.squeezes:
            raise
        # One graph with fixed ranks is wanted. It can still serve every run in which no size from data is 1.
        squeezes, region = region.sources.squeezes, top_region(signature, inputs)
        region.sources.assumes_ranks = True
        graph = _graph(region, signature, inputs, names, convert)
        problem = f"a run will fail if a size from data is 1 at {', '.join(squeezes)}, since {error}"
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
        return graph


def parameters(signature: Signature) -> dict[str, Value]:
    for name, declared in signature.types.items():
        with blaming(f"input {name!r}"):
            limits.check_shape(declared.shape)
    return {name: build.parameter(name, x.dtype, x.shape) for name, x in signature.types.items()}


def top_region(signature: Signature, inputs: Mapping[str, Value], speculates: bool = True) -> Region:
    """Only `model_graph` can handle a failed speculation, so any other caller turns `speculates` off."""
    region = Region()
    region.sources.cautious = signature.cautious
    region.sources.observed = signature.observed if speculates else None
    region.sources.inputs.update(inputs.values())
    region.sources.symbols.update(dims.symbols_of(*(size for x in inputs.values() for size in x.shape)))
    region.sources.names.update(symbol.name for symbol in region.sources.symbols)
    return region


def _graph(
    region: Region, signature: Signature, inputs: Mapping[str, Value], names: Sequence[str], convert: Convert
) -> Graph:
    given = {**inputs, **{name: region.tensor(np.array(array)) for name, array in signature.values.items()}}
    try:
        outputs = list(convert(region, given))
    except (ModelError, UnsupportedError) as error:
        if region.sources.has_guessed and isinstance(error, TypeMismatch | UnsupportedError):
            raise NeedsSizes("a rank") from error
        if not region.has_speculated:
            raise
        # The error is real only if a run confirms what was speculated, so the graph so far runs to find out.
        region.forbid(1, error, names_node=False)
        return region.graph(list(inputs.values()), [])
    ranks = {}
    for position, (name, x) in enumerate(zip(names, outputs)):
        if isinstance(x, Unranked):
            if signature.observed is None:
                what = f"the rank of output {name!r} ({x.ranks})"
                raise UnsupportedError(f"{what} depends on data, which needs an engine")
            outputs[position], ranks[name + RANK_SUFFIX] = packed(x, max(x.shapes))
    return region.graph(list(inputs.values()), [*outputs, *ranks.values()], [*names, *ranks])
