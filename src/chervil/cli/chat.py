"""`chervil chat`. Replies go to stdout, and everything else to stderr."""

import io
import re
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from chervil.cli import terminal
from chervil.errors import InputError
from chervil.llm.generation import ContextFull, Reply
from chervil.llm.model import LanguageModel, PromptTooLong

# Control codes, and overrides of the text's direction. Joiners and spaces are text, though not printable to Python.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Earlier turns are dropped until this share of the context is free for the reply.
_REPLY_SHARE = 1 / 4


class Conversation:
    """With `raw`, each text is continued on its own. `options` are those of `generate`."""

    def __init__(self, model: LanguageModel, system: str | None, raw: bool, options: Mapping[str, Any]) -> None:
        self._model, self._raw, self._options = model, raw, options
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        terminal.stage("reading the tokenizer")
        self._start("Hi", [])  # runs no step, but finds a fault in the template or the options before anyone types

    def answer(self, text: str) -> bool:
        """False if Ctrl-C ended the reply. What had been written by then stays in the conversation."""
        reply, pieces, is_whole = self._fitting(text), list[str](), True
        began = first = time.perf_counter()
        untimed = 0  # the first piece waits for the prompt
        try:
            with warnings.catch_warnings(action="ignore", category=ContextFull):
                for piece in reply:
                    if not pieces:
                        first, untimed = time.perf_counter(), len(reply.ids)
                    pieces.append(piece)
                    print(_CONTROL.sub(lambda x: ascii(x[0])[1:-1], piece), end="", flush=True)
        except KeyboardInterrupt:
            is_whole = False
        seconds, count = time.perf_counter() - first, len(reply.ids)
        print(flush=True)
        if pieces and not self._raw:
            self._turns += [{"role": "user", "content": text}, {"role": "assistant", "content": "".join(pieces)}]
        notes = [f"{count} token{'s' * (count != 1)}"]
        if pieces and count > untimed:
            notes += [f"{(count - untimed) / seconds:.1f} tokens/s", f"first after {terminal.duration(first - began)}"]
        cut = {"context": f"the context of {self._model.context} tokens is full", "max_tokens": "cut by --max-tokens"}
        ending = cut.get(reply.finish_reason or "") if is_whole else "interrupted"
        terminal.say(f"[{', '.join(notes)}{f'; {ending}' if ending else ''}]", "dim", stderr=True)
        return is_whole

    def _fitting(self, text: str) -> Reply[str]:
        """A reply that sees as many of the latest turns as leave it room."""
        room = min(self._options.get("max_tokens") or self._model.context, self._model.context * _REPLY_SHARE)
        for dropped in range(0, len(self._turns), 2):
            with suppress(PromptTooLong):
                if len((reply := self._start(text, self._turns[dropped:])).prompt_ids) + room <= self._model.context:
                    break
        else:
            reply, dropped = self._start(text, []), len(self._turns)
        if dropped:
            turns = "turn is" if dropped == 2 else f"{dropped // 2} turns are"
            terminal.say(f"[the context is nearly full, so the oldest {turns} forgotten]", "yellow", stderr=True)
            del self._turns[:dropped]
        return reply

    def _start(self, text: str, turns: list[dict[str, str]]) -> Reply[str]:
        prompt = text if self._raw else [*self._system, *turns, {"role": "user", "content": text}]
        return self._model.generate(prompt, **self._options)


def talk(conversation: Conversation, prompt: str | None) -> None:
    if prompt is None and sys.stdin.isatty():
        for text in filter(str.strip, _typed_lines()):
            try:
                conversation.answer(text)
            except InputError as error:  # the conversation so far is worth keeping
                terminal.say(f"error: {error}", "red", stderr=True)
            except KeyboardInterrupt:  # just before the reply, or just after it
                print(file=sys.stderr)
        return
    for text in _piped(whole=prompt == "-") if prompt in (None, "-") else [prompt]:
        if not conversation.answer(text):
            raise KeyboardInterrupt


def _typed_lines() -> Iterator[str]:
    if sys.stdout.isatty():
        with suppress(ImportError):  # Windows edits lines without it
            import readline  # noqa: F401
    terminal.say("Ctrl-C ends a reply, and Ctrl-D quits.", "dim", stderr=True)
    while True:
        try:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            line = input("> " * sys.stdout.isatty())
        except EOFError:
            print(file=sys.stderr)
            return
        except KeyboardInterrupt:  # as in a shell, it discards the line
            print(file=sys.stderr)
        else:
            yield line


def _piped(whole: bool) -> Iterator[str]:
    """All of stdin, or each line that is not blank, as soon as it arrives."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        for text in [sys.stdin.read()] if whole else filter(str.strip, sys.stdin):
            yield text.removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"stdin is not UTF-8 text: {error}") from None
