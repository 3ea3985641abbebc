"""Real agents, ours and Patroni, sharing one host: each with its own ports and directories."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
import yaml

from lab.files import overlay
from tests.support.etcd import EtcdCluster
from tests.support.programs import free_port, postgres_bin_dir

BIN = Path(sys.executable).parent
# Quotes, blanks, a colon and a backslash must all stay text.
PASSWORD = "s3cr:et '\"\\ pw"
SHORT = {"ttl": 20, "loop_wait": 1, "retry_timeout": 3}


def eventually(condition, what="", timeout=40):
    deadline = time.monotonic() + timeout
    while True:
        with suppress(psycopg.OperationalError, OSError, KeyError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"not within {timeout} s: {what or condition}"
        time.sleep(0.05)


class Node:
    def __init__(self, cluster, name, agent, overrides):
        self.name, self.agent, self.cluster = name, agent, cluster
        self.home = cluster.directory / f"node{len(cluster.nodes)}"
        self.home.mkdir()
        self.data = self.home / "data dir"
        self.file = self.home / "node.yml"
        self.port, self.rest_port = free_port(), free_port()
        self.process = None
        users = {"superuser": "postgres", "replication": "repl", "rewind": "rewind"}
        self.config = {
            "scope": "demo",
            "name": name,
            "etcd3": {"hosts": [url.partition("//")[2] for url in cluster.etcd.config.urls]},
            "restapi": dict.fromkeys(("listen", "connect_address"), f"127.0.0.1:{self.rest_port}"),
            "bootstrap": {"dcs": cluster.dcs, "initdb": ["data-checksums"]},
            "postgresql": {
                **dict.fromkeys(("listen", "connect_address"), f"127.0.0.1:{self.port}"),
                "data_dir": str(self.data),
                "bin_dir": str(postgres_bin_dir()),
                "pgpass": str(self.home / "pgpass"),
                "basebackup": {"checkpoint": "fast"},
                "authentication": {
                    role: {"username": user, "password": PASSWORD} for role, user in users.items()
                },
                "parameters": {"unix_socket_directories": "", "shared_buffers": "16MB"},
                "pg_hba": [
                    "host all all 127.0.0.1/32 scram-sha-256",
                    "host replication repl 127.0.0.1/32 scram-sha-256",
                ],
            },
            "watchdog": {"mode": "off"},
        }
        self.edit(overlay(cluster.shared, overrides))

    def edit(self, changes):
        self.config = overlay(self.config, changes)
        self.file.write_text(yaml.safe_dump(self.config))

    def start(self, command=None, env=None):
        own = [BIN / "ha", "run"] if self.agent == "ha" else [BIN / "patroni"]
        with (self.home / "log").open("ab") as log:
            self.process = subprocess.Popen(
                command or [*own, self.file],
                stdout=log,
                stderr=log,
                env={**os.environ, "HOME": str(self.home), **(env or {})},
            )
        return self

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)

    @property
    def log(self):
        return (self.home / "log").read_text()

    @property
    def postmaster(self):
        return int((self.data / "postmaster.pid").read_text().split()[0])

    def connect(self, **options):
        login = {"user": "postgres", "password": PASSWORD, "connect_timeout": 3, **options}
        return psycopg.connect(host="127.0.0.1", port=self.port, autocommit=True, **login)

    def sql(self, statement):
        with self.connect() as connection:
            cursor = connection.execute(statement)
            return None if cursor.description is None else cursor.fetchall()

    def value(self, statement):
        return self.sql(statement)[0][0]

    def http(self, path, method="GET", body=None):
        data = None if body is None else json.dumps(body).encode()
        url = f"http://127.0.0.1:{self.rest_port}{path}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(urllib.request.Request(url, data, method=method), timeout=60) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as refusal:
            with refusal:
                return refusal.code, refusal.read().decode()

    def status(self):
        return json.loads(self.http("/patroni")[1])

    def passes(self, path):
        return self.http(path)[0] == 200

    def processes(self):
        """Those that this test started for this node: the agent, its guard and its PostgreSQL."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd() == str(self.data) or str(self.data) in process.cmdline():
                    found.append(process)
        return found

    def switch_to(self, other):
        order = {"leader": self.name, "candidate": other.name}
        status, text = self.http("/switchover", "POST", order)
        assert status == 200, text

    def hold_wal_senders(self):
        """What it writes from now on reaches no standby."""
        for (pid,) in self.sql("SELECT pid FROM pg_stat_replication"):
            os.kill(pid, signal.SIGSTOP)

    def lose_power(self):
        for process in self.processes():
            with suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:  # a held WAL sender sends no more
                    process.kill()
        self.destroy()
        eventually(lambda: not self.processes(), f"{self.name} is down")

    def destroy(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        for process in self.processes():
            with suppress(psutil.Error):
                # SIGQUIT lets a postmaster free its shared memory.
                process.send_signal(signal.SIGCONT)
                process.send_signal(signal.SIGQUIT)


class Agents:
    """A context manager. `shared` is laid over every node's file."""

    def __init__(self, directory, dcs=None, shared=None, **etcd):
        self.directory = directory
        self.dcs = overlay(SHORT, dcs or {})
        self.shared = shared or {}
        self.nodes = []
        self.etcd = EtcdCluster(directory / "etcd", **etcd)

    def __enter__(self):
        self.etcd.__enter__()
        return self

    def __exit__(self, *error):
        for node in self.nodes:
            node.destroy()
            if node.process:
                lines = dict.fromkeys(line[24:] for line in node.log.splitlines())  # no repeats
                print(f"--- {node.name}", *list(lines)[-80:], sep="\n")
        self.etcd.__exit__(*error)

    def add(self, name, agent="ha", **overrides):
        self.nodes.append(Node(self, name, agent, overrides))
        return self.nodes[-1]

    def start(self, *names, agent="ha"):
        """The first leads."""
        first = self.add(names[0], agent).start()
        eventually(lambda: first.passes("/primary") and first.status()["timeline"])
        others = [self.add(name, agent).start() for name in names[1:]]
        self.wait_whole()
        return first, *others

    def key(self, name):
        command = ["etcdctl", "--endpoints", self.etcd.config.urls[0], "get", "--print-value-only"]
        return subprocess.check_output([*command, f"/service/demo/{name}"], text=True).strip()

    def etcdctl(self, *arguments):
        command = ["etcdctl", "--endpoints", self.etcd.config.urls[0], *arguments]
        return subprocess.check_output(command, text=True)

    def json(self, name):
        return json.loads(self.key(name) or "{}")

    @property
    def voters(self):
        return sorted(filter(None, (self.json("sync").get("sync_standby") or "").split(",")))

    @property
    def running(self):
        return [node for node in self.nodes if node.process and node.process.poll() is None]

    def leader(self, other_than=None):
        def serving():
            name = self.key("leader")
            for node in self.running:
                if node.name == name and node is not other_than and node.passes("/primary"):
                    return not node.value("SELECT pg_is_in_recovery()") and node
            return None

        return eventually(serving, "a leader")

    def wait_whole(self, voters=None):
        """Until all others stream on the leader's timeline, and `voters` (all, by mode) vote."""
        leader = self.leader()
        standbys = [node for node in self.running if node is not leader]

        def streams(node):
            member, timeline = self.json(f"members/{node.name}"), leader.status()["timeline"]
            receiving = node.sql("SELECT 1 FROM pg_stat_wal_receiver WHERE status = 'streaming'")
            said = member["state"], member["replication_state"], member["timeline"]
            return receiving and said == ("running", "streaming", timeline)

        for node in standbys:
            eventually(lambda node=node: streams(node), f"{node.name} streams")
        if voters is None:
            mode = eventually(lambda: self.json("config")).get("synchronous_mode")
            voters = {"quorum": len(standbys), True: min(1, len(standbys))}.get(mode, 0)
        eventually(lambda: len(self.voters) == voters, f"{voters} voters")
        return leader

    def command(self, program, *arguments, status=0, node=None):
        file = (node or self.nodes[0]).file
        done = subprocess.run(
            [BIN / program, "-c", file, *arguments],
            capture_output=True,
            text=True,
            timeout=90,
            stdin=subprocess.DEVNULL,
            env={**os.environ, "COLUMNS": "200", "PAGER": "cat"},
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def ha(self, *arguments, **options):
        return self.command("ha", *arguments, **options)

    def patronictl(self, *arguments):
        return self.command("patronictl", *arguments)

    def configure(self, **changes):
        status, text = self.leader().http("/config", "PATCH", changes)
        assert status == 200, text
