"""`chervil.language_model`, and what it returns."""

from __future__ import annotations

import os
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from chervil.errors import InputError, ModelError
from chervil.forking import cached_property
from chervil.formats.llm.decoders import open_decoder
from chervil.formats.llm.locations import ModelFiles, locate
from chervil.formats.llm.ports import state_pairs
from chervil.ir.dtypes import Array
from chervil.llm.configuration import generation_config, tokenizer_config
from chervil.llm.generation import Generation, Reply
from chervil.llm.kv_cache import KvCache
from chervil.llm.sampling import Sampler, Sampling, checked_options, expect_numbers
from chervil.llm.stops import checked_stops, until_stop
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Options, Settings, checked_threads

if TYPE_CHECKING:
    from chervil.llm.templates import ChatTemplate
    from chervil.llm.tokenizer import Tokenizer


class PromptTooLong(InputError):
    """The prompt does not fit the context."""


def language_model(
    source: str | os.PathLike[str],
    device: str = "cpu",
    threads: int | None = None,
    weights: str | None = None,
    context: int | None = None,
) -> LanguageModel:
    """Compile a .gguf file, an onnxruntime-genai folder, a transformers checkpoint, or "hf:OWNER/REPO[/FILE]".

    `weights` is "int8" or "int4" to quantise a float checkpoint. `context` lowers the model's own limit on tokens.
    """
    options, settings = Options(device), Settings(checked_threads(threads))
    context = checked_options(context=context).get("context")
    files = locate(source)
    decoder = CompiledModel(open_decoder(files, weights), options, settings, state=_pairs_of)
    return LanguageModel(files, decoder, context)


def _pairs_of(outputs: list[str]) -> dict[str, str]:
    return state_pairs(name.replace("present.", "past.") for name in outputs)


class LanguageModel:
    """Made by `chervil.language_model`. Any number of replies may be under way, in any threads."""

    def __init__(self, files: ModelFiles, decoder: CompiledModel, context: int | None) -> None:
        self._origin, self._label = (files, decoder.source, decoder.store.cache), files.label
        self._config = generation_config(*self._origin)
        self.context: int = context or self._config["context"]
        if self.context > self._config["context"]:
            raise InputError(f"context={context} is beyond the {self._config['context']} tokens of {self._label}")
        self._kv_cache = KvCache(decoder, self._config.get("rope_switch"))

    def __repr__(self) -> str:
        return f"<chervil.LanguageModel {self._label!r}, context of {self.context} tokens>"

    def generate(
        self,
        prompt_or_messages: str | Sequence[Mapping[str, Any]],
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: str | Iterable[str] | None = (),
        seed: int | None = None,
    ) -> Reply[str]:
        """Pieces of text that continue a string, or that answer messages such as {"role": "user", "content": "Hi"}.

        An option that is None takes the model's own default, or else llama.cpp's. A temperature of 0 is greedy.
        """
        stops, is_raw = checked_stops(() if stop is None else stop), isinstance(prompt_or_messages, str)
        if isinstance(prompt_or_messages, str):
            text = prompt_or_messages
        else:
            messages = _checked_messages(prompt_or_messages)
            text = self._template.render(messages)
        tokenizer, config = self._text
        prompt = self._checked_prompt(tokenizer.encode(text, add_bos=is_raw) if text else [])
        # A special token gives no text, so as a stop string it stands for its id.
        special = [tokenizer.special_ids[x] for x in (*stops, config.get("eos_token")) if x in tokenizer.special_ids]
        sampling = temperature, top_k, top_p, min_p, repetition_penalty
        generation = self._generation(prompt, {*self._config["eos_ids"], *special}, max_tokens, seed, sampling)

        def pieces() -> Generator[str, None, None]:
            ids = generation.run(self._kv_cache, self.context)
            if (yield from until_stop(tokenizer.stream(ids, continues=is_raw), stops)):
                generation.finish_reason = "stop"

        return Reply(generation, pieces())

    def generate_ids(
        self,
        ids: Sequence[int] | Array,
        max_tokens: int | None = None,
        temperature: float | None = 0,
        stop_ids: Iterable[int] | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
    ) -> Reply[int]:
        """The tokens that follow `ids`, up to but without one of `stop_ids`, which by default are the model's own."""
        prompt = self._checked_prompt(ids)
        ends = set(self._config["eos_ids"] if stop_ids is None else self._checked_ids(stop_ids, "stop_ids"))
        sampling = temperature, top_k, top_p, min_p, repetition_penalty
        generation = self._generation(prompt, ends, max_tokens, seed, sampling)
        return Reply(generation, generation.run(self._kv_cache, self.context))

    def logits(self, ids: Sequence[int] | Array) -> Array:
        """float32 [len(ids), vocabulary]. Each row scores the token after its own."""
        prompt = self._checked_prompt(ids)
        logits = np.empty((len(prompt), self._config["vocabulary"]), np.float32)
        self._kv_cache.all_logits(prompt, logits)
        expect_numbers(logits.max())
        return logits

    def _generation(
        self, prompt: list[int], ends: Collection[int], max_tokens: Any, seed: Any, sampling: Sequence[Any]
    ) -> Generation:
        """`sampling` has a value or None for each field of `Sampling`."""
        chosen = self._config["sampling"] | checked_options(**dict(zip(Sampling.__dataclass_fields__, sampling)))
        counts = checked_options(max_tokens=max_tokens, seed=seed)
        sample = Sampler(Sampling(**chosen), counts.get("seed"), prompt)
        return Generation(prompt, sample, ends, counts.get("max_tokens"))

    def _checked_prompt(self, ids: object) -> list[int]:
        if not (prompt := self._checked_ids(ids, "ids")):
            raise InputError("the prompt is empty")
        if len(prompt) > self.context:
            raise PromptTooLong(f"the prompt has {len(prompt)} tokens, but the context holds {self.context}")
        return prompt

    def _checked_ids(self, ids: Any, name: str) -> list[int]:
        items, count = ids.tolist() if hasattr(ids, "tolist") else ids, self._config["vocabulary"]
        items = list(items) if isinstance(items, Iterable) and not isinstance(items, str | bytes) else [None]
        if not all(kind is not bool and issubclass(kind, Integral) for kind in set(map(type, items))):
            raise InputError(f"{name} must be a flat sequence of integers, not {ids!r:.80}")
        if (wrong := next((x for x in items if not 0 <= x < count), None)) is not None:
            raise InputError(f"the token id {wrong} is outside the vocabulary of {self._label}, 0 to {count - 1}")
        return list(map(int, items))

    @cached_property
    def _text(self) -> tuple[Tokenizer, dict[str, Any]]:
        from chervil.llm.tokenizer import Tokenizer

        config = tokenizer_config(*self._origin)
        return Tokenizer(config.pop("tokenizer"), self._label), config

    @cached_property
    def _template(self) -> ChatTemplate:
        special_tokens = dict(self._text[1])
        if not (text := special_tokens.pop("chat_template")):
            raise ModelError(f"{self._label} has no chat template, so give the prompt as a string")
        from chervil.llm.templates import ChatTemplate

        return ChatTemplate(text, special_tokens, self._label)


def _checked_messages(messages: object) -> list[Mapping[str, Any]]:
    example = "{'role': 'user', 'content': 'Hello'}"
    if not isinstance(messages, list | tuple):
        raise InputError(f"the prompt must be a string or a list of messages such as {example}, not {messages!r:.80}")
    if not messages:
        raise InputError("the prompt is empty")
    for x in messages:
        has_role = isinstance(x, Mapping) and isinstance(x.get("role"), str)
        if not has_role or not (isinstance(x.get("content"), str) or x.get("tool_calls")):
            raise InputError(f"a message needs a role and a content that are strings, as in {example}, not {x!r:.80}")
    return list(messages)
