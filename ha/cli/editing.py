"""`ha config show` and `ha config edit`."""

import difflib
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import yaml

from ha.cli.connection import ETCD_TIMEOUT_S, Connection
from ha.cli.edits import Document, Edits, read_document
from ha.cli.masking import masked, unmasked
from ha.cli.output import Exit, Outcome, Refusal, confirm, has_terminal, progress
from ha.config import ConfigError, problems_in, settings_from
from ha.core.cluster import CONFIG
from ha.etcd.store import ConfigConflict

_DAMAGED = "/config is damaged; write a new one with `ha config edit --replace FILE`"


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
            return await _commit(connection, before, read_document(file), yes)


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
