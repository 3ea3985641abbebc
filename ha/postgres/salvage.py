"""Reads a saved fork: which transactions committed in it, and what they changed."""

import asyncio
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import psycopg

from ha.config.model import PostgresConfig
from ha.postgres.conninfo import Connection, local_conninfo
from ha.postgres.forks import Fork
from ha.postgres.lsn import parse_lsn
from ha.postgres.programs import BULK_TIMEOUT_S, ENGLISH, PostgresError, run
from ha.postgres.wal import waldump

_NAMING_TIMEOUT_S = 5.0
# A transaction that committed just past the fork may have done its work just before it.
_LOOK_BACK_BYTES = 1 << 20
_RECORD = re.compile(r"rmgr: (\w+) .*?tx: +(\d+), lsn: (\S+), prev \S+ desc: (\w+)(.*)")
_COMMIT = re.compile(r" (?:(\d+): )?(\d{4}-\d\d-\d\d [\d:.]+) UTC")
_SUBTRANSACTIONS = re.compile(r"subxacts:([ \d]+)")
_BLOCK = re.compile(r"blkref #0: rel (\d+)/(\d+)/(\d+)")
_ROWS = re.compile(r"(\d+) tuples|ntuples: (\d+)")
_LOCK = re.compile(r"xid (\d+) db (\d+) rel (\d+)")
_CREATED = re.compile(r"(\d+)/(\d+)\s*$")
_CHANGES = {
    "INSERT": "inserted",
    "MULTI_INSERT": "inserted",
    "UPDATE": "updated",
    "HOT_UPDATE": "updated",
    "DELETE": "deleted",
}
_NAME = """
    SELECT format('%%I.%%I', n.nspname, coalesce(owner.relname, c.relname))
           || CASE WHEN owner.oid IS NULL THEN '' ELSE ' (TOAST)' END
    FROM pg_class c
    LEFT JOIN pg_class owner ON owner.reltoastrelid = c.oid
    JOIN pg_namespace n ON n.oid = coalesce(owner.relnamespace, c.relnamespace)
    WHERE c.oid = coalesce(%(oid)s::oid, pg_filenode_relation(%(tablespace)s::oid, %(file)s::oid))
"""


@dataclass(frozen=True, slots=True)
class Relation:
    """As the WAL names it: by its file, or in a lock by its OID."""

    database: int  # 0 for a catalog that all databases share
    tablespace: int | None = None
    file: int | None = None
    oid: int | None = None

    def __str__(self) -> str:
        if self.oid:
            return f"OID {self.oid} in database {self.database}"
        return f"{self.tablespace}/{self.database}/{self.file}"


@dataclass(frozen=True, slots=True)
class Commit:
    xid: int
    lsn: int
    time: datetime
    # Rows inserted, updated and deleted; "locked" counts the locks of TRUNCATE, DROP and ALTER.
    changes: Counter[tuple[Relation, str]]


class Transactions:
    """Gathers the commits past a position from pg_waldump's lines."""

    def __init__(self, fork_lsn: int) -> None:
        self.commits: list[Commit] = []
        self.created: set[tuple[int, int]] = set()  # database and file
        self._fork_lsn = fork_lsn
        self._open: defaultdict[int, Counter[tuple[Relation, str]]] = defaultdict(Counter)

    def take(self, line: str) -> None:
        try:
            if record := _RECORD.match(line):
                self._record(*record.groups())
        except ValueError:
            raise PostgresError(f"cannot read pg_waldump's line {line[:200]!r}") from None

    def _record(self, manager: str, xid: str, lsn: str, action: str, rest: str) -> None:
        if manager in ("Heap", "Heap2") and action in _CHANGES and (block := _BLOCK.search(rest)):
            tablespace, database, file = map(int, block.groups())
            several = _ROWS.search(rest)
            rows = int(several[1] or several[2]) if several else 1
            self._open[int(xid)][Relation(database, tablespace, file), _CHANGES[action]] += rows
        elif (manager, action) == ("Standby", "LOCK") and int(xid):
            for holder, locked_in, oid in _LOCK.findall(rest):
                self._open[int(holder)][Relation(int(locked_in), oid=int(oid)), "locked"] += 1
        elif (manager, action) == ("Storage", "CREATE") and (path := _CREATED.search(rest)):
            if parse_lsn(lsn) >= self._fork_lsn:
                self.created.add((int(path[1]), int(path[2])))
        elif manager == "Transaction" and action in ("COMMIT", "COMMIT_PREPARED"):
            self._commit(int(xid), parse_lsn(lsn), rest)

    def _commit(self, xid: int, lsn: int, description: str) -> None:
        if not (stamp := _COMMIT.match(description)):
            return
        xid = int(stamp[1] or xid)
        changes = self._open.pop(xid, Counter())
        if children := _SUBTRANSACTIONS.search(description):
            for child in children[1].split():
                changes.update(self._open.pop(int(child), {}))
        if lsn >= self._fork_lsn:
            time = datetime.fromisoformat(stamp[2]).replace(tzinfo=UTC)
            self.commits.append(Commit(xid, lsn, time, changes))

    def nameable(self) -> set[Relation]:
        """What was created in the fork is gone, and its number may now be another table's."""
        touched = {relation for commit in self.commits for relation, _ in commit.changes}
        return {r for r in touched if (r.database, r.file or r.oid) not in self.created}


async def read_fork(pg: PostgresConfig, fork: Fork) -> Transactions:
    transactions = Transactions(fork.fork_lsn)
    first, *rest = fork.spans
    earlier = first.begin - min(first.begin % fork.segment_bytes, _LOOK_BACK_BYTES)
    for span in (replace(first, begin=earlier), *rest):
        command = waldump(pg, fork.path, span, fork.segment_bytes)
        await run(command, timeout_s=BULK_TIMEOUT_S, env=ENGLISH, on_line=transactions.take)
    return transactions


async def table_names(
    pg: PostgresConfig, system_id: str, relations: set[Relation]
) -> dict[Relation, str]:
    """`database.schema.table` for each that the local server can name: none if it is down."""
    names: dict[Relation, str] = {}
    if not relations:
        return names
    conninfo = await asyncio.to_thread(local_conninfo, pg)
    try:
        async with asyncio.timeout(_NAMING_TIMEOUT_S):
            async with await Connection.connect(conninfo) as connection:
                cursor = await connection.execute(
                    "SELECT CASE datname WHEN current_database() THEN ARRAY[oid, 0]"
                    " ELSE ARRAY[oid] END, datname FROM pg_database, pg_control_system()"
                    " WHERE datallowconn AND system_identifier::text = %s",
                    [system_id],
                )
                databases = await cursor.fetchall()
            for oids, database in databases:
                if inside := [relation for relation in relations if relation.database in oids]:
                    names |= await _names_in(conninfo, database, inside)
    except (TimeoutError, psycopg.Error):
        pass  # the caller shows numbers instead, and says so
    return names


async def _names_in(conninfo: str, database: str, relations: list[Relation]) -> dict[Relation, str]:
    names = {}
    async with await Connection.connect(conninfo, dbname=database) as connection:
        for relation in relations:
            keys = {"oid": relation.oid, "tablespace": relation.tablespace, "file": relation.file}
            if row := await (await connection.execute(_NAME, keys)).fetchone():
                names[relation] = f"{database}.{row[0]}"
    return names
