"""Markdown and SVG building blocks. Whatever text passes through them stays text."""

import html
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from lab.errors import LabError

_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ufffe\uffff]+")
# An underscore inside a word is no emphasis, and setting names are full of them.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])")


def one_line(value: object) -> str:
    """Text with no line break, and no control character for a terminal or XML to choke on."""
    return _UNPRINTABLE.sub(" ", str(value)).strip()


def text(value: object) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", one_line(value))


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of cells that are already Markdown; nothing if there are no rows."""
    body = list(rows)
    lines = [heads, ["---"] * len(heads), *body] if body else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def section(heading: str, *blocks: str) -> str:
    """A heading over its blocks; nothing if they are all empty."""
    return paragraphs(heading, *blocks) if any(blocks) else ""


def paragraphs(*blocks: str) -> str:
    return "\n\n".join(block for block in blocks if block)


def code(command: str) -> str:
    return f"    {one_line(command)}" if command else ""


def folded(summary: str, block: str) -> str:
    return paragraphs(f"<details><summary>{html.escape(summary)}</summary>", block, "</details>")


def save(path: Path, content: str) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content + "\n", encoding="utf-8")
    except OSError as error:
        raise LabError(f"Cannot write {path}: {error.strerror}.") from error
    return path


# Colours are (light, dark). A picture paints its own background, so that it reads on either
# theme even where the viewer ignores the media query.
_PALETTE = {
    "paper": ("#ffffff", "#0d1117"),
    "band": ("#f6f8fa", "#161b22"),
    "grid": ("#d8dee4", "#30363d"),
    "ink": ("#1f2328", "#e6edf3"),
    "muted": ("#59636e", "#9198a1"),
    "blue": ("#0969da", "#4493f8"),
    "pale-blue": ("#b6e3ff", "#1c3f6e"),
    "green": ("#2da44e", "#3fb950"),
    "yellow": ("#f5e08c", "#5c4a12"),
    "orange": ("#bc4c00", "#f0883e"),
    "red": ("#cf222e", "#ff6a69"),
    "purple": ("#8250df", "#ab7df8"),
    "grey": ("#9aa4ae", "#656c76"),
}
CHARACTER_WIDTH = 6.8


class Picture:
    """An SVG of rectangles and labels, coloured by the names in the palette."""

    def __init__(self, title: str, width: int, height: int) -> None:
        self._title, self._width, self._height = title, width, height
        self._shapes: list[str] = []
        self.box(0, 0, width, height, "paper", radius=6)

    def box(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        colour: str,
        radius: float = 0,
        opacity: float = 1,
    ) -> None:
        extras = f' rx="{radius}"' * bool(radius) + f' opacity="{opacity}"' * (opacity < 1)
        self._shapes.append(
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
            f' class="{colour}"{extras}/>'
        )

    def label(
        self,
        x: float,
        y: float,
        words: str,
        colour: str = "ink",
        anchor: str = "start",
        bold: bool = False,
    ) -> None:
        weight = ' font-weight="600"' * bold
        self._shapes.append(
            f'<text x="{x:.1f}" y="{y:.1f}" class="{colour}" text-anchor="{anchor}"{weight}>'
            f"{html.escape(one_line(words))}</text>"
        )

    def legend(self, x: float, y: float, entries: Iterable[tuple[str, str]]) -> float:
        """Returns where a further entry would begin."""
        for name, colour in entries:
            self.box(x, y - 10, 11, 11, colour, radius=2)
            self.label(x + 16, y, name, "muted")
            x += 34 + len(name) * CHARACTER_WIDTH
        return x

    def svg(self) -> str:
        light, dark = (
            "".join(f".{name}{{fill:{pair[theme]}}}" for name, pair in _PALETTE.items())
            for theme in (0, 1)
        )
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" width="{self._width}"'
                f' height="{self._height}" viewBox="0 0 {self._width} {self._height}" role="img"'
                ' font-family="Helvetica,Arial,sans-serif" font-size="12">',
                f"<title>{html.escape(one_line(self._title))}</title>",
                f"<style>{light}@media (prefers-color-scheme:dark){{{dark}}}</style>",
                *self._shapes,
                "</svg>",
            ]
        )
