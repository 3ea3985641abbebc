"""A running lab cluster."""

import json
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from docker import DockerClient
from docker.errors import APIError

from ha import __version__
from lab import provision
from lab.engine import LABEL, connect
from lab.errors import LabError
from lab.files import DATA_DIR, overlay
from lab.host import CommandFailed, Host, wait_until
from lab.images import ensure_image
from lab.present import Present
from lab.provision import in_parallel
from lab.stand import Stand
from lab.watch import Watch

_START_TIMEOUT_S = 180
_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,40}")
# On an idle primary the flushed WAL may end within a record, which no standby can replay.
_FLUSHED_RECORD = """
SET synchronous_commit = local; SELECT pg_logical_emit_message(true, 'lab', '') - '0/0'
"""


class Cluster:
    """Use `Cluster.temporary` in a `with` block, or `create` and `attach` for a lasting one."""

    def __init__(self, docker: DockerClient, name: str) -> None:
        networks = docker.api.networks(filters={"label": f"{LABEL}={name}"})
        found = next((network for network in networks if network["Name"] == name), None)
        if found is None:
            raise LabError(f"No lab named {name!r} is up: start one with `lab up`.")
        self.docker = docker
        self.name = name
        self.stand = Stand(**json.loads(found["Labels"][f"{LABEL}.stand"]))
        self.nodes = self.stand.node_names
        addresses = provision.addresses(self.stand, found["IPAM"]["Config"][0]["Subnet"])
        listed = docker.containers.list(True, filters={"label": f"{LABEL}={name}"}, sparse=True)
        named = {c.attrs["Names"][0].removeprefix(f"/{name}-"): c for c in listed}
        self.hosts = {n: Host(n, addresses[n], named[n]) for n in addresses if n in named}

    @classmethod
    def attach(cls, name: str) -> "Cluster":
        return cls(connect(), name)

    @classmethod
    def create(
        cls, name: str, stand: Stand, port: int | None = None, say: Callable[[str], None] = print
    ) -> "Cluster":
        """Returns it healthy, or leaves nothing. A `port`, 0 for any, adds HAProxy."""
        if not _NAME.fullmatch(name):
            raise LabError(f"{name!r} cannot name a lab: use letters, digits, '.', '_' and '-'.")
        docker = connect()
        port = 0 if port is None and stand.proxy else port
        if docker.api.networks(filters={"label": f"{LABEL}={name}"}):
            raise LabError(f"A lab named {name!r} is already up: use it, or run `lab down`.")
        image = ensure_image(
            docker, postgres=stand.postgres, patroni=stand.patroni, ha_from=stand.ha_from, say=say
        )
        say(f"Starting 3 etcd and {len(stand.node_names)} PostgreSQL under {stand.agent}")
        try:
            provision.create(docker, name, stand, image, port)
            cluster = cls(docker, name)
            cluster._start(port)
        except BaseException:
            provision.remove(docker, name)
            raise
        return cluster

    @classmethod
    @contextmanager
    def temporary(
        cls, stand: Stand, port: int | None = None, say: Callable[[str], None] = print
    ) -> Iterator["Cluster"]:
        cluster = cls.create(f"lab-{secrets.token_hex(3)}", stand, port, say)
        try:
            yield cluster
        finally:
            cluster.remove()

    def _start(self, port: int | None) -> None:
        first = [*self.stand.etcd_names, "client"] if self.stand.tls else list(self.hosts)
        try:
            in_parallel(lambda name: self[name].container.start(), first)
            if self.stand.tls:
                self._require_etcd_password()
            in_parallel(lambda name: self[name].container.start(), self.hosts.keys() - set(first))
        except APIError as error:
            if port and re.search("already (in use|allocated)", str(error.explanation)):
                raise LabError(
                    f"Port {port} or {port + 1} is taken: choose another with --port."
                ) from error
            raise
        try:
            self.wait_healthy(_START_TIMEOUT_S)
        except LabError as error:
            said = self[self.nodes[0]].container.logs(tail=8).decode(errors="replace")
            raise LabError(f"{error} {self.nodes[0]} last said:\n{said}") from None
        if port is not None:
            leads = "pg_isready -q -h proxy -U postgres"
            wait_until(lambda: self["client"].succeeds(leads), 30, "HAProxy found no primary")

    def wait_for_etcd(self, login: bool = True) -> None:
        """Until every member that runs has caught up with etcd's leader."""

        def answers() -> bool:
            with suppress(CommandFailed):
                return bool(self.etcdctl("endpoint", "health", login=login, timeout_s=2) or True)
            return False

        wait_until(answers, 60, "Not every etcd member was healthy")

    def _require_etcd_password(self) -> None:
        self.wait_for_etcd(login=False)
        self.etcdctl("user", "add", f"root:{self.password}", login=False)
        self.etcdctl("auth", "enable", login=False)

    def remove(self) -> None:
        if "watch" in self.__dict__:
            self.watch.close()
        provision.remove(self.docker, self.name)

    def __getitem__(self, name: str) -> Host:
        if name not in self.hosts:
            raise LabError(f"The lab has no host {name!r}; it has {', '.join(self.hosts)}.")
        return self.hosts[name]

    @cached_property
    def watch(self) -> Watch:
        return Watch(self["client"])

    @cached_property
    def password(self) -> str:
        """Of every user in PostgreSQL, etcd and REST. Each lab draws its own."""
        return str(json.loads(self["client"].run("cat", "/etc/lab/lab.json"))["password"])

    @property
    def present(self) -> Present:
        return self.watch.present

    @property
    def leader(self) -> str:
        leader = self.present.leader
        if leader is None:
            raise LabError("The cluster has no leader just now.")
        return leader

    @property
    def standbys(self) -> list[str]:
        """Without the delayed standby."""
        leader = self.present.leader
        return [node for node in self.stand.ordinary_nodes if node != leader]

    @property
    def port(self) -> int:
        """Where HAProxy leads to the primary, on 127.0.0.1 of the Docker host."""
        return int(self["proxy"].api.port(f"{self.name}-proxy", 5432)[0]["HostPort"])

    @property
    def conninfo(self) -> str:
        """For libpq, through HAProxy."""
        return f"host=127.0.0.1 port={self.port} user=postgres password={self.password}"

    def find(self, target: str) -> str:
        """A host by name, or by role: `leader`, `standby` or `etcd-leader`."""
        if target == "leader":
            return self.leader
        if target == "standby":
            return max(self.standbys, key=lambda node: self.present.role(node) == "streaming")
        if target == "etcd-leader":
            wait_until(self._etcd_leader, 15, "etcd had no leader")
            return self._etcd_leader() or self.find(target)
        return self[target].name

    def _etcd_leader(self) -> str | None:
        for name in self.stand.etcd_names:
            with suppress(CommandFailed):
                asked = self.etcdctl("endpoint", "status", hosts=[name], timeout_s=1)
                status = json.loads(asked)[0]["Status"]
                if status.get("leader") == status["header"]["member_id"]:
                    return name
        return None

    def etcdctl(
        self,
        *arguments: str,
        hosts: list[str] | None = None,
        login: bool = True,
        timeout_s: float = 30,
    ) -> str:
        env = self.etcd_environment(hosts, login) | {"ETCDCTL_COMMAND_TIMEOUT": f"{timeout_s}s"}
        return self["client"].run("etcdctl", "--write-out=json", *arguments, env=env)

    def etcd_environment(
        self, hosts: list[str] | None = None, login: bool = True
    ) -> dict[str, str]:
        scheme = "https" if self.stand.tls else "http"
        hosts = hosts or [n for n in self.stand.etcd_names if self[n].status == "running"]
        env = {"ENDPOINTS": ",".join(f"{scheme}://{name}:2379" for name in hosts)}
        if self.stand.tls:
            files = {"CACERT": "ca.crt", "CERT": "node.crt", "KEY": "node.key"}
            env |= {name: f"/etc/lab/tls/{file}" for name, file in files.items()}
            env |= {"USER": f"root:{self.password}"} if login else {}
        return {f"ETCDCTL_{name}": value for name, value in env.items()}

    def rest(self, node: str, method: str, path: str, body: object = None) -> tuple[int, str]:
        arguments = [method, path] + ([] if body is None else [json.dumps(body)])
        reply = self[node].run("python", "-m", "lab.inside.rest", *arguments)
        status, _, text = reply.partition(" ")
        return int(status), text

    def ha(self, node: str, *arguments: str) -> Any:
        """What a read-only `ha` command prints as JSON, whatever its exit code."""
        script = 'ha -c /etc/lab/node.yml "$@" --json || :'
        return json.loads(self[node].run("sh", "-c", script, "sh", *arguments, user="postgres"))

    def configure(self, changes: Mapping[str, Any]) -> None:
        """Changes `/config` as an operator would, and waits until the cluster has settled."""

        def applied() -> bool:
            config = self.present.json("config")
            return overlay(config, changes) == config

        if applied():
            return
        status, text = self.rest(self.leader, "PATCH", "/config", dict(changes))
        if status != 200:
            raise LabError(f"The cluster refused the change of /config: {text}")
        wait_until(applied, 10, "The change did not reach /config")
        if self.stand.agent != "ha":  # Patroni's standbys read it only once a cycle
            time.sleep(self.present.settings.loop_wait)
        self.wait_healthy()

    def wait_replayed(self) -> None:
        """Until every standby but the delayed one has replayed what the leader has by now."""
        position = int(self[self.leader].sql(_FLUSHED_RECORD))
        wait_until(
            lambda: all(self._has_replayed(node, position) for node in self.standbys),
            120,
            "The standbys did not catch up",
        )

    def wait_for_delayed(self) -> None:
        """Until the delayed standby streams, and has replayed what the leader has by now."""
        node = self.stand.delayed_node
        position = int(self[self.leader].sql(_FLUSHED_RECORD))
        wait_until(
            lambda: self._has_replayed(node, position) and self.present.role(node) == "streaming",
            120,
            f"The delayed standby {node} did not catch up and stream",
        )

    def _has_replayed(self, node: str, position: int) -> bool:
        return bool((self.present.roles[node]["lsn"] or 0) >= position)

    @cached_property
    def versions(self) -> dict[str, str]:
        found = self["client"].shell("postgres -V; etcd --version").split()
        versions = {"PostgreSQL": found[2], "etcd": found[found.index("etcd") + 2]}
        agents = {
            "ha": ("ha", __version__),
            "ha-other": ("ha from", self.stand.build),
            "patroni": ("Patroni", self.stand.patroni),
        }
        running = {self.stand.agent_of(node) for node in self.nodes}
        versions |= dict(named for agent, named in agents.items() if agent in running)
        return versions | {"Docker": str(self.docker.version()["Version"])}

    @cached_property
    def hardware(self) -> str:
        engine = self.docker.info()
        processor = self["client"].shell("sed -n '/^model name/{s/.*: //p;q}' /proc/cpuinfo")
        memory = f"{engine['MemTotal'] / 2**30:.0f} GiB"
        return f"{engine['NCPU']} cores of {processor or engine['Architecture']}, {memory}"

    def data_identity(self, node: str) -> str:
        """Survives a restart and a rewind, but not a new clone."""
        # A restore with --delta keeps the file, so the clone method also keeps a count.
        script = 'stat -c %i,%w,%y "$1"; if [ -e "$2" ]; then wc -l <"$2"; fi'
        found = self[node].shell(script, f"{DATA_DIR}/PG_VERSION", f"/archive/clones/{node}")
        return found.replace("\n", ",")

    def agent_of(self, node: str) -> str:
        return self[node].run("cat", "/etc/lab/agent")

    def wait_healthy(self, timeout_s: float = 120) -> None:
        """Until there is one primary, every standby streams, and a failover would be possible."""
        since = self.watch.now()

        def trouble() -> str | None:
            return self.present.trouble(self.nodes, self.stand.delayed_node)

        with suppress(LabError):
            wait_until(lambda: self.present.t > since and not trouble(), timeout_s, "")
            return
        raise LabError(f"The cluster was not healthy within {timeout_s:g} s: {trouble()}.")
