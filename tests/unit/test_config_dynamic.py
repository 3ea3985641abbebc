import copy
import json
import random
from pathlib import Path

import pytest

from ha.config import (
    COMMAND_LINE_PARAMETERS,
    ConfigError,
    bootstrap_document,
    load,
    merge_patch,
    problems_in,
    settings_from,
    tags_from,
)
from ha.config.dynamic import SHARED
from ha.config.postgres import LOCAL
from ha.config.tags import TAGS
from ha.core.settings import Settings, SyncMode, Tags

CONFIGS = Path(__file__).parent / "configs"


def node(extra=""):
    return load(None, {"PATRONI_CONFIGURATION": (CONFIGS / "minimal.yml").read_text() + extra})


def with_parameters(parameters, local="", **dynamic):
    config = node(local).resolve({"postgresql": {"parameters": parameters}, **dynamic})
    return config.postgres.parameters, "\n".join(config.notes)


@pytest.mark.parametrize(
    ("asked", "applied"),
    [
        ((30, 10, 10), (30, 10, 10)),
        (("15", "10", "8"), (20, 4, 8)),
        ((20, 0, 1), (20, 1, 3)),
        ((20, 10, 30), (20, 1, 9)),
        ((21, 10, 10), (21, 1, 10)),
        ((40.9, 10, 10), (40, 10, 10)),
        (("40s", "5.5", 10), (30, 10, 10)),
    ],
)
def test_timings_are_clamped_and_every_change_is_noted(asked, applied):
    settings, notes = settings_from(
        dict(zip(("ttl", "loop_wait", "retry_timeout"), asked, strict=True))
    )
    assert (settings.ttl, settings.loop_wait, settings.retry_timeout) == applied
    assert len(notes) == sum(str(a) != str(b) for a, b in zip(asked, applied, strict=True))


@pytest.mark.parametrize(
    ("asked", "applied", "noted"),
    [
        (0, 0, 0),
        (None, 0, 0),
        ("0.75", 0.75, 0),
        ("500ms", 0.5, 0),
        (0.1, 0.25, 1),
        (11, 10, 1),
        (-1, 0, 1),
        (True, 0, 1),
    ],
)
def test_peer_lease(asked, applied, noted):
    settings, notes = settings_from({"synchronous_mode": "quorum", "peer_lease": asked})
    assert (settings.peer_lease, len(notes)) == (applied, noted)


def test_three_peer_leases_always_fit_in_ttl():
    for ttl in range(20, 200):
        assert 3 * settings_from({"ttl": ttl, "peer_lease": 1000})[0].peer_lease <= ttl


@pytest.mark.parametrize(
    ("dynamic", "expected", "noted"),
    [
        ({"synchronous_mode": "QUORUM"}, Settings(sync_mode=SyncMode.QUORUM), 0),
        ({"synchronous_mode": "on", "pause": "no"}, Settings(sync_mode=SyncMode.PRIORITY), 0),
        ({"synchronous_mode": "quorom"}, Settings(), 1),
        ({"synchronous_mode_strict": "Auto"}, Settings(sync_strict_auto=True), 0),
        ({"synchronous_mode_strict": "on"}, Settings(sync_strict=True), 0),
        ({"synchronous_mode_strict": "automatic"}, Settings(), 1),
        ({"maximum_lag_on_failover": "16MB"}, Settings(), 1),
        ({"member_slots_ttl": "1h"}, Settings(member_slots_ttl=3600), 0),
        ({"master_stop_timeout": "5"}, Settings(primary_stop_timeout=5), 0),
        (
            {"master_start_timeout": 5, "primary_start_timeout": 0},
            Settings(primary_start_timeout=0),
            1,
        ),
    ],
)
def test_settings_have_patronis_meaning(dynamic, expected, noted):
    settings, notes = settings_from(dynamic)
    assert (settings, len(notes)) == (expected, noted)


@pytest.mark.parametrize(
    ("published", "expected"),
    [
        ({"nofailover": "false", "nostream": "false"}, Tags(failover_priority=0)),
        ({"nofailover": True, "failover_priority": 3}, Tags(failover_priority=0)),
        ({"nofailover": False, "failover_priority": 0}, Tags()),
        ({"failover_priority": "2", "sync_priority": "x"}, Tags(failover_priority=2)),
        ({"nosync": 1, "replicatefrom": "b"}, Tags(sync_priority=0, replicatefrom="b")),
        (["nofailover"], Tags()),
        (None, Tags()),
    ],
)
def test_tags(published, expected):
    assert tags_from(published) == expected


@pytest.mark.parametrize(
    "tags", ["{nofailover: false, failover_priority: 0}", "{nosync: 'no', sync_priority: 5}"]
)
def test_peers_read_our_published_tags_as_we_do(tags):
    local = node(f"tags: {tags}")
    assert tags_from(local.published_tags) == local.tags


def test_parameters_are_complete():
    parameters, notes = with_parameters({})
    assert set(parameters) == {*COMMAND_LINE_PARAMETERS, "wal_keep_size"}
    assert (parameters["cluster_name"], parameters["port"], notes) == ("demo", "5432", "")


def test_local_parameters_win_unless_all_members_share_them():
    parameters, notes = with_parameters(
        {"Work_Mem": "1MB", "jit": False, "max_connections": "200", "huge_pages": "try"},
        "  parameters: {work_mem: 2MB, max_connections: 300, huge_pages: , log_file_mode: 0640}",
    )
    assert (parameters["work_mem"], parameters["jit"]) == ("2MB", "off")
    assert (parameters["max_connections"], parameters["log_file_mode"]) == ("200", "0640")
    assert "huge_pages" not in parameters
    assert "max_connections: ignored" in notes


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_connections", 24),
        ("wal_level", "minimal"),
        ("hot_standby", False),
        ("wal_keep_size", "1MB"),
        ("port", 1),
        ("primary_conninfo", "password=s3cret"),
        ("primary_slot_name", "x"),
        ("recovery_target_time", "2020-01-01"),
        ("include", "/etc/passwd"),
        ("a = 1\nfsync", "off"),
        ("fsync\n", "off"),
        ("a.b.c", 1),
        ("work_mem", ["1MB"]),
        ("work_mem", "1\0"),
    ],
)
def test_a_bad_parameter_changes_nothing_and_is_noted(name, value):
    parameters, notes = with_parameters({name: value})
    assert parameters == with_parameters({})[0]
    assert notes.startswith("/config: postgresql.parameters.")
    assert "\n" not in notes and "s3cret" not in notes


def test_wal_keep_segments_become_a_size():
    assert with_parameters({"wal_keep_segments": 20})[0]["wal_keep_size"] == "320MB"
    both, _ = with_parameters({"wal_keep_segments": 20, "wal_keep_size": "1GB"})
    assert (both["wal_keep_size"], both.get("wal_keep_segments")) == ("1GB", None)


def test_the_users_standby_names_hold_only_while_the_mode_is_off():
    names = {"synchronous_standby_names": "a"}
    assert with_parameters(names)[0]["synchronous_standby_names"] == "a"
    parameters, notes = with_parameters(names, synchronous_mode=True)
    assert "synchronous_standby_names" not in parameters
    assert "synchronous_standby_names: ignored" in notes


def test_a_local_key_replaces_the_shared_one_and_addresses_are_never_shared():
    shared = {
        "callbacks": {"on_stop": "b"},
        "use_slots": "off",
        "data_dir": "/elsewhere",
        "recovery_conf": {"restore_command": "x", "standby_mode": "on", "recovery_target": "y"},
        "tool": {"command": "tool go", "no_params": True},
    }
    local = node("  callbacks: {on_start: a}\n  create_replica_method: [tool]")
    server = local.resolve({"postgresql": shared}).postgres
    assert (server.callbacks, server.use_slots) == ({"on_start": ("a",)}, False)
    assert (server.data_dir, server.recovery_conf) == (Path("/srv/demo"), {"restore_command": "x"})
    assert [(m.command, m.options) for m in server.clone_methods] == [(("tool", "go"), ())]


def test_one_bad_slot_leaves_the_others():
    slots = {"Bad-Name": {}, "half": {"type": "logical"}, "good": {"type": "physical"}}
    config = node().resolve({"slots": slots})
    assert ([slot.name for slot in config.slots], len(config.notes)) == (["good"], 2)


def test_a_standby_cluster_is_reported_apart():
    assert node().resolve({"standby_cluster": {"port": 1}}).unsupported == ("standby_cluster",)
    assert node().resolve({"standby_cluster": {"host": ""}}).unsupported == ()


def test_only_a_document_that_is_no_object_is_fatal():
    with pytest.raises(ConfigError, match="/config: expected a JSON object"):
        node().resolve([])


def test_no_value_in_the_document_can_raise():
    chance, local = random.Random(1), node()
    keys = [*SHARED, *LOCAL, *TAGS, "command", "type", "port", "wal_keep_segments", "", "\ud800"]
    leaves = [None, True, 0, -1, 1e308, 10**400, float("nan"), "", "'", "1e999", "0x", "\0", "tool"]

    def junk(depth):
        kind = chance.random() if depth else 1
        if kind < 0.5:
            return {chance.choice(keys): junk(depth - 1) for _ in range(5)}
        return [junk(depth - 1)] if kind < 0.6 else chance.choice(leaves)

    for _ in range(400):
        document = {key: junk(2) for key in chance.sample(keys, 8)}
        document["postgresql"] = {key: junk(2) for key in chance.sample(keys, 8)}
        config = local.resolve(document)
        assert config.settings.loop_wait + 2 * config.settings.retry_timeout <= config.settings.ttl
        assert all(isinstance(value, str) for value in config.postgres.parameters.values())
        assert all(note.isprintable() for note in config.notes)
        assert isinstance(tags_from(document), Tags)


def test_a_new_cluster_gets_safe_defaults_and_says_so():
    local = node("bootstrap: {dcs: {ttl: '15', mine: 2024-01-31}}")
    document, added = bootstrap_document(local)
    assert json.loads(json.dumps(document)) == {
        "ttl": 20,
        "loop_wait": 1,
        "retry_timeout": 9,
        "mine": "2024-01-31",
        "synchronous_mode": "quorum",
        "synchronous_mode_strict": "auto",
        "peer_lease": 2,
        "failsafe_mode": True,
        "postgresql": {"use_pg_rewind": True},
    }
    assert len(added) == 5
    assert local.resolve(None).settings == local.resolve(document).settings
    assert local.resolve({}).settings == Settings()


def test_a_new_cluster_keeps_what_its_configuration_says():
    dcs = "{synchronous_mode: off, failsafe_mode: false, postgresql: {use_pg_rewind: false}}"
    document, added = bootstrap_document(node(f"bootstrap: {{dcs: {dcs}}}"))
    assert added == ()
    assert not {"peer_lease", "synchronous_mode_strict"} & document.keys()
    assert (document["failsafe_mode"], document["postgresql"]) == (False, {"use_pg_rewind": False})


def test_a_new_cluster_can_decline_strictness():
    document, _ = bootstrap_document(node("bootstrap: {dcs: {synchronous_mode_strict: false}}"))
    assert document["synchronous_mode_strict"] is False


def test_merge_patch():
    document = {"a": {"b": 1, "c": 2}, "d": [1], "e": 1}
    before = copy.deepcopy(document)
    patch = {"a": {"b": None, "x": 3}, "d": [2], "e": {"f": None, "g": 1}, "z": None}
    assert merge_patch(document, patch) == {"a": {"c": 2, "x": 3}, "d": [2], "e": {"g": 1}}
    assert document == before


def test_an_edit_is_refused_only_for_what_it_breaks():
    assert problems_in({"ttl": 5, "mine": 1}) == []
    assert problems_in([]) == ["/config: expected a JSON object"]
    old = {"ttl": "40s"}
    assert problems_in(old) == ["/config: ttl: expected a number, without a unit; write 40"]
    assert problems_in({**old, "pause": True}, before=old) == []
    assert (
        len(problems_in({"standby_cluster": {"port": 1}, "postgresql": {"use_pg_rewind": "no"}}))
        == 2
    )
