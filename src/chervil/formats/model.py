"""What the runtime needs from a front end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from chervil.frozen import frozen
from chervil.ir.dtypes import Array, DType
from chervil.ir.graph import Graph, TensorType

# One node is built for at most this many ranks or values that come from data.
MAX_CASES = 32


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as the model declares it.

    A size is an int, a symbol's name or expression, or None when it is free and unnamed. `shape` is None when even
    the rank is not declared. Strings have the dtype object. A sequence, optional or map is one object, of the shape ().

    The option `shapes` may override the sizes of an input that `is_resizable`. A variable is an optional input whose
    `update` names the tensor with its value after a run, and `initial` that before it. If it `is_streaming`, the model
    is meant to be run with it.
    """

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    kind: Literal["tensor", "sequence", "optional", "map"] = "tensor"
    is_resizable: bool = field(default=False, repr=False, compare=False)
    update: str = field(default="", repr=False, compare=False)
    is_streaming: bool = field(default=False, repr=False, compare=False)
    initial: str = field(default="", repr=False, compare=False)

    @classmethod
    def of(cls, name: str, x: TensorType) -> "TensorInfo":
        sizes = (size if isinstance(size, int) else None if size.is_internal else str(size) for size in x.shape)
        return cls(name, x.dtype, tuple(sizes))


@frozen
class Signature:
    """What one graph is built for.

    `types` has every required input, and those optional ones that the caller overrides; they become the graph's
    inputs, in this order. An input that is also in `values` stays an input, but the graph is built on that content.
    """

    types: Mapping[str, TensorType]
    values: Mapping[str, Array] = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    cautious: bool = False  # avoid assumed checks where a slower graph can
    # The values that runs gave at each site where the graph speculates on data. None if the caller cannot build again.
    observed: Mapping[str, tuple[int, ...]] | None = None


class NeedsValues(Exception):
    """The content of these inputs decides a rank, an axis or an attribute, so it must join the signature."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(", ".join(names))
        self.names = tuple(names)


class NeedsSizes(Exception):
    """The model cannot be expressed while its inputs' sizes are symbols, so they must all be ints."""


class Model(Protocol):
    """A parsed model file."""

    @property
    def inputs(self) -> Sequence[TensorInfo]:
        """The inputs that a caller must give."""

    @property
    def optional_inputs(self) -> Sequence[TensorInfo]:
        """Inputs with a default, which is a constant unless the signature lists them."""

    @property
    def outputs(self) -> Sequence[TensorInfo]: ...

    def check(self, outputs: Sequence[str] | None = None) -> None:
        """Raise what `graph` would raise under any signature with these outputs."""

    def graph(self, signature: Signature) -> Graph:
        """Raises NeedsValues or NeedsSizes when the signature is too general, else only a ChervilError."""
