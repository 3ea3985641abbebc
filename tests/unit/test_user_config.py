import json
from dataclasses import asdict

import pytest
import yaml

from ha.config import bootstrap_document, load
from lab.errors import LabError
from lab.files import files_for
from lab.stand import Stand
from lab.user_config import adapt

NODE = """\
scope: shop
name: shop-a
consul: {host: SECRET.invalid, token: SECRET}
restapi: {listen: "127.0.0.9:8008", authentication: {username: SECRET, password: SECRET}}
watchdog: {mode: required}
bootstrap:
  method: restore
  restore: {command: /SECRET/restore}
  initdb: [{locale: de_DE.UTF-8}, data-checksums]
  dcs:
    ttl: "12"
    retry_timeout: 7
    master_start_timeout: 45
    synchronous_mode: "on"
    pause: true
    vault_token: SECRET
    standby_cluster: {host: SECRET.invalid}
    slots:
      backup: {type: physical}
      feed: {type: logical, database: SECRET, plugin: pgoutput}
    postgresql:
      recovery_conf: {restore_command: fetch SECRET}
      parameters:
        shared_buffers: 64GB
        max_connections: 3000
        huge_pages: on
        wal_sender_timeout: 15s
        archive_mode: on
        archive_command: push --key SECRET
        shared_preload_libraries: timescaledb, $libdir/pg_stat_statements
        pg_stat_statements.track: all
        app.jwt_key: SECRET
        lc_messages: de_DE.UTF-8
postgresql:
  data_dir: /SECRET
  authentication: {superuser: {password: SECRET}}
  callbacks: {on_start: /SECRET/notify}
  parameters: {ssl: on, ssl_key_file: /SECRET, work_mem: 8MB}
tags: {nofailover: true, nostream: true, replicatefrom: SECRET, owner: SECRET}
"""
LIVE = """\
loop_wait: 5
ttl: 40
postgresql:
  use_pg_rewind: true
  parameters:
    synchronous_commit: remote_apply
    checkpoint_completion_target: 0.9
"""


@pytest.fixture
def adapted(tmp_path):
    def run(*texts, **stand):
        paths = [tmp_path / f"file {number}.yml" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return adapt(Stand(**stand), paths)

    return run


def test_no_secret_reaches_the_stand_or_the_sentences(adapted):
    stand, changes = adapted(NODE)
    assert "SECRET" not in json.dumps([asdict(stand), changes])
    assert stand.label == "file-0"


def test_settings_have_patronis_meaning(adapted):
    dcs = adapted(NODE)[0].dcs
    assert (dcs["ttl"], dcs["loop_wait"], dcs["retry_timeout"]) == (20, 6, 7)
    assert (dcs["primary_start_timeout"], dcs["synchronous_mode"]) == (45, True)
    assert dcs["slots"] == {"backup": {"type": "physical"}}
    assert not dcs.keys() & {"pause", "standby_cluster"}


@pytest.mark.parametrize("text", [NODE, LIVE, "scope: bare"])
def test_ha_loads_the_result_and_adds_no_default(adapted, tmp_path, text):
    path = tmp_path / "node.yml"
    path.write_text(files_for("pg3", adapted(text)[0], "lab", [])["node.yml"])
    local = load(path, {})
    document, added = bootstrap_document(local)
    assert (added, local.resolve(document).notes) == ((), ())
    assert (document["failsafe_mode"], document["peer_lease"]) == (False, 0)
    assert document["postgresql"]["use_pg_rewind"] is (text == LIVE)


def test_parameters_fit_the_containers(adapted):
    stand, _ = adapted(NODE)
    assert stand.local["postgresql"]["parameters"] == {"work_mem": "8MB"}
    assert stand.dcs["postgresql"]["parameters"] == {
        "shared_buffers": "256MB",
        "max_connections": "200",
        "wal_sender_timeout": "15s",
        "archive_mode": "on",
        "archive_command": "true",
        "shared_preload_libraries": "pg_stat_statements",
        "pg_stat_statements.track": "all",
    }


def test_every_change_is_told(adapted):
    told = " ".join(adapted(NODE)[1])
    names = "consul watchdog restore locale ttl pause standby_cluster feed recovery_conf ssl"
    names += " shared_buffers huge_pages archive_command timescaledb app.jwt_key callbacks nostream"
    assert [name for name in names.split() if name not in told] == []


@pytest.mark.parametrize(
    ("name", "value", "postgres", "expected"),
    [
        ("old_snapshot_threshold", "1h", 16, "1h"),
        ("old_snapshot_threshold", "1h", 17, None),
        ("transaction_timeout", "1h", 16, None),
        ("shared_buffers", 32768, 17, "32768"),
        ("shared_buffers", 32769, 17, "256MB"),
        ("work_mem", "8mb", 17, None),
        ("checkpoint_timeout", "1s", 17, None),
        ("synchronous_commit", "true", 17, "on"),
        ("synchronous_commit", "sometimes", 17, None),
        ("default_transaction_isolation", "repeatable read", 17, "repeatable read"),
        ("password_encryption", "md5", 17, None),
        ("synchronous_standby_names", "shop_b", 17, None),
        ("max_wal_senders", 3, 17, "4"),
    ],
)
def test_one_parameter(adapted, name, value, postgres, expected):
    text = yaml.safe_dump({"postgresql": {"parameters": {name: value}}})
    stand, changes = adapted(text, postgres=postgres)
    assert stand.dcs["postgresql"]["parameters"].get(name) == expected
    assert len(changes) == (expected not in (str(value), "on"))


def test_tags_point_at_a_lab_node(adapted):
    assert adapted(NODE, nodes=5)[0].tags == {"nofailover": True, "replicatefrom": "pg4"}


@pytest.mark.parametrize("texts", [(NODE, LIVE), (LIVE, NODE)])
def test_show_config_replaces_bootstrap_dcs(adapted, texts):
    stand, _ = adapted(*texts)
    assert (stand.dcs["ttl"], stand.dcs["synchronous_mode"]) == (40, False)
    assert stand.tags["nofailover"]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ([NODE, NODE], "give only one"),
        ([LIVE, LIVE], "give only one"),
        ([""], "is neither"),
        (["services: {}"], "is neither"),
        (["ttl: [SECRET"], "not valid YAML"),
        (["bootstrap: {dcs: SECRET}"], "bootstrap.dcs needs"),
        (["postgresql: {parameters: [SECRET]}"], "parameters needs"),
    ],
)
def test_bad_input_gets_one_sentence(adapted, texts, cause):
    with pytest.raises(LabError, match=cause) as error:
        adapted(*texts)
    assert "\n" not in str(error.value)
    assert "SECRET" not in str(error.value)
