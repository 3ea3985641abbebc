"""Values that Patroni reads against their sense: as meant in a file, unchanged in etcd."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from patroni.tags import Tags as PatroniTags
from patroni.utils import parse_int

from ha.cli.doctor import judge
from ha.cli.edits import Edits
from ha.cli.findings import Facts
from ha.cli.survey import Survey
from ha.config import ConfigError, bootstrap_document, load, problems_in, tags_from
from ha.core.cluster import Cluster
from ha.core.settings import Settings, Tags

MINIMAL = (Path(__file__).parent / "configs/minimal.yml").read_text()


def node(extra=""):
    return load(None, {"PATRONI_CONFIGURATION": MINIMAL + extra})


@pytest.mark.parametrize(
    ("extra", "plain"),
    [
        *(
            (f"tags: {{{tag}: {typed}}}", f"tags: {{{tag}: false}}")
            for tag in ("nofailover", "nosync", "noloadbalance", "clonefrom")
            for typed in ("'false'", "'No'", "'0'", "'off '", "n")
        ),
        ("tags: {failover_priority: 010}", "tags: {failover_priority: 10}"),
        ("tags: {rack: 010}", "tags: {rack: '010'}"),
        ("  use_pg_rewind: 'false'", "  use_pg_rewind: false"),
        ("  remove_data_directory_on_diverged_timelines: 'no'", ""),
        ("  pg_ctl_timeout: 2min", "  pg_ctl_timeout: 120"),
        (
            "  create_replica_methods: [x]\n  x: {command: x, keep_data: 'false'}",
            "  create_replica_methods: [x]\n  x: {command: x, keep_data: false}",
        ),
        ("watchdog: {mode: on}", "watchdog: {mode: automatic}"),
        ("watchdog: {mode: 'Yes'}", "watchdog: {mode: automatic}"),
        ("watchdog: {safety_margin: 010s}", "watchdog: {safety_margin: 10}"),
        ("log: {file_size: 1 MB}", "log: {file_size: 1048576}"),
    ],
)
def test_a_file_is_read_as_meant_with_a_note(extra, plain):
    config = node(extra).resolve(None)
    assert replace(config, notes=()) == node(plain).resolve(None)
    (note,) = config.notes
    assert "Patroni" in note


def test_a_variable_is_read_as_meant():
    environ = {"PATRONI_LOG_FILE_NUM": "010", "PATRONI_LOG_FILE_SIZE": "2kB"}
    log = load(Path(__file__).parent / "configs/minimal.yml", environ).log
    assert (log.file_num, log.file_size) == (10, 2048)


@pytest.mark.parametrize(
    "extra", ["tags: {nofailover: 'True'}", "watchdog: {mode: 'no'}", "log: {file_num: 007}"]
)
def test_what_patroni_reads_alike_gets_no_note(extra):
    assert node(extra).notes == ()


@pytest.mark.parametrize("extra", ["tags: {nofailover: flase}", "  pg_ctl_timeout: 1MB"])
def test_what_has_no_clear_meaning_is_refused(extra):
    with pytest.raises(ConfigError, match="expected"):
        node(extra)


def test_published_tags_mean_the_same_to_patroni():
    local = node("tags: {nofailover: 'false', nosync: 'yes', clonefrom: 'no', sync_priority: 00}")
    published = type("Member", (PatroniTags,), {"tags": local.published_tags})()
    assert (published.nofailover, published.nosync, published.clonefrom) == (False, True, False)
    assert tags_from(local.published_tags) == local.tags == Tags(sync_priority=0)
    assert tags_from({"failover_priority": "010", "nosync": "no"}) == Tags(8, 0)


@pytest.mark.parametrize(
    ("key", "typed", "written"),
    [
        ("maximum_lag_on_failover", "16MB", 2**24),
        ("maximum_lag_on_failover", "1.5 gib", 3 * 2**29),
        ("maximum_lag_on_syncnode", "64k", 2**16),
        ("ttl", "030", 30),
        ("ttl", "'040'", 40),
        ("ttl", "1.1min", 66),
        ("master_start_timeout", "5m", 300),
        ("primary_stop_timeout", "500ms", 1),  # 0 would turn it off
        ("member_slots_ttl", "010min", 600),
        ("peer_lease", "500MS", 0.5),
        ("postgresql.use_pg_rewind", "'false'", False),
        ("postgresql.remove_data_directory_on_rewind_failure", "flase", None),
        ("postgresql.parameters.max_connections", "0200", 200),
        ("postgresql.parameters.wal_keep_size", "1gb", 1024),
    ],
)
def test_a_new_cluster_gets_values_that_every_member_reads_alike(key, typed, written):
    text = typed
    for name in reversed(key.split(".")):
        text = f"{{{name}: {text}}}"
    local = node(f"bootstrap: {{dcs: {text}}}")
    value = document = bootstrap_document(local)[0]
    for name in key.split("."):
        value = value[name]
    assert (value, type(value)) == (written, type(written))
    assert type(written) is not int or parse_int(value) == written
    before, after = local.resolve(None), local.resolve(document)
    assert (replace(before, notes=()), len(before.notes)) == (after, 1)


def test_text_in_a_new_cluster_stays_as_typed():
    typed = "{log_file_mode: 0640, app.version: 1.10, max_files_per_process: 1_000}"
    local = node(f"bootstrap: {{dcs: {{postgresql: {{parameters: {typed}}}}}}}")
    assert local.resolve(bootstrap_document(local)[0]) == local.resolve(None)


STORED = {
    "ttl": "040",
    "maximum_lag_on_failover": "16MB",
    "primary_start_timeout": "-5s",
    "postgresql": {
        "use_pg_rewind": "false",
        "use_unix_socket": "flase",
        "parameters": {"Max_Connections": "0100"},
        "it's.mine": {"command": "x", "keep_data": "no"},
    },
}


def test_a_stored_value_keeps_its_meaning():
    config = node().resolve(STORED)
    assert config.settings == Settings(ttl=32)
    assert config.postgres.use_pg_rewind and config.postgres.use_unix_socket
    assert config.postgres.parameters["max_connections"] == "64"


def test_the_doctors_commands_correct_stored_values():
    found = judge(Facts(Survey("demo", Cluster(config=STORED), {}), ())).data["findings"]
    assert sorted(finding["level"] for finding in found) == ["note"] * 2 + ["warning"] * 5
    document = STORED
    for command in filter(None, (finding["command"] for finding in found)):
        *start, assignment = shlex.split(command)
        assert start == ["ha", "config", "edit", "--set"]
        document = Edits(None, None, [assignment], []).applied_to(document)
        assert problems_in(document, STORED) == []
    assert document == STORED | {
        "ttl": 40,
        "maximum_lag_on_failover": 2**24,
        "postgresql": {
            "use_pg_rewind": False,
            "use_unix_socket": "flase",
            "parameters": {"Max_Connections": 100},
            "it's.mine": {"command": "x", "keep_data": False},
        },
    }


@pytest.mark.parametrize(
    ("edit", "advice"),
    [
        ({"maximum_lag_on_failover": "32MB"}, "write 33554432"),
        ({"member_slots_ttl": "010min"}, "write 600"),
        ({"postgresql": {"use_unix_socket_repl": "off"}}, "write false"),
    ],
)
def test_an_edit_that_would_be_misread_is_refused_with_the_value_to_write(edit, advice):
    (problem,) = problems_in(STORED | edit, STORED)
    assert advice in problem
