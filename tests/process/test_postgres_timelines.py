"""Rejoining where the WAL at hand is not one plain run on one timeline."""

import os
import shutil
import signal

import pytest

from ha.postgres.conf import Replication, write_configuration
from ha.postgres.control import read_control
from ha.postgres.divergence import ask_source, diverged
from ha.postgres.lsn import segment_name
from ha.postgres.postmaster import Postmaster
from ha.postgres.rewind import RewindImpossible, rewind
from ha.postgres.wal import LocalWal
from tests.process.test_postgres_preconditions import FILL
from tests.process.test_postgres_rewind import assert_follows, end_of_wal, fork
from tests.support.postgres import until

SEGMENT_BYTES = 1 << 20


def segment(server, timeline, lsn):
    return server.pg.data_dir / "pg_wal" / segment_name(timeline, lsn, SEGMENT_BYTES)


def overwrite(path, lsn, data):
    with path.open("r+b") as file:
        file.seek(lsn % SEGMENT_BYTES)
        file.write(data)


async def replay_what_is_there(server):
    server.follow(None)
    server.postmaster = await Postmaster.launch(server.pg, standby=True)
    await until(lambda: not (server.pg.data_dir / "backup_label").exists())
    await until(server.postmaster.replay_sleeps)


async def test_a_rewound_node_does_not_replay_its_fork_while_the_new_wal_is_away(servers, tmp_path):
    a, b = await servers.pair()
    a.sql("CREATE TABLE untouched AS SELECT 1 id", "CHECKPOINT")
    await b.catch_up(a)
    await fork(a, b, "DROP TABLE untouched")
    b.sql(FILL, "CHECKPOINT")
    switch = (await ask_source(LocalWal(a.pg), b.url)).past[-1].begin
    # The primary has recycled the segment in which its timeline began. The archive has it.
    archived = shutil.move(segment(b, 2, switch), tmp_path)
    segment(b, 1, switch).unlink()
    await rewind(a.pg, b.url)
    wal = LocalWal(a.pg)
    reach = await wal.reach((await ask_source(wal, b.url)).past, wal.control.redo_lsn)
    await replay_what_is_there(a)
    await a.stop("immediate")
    shutil.copy(archived, segment(a, 2, switch))
    await assert_follows(a, b)
    assert a.sql("SELECT id FROM untouched") == 1
    assert reach == switch


async def test_damaged_wal_is_found_before_crash_recovery_hides_it(servers):
    a, b = await servers.pair()
    c = await servers.standby(a, "c")
    await b.detach()
    a.sql(FILL)
    damaged = a.lsn("pg_current_wal_insert_lsn") - 100_000
    a.sql(FILL, "CREATE TABLE gone ()", "DROP TABLE gone")  # a drop raises the recovery point
    await c.catch_up(a)
    await c.stop("immediate")
    await b.promote()
    overwrite(segment(c, 1, damaged), damaged, b"damage")
    before = read_control(c.pg)
    with pytest.raises(RewindImpossible):
        await rewind(c.pg, b.url)
    # Afterwards nothing on disk would tell, if the agent died before it had looked.
    assert read_control(c.pg) == before


async def test_a_primary_that_crashed_while_it_admitted_no_client_is_rewound(servers):
    a, b = await servers.pair()
    await fork(a, b, "INSERT INTO t VALUES (100)")
    write_configuration(a.pg, Replication(gated=True))
    await rewind(a.pg, b.url)
    await assert_follows(a, b)


async def test_wal_that_ends_with_its_segment_is_compared_too(servers):
    a, b = await servers.pair()
    restored = await servers.primary("restored")
    restored.sql("CREATE TABLE u (id int)", "SELECT pg_switch_wal()", FILL)
    a.sql("SELECT pg_switch_wal()")
    await b.catch_up(a)
    await b.stop("immediate")
    if await end_of_wal(b.pg) % SEGMENT_BYTES:
        pytest.skip("the server wrote a record of its own meanwhile")
    assert not await diverged(b.pg, a.url)
    assert await diverged(b.pg, restored.url)


async def test_a_rewound_node_that_stops_before_it_is_consistent_goes_on(servers):
    a, b = await servers.pair()
    await fork(a, b, "INSERT INTO t VALUES (100)")
    b.sql("CHECKPOINT")
    copied = b.lsn("pg_current_wal_insert_lsn")
    b.sql("INSERT INTO t VALUES (3)")
    await rewind(a.pg, b.url)
    # A busy source writes on after pg_rewind has copied its WAL.
    overwrite(segment(a, 2, copied), copied, bytes(-copied % SEGMENT_BYTES))
    await replay_what_is_there(a)
    await a.stop("immediate")
    assert await rewind(a.pg, b.url) is None
    await assert_follows(a, b)


async def test_a_standby_whose_last_checkpoint_is_on_an_earlier_timeline_is_rewound(servers):
    a, b = await servers.pair()
    c = await (await servers.stopped("c")).start(a)
    await c.catch_up(a)
    await a.stop()
    # The first checkpoint after a promotion is spread over minutes.
    [checkpointer] = b.postmaster._titled("checkpointer")
    os.kill(checkpointer, signal.SIGSTOP)
    await b.promote()
    for standby in (await a.start(b), c):
        standby.follow(b)
        await standby.catch_up(b)
    await a.detach()
    b.sql("INSERT INTO t VALUES (100)")
    await c.catch_up(b)
    await c.stop()
    await b.stop("immediate")
    await a.promote()
    control = read_control(c.pg)
    assert (control.checkpoint_timeline, control.timeline) == (1, 2)
    await rewind(c.pg, a.url)
    await assert_follows(c, a)


@pytest.mark.parametrize("parent", [1, 2])
async def test_a_delayed_standby_gives_up_a_later_timeline_that_it_never_replayed(servers, parent):
    a, b = await servers.pair()
    c = await servers.stopped("c", recovery_conf={"recovery_min_apply_delay": "1h"})
    await c.start(a)
    await a.stop()
    await b.promote()
    b.sql("INSERT INTO t VALUES (1)")
    if parent == 2:
        await a.start(b)
        await a.catch_up(b)
        await a.detach()
    b.sql("INSERT INTO t VALUES (100)")
    await b.stop()
    await c.stop()
    for path in (b.pg.data_dir / "pg_wal").glob("00000002*"):
        shutil.copy(path, c.pg.data_dir / "pg_wal")
    if parent == 1:
        shutil.copy(b.pg.data_dir / "pg_wal/00000002.history", a.pg.data_dir / "pg_wal")
        a.postmaster = await Postmaster.launch(a.pg, standby=True, timeline=1)
        await until(a._answers)
    await a.promote()
    before = read_control(c.pg)
    assert (await rewind(c.pg, a.url)).timeline == 2
    assert read_control(c.pg) == before
    c.change(recovery_conf={})
    await assert_follows(c, a)


@pytest.mark.parametrize("reused", [False, True], ids=["number skipped", "number reused"])
async def test_the_history_of_a_promotion_that_came_to_nothing_is_not_followed(servers, reused):
    a, b = await servers.pair()
    c = await (await servers.stopped("c")).start(a)
    await c.catch_up(a)
    dead_end = f"1\t{c.sql('SELECT pg_last_wal_replay_lsn()::text')}\tno recovery target\n"
    await c.stop("immediate")
    a.sql(FILL, "INSERT INTO t VALUES (1)")
    await b.catch_up(a)
    await a.stop()
    for server in [c] if reused else [b, c]:
        (server.pg.data_dir / "pg_wal/00000002.history").write_text(dead_end)
    await b.promote()
    assert await rewind(c.pg, b.url) is None
    await assert_follows(c, b)
