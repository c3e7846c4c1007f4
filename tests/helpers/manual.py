"""The README and the docs, read as Markdown."""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


class Block(NamedTuple):
    language: str
    line: int  # how many lines of the page come before its code
    code: str


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.relative_to(ROOT).as_posix()
        tokens = MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))
        inline = [child for token in tokens for child in token.children or ()]
        self.blocks = [Block(x.info, x.map[0] + 1, x.content) for x in tokens if x.type == "fence"]
        self.spans = [x.content for x in inline if x.type == "code_inline"]
        self.links = [link for x in inline if (link := x.attrGet("href") or x.attrGet("src"))]
        self.anchors = {_anchor(tokens[i + 1]) for i, x in enumerate(tokens) if x.type == "heading_open"}

    def __repr__(self):
        return self.name

    def blocks_in(self, language):
        return [block for block in self.blocks if block.language == language]


def _anchor(heading):
    """As GitHub makes it."""
    text = "".join(child.content for child in heading.children)
    return re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")


PAGES = [Page(path) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]
