"""Chat templates, rendered as transformers renders them. A template comes with the model, so it runs in a sandbox."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from chervil.errors import InputError, ModelError, UnsupportedError
from chervil.installing import missing_extra

try:
    from jinja2 import TemplateSyntaxError, nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment
except ImportError as error:
    raise UnsupportedError(missing_extra("a chat template", "llm", error)) from None


class _GenerationTag(Extension):
    """It marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class ChatTemplate:
    """`special_tokens` are the variables such as bos_token."""

    def __init__(self, text: str, special_tokens: Mapping[str, str], label: str) -> None:
        self._label = label
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        jinja.filters["tojson"] = _to_json
        functions = {"raise_exception": _refuse, "strftime_now": lambda format: time.strftime(format)}
        try:
            self._template = jinja.from_string(text, {**special_tokens, **functions})
        except TemplateSyntaxError as error:
            raise ModelError(f"the chat template of {label} is invalid at line {error.lineno}: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation, up to where the assistant's next reply begins."""
        try:
            return self._template.render(messages=messages, tools=None, documents=None, add_generation_prompt=True)
        except InputError:
            raise
        except Exception as error:  # a template's expressions raise whatever Python's do
            raise ModelError(f"the chat template of {self._label} failed: {type(error).__name__}: {error}") from None


def _refuse(message: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter sorts the keys and escapes HTML."""
    layout = {"separators": layout.get("separators"), "sort_keys": layout.get("sort_keys", False)}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)
