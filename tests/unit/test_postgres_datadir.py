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


MOUNTED = """
import subprocess, sys
from pathlib import Path
import pytest
from ha.postgres.datadir import Kind, inspect, move_aside
from ha.postgres.forks import make_room
from ha.postgres.programs import PostgresError
from tests.support.postgres import node_config

root = Path(sys.argv[1])
pg = node_config(root).postgres
for directory, size in ((root, "1m"), (pg.data_dir, "2m")):
    directory.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", directory], check=True)
(pg.data_dir / "base").mkdir()
(pg.data_dir / "base/table").write_bytes(bytes(1_000_000))
with pytest.raises(PostgresError, match="no room"):
    move_aside(pg, "diverged")
assert inspect(pg).kind is Kind.FOREIGN

(pg.data_dir / "base/table").write_bytes(bytes(500_000))
moved = move_aside(pg, "diverged")
assert (moved / "base/table").stat().st_size == 500_000
assert inspect(pg).kind is Kind.EMPTY

fork = root / "a/data.ha/forks/000001-timeline-1"
fork.mkdir(parents=True)
assert make_room(pg) == []
(root / "growth").write_bytes(bytes(420_000))
assert make_room(pg) == [moved.parent]
assert make_room(pg, needed_bytes=1 << 20) == [fork]
"""


def test_a_mount_point_is_copied_if_there_is_room_and_gives_way_to_the_database(tmp_path):
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private_mounts, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace of its own")
    command = [*private_mounts, sys.executable, "-c", MOUNTED, tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
