"""Timeline numbers: those that the archive has, and how a promotion is made to skip them.

PostgreSQL takes the first number for which it finds no history file. A placeholder is a valid
history of a timeline that begins where this server stands, and that never gets any WAL.
"""

import asyncio

from ha.config.model import PostgresConfig
from ha.core.actions import AskArchive
from ha.postgres.archive_commands import fetched
from ha.postgres.files import entries, exists, read_file, remove_file, write_file
from ha.postgres.lsn import format_lsn, history_name, name_of, parse_history, timeline_of
from ha.postgres.programs import PostgresError, ProgramFailed, reporting
from ha.postgres.segments import HISTORY

_SKIPPED = "number skipped by ha\n"
_MOST_HISTORIES = 100  # each costs a flush
_NO_SUCH_FILE = (1, 74)  # the exit status of most commands, and of WAL-G
_BY_A_SIGNAL = 126  # and up: PostgreSQL, too, takes these for a failure


async def archive_has(pg: PostgresConfig, action: AskArchive, segment_bytes: int) -> bool:
    async def status_for(name: str) -> int:
        try:
            async with fetched(pg, name):
                return 0
        except ProgramFailed as error:
            return error.status

    names = [history_name(action.timeline)]
    if action.witness:
        names.append(name_of(action.witness, segment_bytes))
    asking = [asyncio.create_task(status_for(name)) for name in names]
    try:
        if (status := await asking[0]) == 0:
            return True
        if action.witness and await asking[1]:
            raise PostgresError(f"restore_command cannot fetch {names[1]}, which was archived")
    finally:
        for task in asking:
            task.cancel()
        await asyncio.gather(*asking, return_exceptions=True)
    if status >= _BY_A_SIGNAL or not (action.witness or status in _NO_SUCH_FILE):
        raise PostgresError(f"restore_command failed with status {status} for {names[0]}")
    return False


def skip_to(pg: PostgresConfig, wanted: int, timeline: int, position: int) -> None:
    """Makes a promotion from here take the number `wanted`, or a later one."""
    directory = pg.data_dir / "pg_wal"
    with reporting(f"write to {directory}"):
        past = read_file(directory / history_name(timeline)) or ""
        for number in range(timeline + 1, wanted):
            if not exists(path := directory / history_name(number)):
                write_file(path, f"{past}\n{timeline}\t{format_lsn(position)}\t{_SKIPPED}".lstrip())


def drop_unused_placeholders(pg: PostgresConfig) -> None:
    """Those of a promotion that never came about would make recovery aim at a dead end."""
    with reporting(f"read {pg.data_dir}"):
        paths = entries(pg.data_dir / "pg_wal")
        for path in reversed([path for path in paths if HISTORY.fullmatch(path.name)]):
            if not (read_file(path) or "").endswith(_SKIPPED):
                return
            remove_file(path)


def complete_histories(pg: PostgresConfig) -> None:
    """A clone has only its own timeline's history, but a standby that is behind asks for each."""
    directory = pg.data_dir / "pg_wal"
    with reporting(f"write to {directory}"):
        names = {path.name for path in entries(directory) if HISTORY.fullmatch(path.name)}
        newest = max(map(timeline_of, names), default=1)
        text = read_file(directory / history_name(newest)) or ""
        lines = {
            ended[0].timeline: line for line in text.split("\n") if (ended := parse_history(line))
        }
        for number in range(max(2, newest - _MOST_HISTORIES), newest):
            past = [line for timeline, line in lines.items() if timeline < number]
            if past and history_name(number) not in names:
                if number not in lines:
                    past[-1] = "\t".join([*past[-1].split()[:2], _SKIPPED.strip()])
                write_file(directory / history_name(number), "\n\n".join(past) + "\n")
