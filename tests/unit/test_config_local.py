import re
from pathlib import Path

import pytest

from ha.config import ConfigError, load, load_client
from ha.config.model import Address, Login, Method, PermanentSlot, Tls, WatchdogConfig
from ha.core.settings import Settings, Tags

CONFIGS = Path(__file__).parent / "configs"
MINIMAL = (CONFIGS / "minimal.yml").read_text()


@pytest.fixture
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "node.yml"

    def read(content, **environ):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(path, environ).resolve(None)

    return read


@pytest.fixture
def refusal(read):
    def refusal(content, **environ):
        with pytest.raises(ConfigError) as caught:
            read(content, **environ)
        assert "s3cret" not in repr((caught.value.problems, caught.value.notes))
        return str(caught.value)

    return refusal


def test_a_minimal_file_gets_patronis_defaults(read):
    config = read(MINIMAL, HOME="/home/pg")
    assert config.prefix == "/service/demo/"
    assert config.etcd.urls == ("http://127.0.0.1:2379",)
    assert config.rest.api_url == "http://127.0.0.1:8008/patroni"
    assert config.postgres.connect_address == Address("127.0.0.1", 5432)
    assert config.postgres.config_dir == Path("/srv/demo")
    assert config.postgres.pgpass == Path("/home/pg/pgpass")
    assert config.postgres.rewind == config.postgres.superuser == Login("postgres")
    assert (config.settings, config.bootstrap, config.notes) == (Settings(), None, ())
    assert config.watchdog.mode == "off"


def test_a_full_file_reaches_every_part_of_the_model():
    local = load(CONFIGS / "secured.yml", {})
    config = local.resolve(None)
    assert "s3cret" not in repr((local.etcd, local.rest, local.ctl, config.postgres.replication))
    assert config.prefix == "/pg/prod/billing/"
    assert config.etcd.urls == (
        "https://127.0.1.1:2379",
        "https://127.0.1.2:12379",
        "https://[::1]:2379",
    )
    assert config.rest.api_url == "https://127.0.2.1:8008/patroni"
    assert config.rest.allowlist == ("127.0.2.0/24", "ops.invalid")
    assert list(config.rest.extra_headers) == ["X-Frame-Options", "Strict-Transport-Security"]
    assert config.ctl.tls == Tls(Path("/tls/ca.pem"), Path("/tls/client.pem"))
    assert config.ctl.login == Login("ops", "s3cret-rest")
    assert config.bootstrap.post_bootstrap == ("/usr/local/bin/create-users",)
    assert config.bootstrap.method == Method(
        "from_backup",
        ("restore-it", "--from", "/srv/my backups"),
        ("--set=weekly",),
        keep_existing_recovery_conf=True,
        recovery_conf={
            "recovery_target_name": "before_upgrade",
            "recovery_target_action": "promote",
        },
    )
    server = config.postgres
    assert (server.listen_hosts, server.port) == (("127.0.2.1", "127.0.0.1"), 5433)
    assert server.replication.libpq == {"sslmode": "verify-full", "sslpassword": "s3cret-ssl"}
    assert server.recovery_conf == {"restore_command": "fetch %f %p"}
    assert server.clone_methods == (
        Method(
            "backup_tool",
            ("backup-tool", "restore"),
            ("--retries=2", "--keep_data=True", "--no_master=True"),
            keep_data=True,
            no_leader=True,
        ),
        Method("basebackup", options=("--verbose", "--max-rate=50M")),
    )
    assert config.slots == (
        PermanentSlot("archiver"),
        PermanentSlot("events", "billing", "pgoutput"),
    )
    assert config.ignore_slots == ({"type": "logical", "plugin": "wal2json"},)
    assert config.tags == Tags(failover_priority=3, sync_priority=0)
    assert config.published_tags == {"failover_priority": 3, "nosync": True, "rack": "r7"}
    assert config.watchdog == WatchdogConfig("automatic", safety_margin=-1)
    assert (config.log.level, config.log.loggers) == ("DEBUG", {"aiohttp": "WARNING"})


@pytest.mark.parametrize(
    "content",
    [
        MINIMAL.replace("\n", "\r\n"),
        MINIMAL.replace("\n", "  \n").rstrip(),
        MINIMAL.encode("utf-8-sig"),
        MINIMAL.encode("utf-16"),
        f"---\n{MINIMAL}---\n",
        MINIMAL + "scope: demo\nlog:\ntags:\n",
        MINIMAL.replace(
            "  host: 127.0.0.1", "  <<: {host: 127.0.0.9, port: 2379}\n  host: 127.0.0.1"
        ),
    ],
    ids=["crlf", "blanks", "bom", "utf-16", "markers", "repeats", "merge-key"],
)
def test_the_way_a_file_is_saved_changes_nothing(read, content):
    assert read(content) == read(MINIMAL)


@pytest.mark.parametrize(
    "typed", ["0123", "1e5", "12:30", "1.10", "0x1F", "1_000", "no", "2024-01-31", "=", "pä ss"]
)
def test_a_password_stays_the_text_typed(read, typed):
    assert read(MINIMAL.replace("s3cret", typed)).postgres.replication.password == typed


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  host", "\thost", r"node.yml:4: a tab"),
        ("  host", "\u00a0\u00a0host", r"node.yml:4: a non-breaking"),
        ("name: one", "name: one\nname: two", r"node.yml:3: name: already set at .*node.yml:2"),
        ("name: one", "name: {{ host }}", "template"),
        ("name: one", "name:\u00a0one", "line 2 has a non-breaking space"),
        ("scope", "```yaml\nscope", r"node.yml:1: .*starts with a backtick"),
        ("name: one", "name: a/b", r"node.yml:2: name: must not"),
        ("name: one", "name: one\n---", "a second document"),
        ("s3cret", '"s3cret\\n"', r"node.yml:15: .*password: must not contain a line break"),
        ("s3cret", "*s3cret", r"node.yml:15: not valid YAML \(found undefined alias\)"),
        ("s3cret", "!s3cret", "tags are not supported"),
        ("s3cret", "s3cret: x", "node.yml:15: not valid YAML"),
        ("s3cret", '"s3cret', "starts on line 15"),
        ("s3cret", "[s3cret]", "expected text"),
        ("s3cret", "\u201cs3cret\u201d", "typographic quotes"),
        ("username: postgres", "{username: a, password: x,s3cret}", "a key without a value"),
        ("host: 127.0.0.1", "url: http://a:s3cret@127.0.0.1", "put credentials in"),
        ("host: 127.0.0.1", "host: 127.0.0.1:99999", "port from 1 to 65535"),
        ("host: 127.0.0.1", "hosts: 127.0.0.1 127.0.0.2", "expected host:port"),
        ("host: 127.0.0.1", "srv: etcd.invalid", "etcd3.srv: is not supported"),
        ("etcd3:", "etcd:", "etcd: etcd's v2 API is not supported"),
        ("etcd3:", "consul:", "consul is not supported"),
        ("name: one", "name: one\ncitus: {group: 0}", "Citus is not supported"),
        (
            "name: one",
            "name: one\nbootstrap: {dcs: {standby_cluster: {host: 127.0.0.2}}}",
            "standby_cluster: standby clusters are not supported",
        ),
        ("name: one", "name: one\nbootstrap: {method: walg}", "method: needs a block"),
        ("name: one", "name: one\nwatchdog: {mode: requried}", r"did you mean required\?"),
        ("127.0.0.1:8008", "0.0.0.0:8008", "restapi.connect_address: is required when"),
        ("listen: 127.0.0.1\n", "listen: '*'\n", "postgresql.connect_address: is required when"),
        (":8008", ":8008\n  connect_address: 0.0.0.0:8008", "not a wildcard"),
        (":8008", ":8008\n  verify_client: required", "cafile: is required with verify_client"),
        (":8008", ":8008\n  auth: a:s3cret", "restapi.auth: write it as"),
        (":8008", ":8008\n  authentication: {username: a}", "password: is required"),
        (":8008", ":8008\n  allowlist: [127.0.0.0/33]", "entry 1 is no address"),
        ("data_dir", "datadir", r"data_dir: is required; is the key at .*node.yml:9 a typo"),
        ("  data_dir", "  parameters: {'a b': 1}\n  data_dir", "is not a parameter name"),
    ],
)
def test_a_mistake_is_named(refusal, old, new, message):
    assert re.search(message, refusal(MINIMAL.replace(old, new)))


def test_every_problem_is_named_at_once(refusal):
    broken = MINIMAL.replace("scope: demo", "log: {level: loud}").replace(":8008", ":http")
    keys = [line.split(": ")[1] for line in refusal(broken).splitlines()]
    assert keys == ["log.level", "restapi.listen", "scope"]


@pytest.mark.parametrize(
    ("extra", "note"),
    [
        ("tags: {nofailover: 'false'}", "tags.nofailover: read as false"),
        ("tags: {nofailver: true}", "did you mean nofailover?"),
        ("watchdog: {mode: on}", "watchdog.mode: read as automatic"),
        ("namespce: x", "namespce: unknown key, ignored; did you mean namespace?"),
        ("ttl: 60", "ttl: ignored here; it belongs under bootstrap.dcs"),
        ("pg_hba: []", "pg_hba: ignored here; it belongs under postgresql"),
        ("log: {type: json}", "log.type: ignored"),
        ("  use_slots: false", "use_slots: ignored"),
        ("  pre_promote: a && b", "runs without a shell"),
        ("  basebackup: [gzip]", "basebackup[0]: ignored"),
        ("    rewind: {username: r, password: 0123}", "Patroni would read it as a number"),
        ("    rewind: {username: r, password: &abc }", "password: is empty; quote"),
    ],
)
def test_a_likely_surprise_is_noted_with_its_line(read, extra, note):
    (only,) = read(MINIMAL + extra).notes
    assert "node.yml:16: " in only
    assert note in only


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * 300_000, "larger than the limit of 256 KiB"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(28)),
            "aliases expanded",
        ),
        (f"a: &a {'x' * 100_000}\nb: [*a, *a, *a]", "aliases expanded"),
        ("a: &a [*a]", "nested more than 32"),
        ("a: " + "[" * 5000, "nested more than 32"),
        ("name: caf\xe9".encode("latin-1"), "save it as UTF-8"),
        ("just words", "expected `key: value` lines"),
        ("", "scope: is required"),
    ],
    ids=["size", "bomb", "long-aliases", "cycle", "depth", "latin-1", "prose", "empty"],
)
def test_what_is_no_configuration_is_refused(refusal, content, message):
    assert message in refusal(content)


def test_a_directory_merges_in_order_of_names(tmp_path):
    with pytest.raises(ConfigError, match=r"no \.yml or \.yaml file"):
        load(tmp_path, {})
    (tmp_path / "20-node.yaml").write_text("name: two\npostgresql: {database: app}\ntags:")
    (tmp_path / "10-base.yml").write_text(MINIMAL + "tags: {nofailover: true}")
    (tmp_path / "30-old.yml.bak").write_text("name: three")
    config = load(tmp_path, {}).resolve(None)
    assert (config.name, config.postgres.database, config.tags) == ("two", "app", Tags())
    assert config.postgres.data_dir == Path("/srv/demo")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"nope\.yml: No such file"):
        load(tmp_path / "nope.yml", {})


def test_variables_beat_the_file(read):
    config = read(
        MINIMAL,
        PATRONI_NAME="007",
        PATRONI_SCOPE="",
        PATRONI_REPLICATION_PASSWORD="#[0123",
        PATRONI_REPLICATION_SSLMODE="require",
        PATRONI_POSTGRESQL_BIN_PG_CTL="my_ctl",
        PATRONI_LOG_LOGGERS="a: INFO, b: DEBUG",
        PATRONI_POSTGRESQL_DATADIR="/x",
    )
    assert (config.name, config.scope) == ("007", "demo")
    assert config.postgres.replication == Login("standby", "#[0123", {"sslmode": "require"})
    assert config.postgres.bin_names == {"pg_ctl": "my_ctl"}
    assert config.log.loggers == {"a": "INFO", "b": "DEBUG"}
    assert config.notes[0].endswith("did you mean PATRONI_POSTGRESQL_DATA_DIR?")


@pytest.mark.parametrize(
    "hosts", ["[::1]:1, 127.0.0.2", "'[::1]:1','127.0.0.2'", '["[::1]:1", 127.0.0.2]']
)
def test_a_list_in_a_variable(read, hosts):
    urls = read(MINIMAL, PATRONI_ETCD3_HOSTS=hosts).etcd.urls
    assert urls == ("http://[::1]:1", "http://127.0.0.2:2379")


def test_a_bad_variable_is_named(refusal):
    message = refusal(MINIMAL, PATRONI_RESTAPI_LISTEN="a:b", PATRONI_CONSUL_HOST="127.0.0.1")
    assert "PATRONI_RESTAPI_LISTEN: restapi.listen: expected host:port" in message
    assert "PATRONI_CONSUL_HOST: consul is not supported" in message


def test_one_variable_can_hold_everything():
    local = load(None, {"PATRONI_CONFIGURATION": MINIMAL, "PATRONI_NAME": "two"})
    assert local.name == "one"
    assert local.notes == (
        "PATRONI_NAME: ignored: PATRONI_CONFIGURATION is the whole configuration",
    )
    with pytest.raises(ConfigError, match="no configuration"):
        load(None, {})


def test_a_client_needs_no_postgresql_section(tmp_path):
    path = tmp_path / "patronictl.yaml"
    path.write_text(
        "etcd3: {hosts: 127.0.0.1}\nctl: {insecure: true}\n"
        "restapi: {authentication: {username: a, password: b}}"
    )
    client = load_client(path, {}, scope="demo")
    assert (client.prefix, client.name, client.rest) == ("/service/demo/", None, None)
    assert (client.ctl.insecure, client.ctl.login) == (True, Login("a", "b"))
    with pytest.raises(ConfigError, match="scope: is required"):
        load_client(path, {})


def test_a_client_reads_a_nodes_file_as_the_node_does():
    client, local = (read(CONFIGS / "secured.yml", {}) for read in (load_client, load))
    assert (client.etcd, client.ctl, client.rest) == (local.etcd, local.ctl, local.rest)
