"""What the containers hold, and what the commands for a lasting cluster do."""

import json
import secrets
import signal
import socket
import subprocess

import psycopg
import pytest
import testinfra

from lab.api import Cluster
from lab.engine import LABEL, connect
from tests.support.agents import BIN, eventually


def lab(*arguments, status=0, **options):
    done = subprocess.run([BIN / "lab", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def labelled():
    docker, ours = connect(), {"label": LABEL}
    things = docker.containers.list(True, filters=ours, sparse=True)
    return {
        t.id
        for t in [*things, *docker.networks.list(filters=ours), *docker.volumes.list(filters=ours)]
    }


@pytest.fixture(scope="module")
def cluster():
    name = f"test-{secrets.token_hex(3)}"
    try:
        said = lab("up", "--name", name, "--port", "0")
        cluster = Cluster.attach(name)
        assert cluster.conninfo in said
        yield cluster
    finally:
        lab("down", "--name", name)
    assert not connect().containers.list(True, filters={"label": f"{LABEL}={name}"})


def host(cluster, name):
    return testinfra.get_host(f"docker://{cluster.name}-{name}")


def test_everything_runs_as_an_unprivileged_user(cluster):
    node = host(cluster, cluster.leader)
    assert node.user("postgres").uid != 0
    listing = node.check_output("ps -eww -o user=,args=").splitlines()
    running = [line.split(maxsplit=1) for line in listing]
    for program in ("ha run", "guard/process.py", "bin/postgres -D"):
        assert [user for user, arguments in running if program in arguments] == ["postgres"]
    assert host(cluster, "etcd1").process.get(comm="etcd").user == "etcd"
    assert host(cluster, "proxy").process.get(comm="haproxy").user == "haproxy"
    assert not any(cluster.password in arguments for _, arguments in running)


@pytest.mark.parametrize(("name", "ports"), [("pg1", (5432, 8008)), ("etcd1", (2379, 2380))])
def test_ports(cluster, name, ports):
    for port in ports:
        assert host(cluster, name).socket(f"tcp://0.0.0.0:{port}").is_listening


def test_only_the_proxy_is_reachable_and_only_on_loopback(cluster):
    assert cluster.docker.networks.get(cluster.name).attrs["Internal"]
    for name, member in cluster.hosts.items():
        details = cluster.docker.api.inspect_container(member.container.id)
        bound = {
            b["HostIp"] for bs in details["NetworkSettings"]["Ports"].values() for b in bs or ()
        }
        assert bound == ({"127.0.0.1"} if name == "proxy" else set())
        assert not details["HostConfig"]["Privileged"]
        assert len(details["NetworkSettings"]["Networks"]) == (2 if name == "proxy" else 1)


def test_roles_and_files(cluster):
    for name in cluster.nodes:
        node, data = host(cluster, name), "/var/lib/postgresql/data"
        assert node.file(f"{data}/standby.signal").exists == (name != cluster.leader)
        assert (node.file(data).user, node.file(data).mode) == ("postgres", 0o700)
        assert node.file("/var/lib/postgresql/pgpass").mode == 0o600
        assert node.file(f"{data}/postgresql.conf").contains("postgresql.base.conf")
        assert not node.file(f"{data}/postgresql.conf").contains(cluster.password)
    roles = "SELECT rolname, rolsuper, rolreplication FROM pg_roles WHERE rolcanlogin ORDER BY 1"
    assert cluster[cluster.leader].sql(roles).split() == ["postgres|t|t", "repl|f|t", "rewind|f|f"]
    assert cluster.password not in lab("logs", "--name", cluster.name)


def test_a_stranger_may_look_but_not_change(cluster):
    ask = """
import sys, urllib.request as u, urllib.error as e
try: print(u.urlopen(u.Request(sys.argv[1], method=sys.argv[2])).status)
except e.HTTPError as refusal: print(refusal.code)
"""

    def code(source, method, path):
        return cluster[source].run("python", "-c", ask, f"http://pg1:8008{path}", method)

    assert code("client", "GET", "/patroni") == "200"
    assert code("client", "POST", "/reload") == "403"
    assert code("pg2", "POST", "/reload") == "202"


def test_fault_status_psql_and_heal(cluster):
    name, old = ["--name", cluster.name], cluster.leader
    assert "lease has" in lab("status", *name)
    lab("psql", *name, "-c", "CREATE TABLE kept AS SELECT 7 AS n")
    assert "holds on" in lab("fault", *name, "kill-process", "leader", "process=agent")
    eventually(lambda: cluster.present.leader not in (None, old))
    assert cluster[old].status == "running"
    assert json.loads(lab("status", *name, "--json", status=1))["trouble"]

    def writes_through_the_proxy():
        with psycopg.connect(cluster.conninfo, connect_timeout=2) as session:
            return session.execute("UPDATE kept SET n = n RETURNING n").fetchone() == (7,)

    eventually(writes_through_the_proxy)
    assert "healthy" in lab("heal", *name)
    assert lab("psql", *name, "--node", old, "-Atc", "TABLE kept").strip() == "7"


def test_a_taken_port_is_one_sentence_and_leaves_nothing(cluster):
    before = labelled()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = lab("up", "--name", f"{cluster.name}-2", "--port", str(port), status=1)
    assert said.splitlines()[-1].startswith(f"Error: Port {port}") and "Traceback" not in said
    assert labelled() == before


def test_ctrl_c_removes_its_own_lab_and_no_other(cluster, tmp_path):
    before = labelled()
    command = [BIN / "lab", "experiment", "etcd-quorum-loss"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as running:
        assert any("fault:" in line for line in running.stdout)
        running.send_signal(signal.SIGINT)
        running.communicate(timeout=60)
    assert running.returncode != 0
    assert labelled() == before
    cluster.wait_healthy()


def test_no_docker_is_one_sentence(tmp_path):
    said = lab("status", status=1, env={"DOCKER_HOST": f"unix://{tmp_path}/absent"})
    assert said.startswith("Error: Cannot reach Docker") and said.count("\n") == 1
