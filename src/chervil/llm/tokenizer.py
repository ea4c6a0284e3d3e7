"""Text to token ids, and ids to a stream of text."""

import codecs
import re
from collections.abc import Iterable, Iterator

from chervil.errors import InputError, ModelError, UnsupportedError
from chervil.installing import missing_extra

try:
    import tokenizers

    if not tokenizers.__version__.startswith("0."):
        raise ImportError(f"tokenizers is at {tokenizers.__version__}, and must be older than 1.0")
except ImportError as error:
    raise UnsupportedError(missing_extra("text", "llm", error)) from None

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells a printable byte as its Latin-1 character, and numbers the other bytes from U+0100.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN1 = {0x100 + number: byte for number, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    """From the text of a tokenizer.json."""

    def __init__(self, text: str, label: str) -> None:
        try:
            self._inner = inner = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises no narrower class
            raise ModelError(f"the tokenizer of {label} is invalid: {error}") from None
        inner.no_truncation()  # training may have left these set
        inner.no_padding()
        self._added = inner.get_added_tokens_decoder()
        self.special_ids = {token.content: number for number, token in self._added.items() if token.special}
        self._is_byte_level = inner.decoder is not None and inner.decoder.decode(["Ġ", "Ċ"]).endswith(" \n")
        probe = inner.encode("a")  # what the post-processor puts before a text, and not the EOS that may follow
        self._start: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]

    def encode(self, text: str, add_bos: bool) -> list[int]:
        """Special tokens in the text are recognised. One that starts with BOS gets no second."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error}") from None
        ids: list[int] = self._inner.encode(text, add_special_tokens=False).ids
        return self._start + ids if add_bos and ids[: len(self._start)] != self._start else ids

    def stream(self, ids: Iterable[int], continues: bool) -> Iterator[str]:
        """Whole characters, without the special tokens. A text that `continues` another keeps its first space."""
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        for number in ids:
            if (data := self._bytes(number, continues)) is not None:
                continues = True
                if text := utf8.decode(data):
                    yield text
        if text := utf8.decode(b"", final=True):
            yield text

    def _bytes(self, number: int, continues: bool) -> bytes | None:
        token: str | None = self._inner.id_to_token(number)  # a model's rows may be padded beyond the vocabulary
        if token is None or token in self.special_ids:
            return None
        if self._is_byte_level:
            spelled = token.translate(_TO_LATIN1)
            is_text = number in self._added or max(spelled, default="") > "\xff"
            return token.encode() if is_text else spelled.encode("latin-1")
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        before = ["a"] * continues  # a decoder treats the first token differently
        text: str = self._inner.decoder.decode([*before, token]) if self._inner.decoder else " ".join([*before, token])
        return text[len(before) :].encode()
