import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from psycopg.conninfo import conninfo_to_dict

from ha.config.model import Login
from ha.postgres.conf import Replication, read_replication, write_configuration
from ha.postgres.confsyntax import parse_line, read_settings, render
from ha.postgres.conninfo import local_conninfo, primary_conninfo, program_login, write_pgpass
from ha.postgres.programs import PostgresError
from tests.support.postgres import node_config

STREAMING = Replication("host=127.0.0.2 application_name='it\\'s'", "b", True, 'ANY 1 ("a",c)')
ARCHIVE = {"restore_command": "cp /archive/%f %p", "recovery_min_apply_delay": "1h"}


@pytest.fixture
def pg(tmp_path):
    pg = node_config(tmp_path).postgres
    pg.data_dir.mkdir(parents=True)
    (pg.data_dir / "postgresql.conf").write_bytes(b"work_mem = 9MB # caf\xe9\n")
    return pg


def in_force(pg):
    return read_settings(pg.config_dir / "postgresql.conf")


def test_the_original_becomes_the_base_once_and_a_repeat_touches_nothing(pg):
    assert write_configuration(pg, Replication())
    assert write_configuration(pg, STREAMING)
    assert (pg.data_dir / "postgresql.base.conf").read_bytes() == b"work_mem = 9MB # caf\xe9\n"
    before = {path: path.stat().st_ino for path in pg.data_dir.iterdir()}
    assert not write_configuration(pg, STREAMING)
    assert before == {path: path.stat().st_ino for path in pg.data_dir.iterdir()}
    assert in_force(pg)["work_mem"] == "9MB"


@pytest.mark.parametrize(("directory", "file"), [(0o700, 0o600), (0o750, 0o640)])
def test_the_group_may_read_the_files_only_if_it_may_read_the_data(pg, directory, file):
    pg.data_dir.chmod(directory)
    write_configuration(pg, STREAMING)
    assert (pg.data_dir / "postgresql.conf").stat().st_mode & 0o777 == file


def test_a_lost_base_file_comes_from_its_backup_and_never_includes_itself(pg):
    write_configuration(pg, STREAMING)
    (pg.data_dir / "postgresql.base.conf").unlink()
    write_configuration(pg, STREAMING)
    assert in_force(pg)["work_mem"] == "9MB"
    for base in pg.data_dir.glob("postgresql.base.conf*"):
        base.unlink()
    write_configuration(pg, STREAMING)
    assert "work_mem" not in in_force(pg)


def test_custom_conf_takes_the_place_of_the_base_file(pg, tmp_path):
    (tmp_path / "it's.conf").write_text("work_mem = 5MB")
    write_configuration(replace(pg, custom_conf=tmp_path / "it's.conf"), STREAMING)
    assert in_force(pg)["work_mem"] == "5MB"
    assert not (pg.data_dir / "postgresql.base.conf").exists()


@pytest.mark.parametrize("recovery_conf", [{}, ARCHIVE])
@pytest.mark.parametrize("wanted", [Replication(), STREAMING, Replication("", "", False, "")])
def test_what_was_written_is_read_back(pg, wanted, recovery_conf):
    pg = replace(pg, recovery_conf=recovery_conf)
    write_configuration(pg, wanted)
    assert read_replication(pg) == wanted


def test_neither_the_base_file_nor_alter_system_can_undo_a_seal(pg):
    hostile = ARCHIVE | {
        "Primary_Conninfo": "host=127.0.0.3",
        "synchronous_standby_names": "",
        "restart_after_crash": "on",
    }
    (pg.data_dir / "postgresql.conf").write_text(render(hostile))
    sealed = Replication(restore=False, standby_names="a")
    write_configuration(pg, sealed)
    (pg.data_dir / "postgresql.auto.conf").write_text(render(hostile | {"work_mem": "1MB"}))
    assert read_replication(pg) == Replication("host=127.0.0.3", "", True, "")
    assert write_configuration(pg, sealed)
    assert read_replication(pg) == sealed
    assert (pg.data_dir / "postgresql.auto.conf").read_text() == "work_mem = '1MB'\n"
    assert in_force(pg)["recovery_min_apply_delay"] == "1h"
    write_configuration(pg, replace(sealed, delay=False))
    assert in_force(pg)["recovery_min_apply_delay"] == "0"
    assert in_force(pg)["restart_after_crash"] == "off"


def test_quick_retries_are_only_a_default_and_spare_the_archive(pg):
    write_configuration(pg, STREAMING)
    assert in_force(pg)["wal_retrieve_retry_interval"] == "100ms"
    write_configuration(replace(pg, recovery_conf=ARCHIVE), STREAMING)
    assert "wal_retrieve_retry_interval" not in in_force(pg)
    (pg.data_dir / "postgresql.base.conf").write_text("wal_retrieve_retry_interval = 3s")
    write_configuration(pg, STREAMING)
    assert in_force(pg)["wal_retrieve_retry_interval"] == "3s"


def test_a_file_in_patronis_layout_is_understood(pg):
    (pg.data_dir / "conf.d").mkdir()
    (pg.data_dir / "conf.d/1.conf").write_text("synchronous_standby_names a  # bare\r\n")
    (pg.data_dir / "postgresql.base.conf").write_text("include_dir 'conf.d'\n")
    (pg.data_dir / "postgresql.conf").write_text(
        "include 'postgresql.base.conf'\n\n# primary_slot_name = 'old'\n"
        "primary_conninfo = 'user=r application_name=''b 1'''\nprimary_slot_name = 'b_1'\n"
    )
    assert read_replication(pg) == Replication("user=r application_name='b 1'", "b_1", True, "a")


def test_access_rules_are_overwritten_only_when_configured(pg):
    hba = pg.data_dir / "pg_hba.conf"
    hba.write_text("local all all peer\n")
    write_configuration(pg, STREAMING)
    assert hba.read_text() == "local all all peer\n"
    assert write_configuration(replace(pg, pg_hba=("local all all reject",)), STREAMING)
    assert hba.read_text().splitlines()[1:] == ["local all all reject"]


def test_any_value_stays_one_setting():
    chance = random.Random(1)
    for _ in range(2000):
        value = "".join(chance.choices("'\\\n\r#= n0é\"\t", k=chance.randrange(9)))
        line, rest = render({"a.b": value}).split("\n", 1)
        assert (parse_line(line), rest) == (("a.b", value), "")
    for bad in ({"a = 1\nb": ""}, {"a": "\0"}):
        with pytest.raises(PostgresError):
            render(bad)


FULL_DISK = """
import os, sys
from pathlib import Path
from ha.postgres.conf import Replication, read_replication, write_configuration
from ha.postgres.datadir import recall, remember, write_dynamic
from tests.support.postgres import node_config

pg = node_config(Path(sys.argv[1])).postgres
write_configuration(pg, Replication())
remember(pg, {})
hog = os.open(pg.data_dir / "PG_VERSION", os.O_WRONLY | os.O_CREAT)
for turn in range(5):
    try:
        while True:
            os.write(hog, bytes(4096))
    except OSError:
        pass
    wanted = Replication(slot=f"slot_{turn}")
    assert write_configuration(pg, wanted) and read_replication(pg) == wanted
    assert remember(pg, {"turn": turn}) and recall(pg) == {"turn": turn}
    assert not remember(pg, {"large": "x" * 200_000}) and recall(pg) == {"turn": turn}
"""


def test_configuration_and_memory_can_be_written_on_a_full_disk(tmp_path):
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private_mounts, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace of its own")
    mount = 'mount -t tmpfs -o size=512k none "$3" && exec "$1" -c "$2" "$3"'
    command = [*private_mounts, "sh", "-c", mount, "sh", sys.executable, FULL_DISK, tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])


def test_passwords_stay_out_of_what_other_programs_are_given(pg):
    login = Login("rep:l", "se\\cret", {"sslmode": "require", "sslpassword": "key-secret"})
    pg = replace(pg, replication=login, rewind=Login("rewinder"))
    url = "postgres://intruder:x@[::1]:6000/db?sslmode=disable"
    conninfo, env = program_login(pg, login, url)
    assert "cret" not in conninfo + "".join(env.values())
    assert "cret" not in primary_conninfo(pg, "b", url)
    assert pg.pgpass.read_text() == "*:*:*:rep\\:l:se\\\\cret\n"
    assert pg.pgpass.stat().st_mode & 0o777 == 0o600
    streaming = conninfo_to_dict(primary_conninfo(pg, "it's b", url))
    assert "password" not in streaming
    expected = {"host": "::1", "port": "6000", "user": "rep:l", "sslmode": "require"}
    assert streaming.items() >= (expected | {"application_name": "it's b"}).items()
    with pytest.raises(PostgresError, match="line break"):
        write_pgpass(replace(pg, rewind=Login("r", "a\nb")))
    with pytest.raises(PostgresError, match="conn_url"):
        primary_conninfo(pg, "b", "postgres://127.0.0.1:port/db")


@pytest.mark.parametrize(
    ("listen", "host"),
    [
        (("*",), "127.0.0.1"),
        (("::",), "::1"),
        (("127.0.0.5",), "127.0.0.5"),
        (("127.0.0.5", "127.0.0.1"), "127.0.0.1"),
    ],
)
def test_the_local_session_prefers_loopback(pg, listen, host):
    assert conninfo_to_dict(local_conninfo(replace(pg, listen_hosts=listen)))["host"] == host
