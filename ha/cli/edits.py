"""Turns the options and files of `ha config edit` into a new document."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import yaml

from ha.cli.survey import dig
from ha.config import ConfigError, files, merge_patch
from ha.config.tree import Node
from ha.etcd.keys import spelled

Document = dict[str, Any]

_TEXT_SECTIONS = ("parameters", "recovery_conf")  # their values go to PostgreSQL as typed


@dataclass(frozen=True, slots=True)
class Edits:
    replace: BinaryIO | None
    apply: BinaryIO | None
    settings: Sequence[str]
    parameters: Sequence[str]

    def __bool__(self) -> bool:
        return any((self.replace, self.apply, self.settings, self.parameters))

    def applied_to(self, document: Document) -> Document:
        if self.replace:
            document = read_document(self.replace)
        if self.apply:
            document = merge_patch(document, read_document(self.apply))
        parameters = (f"postgresql.parameters.{text.lstrip()}" for text in self.parameters)
        for assignment in (*self.settings, *parameters):
            document = merge_patch(document, _patch(assignment, document))
        return document


def read_document(file: BinaryIO) -> Document:
    name = getattr(file, "name", "<stdin>")
    tree = files.parse_mapping(file.read(files.MAX_BYTES + 1), name)
    if not tree.value:
        raise ConfigError([f"{name}: it has no settings"])
    document: Document = _data(tree)
    return document


def _data(node: Node, as_text: bool = False) -> Any:
    """Like `Node.plain`, except that 0600 never becomes 384, nor a parameter's `on` true."""
    value = node.value
    if isinstance(value, dict):
        return {key: _data(v, as_text or key in _TEXT_SECTIONS) for key, v in value.items()}
    if isinstance(value, list):
        return [_data(item, as_text) for item in value]
    if isinstance(value, str | None):
        return value
    typed = node.text.replace("_", "")
    changed = json.dumps(value) != typed
    return typed if changed and (as_text or re.match("0[0-9]", typed)) else value


def _patch(assignment: str, document: Document) -> Document:
    key, equals, text = assignment.partition("=")
    key = key.strip()
    path = key.split(".")
    is_parameter = len(path) > 2 and path[0] == "postgresql" and path[1] in _TEXT_SECTIONS
    if not equals or not all(path):
        raise ConfigError(["--set and --pg take NAME=VALUE"])
    if not text.strip():
        raise ConfigError([f"{key}: no value; write null to remove it, or \"''\" for empty text"])
    value: Any = text
    if is_parameter:
        path[2:] = [_spelling(".".join(path[2:]), document, path[1])]
        if re.fullmatch("null|''|0|-?[1-9][0-9]{0,17}", text):
            value = yaml.safe_load(text)
    elif re.fullmatch(r"""\s*([\["'{].*|-?[\w.]+)\s*""", text, re.DOTALL):
        value = _data(files.parse(os.fsencode(text), key), path[-1] in _TEXT_SECTIONS)
    for name in reversed(path[1:]):
        value = {name: value}
    return {path[0]: value}


def _spelling(name: str, document: Document, section: str) -> str:
    """PostgreSQL ignores case, so `timezone` must replace `TimeZone` and not stand beside it."""
    return spelled(name, dig(document, dict, "postgresql", section) or {})
