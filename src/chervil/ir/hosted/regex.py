"""Regular expressions, which ONNX and TensorFlow both take from RE2. They work on a string's UTF-8 bytes."""

import re
from typing import Any

from chervil.ir.dtypes import Array
from chervil.ir.hosted.strings import from_utf8, mapped, to_utf8

__all__ = ["regex_match", "regex_replace", "string_match", "string_replace"]

# A UTF-8 sequence as RE2 steps over it, or else one byte.
_CHARACTER = re.compile(
    rb"(?:[\xc2-\xdf]|\xe0[\xa0-\xbf]|[\xe1-\xef][\x80-\xbf]"
    rb"|(?:\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf])[\x80-\xbf]|.?",
    re.DOTALL,
)
_ESCAPE = re.compile(rb"\\(.?)", re.DOTALL)


def compiled(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(to_utf8(pattern), options)
    except re2.error as error:
        raise ValueError(f"the pattern {pattern!r} is not valid in RE2: {from_utf8(error.args[0])}") from None


def regex_match(x: Array, pattern: Array) -> list[Array]:
    regex = compiled(pattern.item())
    return mapped(lambda text: regex.fullmatch(to_utf8(text)) is not None, bool, x)


def regex_replace(x: Array, pattern: Array, rewrite: Array, *, is_global: bool) -> list[Array]:
    """RE2's Replace or GlobalReplace. Its Python binding lacks them: `sub` has Python's rules."""
    regex = compiled(pattern.item())
    if (template := _template(to_utf8(rewrite.item()), regex.groups, is_global)) is None:
        return [x.copy()]

    def replaced(text: str) -> str:
        data, parts, position, last_end = to_utf8(text), list[bytes](), 0, -1
        while found := regex.search(data, position):
            if found.end() == last_end:  # an empty match straight after another does not count
                if position == len(data):
                    break
                parts.append(_CHARACTER.findall(data, position, position + 4)[0])
                position += len(parts[-1])
                continue
            parts.append(data[position : found.start()])
            parts += ((found[part] or b"") if isinstance(part, int) else part for part in template)
            position = last_end = found.end()
            if not is_global:
                break
        return from_utf8(b"".join(parts) + data[position:])

    return mapped(replaced, object, x)


def _template(rewrite: bytes, groups: int, is_global: bool) -> list[bytes | int] | None:
    r"""Literal bytes and group numbers. The only escapes are \0 to \9 and \\. None means that RE2 replaces nothing."""
    first, *rest = _ESCAPE.split(rewrite)
    if any(escape.isdigit() and int(escape) > groups for escape in rest[::2]):
        return None
    template: list[bytes | int] = [first]
    for escape, literal in zip(rest[::2], rest[1::2]):
        if not escape.isdigit() and escape != b"\\":
            return template if is_global else None
        template += [int(escape) if escape.isdigit() else escape, literal]
    return template


def string_match(x: Array, *, pattern: str) -> list[Array]:
    """For graphs in older .chv files, whose patterns are in Python's syntax."""
    return mapped(lambda text: bool(re.fullmatch(pattern, text, re.ASCII)), bool, x)


def string_replace(x: Array, *, pattern: str, rewrite: str, most: int) -> list[Array]:
    """For graphs in older .chv files, whose patterns and rewrites are in Python's syntax."""

    def replaced(text: str) -> str:
        ends = {-1}

        def replacement(found: re.Match[str]) -> str:
            is_repeat = found.end() in ends
            ends.add(found.end())
            return "" if is_repeat else found.expand(rewrite)

        return re.sub(pattern, replacement, text, count=most, flags=re.ASCII)

    return mapped(replaced, object, x)
