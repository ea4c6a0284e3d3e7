"""What tells one decoder from another, whichever file it came from."""

from dataclasses import field

from chervil.errors import ModelError
from chervil.formats.llm.rope import Rope
from chervil.frozen import frozen


@frozen
class Layer:
    rope: Rope | None
    window: int = 0  # 0 sees all earlier tokens


@frozen(kw_only=True)
class DecoderConfig:
    """A pre-norm transformer with RMSNorm, grouped-query attention and a gated MLP."""

    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[Layer, ...]
    epsilon: float
    attention_scale: float
    context: int
    activation: str = "silu"  # or an elementwise function's name
    embedding_scale: float = 1.0
    logit_cap: float = 0.0
    qk_norms: bool = False  # each head's query and key are normalised
    post_norms: bool = False  # so are the results of attention and of the MLP
    eos_ids: tuple[int, ...] = ()
    # How the tensors are stored:
    is_tied: bool = False  # the embedding may serve as the LM head
    biased: frozenset[str] = field(default=frozenset())  # the projections with a bias, by GGUF's names
    norm_offset: float = 0.0  # is added to the norms' weights
    interleaves_pairs: bool = False  # RoPE's pairs are neighbouring rows of the query and key projections

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} attention heads cannot share {self.kv_heads} key and value heads")
        if any(x.rope and 2 * len(x.rope.frequencies) > self.head_dim for x in self.layers):
            raise ModelError(f"RoPE turns more than the {self.head_dim} elements of a head")
