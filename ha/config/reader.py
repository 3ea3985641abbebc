"""Walks a tree along tables of keys, collecting every complaint instead of stopping at one.

A table maps each key to a reader: a function from a `Field` to its value, which raises
`Invalid` with the cause. Causes do not quote values, since any value might be a password.
"""

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeVar

from ha.config.errors import ConfigError
from ha.config.tree import KeyPath, Node

T = TypeVar("T")
Reader = Callable[["Field"], Any]
Table = Mapping[str, Reader]

_HINTED = 50  # a search for a likely key is slow, and the agent reads /config between heartbeats


class Invalid(Exception):
    """A value cannot be used."""


class Severity(Enum):
    INVALID = auto()  # stops a start; in /config the default applies instead
    MISREAD = auto()  # has a meaning, but hardly the one intended
    NOTE = auto()


@dataclass(frozen=True, slots=True)
class Source:
    """A value in force, and where it came from."""

    key: str
    value: Any = field(repr=False)
    origin: str


@dataclass(frozen=True, slots=True)
class Correction:
    """What was meant, as JSON data that Patroni reads in the same way."""

    key: str
    path: KeyPath
    value: Any = field(repr=False)


@dataclass(slots=True)
class Report:
    homes: Mapping[str, str] = field(default_factory=dict)  # the section of a misplaced key
    # For a node's own files. What is in etcd keeps Patroni's meaning, as all members must agree.
    as_meant: bool = False
    corrections: dict[KeyPath, Correction] = field(default_factory=dict)
    findings: list[tuple[Severity, str]] = field(default_factory=list)
    sources: dict[str, Source] = field(default_factory=dict)

    def messages(self, *severities: Severity) -> tuple[str, ...]:
        return tuple(text for severity, text in self.findings if severity in severities)

    def notes(self) -> tuple[str, ...]:
        """Every finding, for a document in which a bad value is skipped."""
        return tuple(
            f"{text}; ignored, so any default applies" if severity is Severity.INVALID else text
            for severity, text in self.findings
        )

    def raise_if_invalid(self) -> None:
        if problems := self.messages(Severity.INVALID):
            raise ConfigError(problems, self.messages(Severity.MISREAD, Severity.NOTE))


@dataclass(frozen=True, slots=True)
class Field:
    node: Node
    report: Report
    key: str = ""
    path: KeyPath = ()

    @property
    def value(self) -> Any:
        return self.node.value

    @property
    def is_empty(self) -> bool:
        return self.value is None or self.value == ""

    def __getitem__(self, name: str) -> "Field":
        """A key of this mapping; empty if there is none."""
        children = self.value if isinstance(self.value, dict) else {}
        label = name if name.isprintable() and len(name) < 100 else ascii(name[:100])
        node = children.get(name, Node(None, self.node.origin))
        key = f"{self.key}.{label}" if self.key else label
        return Field(node, self.report, key, (*self.path, name))

    def entries(self) -> dict[str, "Field"]:
        if not isinstance(self.value, dict):
            raise Invalid("expected `key: value` entries")
        return {name: self[name] for name in self.value}

    def items(self) -> list["Field"]:
        if not isinstance(self.value, list):
            raise Invalid("expected a list")
        return [
            Field(node, self.report, f"{self.key}[{i}]", (*self.path, str(i)))
            for i, node in enumerate(self.value)
        ]

    def say(self, text: str, severity: Severity = Severity.NOTE) -> None:
        message = ": ".join(filter(None, (self.node.origin, self.key, text)))
        self.report.findings.append((severity, message))

    def correct(self, value: Any) -> None:
        self.report.corrections[self.path] = Correction(self.key, self.path, value)

    def say_unlike_patroni(self, meant: str, patroni: str) -> None:
        self.say(f"read as {meant}, but Patroni {patroni}; write {meant} to suit both")

    def reject(self, cause: str) -> None:
        self.say(cause, Severity.INVALID)

    def read(self, reader: Callable[["Field"], T]) -> T | None:
        """The value, or None once the reason has been reported."""
        try:
            value = reader(self)
        except Invalid as invalid:
            self.reject(str(invalid))
            return None
        if value is not None and not isinstance(self.value, dict):
            self.record(value)
        return value

    def record(self, value: Any) -> None:
        self.report.sources.setdefault(self.key, Source(self.key, value, self.node.origin))

    def section(self, table: Table, required: Iterable[str] = ()) -> dict[str, Any]:
        """The usable values of a mapping. An empty value counts as absent."""
        values = {}
        entries = self.entries()
        for name, child in entries.items():
            if name not in table:
                self._unknown(name, table)
            elif not child.is_empty and (value := child.read(table[name])) is not None:
                values[name] = value
        for name in required:
            if self[name].is_empty:
                typo = closest(name, entries.keys() - table.keys())
                hint = f"; is the key at {self[typo].node.origin} a typo for it?" if typo else ""
                self[name].reject(f"is required{hint}")
        return values

    def _unknown(self, name: str, table: Table) -> None:
        child = self[name]
        if child.value is None and any(key.endswith("password") for key in table):
            # In {password: a,b} or {password:a}, the stray key is a piece of the password.
            cause = "a key without a value; quote values with commas, and put a space after colons"
            Field(child.node, self.report, self.key).reject(cause)
        elif name in self.report.homes:
            child.say(f"ignored here; it belongs under {self.report.homes[name]}")
        else:
            hint = suggestion(name, table) if len(self.report.findings) < _HINTED else ""
            child.say(f"unknown key, ignored{hint}")


def closest(word: str, candidates: Iterable[str]) -> str | None:
    by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.75)
    return by_lowercase[matches[0]] if matches else None


def suggestion(word: str, candidates: Iterable[str]) -> str:
    match = closest(word, candidates)
    return f"; did you mean {match}?" if match else ""


def section(table: Table, required: Iterable[str] = ()) -> Reader:
    return lambda field: field.section(table, required)


def ignored(reason: str) -> Reader:
    return lambda field: field.say(f"ignored: {reason}")


def refused(reason: str) -> Reader:
    return lambda field: field.reject(reason)


def pick(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """Keyword arguments for a model, whose own defaults stand for what is absent."""
    return {name: values[name] for name in names if name in values}
