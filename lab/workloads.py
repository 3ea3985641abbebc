"""Starts and stops a run's clients, and reads what they left in the database."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lab.bundled import images_dir
from lab.cluster import Cluster
from lab.errors import LabError
from lab.history import Event
from lab.host import ADMITTED, PSQL, Program, wait_until
from lab.production import TABLESPACE_DIR
from lab.provision import in_parallel

LONGEST_RUN_S = 4 * 3600  # clients stop by themselves, should the lab be killed
_LOAD_TIMEOUT_S = 1800
_SCRIPT_LIMIT_BYTES = 1 << 20
ID_RANGES = """
SELECT coalesce(json_agg(json_build_array(first, last) ORDER BY first), '[]') FROM (
  SELECT min(id) first, max(id) last
  FROM (SELECT id, id - row_number() OVER (ORDER BY id) run FROM lab_writes) ids GROUP BY run) runs
"""
# A session that still waits for a standby would keep its transaction busy.
_PREPARED = """
DO $$ BEGIN PERFORM pg_terminate_backend(pid, 5000) FROM pg_stat_activity
            WHERE application_name = 'lab-prepared'; END $$;
SELECT gid FROM pg_prepared_xacts WHERE gid LIKE 'lab-%'
"""


class Workloads:
    def __init__(self, cluster: Cluster, record: Callable[[Event], None]) -> None:
        self._cluster = cluster
        self._record = record
        self._programs: list[Program] = []
        self._on_nodes = ["probe"]
        self._residents: dict[tuple[str, str], Program] = {}

    def create_tables(self) -> None:
        """Returns once every standby has them, so that no failover can lose them."""
        cluster = self._cluster
        leader = cluster[cluster.leader]
        leader.sql((images_dir() / "workload.sql").read_text())
        if cluster.stand.production:
            if not leader.sql("SELECT oid FROM pg_tablespace WHERE spcname = 'lab_space'"):
                leader.sql(f"CREATE TABLESPACE lab_space LOCATION '{TABLESPACE_DIR}'")
            leader.sql((images_dir() / "production.sql").read_text())
        cluster.wait_replayed()

    def start(self, host: str, module: str, *arguments: str, user: str = "root") -> Program:
        command = ["python", "-m", f"lab.inside.{module}", *arguments]
        program = self._cluster[host].spawn(command, self._take, user)
        self._programs.append(program)
        return program

    def client(self, host: str, workload: str) -> Program:
        return self.start(host, "clients", str(LONGEST_RUN_S), workload, host)

    def keep_probing(self) -> None:
        """What runs on a node dies with its container, so this is called again after each heal."""

        def ensure(node: str) -> None:
            for workload in self._on_nodes:
                program = self._residents.get((node, workload))
                if not (program and program.running) and self._cluster[node].status == "running":
                    self._residents[node, workload] = self.client(node, workload)

        in_parallel(ensure, self._cluster.nodes)

    def production(self) -> None:
        if "production" not in self._on_nodes:
            self._on_nodes.append("production")
            self.keep_probing()
            self.client("client", "prepared")

    def commit_prepared(self, node: str) -> None:
        """Ends what the stopped clients left open, whether or not the node has a standby."""
        if "production" in self._on_nodes:
            host = self._cluster[node]
            local = {"PGOPTIONS": f"{ADMITTED['PGOPTIONS']} -c synchronous_commit=local"}
            commits = [f"--command=COMMIT PREPARED '{gid}'" for gid in host.sql(_PREPARED).split()]
            if commits:
                host.run(*PSQL, *commits, user="postgres", env=local)

    def _take(self, line: str) -> None:
        try:
            event = json.loads(line)
        except ValueError:
            event = {"kind": "error", "t": self._cluster.watch.now(), "text": f"A client: {line}"}
        self._record(event)

    def _pgbench(self, *arguments: str) -> list[str]:
        cluster = self._cluster
        login = ["env", f"PGHOST={cluster.leader}", "PGUSER=postgres", "PGPASSFILE=/etc/lab/pgpass"]
        return [*login, "pgbench", *arguments]

    def load_pgbench(self) -> None:
        cluster = self._cluster
        leader, scale = cluster[cluster.leader], str(cluster.stand.scale)
        if leader.sql("SELECT to_regclass('pgbench_branches')"):
            return
        initialize = self._pgbench("-i", "-q", "-I", "dtGvp", "-s", scale)
        said: deque[str] = deque(maxlen=1)
        program = cluster["client"].spawn(initialize, said.append)
        wait_until(lambda: not program.running, _LOAD_TIMEOUT_S, "pgbench did not load its tables")
        if not "".join(said).startswith("done in"):
            raise LabError(f"pgbench did not load its tables: {''.join(said)}")
        leader.sql("CHECKPOINT")
        cluster.wait_healthy(_LOAD_TIMEOUT_S)
        cluster.wait_replayed()

    def pgbench(self, clients: int, script: Path | None) -> None:
        """Against the present leader, until its sessions break."""
        arguments = ["-n", "-c", str(clients), "-T", str(LONGEST_RUN_S), "-P", "1"]
        if script:
            self._cluster["client"].put({"pgbench.sql": read_script(script)})
            arguments += ["-f", "/etc/lab/pgbench.sql"]
        said: list[str] = []

        def hear(line: str) -> None:
            said[:] = [*said[-5:], line]

        program = self._cluster["client"].spawn(self._pgbench(*arguments), hear)
        self._programs.append(program)
        program.wait(lambda: any(line.startswith("progress") for line in said))
        if not program.running:
            raise LabError(f"pgbench did not run: {' '.join(said)}")

    def throughput(self, clients: int, seconds: int) -> float:
        arguments = self._pgbench("-n", "-c", str(clients), "-T", str(seconds))
        output = self._cluster["client"].run(*arguments)
        return float(re.findall(r"tps = ([\d.]+)", output)[0])

    @contextmanager
    def suspended(self) -> Iterator[None]:
        # One that died with its container may have left its process id to something else.
        programs = [program for program in self._programs if program.running]
        try:
            in_parallel(lambda program: program.signal("STOP"), programs)
            yield
        finally:
            in_parallel(lambda program: program.signal("CONT"), programs)

    def ids_on(self, node: str) -> list[list[int]]:
        ranges: list[list[int]] = json.loads(self._cluster[node].sql(ID_RANGES))
        return ranges

    def stop(self) -> None:
        programs, self._programs = self._programs, []
        in_parallel(Program.stop, programs)


def read_script(path: Path) -> str:
    try:
        if path.stat().st_size > _SCRIPT_LIMIT_BYTES:
            raise LabError(f"{path} is larger than 1 MiB.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LabError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise LabError(f"{path} is not UTF-8 text: save it as UTF-8.") from error
    if "\0" in text or not text.strip():
        raise LabError(f"{path} is empty, or is not UTF-8 text.")
    return text
