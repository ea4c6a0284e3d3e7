"""Chat templates, and the files that hold them, against transformers."""

import json

import pytest
from llm.vocabularies import CHATML, byte_level
from transformers import PreTrainedTokenizerFast

from chervil import InputError, ModelError
from chervil.formats.llm.locations import ModelFiles
from chervil.llm.configuration import from_folder
from chervil.llm.templates import ChatTemplate

SPECIAL = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
MESSAGES = [
    {"role": "system", "content": " Be <brief> & {{ kind }}. "},
    {"role": "user", "content": "Größe?\n"},
    {"role": "assistant", "content": "", "tool_calls": [{"name": "size", "arguments": {"z": "<é>", "a": [1, None]}}]},
    {"role": "user", "content": "日本語"},
]
TEMPLATES = {
    "blocks on lines of their own": CHATML.replace("{% endfor", "    {% endfor") + "\n",
    "special tokens": "{{ bos_token }}{{ messages[0]['content'] | trim + eos_token }}{{ pad_token }}",
    "json": "{% set x = messages[2] %}{{ x | tojson }}{{ x | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}"
    "{{ x | tojson(separators=(',', ':')) }}",
    "loop controls": "{% for x in messages %}{% if loop.first %}{% continue %}{% elif x.tool_calls %}{% break %}"
    "{% endif %}{{ x.role }}{% endfor %}",
    "generation tags": "{% for x in messages %}\n  {% generation %}\n{{ x.content }}{{ loop.index }}\n"
    "  {%- endgeneration %}\n{% endfor %}",
    "namespaces": "{% set ns = namespace(n=0) %}{% for x in messages[::-1] %}{% set ns.n = ns.n + 1 %}{% endfor %}"
    "{{ ns.n }} {{ messages[0].content.split('&')[-1].lstrip() }}",
    "optional variables": "{{ tools is none }} {{ documents is defined }} {{ enable_thinking is defined }}",
    "the date": "{{ strftime_now('%d %b %Y') | length }}",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_rendering(name):
    own = PreTrainedTokenizerFast(tokenizer_object=byte_level(), chat_template=TEMPLATES[name], **SPECIAL)
    expected = own.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert ChatTemplate(TEMPLATES[name], SPECIAL, "m").render(MESSAGES) == expected


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("{{ raise_exception('No system role') }}", InputError, "refuses these messages: No system role"),
        ("\n{% if %}", ModelError, "invalid at line 2"),
        ("{{ messages[0].content + 1 }}", ModelError, "failed: TypeError"),
        ("{{ messages.__class__.__mro__ }}", ModelError, "SecurityError"),
        ("{{ raise_exception.__globals__.keys() }}", ModelError, "SecurityError"),
        ("{{ messages.pop() }}", ModelError, "SecurityError"),
    ],
)
def test_templates_that_fail(text, error, message):
    with pytest.raises(error, match=message):
        ChatTemplate(text, SPECIAL, "m").render(MESSAGES)


def read_folder(folder, files, encoding="utf-8"):
    for name, content in ({"tokenizer.json": "{}"} | files).items():
        text = content if isinstance(content, str) else json.dumps(content, indent=1, ensure_ascii=False)
        (folder / name).write_text(text, encoding, newline="\r\n")
    return from_folder(ModelFiles("checkpoint", "m", folder / "config.json"))


NAMED = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "é\n"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": "é\n", "eos_token": "E", "add_bos_token": True, "pad_token": None}},
        {"tokenizer_config.json": {"chat_template": NAMED, "eos_token": {"content": "E", "lstrip": False}}},
        {"tokenizer_config.json": {"chat_template": "no", "eos_token": "E"}, "chat_template.jinja": "é\n"},
        {"chat_template.json": {"chat_template": "é\n"}, "special_tokens_map.json": {"eos_token": "E"}},
    ],
)
def test_where_a_folder_keeps_its_template(tmp_path, files, encoding):
    assert read_folder(tmp_path, files, encoding) == {"tokenizer": "{}", "chat_template": "é\n", "eos_token": "E"}


@pytest.mark.parametrize("content", ['{"chat_template": ', "[]"])
def test_a_damaged_configuration(tmp_path, content):
    with pytest.raises(ModelError, match=r"cannot read tokenizer_config\.json of m"):
        read_folder(tmp_path, {"tokenizer_config.json": content})
