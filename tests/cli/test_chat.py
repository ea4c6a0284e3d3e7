"""chat."""

import os
import re
import signal
import subprocess
import sys

import pytest
from llm.vocabularies import save_chat_model
from typer.testing import CliRunner

import chervil
from chervil.cli.app import app
from chervil.llm.tokenizer import Tokenizer

GREEDY = "--temperature", "0", "--max-tokens", "6"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_chat_model(folder := tmp_path_factory.mktemp("checkpoint"))
    return folder


@pytest.fixture
def chat(folder):
    def invoke(*arguments, stdin=None, status=0):
        result = CliRunner().invoke(app, ["chat", str(folder), *arguments], stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture
def prompts(monkeypatch):
    """What the model is asked, after the command's own trial."""
    seen, generate = [], chervil.LanguageModel.generate
    monkeypatch.setattr(chervil.LanguageModel, "generate", lambda *x, **y: seen.append(x[1]) or generate(*x, **y))
    return seen


@pytest.fixture
def says(monkeypatch):
    """Makes every reply these pieces of text, one for each token. An exception among them is raised."""

    def script(*pieces):
        def stream(self, ids, continues):
            for piece, _ in zip(pieces, ids):
                if not isinstance(piece, str):
                    raise piece
                yield piece

        monkeypatch.setattr(Tokenizer, "stream", stream)

    return script


def shown(text):
    return "".join(c if c in "\n\t" or not (c < " " or "\x7f" <= c < "\xa0") else ascii(c)[1:-1] for c in text)


def test_one_prompt(chat, folder):
    options = {"max_tokens": 9, "temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.1, "seed": 3}
    options |= {"repetition_penalty": 1.2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    model = chervil.language_model(folder)
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "the cat"}]
    result = chat("--prompt", "the cat", "--system", "Be brief", "--threads", "1", *flags)
    assert result.stdout == shown("".join(model.generate(messages, **options))) + "\n"
    assert re.fullmatch(r"\[9 tokens, [\d.]+ tokens/s, first after .*s; cut by --max-tokens\]\n", result.stderr)
    assert chat("-p", "the cat", "--raw", *flags).stdout == shown("".join(model.generate("the cat", **options))) + "\n"


@pytest.mark.parametrize("stdin", [b"one\n\nzw\xc3\xb6", b"\xef\xbb\xbfone\r\n\r\nzw\xc3\xb6\r\n"])
def test_piped_text(chat, says, prompts, stdin):
    says("Yes", ", sir", ".")
    assert chat(*GREEDY, "--stop", ",", stdin=stdin).stdout == "Yes\nYes\n"
    assert [(x["role"], x["content"]) for x in prompts[-1]] == [("user", "one"), ("assistant", "Yes"), ("user", "zwö")]
    assert chat(*GREEDY, "--prompt", "-", stdin=stdin).stdout == "Yes, sir.\n"
    assert prompts[-1] == [{"role": "user", "content": "one\n\nzwö"}]


def test_a_reply_is_only_text(chat, says):
    says("\x1b[2J[red]a[/red]\r", "\x9b\x07\u202e", "\t👩\u200d👧\n")
    assert chat(*GREEDY, "-p", "a").stdout == "\\x1b[2J[red]a[/red]\\r\\x9b\\x07\\u202e\t👩\u200d👧\n\n"


def test_a_full_context_forgets_the_oldest_turns(chat, says, prompts):
    says("a")
    result = chat(*GREEDY, "--context", "90", "--system", "S", stdin="\n".join("123456"))
    assert result.stdout == "a\n" * 6
    assert "the oldest turn is forgotten" in result.stderr
    assert [x["content"] for x in prompts[-1]] == ["S", "4", "a", "5", "a", "6"]


def test_a_reply_that_fills_the_context(chat):
    assert chat("-p", "a", "--temperature=0", "--context=30").stderr.endswith("; the context of 30 tokens is full]\n")


def test_ctrl_c_ends_a_script(chat, says):
    says("Yes", KeyboardInterrupt())
    result = chat(*GREEDY, stdin="one\ntwo\n", status=130)
    assert result.stdout == "Yes\n" and "interrupted" in result.stderr


def test_errors(chat, cli, folder, tmp_path):
    assert "but the context holds 40" in chat("--context", "40", "-p", "7 " * 50, status=1).stderr
    assert "--context 9999 is beyond" in chat("--context", "9999", status=1).stderr
    assert "stdin is not UTF-8" in chat(stdin="größe".encode("utf-16"), status=1).stderr
    assert "'int8' or 'int4'" in chat("--weights", "int3", status=1).stderr
    assert "--raw" in chat("--raw", "--system", "S", status=2).stderr
    assert "missing.gguf" in cli("chat", "missing.gguf", status=1).stderr
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (tmp_path / name).write_bytes((folder / name).read_bytes())
    assert "no chat template, so it can only continue a text, with --raw" in cli("chat", ".", status=1).stderr


# Each reply is its first token and then a long wait, so that Ctrl-C has a known moment to arrive in.
SLOW_CHAT = """import signal, time
from chervil.cli import main
from chervil.llm.tokenizer import Tokenizer
def stream(self, ids, continues):
    next(ids)
    yield "Well"
    for _ in range(6000):
        time.sleep(0.01)
Tokenizer.stream = stream
signal.signal(signal.SIGINT, signal.default_int_handler)
main()"""


@pytest.mark.skipif(os.name != "posix", reason="it needs a pseudo-terminal")
def test_at_a_terminal(folder):
    import select

    def expect(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 1)

    ours, theirs = os.openpty()
    command = [sys.executable, "-c", SLOW_CHAT, "chat", folder, "--context", "80", *GREEDY]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    try:
        for line, answer in ((b"one", b"Well"), (b"7 " * 90, b"the context holds 80"), (b"two", b"Well")):
            expect(b"> ")
            os.write(ours, line + b"\n")
            expect(answer)
            if answer == b"Well":
                process.send_signal(signal.SIGINT)
                expect(b"interrupted")
        expect(b"> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
