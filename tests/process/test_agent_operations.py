"""Our own commands, the guides and the systemd unit, against running agents."""

import configparser
import json
import shlex
import signal
import subprocess
from pathlib import Path

from tests.support.agents import BIN, eventually

UNIT = Path(__file__).parents[2] / "deploy/ha.service"


def test_switchover_then_list_why_history_and_doctor(cluster):
    old = cluster.leader()
    new = next(node for node in cluster.nodes if node is not old)
    cluster.ha("switchover", "--candidate", new.name, status=2)  # no terminal, and no --yes
    cluster.ha("switchover", "--candidate", new.name, "--yes")
    assert cluster.wait_whole() is new

    assert cluster.ha("list").count("streaming") == 2
    why = cluster.ha("why")
    assert f"{old.name} handed over" in why and "promote" in why
    assert new.name in cluster.ha("history")
    eventually(lambda: cluster.json("sync")["peer_lease"] == 2)
    doctor = cluster.ha("doctor", status=4)  # etcd shares the host
    assert "Failover: possible" in doctor and "no acknowledged commit" in doctor
    for command in (["list"], ["why"], ["history"], ["config", "show"]):
        assert json.loads(cluster.ha(*command, "--json"))


def test_config_edit_and_a_rolling_restart(cluster):
    leader = cluster.leader()
    cluster.ha("config", "edit", "--yes", "--pg", "max_locks_per_transaction=80")
    for node in cluster.nodes:
        eventually(lambda node=node: cluster.json(f"members/{node.name}")["pending_restart"])
    cluster.ha("restart", "--pending", "--yes")
    assert {node.value("SHOW max_locks_per_transaction") for node in cluster.nodes} == {"80"}
    assert cluster.wait_whole() is leader


def test_reload_and_reinit(cluster):
    node = next(node for node in cluster.nodes if node is not cluster.leader())
    node.edit({"tags": {"rack": "r9"}})
    cluster.ha("reload", node.name)
    eventually(lambda: node.status()["tags"] == {"rack": "r9"})
    cluster.ha("reinit", node.name, "--yes")
    assert "moved aside" in cluster.ha("salvage", node.file)


def test_upgrading_the_agents_restarts_no_postgres(cluster):
    leader, postmasters = cluster.leader(), [node.postmaster for node in cluster.nodes]
    with leader.connect() as session:
        cluster.ha("pause")
        for node in cluster.nodes:
            assert node.stop() == 0
            node.start()
            eventually(lambda node=node: node.passes("/health"))
        cluster.ha("resume")
        assert cluster.wait_whole() is leader
        eventually(lambda: cluster.json("sync")["peer_lease"] == 2)
        session.execute("CREATE TABLE same_session ()")
    assert [node.postmaster for node in cluster.nodes] == postmasters


def test_why_names_the_blocker_and_failover_overrides_it(agents):
    cluster = agents()
    a, b, c = cluster.start("a", "b", "c")
    eventually(lambda: cluster.json("sync").get("peer_lease") == 2)
    for node in (a, b):
        node.process.send_signal(signal.SIGSTOP)
    for node in (a, b):
        node.destroy()
    eventually(lambda: c.status()["ha"]["blocker"])
    why = cluster.ha("why", status=1)
    assert "ha failover --candidate c" in why and "acknowledged commits" in why

    cluster.etcd.members[0].freeze()
    eventually(lambda: "may not lead: it cannot reach etcd" in cluster.ha("why", status=1, node=c))
    cluster.etcd.members[0].thaw()
    assert c.value("SELECT pg_is_in_recovery()")
    cluster.ha("failover", "--candidate", "c", "--yes")
    assert cluster.leader() is c


def test_the_unit_is_valid_and_its_commands_work(agents, tmp_path):
    cluster = agents()
    node = cluster.add("a")
    text = UNIT.read_text().replace("/opt/ha/bin", str(BIN))
    (tmp_path / UNIT.name).write_text(text.replace("/etc/ha/node.yml", str(node.file)))
    verify = ["systemd-analyze", "verify", tmp_path / UNIT.name]
    verified = subprocess.run(verify, capture_output=True, text=True)
    assert verified.returncode == 0 and UNIT.name not in verified.stderr, verified.stderr

    unit = configparser.ConfigParser(interpolation=None)
    unit.read(tmp_path / UNIT.name)
    node.start(shlex.split(unit["Service"]["ExecStart"]))
    cluster.leader()
    reload = unit["Service"]["ExecReload"].replace("$MAINPID", str(node.process.pid))
    subprocess.run(shlex.split(reload), check=True)
    eventually(lambda: "read the configuration again" in node.log)
    assert unit["Service"]["KillMode"] == "process"
    assert node.stop() == 0
    eventually(lambda: not node.processes(), "the agent leaves no PostgreSQL and no guard")
