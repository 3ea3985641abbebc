"""The parts of a production stand that need no Docker."""

import json

import pytest
import yaml
from click.testing import CliRunner

from lab.cli import main
from lab.errors import LabError
from lab.files import files_for
from lab.inside.restore import needed_files
from lab.present import Present
from lab.stand import Stand


def node_file(stand, node):
    return yaml.safe_load(files_for(node, stand, "secret", [])["node.yml"])


def test_the_delayed_standby_is_an_extra_node_that_never_leads():
    stand = Stand(production=True, tags={"clonefrom": True})
    assert (stand.node_names[-1], stand.delayed_node, Stand().delayed_node) == ("pg4", "pg4", "")
    ordinary, delayed = node_file(stand, "pg3"), node_file(stand, "pg4")
    assert ordinary["tags"] == {"clonefrom": True}
    assert delayed["tags"] == {"nofailover": True, "nosync": True, "noloadbalance": True}
    assert delayed["postgresql"]["recovery_conf"]["recovery_min_apply_delay"] == "10s"
    assert "recovery_min_apply_delay" not in ordinary["postgresql"]["recovery_conf"]
    with pytest.raises(LabError, match="can lead"):
        Stand(production=True, leader="pg4")


def test_a_users_settings_tune_a_production_stand_but_cannot_take_its_archive():
    own = {"postgresql": {"parameters": {"archive_command": "true", "max_wal_size": "1GB"}}}
    config = node_file(Stand(production=True, dcs=own, local=own), "pg1")
    for section in (config["bootstrap"]["dcs"], config):
        parameters = section["postgresql"]["parameters"]
        assert "archive-push" in parameters["archive_command"]
        assert parameters["max_wal_size"] == "1GB"


def test_another_build_runs_on_the_first_nodes_and_is_named():
    stand = Stand(ha_from="/home/me/old.whl", ha_from_nodes=2)
    assert [stand.agent_of(node) for node in stand.node_names] == ["ha-other", "ha-other", "ha"]
    assert stand.title == "default, ha from old.whl on 2"
    assert Stand(ha_from="abc", production=True).agent_of("pg4") == "ha-other"


@pytest.mark.parametrize(
    "fields",
    [
        {"ha_from_nodes": 1},
        {"ha_from": "a", "ha_from_nodes": 4},
        {"ha_from": "a", "agent": "patroni"},
    ],
)
def test_another_build_needs_nodes_to_run_on(fields):
    with pytest.raises(LabError, match="--ha-from"):
        Stand(**fields)


@pytest.mark.parametrize(("command", "default"), [("chaos", "production"), ("up", "no-production")])
def test_only_chaos_is_production_by_default(command, default):
    said = CliRunner().invoke(main, [command, "--help"]).output
    assert f"[default:{default}]" in "".join(said.split())


@pytest.mark.parametrize(
    ("role", "moved", "healthy"),
    [("streaming", 0, True), ("standby", 95, True), ("standby", 70, False), ("down", 99, False)],
)
def test_a_delayed_standby_is_healthy_while_it_replays(role, moved, healthy):
    keys = {
        "leader": "pg1",
        "config": "{}",
        "members/pg1": json.dumps({"state": "running", "timeline": 2}),
        "members/pg2": json.dumps({"state": "running", "timeline": 1}),
    }
    roles = {
        "pg1": {"role": "primary", "timeline": 2, "t": 100},
        "pg2": {"role": role, "timeline": None, "t": 100, "moved": moved},
    }
    present = Present(100, keys, roles, None, True)
    assert (present.trouble(["pg1", "pg2"], delayed="pg2") is None) == healthy
    assert present.trouble(["pg1", "pg2"])


def test_the_restore_waits_for_each_segment_on_the_timeline_that_recovery_reads():
    history = "1\t0/FF000100\treason\n\n2\t0/FF000900\treason\n\n4\t1/1000000\treason\n"
    needed = needed_files("0000000100000000000000FE", "000000050000000100000001", 2**24, history)
    assert needed == [
        *(f"0000000{timeline}.history" for timeline in (2, 3, 4, 5)),
        "0000000100000000000000FE",
        "0000000400000000000000FF",
        "000000040000000100000000",
        "000000050000000100000001",
    ]
