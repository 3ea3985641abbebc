"""Keeping and archiving an earlier primary's WAL, when the disk or the archive misbehaves."""

from dataclasses import replace

import pytest

from ha.core.actions import ArchiveWal, KeepWal
from ha.core.cluster import Archived
from ha.core.wal_files import NO_FILES, WalFiles, history_of
from ha.postgres import aside, spool
from ha.postgres.archiving import Archiving
from ha.postgres.backlog import Backlog
from ha.postgres.lsn import range_of
from ha.postgres.programs import PostgresError
from ha.postgres.server import Server
from ha.postgres.timelines import complete_histories, skip_to
from tests.process.test_postgres_rewind import fork

MB = 1 << 20


@pytest.fixture
async def successor(servers, archive):
    """A promoted server as its agent sees it, and the segments that it has inherited."""
    settings = archive.dcs()["postgresql"]
    archive.set(store="exit 1")
    a, b = await servers.pair(**settings)
    names = [
        a.sql("INSERT INTO t VALUES (0)", "SELECT pg_walfile_name(pg_switch_wal() - 1)")
        for _ in range(3)
    ]
    a.sql("INSERT INTO t VALUES (0)")
    await b.catch_up(a)
    await fork(a, b, "SELECT")
    b.sql("CHECKPOINT")
    archive.set()
    server = Server(b.config, lambda: None)
    await server.look()
    yield server, names, WalFiles.of(range_of(name, MB) for name in names)
    await server.session.close()
    await server.slot_session.close()


def account(files, since=0):
    end = files.ranges[-1][2]
    return Archived(2, end, end, since=since)


async def test_with_no_room_for_a_copy_the_segments_are_moved(successor, archive, monkeypatch):
    server, names, files = successor
    monkeypatch.setattr(aside, "reserve_bytes", lambda _: 1 << 60)
    assert (await Backlog(server).keep(KeepWal(account(files), files, 0))).held == files
    assert [path.name for path in spool.spooled(server.pg)] == names
    assert await Archiving(server).archive(ArchiveWal(files)) == files
    assert all((archive.path / name).stat().st_size == MB for name in names)


async def test_with_no_room_what_a_slot_needs_is_kept_and_archived_in_place(
    successor, archive, monkeypatch
):
    server, names, files = successor
    monkeypatch.setattr(aside, "reserve_bytes", lambda _: 1 << 60)
    monkeypatch.setattr("ha.postgres.backlog._NEEDED_FROM", "SELECT 1")
    server.config = replace(
        server.config, postgres=replace(server.pg, parameters={"wal_keep_size": "1MB"})
    )
    await Backlog(server).keep(KeepWal(account(files), files, 0))
    assert server.retention.kept_bytes > 3 * MB and not spool.spooled(server.pg)
    assert await Archiving(server).archive(ArchiveWal(files)) == files
    assert all((archive.path / name).exists() for name in names)


async def test_a_listed_segment_is_listed_again_when_etcd_has_lost_the_list(successor):
    server, _, files = successor
    backlog, afresh = Backlog(server), account(files, since=files.ranges[-1][2])
    await backlog.keep(KeepWal(account(files), files, 0))
    assert (await backlog.keep(KeepWal(afresh, NO_FILES, 0))).unlisted == files
    await backlog.keep(KeepWal(afresh, files, 0))
    assert not (await backlog.keep(KeepWal(afresh, NO_FILES, 0))).unlisted
    assert not spool.spooled(server.pg)


async def test_a_listed_segment_without_a_status_is_kept_from_the_archiver(successor):
    server, names, files = successor
    status = server.pg.data_dir / f"pg_wal/archive_status/{names[0]}.done"
    status.unlink()
    await Backlog(server).keep(KeepWal(account(files), files, 0))
    assert status.exists()


@pytest.mark.parametrize("held", [True, False])
async def test_half_a_segment_in_the_archive_closes_no_gap(successor, archive, held):
    server, names, _ = successor
    whole = (server.pg.data_dir / "pg_wal" / names[0]).read_bytes()
    action = ArchiveWal(WalFiles.of([range_of(names[0], MB)]), held)
    (archive.path / names[0]).write_bytes(whole[:4096])
    with pytest.raises(PostgresError):
        await Archiving(server).archive(action)
    (archive.path / names[0]).write_bytes(whole)
    assert await Archiving(server).archive(action) == action.files


async def test_a_placeholder_waits_while_the_archive_cannot_say_that_it_lacks_the_name(
    successor, archive
):
    server, _, _ = successor
    skip_to(server.pg, 4, 2, 5 * MB)
    (archive.path / "00000004.history").write_text("2\t0/500000\treal\n")
    archiving, action = Archiving(server), ArchiveWal(WalFiles.of([history_of(3)]))
    archive.set(fetch="exit 1")
    with pytest.raises(PostgresError, match="cannot tell"):
        await archiving.archive(action)
    archive.set()
    assert await archiving.archive(action) == action.files
    assert (archive.path / "00000003.history").exists()


async def test_a_clone_gets_the_histories_that_a_standby_behind_it_asks_for(servers):
    a, b = await servers.pair()
    c = await servers.standby(a, "c")
    await c.stop()
    await b.catch_up(a)
    await b.detach()
    skip_to(b.pg, 4, 1, b.lsn("pg_last_wal_replay_lsn"))
    await a.stop("immediate")
    await b.promote()
    for skipped in b.pg.data_dir.glob("pg_wal/0000000[23].history"):
        skipped.unlink()
    complete_histories(b.pg)
    await c.start(b)
    b.sql("INSERT INTO t VALUES (1)")
    await c.catch_up(b)
