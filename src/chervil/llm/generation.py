"""The loop that generates one reply, and the iterator through which it is read."""

import warnings
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypeVar

from chervil.llm.kv_cache import KvCache
from chervil.llm.sampling import Sampler

_T = TypeVar("_T")

FinishReason: TypeAlias = Literal["stop", "max_tokens", "context"]


class ContextFull(RuntimeWarning):
    """A reply was cut off at the end of the context."""


@dataclass
class Generation:
    prompt: list[int]
    sample: Sampler
    stop_ids: Collection[int]
    max_tokens: int | None
    ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def run(self, cache: KvCache, context: int) -> Generator[int, None, None]:
        sequence = list(self.prompt)
        steps = cache.next_logits(sequence)
        while len(self.ids) != self.max_tokens:
            if len(sequence) > context:
                self.finish_reason = "context"
                warnings.warn(f"the reply ends here: the context of {context} tokens is full", ContextFull, 3)
                return
            if (token := self.sample(next(steps))) in self.stop_ids:
                self.finish_reason = "stop"
                return
            sequence.append(token)
            self.ids.append(token)
            yield token
        self.finish_reason = "max_tokens"


class Reply(Iterator[_T]):
    """Runs the model only as far as it is read."""

    def __init__(self, generation: Generation, items: Generator[_T, None, None]) -> None:
        self._generation, self._items = generation, items

    def __next__(self) -> _T:
        return next(self._items)

    def close(self) -> None:
        self._items.close()

    @property
    def prompt_ids(self) -> list[int]:
        return list(self._generation.prompt)

    @property
    def ids(self) -> list[int]:
        """The tokens generated so far."""
        return list(self._generation.ids)

    @property
    def finish_reason(self) -> FinishReason | None:
        """None until the reply has been read to its end."""
        return self._generation.finish_reason
