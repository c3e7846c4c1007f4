"""HTML in which every string is text unless it was made here, so that no model's names can be markup."""

from collections.abc import Iterable
from html import escape


class Markup(str):
    __slots__ = ()


def tag(name: str, *content: str | Iterable[str], **attributes: object) -> Markup:
    """`class_` gives the attribute `class`, and `aria_label` gives `aria-label`."""
    parts = (part for each in content for part in ([each] if isinstance(each, str) else each))
    inner = "".join(part if isinstance(part, Markup) else escape(part) for part in parts)
    pairs = ""
    for key, value in attributes.items():
        text = f"{value:.2f}" if isinstance(value, float) else str(value)
        pairs += f' {key.rstrip("_").replace("_", "-")}="{escape(text)}"'
    return Markup(f"<{name}{pairs}>{inner}</{name}>")


def size_text(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.{3 if size < 999 * scale else 4}g} {unit}"
    return f"{size:.0f} B"


def time_text(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"
