"""A WAL archive in a directory, with a backup that can be restored from it."""

import os
import shutil
import subprocess

import psycopg

from tests.support.agents import PASSWORD, eventually
from tests.support.programs import free_port, postgres_bin_dir

ROWS = "SELECT array_agg(n ORDER BY n) FROM t"
# Small segments keep the tests short.
SMALL_WAL = {"bootstrap": {"initdb": ["data-checksums", {"wal-segsize": "1"}]}}


class Archive:
    """Its `archive_command` is the one from PostgreSQL's manual, which refuses a second copy."""

    def __init__(self, directory):
        self.home = directory
        self.path = directory / "archive"
        self.path.mkdir()
        self._hook = directory / "hook"
        self.set()

    def set(self, store="", fetch=""):
        """Shell commands that run before each copy."""
        draft = self._hook.with_suffix(".new")
        draft.write_text(f"store() {{ {store or ':'}; }}\nfetch() {{ {fetch or ':'}; }}\n")
        draft.replace(self._hook)

    def dcs(self, restore=True, **parameters):
        target = f"{self.path}/%f"
        store = f". {self._hook}; store; test ! -f {target} && cp %p {target}"
        parameters = {"archive_mode": "on", "archive_command": store, **parameters}
        fetch = {"restore_command": f". {self._hook}; fetch; cp {target} %p"} if restore else {}
        return {"postgresql": {"parameters": parameters, "recovery_conf": fetch}}

    def back_up(self, node):
        login = ["--host=127.0.0.1", f"--port={node.port}", "--username=repl"]
        command = [postgres_bin_dir() / "pg_basebackup", *login, "-cfast", "-N", "-Xnone"]
        env = {**os.environ, "PGPASSWORD": PASSWORD}
        subprocess.run([*command, "-D", self.home / "backup"], env=env, check=True, timeout=60)

    def wait_complete(self, cluster):
        """Until the leader's WAL so far is archived, and nothing is left over from others."""
        leader = cluster.leader()
        last = leader.value("SELECT pg_walfile_name(pg_switch_wal() - 1)")
        woken = "SELECT pg_reload_conf()"  # after failures the archiver sleeps for a minute
        eventually(lambda: leader.sql(woken) and (self.path / last).exists(), "the last segment")
        eventually(lambda: not cluster.key("unarchived"), "an empty /unarchived")

    def restored_rows(self):
        data, port = self.home / "restored", free_port()
        shutil.rmtree(data, ignore_errors=True)
        shutil.copytree(self.home / "backup", data)
        (data / "recovery.signal").touch()
        (data / "pg_hba.conf").write_text("host all all 127.0.0.1/32 trust\n")
        (data / "postgresql.conf").write_text(
            f"port={port}\nlisten_addresses='127.0.0.1'\nunix_socket_directories=''\n"
            f"hot_standby=off\nfsync=off\nrestore_command='cp {self.path}/%f %p'\n"
        )

        def rows():
            with psycopg.connect(host="127.0.0.1", port=port, user="postgres") as session:
                return session.execute(ROWS).fetchone()

        with subprocess.Popen([postgres_bin_dir() / "postgres", "-D", data]) as server:
            try:
                return eventually(rows, "the restore")[0]
            finally:
                server.terminate()


def write_segments(node, numbers):
    """One row, and one segment, for each number."""
    for number in numbers:
        node.sql(f"INSERT INTO t VALUES ({number})")
        node.sql("SELECT pg_switch_wal()")
