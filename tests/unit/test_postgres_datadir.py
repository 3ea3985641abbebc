import subprocess
import sys
from pathlib import Path

import pytest

from ha.postgres.aside import moved_aside
from ha.postgres.datadir import (
    Kind,
    begin_filling,
    inspect,
    move_aside,
    read_dynamic,
    recall,
    remember,
    write_dynamic,
)
from ha.postgres.forks import make_room
from ha.postgres.programs import PostgresError
from ha.postgres.statedir import state_dir
from tests.support.postgres import node_config


@pytest.fixture
def pg(tmp_path):
    return node_config(tmp_path).postgres


def put(path, text="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_kinds_of_directory(pg):
    assert inspect(pg).kind is Kind.EMPTY
    assert not write_dynamic(pg, {"ttl": 30})
    begin_filling(pg, "clone")
    assert inspect(pg).kind is Kind.EMPTY
    put(pg.data_dir / "base")
    assert inspect(pg).kind is Kind.INCOMPLETE
    move_aside(pg, "interrupted")
    put(pg.data_dir / "PG_VERSION", "15")
    assert inspect(pg).kind is Kind.FOREIGN
    assert write_dynamic(pg, {"ttl": 30})
    assert read_dynamic(pg) == {"ttl": 30}
    put(pg.data_dir / "global/pg_control", "x" * 8192)
    with pytest.raises(PostgresError, match="pg_control"):
        inspect(pg)


def test_two_directories_are_kept_and_failed_copies_do_not_push_them_out(pg, tmp_path):
    for turn in "123":
        put(pg.data_dir / "turn", turn)
        put(tmp_path / "wal/segment", turn)
        (pg.data_dir / "pg_wal").symlink_to(tmp_path / "wal")
        assert (move_aside(pg, "../a reason") / "pg_wal/segment").read_text() == turn
    for turn in "456":
        begin_filling(pg, "clone")
        put(pg.data_dir / "turn", turn)
        move_aside(pg, "interrupted")
    assert [(home / "data/turn").read_text() for home in moved_aside(pg)] == ["6", "2", "3"]
    assert sorted(path.read_text() for path in tmp_path.glob("wal.ha/*/segment")) == ["2", "3"]


def test_a_linked_data_directory_keeps_its_link_and_its_memory(pg, tmp_path):
    put(tmp_path / "disk/real/file")
    pg.data_dir.parent.mkdir()
    pg.data_dir.symlink_to(tmp_path / "disk/real")
    remember(pg, {"members": ["a"]})
    assert move_aside(pg, "diverged").is_relative_to(tmp_path / "disk/real.ha")
    assert pg.data_dir.is_symlink()
    assert inspect(pg).kind is Kind.EMPTY
    assert recall(pg) == {"members": ["a"]}
    put(state_dir(pg) / "memory.json", "{torn")
    assert recall(pg) == {}


def test_a_parent_that_is_not_writable(pg, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    put(pg.data_dir / "file")
    pg.data_dir.parent.chmod(0o500)
    moved = move_aside(pg, "diverged")
    pg.data_dir.parent.chmod(0o700)
    assert moved.is_relative_to(tmp_path / "home")
    assert moved_aside(pg) == [moved.parent]


def test_an_interrupted_move_is_completed_in_the_same_place(pg):
    put(pg.data_dir / "a")
    put(pg.data_dir / "b/file")
    (pg.data_dir / "b").chmod(0o500)  # a directory must be writable to change its parent
    with pytest.raises(PostgresError, match="cannot move"):
        move_aside(pg, "first")
    assert inspect(pg).kind is Kind.INCOMPLETE
    assert make_room(pg, needed_bytes=1 << 60) == []
    (pg.data_dir / "b").chmod(0o700)
    assert sorted(path.name for path in move_aside(pg, "second").iterdir()) == ["a", "b"]


PRELUDE = """
import asyncio, shutil, subprocess, sys
from pathlib import Path
from types import SimpleNamespace
import pytest
from ha.config.model import Method
from ha.postgres.aside import moved_aside
from ha.postgres.clone import NoRoom, clone
from ha.postgres.datadir import Kind, inspect, move_aside
from ha.postgres.forks import make_room, save_fork, saved_forks
from ha.postgres.lsn import Span
from ha.postgres.programs import PostgresError
from tests.support.postgres import node_config, script

outside = Path(sys.argv[1])
root = outside / "disk"
pg = node_config(root).postgres

def mount(directory, *options):
    directory.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", *options, directory], check=True)

def fill(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))

mount(root, "-t", "tmpfs", "-o", "size=1m", "none")
"""

MOUNTED = """
mount(pg.data_dir, "-t", "tmpfs", "-o", "size=2m", "none")
fill(pg.data_dir / "base/table", 1_000_000)
with pytest.raises(PostgresError, match="no room"):
    move_aside(pg, "diverged")
assert inspect(pg).kind is Kind.FOREIGN

fill(pg.data_dir / "base/table", 500_000)
moved = move_aside(pg, "diverged")
assert (moved / "base/table").stat().st_size == 500_000
assert inspect(pg).kind is Kind.EMPTY

fork = root / "a/data.ha/forks/000001-timeline-1"
fork.mkdir(parents=True)
fill(fork.with_name("draft") / "segment", 1)
assert make_room(pg) == []
fill(root / "growth", 420_000)
assert make_room(pg) == [fork.with_name("draft"), moved.parent]
assert make_room(pg, needed_bytes=1 << 20) == [fork]
"""

BOUND = """
fill(root / "volume/base/table", 600_000)
mount(pg.data_dir, "--bind", root / "volume")
with pytest.raises(PostgresError, match="no room"):
    move_aside(pg, "diverged")
assert inspect(pg).kind is Kind.FOREIGN
"""

MOUNTED_WAL = """
fill(pg.data_dir / "base/table", 1000)
mount(pg.data_dir / "pg_wal", "-t", "tmpfs", "-o", "size=1m", "none")
fill(pg.data_dir / "pg_wal/segment", 2000)
moved = move_aside(pg, "diverged")
assert [(moved / name).stat().st_size for name in ("base/table", "pg_wal/segment")] == [1000, 2000]
assert inspect(pg).kind is Kind.EMPTY

# Like pg_basebackup, it takes only an empty directory.
copy = script(
    outside / "copy",
    'for word; do case $word in --pgdata=*) to=${word#*=};; esac; done; mkdir "$to" && cd "$to" '
    "&& mkdir global pg_wal && touch global/pg_control pg_wal/new",
)
asyncio.run(clone(node_config(root, bin_names={"pg_basebackup": copy}), "postgres://127.0.0.1:1"))
assert (pg.data_dir / "pg_wal").is_mount() and (pg.data_dir / "pg_wal/new").exists()
assert (pg.data_dir / "global/pg_control").exists()
"""

HALF_COPIED = """
from ha.postgres.statedir import mark
mount(pg.data_dir, "-t", "tmpfs", "-o", "size=2m", "none")
fill(pg.data_dir / "base/table", 600_000)
mark(pg, "move", (), "000001-diverged")
fill(root / "a/data.ha/aside/000001-diverged/data/base/table", 500_000)
for top in (pg.data_dir, root / "a/data.ha/aside/000001-diverged/data"):
    (top / "pg_tblspc").mkdir()
    (top / "pg_tblspc/16384").symlink_to(outside / "space")
assert (move_aside(pg, "diverged") / "base/table").stat().st_size == 600_000
"""

CLONE = """
for size in (100_000, 500_000):
    fill(pg.data_dir / "table", size)
    newest = move_aside(pg, "diverged").parent
copy = script(
    outside / "copy",
    f"echo >>{outside}/runs; cd {pg.data_dir}; mkdir global; touch global/pg_control; "
    "head -c 600000 /dev/zero >table || eval $1",
)
config = node_config(root, clone_methods=(Method("copy", (copy, sys.argv[2]), no_leader=True),))
for _ in range(4):
    with pytest.raises(PostgresError) as caught:
        asyncio.run(asyncio.wait_for(clone(config, None), 10))
    assert inspect(pg).kind is Kind.EMPTY
assert caught.type is NoRoom and f"did not fit in {pg.data_dir}" in str(caught.value)
assert len((outside / "runs").read_text()) <= 2  # a second has the room of the older directory
assert moved_aside(pg) == [newest]

shutil.rmtree(newest)
asyncio.run(clone(config, None))
assert (pg.data_dir / "table").stat().st_size == 600_000
"""

FORK = """
fill(pg.data_dir / "table", 500_000)
kept = move_aside(pg, "diverged").parent
written = []
wal = SimpleNamespace(
    pg=pg,
    control=SimpleNamespace(system_id="1", segment_bytes=1 << 17),
    directory=outside,
    holder=lambda past, start: start >= past[-1].end - present,
    read=lambda past, begin, end: written.append(begin) or bytes(end - begin),
)
past = [Span(1, 0, 1 << 30)]

present = 1 << 20
with pytest.raises(PostgresError, match="no room for 1 MB of forked WAL"):
    save_fork(wal, past, 0)
assert (written, moved_aside(pg)) == ([], [kept])

present = 1 << 17  # the rest of the gigabyte was recycled, and needs no room
small = save_fork(wal, past, 0)
assert (saved_forks(pg), moved_aside(pg)) == ([small], [kept])

present = 5 << 17
assert [small, save_fork(wal, past, 8)] == saved_forks(pg)
assert moved_aside(pg) == []
"""


@pytest.fixture
def on_a_small_disk(tmp_path):
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private_mounts, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace of its own")

    def run(code, *arguments):
        command = [*private_mounts, sys.executable, "-c", PRELUDE + code, tmp_path, *arguments]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[2])

    return run


def test_a_mount_point_is_copied_if_there_is_room_and_gives_way_to_the_database(on_a_small_disk):
    on_a_small_disk(MOUNTED)


def test_a_pg_wal_that_is_a_mount_point_is_emptied_and_filled_again(on_a_small_disk):
    on_a_small_disk(MOUNTED_WAL)


def test_a_bind_mount_needs_room_for_its_copy_too(on_a_small_disk):
    on_a_small_disk(BOUND)


def test_an_interrupted_copy_needs_room_only_for_the_rest(on_a_small_disk):
    on_a_small_disk(HALF_COPIED)


@pytest.mark.parametrize(
    "when_full",
    ["false", "until false; do cat /dev/zero >>table; sleep 0.05; done"],
    ids=["fails", "persists"],
)
def test_a_clone_that_does_not_fit_waits_for_more_room(on_a_small_disk, when_full):
    on_a_small_disk(CLONE, when_full)


def test_a_fork_is_saved_only_where_it_fits_and_deletes_nothing_in_vain(on_a_small_disk):
    on_a_small_disk(FORK)
