"""How agents start: creating a cluster, refusing what is not theirs, and taking over a server."""

import json
import signal
import subprocess

import psutil
import yaml

from tests.support.agents import BIN, PASSWORD, eventually


def test_one_of_three_creates_the_cluster_and_no_password_shows(agents):
    cluster = agents()
    nodes = [cluster.add(name) for name in ("a", "Node-B.x", "c")]
    for node in nodes:
        node.start()
    command_lines = set()

    def sample():
        command_lines.update(
            " ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])
        )
        return len(cluster.voters) == 2

    eventually(sample)
    leader = cluster.wait_whole()

    assert sum("creating a new cluster" in node.log for node in nodes) == 1
    assert {node.status()["database_system_identifier"] for node in nodes} == {
        cluster.key("initialize")
    }
    config = cluster.json("config")
    assert (config["synchronous_mode"], config["peer_lease"]) == ("quorum", 2)
    assert config["failsafe_mode"] and config["postgresql"]["use_pg_rewind"]
    assert leader.log.count("INFO: Added ") == 5
    assert leader.value("SELECT count(*) FROM pg_replication_slots WHERE active") == 2
    assert leader.sql("SELECT rolsuper FROM pg_roles WHERE rolname = 'rewind'") == [(False,)]
    assert not any("s3cr" in text for text in [*command_lines, *(node.log for node in nodes)])


def test_a_bad_file_stops_the_agent_before_it_touches_anything(agents):
    node = agents().add("a", postgresql={"listen": "127.0.0.1:many"}).start()
    assert node.process.wait(30) == 1
    assert "node.yml" in node.log and "postgresql.listen" in node.log
    assert sorted(path.name for path in node.home.iterdir()) == ["log", "node.yml"]


def test_a_second_node_with_the_same_name_touches_nothing(agents):
    cluster = agents()
    (first,) = cluster.start("a")
    twin = cluster.add("a").start()
    eventually(lambda: "the name a is in use" in twin.log)
    assert twin.stop() == 0
    assert not twin.data.exists()
    look_alike = cluster.add("A").start()
    eventually(lambda: "which PostgreSQL cannot tell from A" in look_alike.log)
    assert not look_alike.data.exists()
    assert str(first.port) in cluster.json("members/a")["conn_url"] and first.passes("/primary")


def test_another_clusters_data_is_refused_and_left_alone(agents):
    cluster = agents()
    cluster.start("a")
    stranger = cluster.add("b")
    initdb = f"{stranger.config['postgresql']['bin_dir']}/initdb"
    subprocess.run([initdb, "-N", "-D", stranger.data], check=True, capture_output=True)
    before = {path: path.stat().st_mtime_ns for path in stranger.data.rglob("*")}
    assert stranger.start().process.wait(30) == 1
    assert "belongs to system" in stranger.log
    assert {path: path.stat().st_mtime_ns for path in stranger.data.rglob("*")} == before


def test_variables_and_a_directory_configure_it_and_sighup_reloads(agents):
    cluster = agents()
    node = cluster.add("ignored")
    folder = node.home / "conf.d"
    folder.mkdir()
    del node.config["postgresql"]["authentication"]["superuser"]["password"]
    (folder / "10-main.yml").write_text(yaml.safe_dump(node.config))
    node.name = "from-environment"
    env = {"PATRONI_NAME": node.name, "PATRONI_SUPERUSER_PASSWORD": PASSWORD}
    node.start([BIN / "ha", "run", folder], env)
    assert cluster.leader() is node

    text = 'it\'s 100% \\ "text" # here'
    parameters = {"log_line_prefix": text, "work_mme": "8MB", "work_mem": "lots"}
    extra = {"postgresql": {"parameters": parameters}, "tags": {"rack": "r7"}}
    (folder / "20-extra.yml").write_text(yaml.safe_dump(extra))
    node.process.send_signal(signal.SIGHUP)
    eventually(lambda: node.value("SHOW log_line_prefix") == text)
    eventually(lambda: cluster.json(f"members/{node.name}")["tags"] == {"rack": "r7"})
    assert node.log.count("leaving out a parameter") == 2

    (folder / "20-extra.yml").write_text("tags: [")
    node.process.send_signal(signal.SIGHUP)
    eventually(lambda: "keeping the configuration in force" in node.log)
    assert node.passes("/primary")


def test_a_restarted_agent_takes_over_its_guard_and_its_primary(agents):
    cluster = agents({"peer_lease": 6})
    a, _, _ = cluster.start("a", "b", "c")
    eventually(lambda: cluster.json("sync").get("peer_lease") == 6)
    with a.connect() as session:
        a.stop(signal.SIGKILL)
        a.start()
        eventually(lambda: "writing the leader key again" in a.log)
        eventually(lambda: a.status()["ha"]["permit_left"] > 5)
        session.execute("CREATE TABLE same_session ()")
    assert cluster.wait_whole() is a


def test_a_cleanly_stopped_primary_keeps_its_unlogged_tables(agents):
    cluster = agents()
    (a,) = cluster.start("a")
    a.sql("CREATE UNLOGGED TABLE scratch AS SELECT 1 AS n")
    assert a.stop() == 0
    assert cluster.key("leader") == ""
    a.start()
    assert cluster.leader().sql("TABLE scratch") == [(1,)]
    assert a.status()["timeline"] == 1
    assert json.loads((a.data / "patroni.dynamic.json").read_text()) == cluster.json("config")
