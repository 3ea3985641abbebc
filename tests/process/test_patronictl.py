"""The real patronictl and HAProxy against a cluster that runs `ha` alone."""

import json
import subprocess
from datetime import UTC, datetime, timedelta

import psycopg
import yaml

from tests.support.agents import PASSWORD, eventually
from tests.support.programs import free_port


def standby(cluster):
    leader = cluster.leader()
    return next(node for node in cluster.nodes if node is not leader)


def soon(seconds):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()


def test_list_and_topology(cluster):
    rows = json.loads(cluster.patronictl("list", "-f", "json"))
    assert sorted((row["Role"], row["State"]) for row in rows) == [
        ("Leader", "running"),
        *[("Quorum Standby", "streaming")] * 2,
    ]
    assert cluster.patronictl("topology").count("| + ") == 2


def test_switchover_failover_and_history(cluster):
    first, second = cluster.leader(), standby(cluster)
    said = cluster.patronictl("switchover", "--candidate", second.name, "--force")
    assert f'Successfully switched over to "{second.name}"' in said
    assert cluster.wait_whole() is second
    said = cluster.patronictl("failover", "--candidate", first.name, "--force")
    assert f'Successfully failed over to "{first.name}"' in said
    assert cluster.wait_whole() is first
    history = json.loads(cluster.patronictl("history", "-f", "json"))
    assert [row["New Leader"] for row in history[-2:]] == [second.name, first.name]


def test_a_scheduled_switchover_runs_unless_flushed(cluster):
    leader, other = cluster.leader(), standby(cluster)
    schedule = ["switchover", "--candidate", other.name, "--force", "--scheduled"]
    cluster.patronictl(*schedule, soon(3600))
    assert "Switchover scheduled at" in cluster.patronictl("list")
    cluster.patronictl("flush", "demo", "switchover", "--force")
    assert cluster.json("failover") == {} and cluster.leader() is leader
    cluster.patronictl(*schedule, soon(4))
    assert cluster.leader(other_than=leader) is other


def test_edit_config_flags_a_restart_and_restart_clears_it(cluster):
    leader = cluster.leader()
    changes = ["-p", "max_connections=120", "-p", "shared_buffers=32MB", "-p", "work_mem=5MB"]
    cluster.patronictl("edit-config", "--force", *changes)
    shown = yaml.safe_load(cluster.patronictl("show-config"))
    assert shown["postgresql"]["parameters"]["max_connections"] == 120
    for node in cluster.nodes:
        eventually(lambda node=node: node.value("SHOW work_mem") == "5MB")
        # The node's own file sets shared_buffers, and wins.
        pending = eventually(
            lambda n=node: cluster.json(f"members/{n.name}")["pending_restart_reason"]
        )
        assert pending == {"max_connections": {"old_value": "100", "new_value": "120"}}
    for role in ("replica", "primary"):
        said = cluster.patronictl("restart", "demo", "--role", role, "--pending", "--force")
        assert "Success" in said and "Failed" not in said
    assert cluster.wait_whole() is leader
    assert {node.value("SHOW max_connections") for node in cluster.nodes} == {"120"}
    eventually(lambda: "Pending restart" not in cluster.patronictl("list"))


def test_a_scheduled_restart_runs_unless_flushed(cluster):
    node = standby(cluster)
    postmaster, key = node.postmaster, f"members/{node.name}"
    cluster.patronictl("restart", "demo", node.name, "--force", "--scheduled", soon(3600))
    eventually(lambda: cluster.json(key)["scheduled_restart"])
    cluster.patronictl("flush", "demo", node.name, "restart", "--force")
    eventually(lambda: "scheduled_restart" not in cluster.json(key))
    assert node.postmaster == postmaster
    cluster.patronictl("restart", "demo", node.name, "--force", "--scheduled", soon(4))
    eventually(lambda: node.postmaster != postmaster and node.passes("/replica"))


def test_reload_and_reinit(cluster):
    node = standby(cluster)
    node.edit({"tags": {"rack": "r2"}})
    assert "Reload request received" in cluster.patronictl("reload", "demo", node.name, "--force")
    eventually(lambda: node.status()["tags"] == {"rack": "r2"})
    assert "Success" in cluster.patronictl("reinit", "demo", node.name, "--force", "--wait")
    eventually(lambda: node.log.count("INFO: cloning") == (1 if node.name == "a" else 2))
    cluster.wait_whole()
    assert "moved to" in node.log


def test_pause_leaves_postgres_to_the_operator(cluster):
    leader, node = cluster.leader(), standby(cluster)
    assert "Success" in cluster.patronictl("pause", "--wait")
    eventually(lambda: "peer_lease" not in cluster.json("sync"))
    pg_ctl = f"{node.config['postgresql']['bin_dir']}/pg_ctl"
    subprocess.run([pg_ctl, "stop", "-D", node.data], check=True, capture_output=True)
    eventually(lambda: "stays stopped" in node.log)
    assert "Success" in cluster.patronictl("resume", "--wait")
    assert cluster.wait_whole() is leader
    eventually(lambda: cluster.json("sync")["peer_lease"] == 2)


def test_haproxy_follows_the_primary(cluster, tmp_path):
    port = free_port()
    servers = "".join(
        f"  server {n.name} 127.0.0.1:{n.port} check port {n.rest_port}\n" for n in cluster.nodes
    )
    (tmp_path / "cfg").write_text(
        f"listen primary\n  bind 127.0.0.1:{port}\n  mode tcp\n  option httpchk OPTIONS /master\n"
        "  http-check expect status 200\n  timeout connect 2s\n  timeout client 9s\n"
        f"  timeout server 9s\n  default-server inter 100ms fall 1 rise 1\n{servers}"
    )

    def reaches(node):
        login = {"user": "postgres", "password": PASSWORD}
        with psycopg.connect(host="127.0.0.1", port=port, **login) as session:
            return session.execute("SHOW port").fetchone() == (str(node.port),)

    with subprocess.Popen(["haproxy", "-db", "-q", "-f", tmp_path / "cfg"]) as proxy:
        try:
            old = cluster.leader()
            eventually(lambda: all(reaches(old) for _ in range(6)))
            assert old.http("/switchover", "POST", {"leader": old.name})[0] == 200
            new = cluster.leader(other_than=old)
            eventually(lambda: all(reaches(new) for _ in range(6)))
        finally:
            proxy.kill()
