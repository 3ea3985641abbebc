"""What a command gives back, and how it reaches the terminal."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import click

from ha.errors import HaError


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    UNKNOWN = 3  # etcd or a member did not answer: a change may or may not have happened
    DEGRADED = 4


class Refusal(HaError):
    """Ends a command with a sentence and an exit code."""

    def __init__(self, message: str, code: Exit = Exit.FAILED) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True, slots=True)
class Outcome:
    data: Any  # printed with --json
    lines: Sequence[str]  # printed without
    code: Exit = Exit.OK


def plain(text: str) -> str:
    """Spells out control characters, so that no name can move the cursor or forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def progress(*lines: str) -> None:
    for line in lines:
        click.echo(plain(line), err=True)


def has_terminal() -> bool:
    return sys.stdin.isatty()


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not has_terminal():
        raise Refusal(f"{question} There is no terminal to ask on: add --yes.", Exit.USAGE)
    if not click.confirm(plain(question), err=True):
        raise Refusal("nothing was changed")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[plain("" if c is None else str(c)) for c in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TB"


def names(members: Iterable[str]) -> str:
    return ", ".join(sorted(members))


def without_login(url: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", url)
