"""HTML and SVG elements. Whatever is not built here is text, and is escaped where it enters an element."""

import html

from chervil.cli.terminal import printable


class Markup(str):
    pass


def tag(name: str, *children: object, **attributes: object) -> Markup:
    pairs = "".join(f' {key.strip("_").replace("_", "-")}="{_escaped(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{pairs}>{''.join(map(_escaped, children))}</{name}>")


def lines(*texts: str) -> Markup:
    return Markup("\n".join(map(_escaped, texts)))


def _escaped(item: object) -> str:
    if isinstance(item, Markup):
        return item
    return html.escape(printable(f"{item:.1f}" if isinstance(item, float) else str(item)))
