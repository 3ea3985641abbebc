"""`ha config show` and `ha config edit`."""

import difflib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import click
import yaml

from ha.cli.connection import ETCD_TIMEOUT_S, Connection
from ha.cli.masking import masked, unmasked
from ha.cli.output import Exit, Outcome, Refusal, confirm, has_terminal, progress
from ha.cli.survey import dig
from ha.config import ConfigError, files, merge_patch, problems_in, settings_from
from ha.config.tree import Node
from ha.core.cluster import CONFIG
from ha.etcd.keys import spelled
from ha.etcd.store import ConfigConflict

Document = dict[str, Any]

_TEXT_SECTIONS = ("parameters", "recovery_conf")  # their values go to PostgreSQL as typed
_DAMAGED = "/config is damaged; write a new one with `ha config edit --replace FILE`"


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
            document = _read(self.replace)
        if self.apply:
            document = merge_patch(document, _read(self.apply))
        parameters = (f"postgresql.parameters.{text.lstrip()}" for text in self.parameters)
        for assignment in (*self.settings, *parameters):
            document = merge_patch(document, _patch(assignment, document))
        return document


def _read(file: BinaryIO) -> Document:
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


def _yaml(document: Mapping[str, Any]) -> list[str]:
    text: str = yaml.safe_dump(masked(document), allow_unicode=True, width=2**20)
    return text.rstrip("\n").split("\n")


async def _current(connection: Connection) -> Document | None:
    """None if `/config` is damaged."""
    cluster = await connection.read()
    if not cluster.revision_of(CONFIG):
        raise Refusal(f"etcd has no {connection.config.prefix}{CONFIG}: no leader has written it")
    return None if cluster.config is None else dict(cluster.config)


async def show_config(connection: Connection) -> Outcome:
    document = await _current(connection)
    if document is None:
        raise Refusal(_DAMAGED)
    return Outcome(masked(document), _yaml(document))


async def edit_config(connection: Connection, edits: Edits, yes: bool) -> Outcome:
    before = await _current(connection)
    if before is None and not edits.replace:
        raise Refusal(_DAMAGED)
    before = before or {}
    if edits:
        return await _commit(connection, before, edits.applied_to(before), yes)
    if not (yes or has_terminal()):
        raise Refusal("there is no terminal for an editor: use --set, --pg or --apply", Exit.USAGE)
    with _draft(before) as path:
        click.edit(filename=str(path))
        with path.open("rb") as file:
            return await _commit(connection, before, _read(file), yes)


@contextmanager
def _draft(document: Document) -> Iterator[Path]:
    """A private file, which is kept unless its content has reached etcd."""
    with tempfile.NamedTemporaryFile(prefix="ha-config-", suffix=".yml", delete=False) as file:
        file.write(("\n".join(_yaml(document)) + "\n").encode())
    try:
        yield Path(file.name)
    except BaseException:
        progress(f"Your edit is kept. To apply it: ha config edit --replace {file.name}")
        raise
    Path(file.name).unlink()


async def _commit(connection: Connection, before: Document, edited: Document, yes: bool) -> Outcome:
    after = unmasked(edited, before)
    if _same(before, after):
        return Outcome({"changed": False, "config": masked(after)}, ["Nothing to change."])
    if problems := problems_in(after, before):
        raise ConfigError(problems)
    diff = list(difflib.unified_diff(_yaml(before), _yaml(after), "current", "new", lineterm=""))
    known = settings_from(before)[1]
    notes = [note for note in settings_from(after)[1] if note not in known]
    progress(*(diff or ["Only a hidden password changes."]), *(f"note: {n}" for n in notes))
    confirm("Apply these changes?", yes)

    def if_unchanged(current: Document) -> Document:
        if not _same(current, before):
            raise ConfigConflict("somebody else has changed the configuration; nothing was written")
        return dict(after)

    await connection.store.edit_config(if_unchanged, 2 * ETCD_TIMEOUT_S)
    data = {"changed": True, "config": masked(after), "diff": diff, "notes": notes}
    return Outcome(data, ["The configuration is changed. `ha list` shows any pending restart."])


def _same(one: Document, other: Document) -> bool:
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)  # 1 is not true
