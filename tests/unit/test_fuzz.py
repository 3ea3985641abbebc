"""Spoiled input gives one of the project's errors, or a value that its consumers can use.

Each trial spoils a good sample, reads it, and hands the result to the code that would get it.
"""

import json
import random
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import orjson
import pytest
import yaml

from ha.cli import archiving, doctor, listing, why
from ha.cli.findings import Facts
from ha.cli.survey import Node, Survey
from ha.clock import now
from ha.config import ConfigError, bootstrap_document, files, load, problems_in
from ha.config.explain import explain, missing_on_host
from ha.core import promises
from ha.core.actions import Leased, Publish, Read, Write
from ha.core.cluster import Archived, Fork, Request, Roster, Status, Sync
from ha.core.decide import decide
from ha.core.events import Done
from ha.core.local import Memory, StandbyNames
from ha.core.messages import FailsafeCall, Heartbeat, Report, Seal
from ha.core.observe import observe
from ha.core.state import Lease
from ha.core.wal_files import WalFiles, history_of
from ha.errors import HaError
from ha.etcd.client import KeyValue, Listing
from ha.etcd.keys import decode, document_of, encode
from ha.postgres import confsyntax, conninfo, control, lsn, memory, standby_names
from ha.postgres.salvage import Transactions
from ha.postgres.statedir import state_dir
from ha.rest import status, wire
from ha.rest.cluster import cluster_body
from ha.rest.metrics import metrics_body
from lab.errors import LabError
from lab.report import write_run_report
from lab.stand import Stand
from lab.user_config import adapt
from tests.support.histories import Script
from tests.support.members import status_of
from tests.support.rest import StandIn, member

CONFIGS = Path(__file__).parent / "configs"
PREFIX = "/service/demo/"
SYSTEM = "7301234567890123456"
NUMBERS = [0, 1, -1, 0.5, 1e-9, 2**31, 2**63, 2**64, -(2**70), 1e308, 10**400]
NUMBERS += [float("nan"), float("inf")]
TEXTS = ["", " ", "\0", "a\0", "\ud800", "\udc80", "a\n", "\x1b[2J", "é😀", "²", "٣", "*", ",", "/"]
TEXTS += ["'", '"', "\\", "\\0", "\\777", "%00", "%(x)s", "{x}", "[", "-", "0x", "0o7", "1e999"]
TEXTS += ["x" * 300, "9" * 5000, "http://[", "postgres://%00/", "0001-01-01T00:00+14:00"]
ODD = [None, True, False, *NUMBERS, *TEXTS, [], [[]], [None], [1, "a"], {}, {"a": {}}]
ODD += [json.loads("[" * 80 + "]" * 80)]


def spoil(rng, data):
    """A copy of JSON data with one value or key replaced, changed, dropped or added."""
    if isinstance(data, str) and rng.random() < 0.4:
        return spoil_text(rng, data)
    if type(data) in (int, float) and rng.random() < 0.5:
        return rng.choice(NUMBERS)
    if not (isinstance(data, dict | list) and data) or rng.random() < 0.05:
        return deepcopy(rng.choice(ODD))
    data, choice = data.copy(), rng.random()
    at = rng.choice(list(data) if isinstance(data, dict) else range(len(data)))
    if choice < 0.06:
        del data[at]
    elif choice < 0.15 and isinstance(data, dict):
        data[rng.choice([*TEXTS, *data])] = data[at]
    else:
        data[at] = spoil(rng, data[at])
    return data


def spoil_text(rng, text, pieces=TEXTS):
    at = rng.randrange(len(text) + 1)
    return text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 0, 1, 3, 20]) :]


def raw(text):
    return text.encode(errors="surrogatepass")


def spoiled_json(rng, data):
    if rng.random() < 0.1:
        return raw(spoil_text(rng, json.dumps(data)))
    return json.dumps(spoil(rng, data)).encode()


def spoiled_yaml(rng, data):
    if rng.random() < 0.3:
        syntax = ["&a ", "*a", "<<: ", "!!int ", "!!float ", "? ", "\t", "|\n", '"\\U', "\n- ", "{"]
        return raw(spoil_text(rng, dumped(data), TEXTS + syntax))
    return raw(dumped(spoil(rng, data)))


def dumped(data):
    """JSON is YAML, and much quicker to write."""
    return json.dumps(data, indent=1).replace("NaN", ".nan").replace("Infinity", ".inf")


@cache
def sample(name):
    return yaml.safe_load((CONFIGS / name).read_text())


@cache
def node_files():
    return load(CONFIGS / "minimal.yml", {})


def must_be_json(data):
    """As a strict reader of a reply or of `--json` takes it."""
    json.dumps(data, allow_nan=False, ensure_ascii=False, default=str).encode()


def cluster_of(values):
    items = (KeyValue(PREFIX + key, value, 20, 1) for key, value in values.items())
    return decode(Listing(20, tuple(items), 1), PREFIX)


def must_read_back(key, value):
    assert not cluster_of({key: encode(key, value)}).damaged


@cache
def sound_keys():
    details = {"tags": {"nosync": False, "sync_priority": 2, "rack": "r7"}, "pause": False}
    files = WalFiles.of([(1, 2**24, 2**25), history_of(2)])
    more = {"delayed": True, "starved": True, "unreachable": frozenset("c"), "unarchived": files}
    values = {
        "sync": Sync("a", frozenset("bc"), 1, 2),
        "status": Status(9, {"b": 4}, frozenset("b"), "c", archived=Archived(2, 2**25, 2**25)),
        "roster": Roster({"a": True, "b": True, "c": False}, suspended=True),
        "unarchived": files,
        "failover": Request("a", "b", 4102444800),
        "history": (Fork(1, 5, "no reason", "2026-01-01T00:00:00+00:00", "a"),),
        "failsafe": {name: member(name).api_url for name in "abc"},
        "config": sample("secured.yml")["bootstrap"]["dcs"] | {"peer_lease": 2, "pause": False},
        **{f"members/{name}": member(name, details=details) for name in "ac"},
        "members/b": member("b", details=details, **more),
    }
    return {"leader": "a", "initialize": SYSTEM} | {k: document_of(v) for k, v in values.items()}


def must_answer(agent):
    must_be_json([status.status_body(agent, now()), status.ha_section(agent, now(), None)])
    for line in metrics_body(agent, now()).encode().splitlines():
        assert line.startswith((b"# ", b"patroni_", b"ha_"))


def etcd_value(rng, tmp):
    keys = sound_keys()
    values = {k: raw(v if isinstance(v, str) else json.dumps(v)) for k, v in keys.items()}
    key = rng.choice(list(keys))
    plain = isinstance(keys[key], str)
    values[key] = raw(spoil_text(rng, keys[key])) if plain else spoiled_json(rng, keys[key])
    cluster = cluster_of(values)
    assert all(sentence.startswith(PREFIX + key) for sentence in cluster.damaged)

    agent = StandIn(rng.choice("ab"), tmp)
    state, moment = agent.state, now()
    agent.local(system_id=SYSTEM, archives=True)
    agent.node(settings=node_files().resolve(cluster.config).settings)
    state.lease = Lease(1, 30, moment, moment)
    observe(state, Done(Read(), moment, cluster), moment)
    for action in decide(state, moment, 0).actions:
        if isinstance(action, Write | Publish):
            for written, value in action.changes.items():
                if value is not None:
                    must_read_back(written, value.value if isinstance(value, Leased) else value)
    if state.tenure and state.tenure.ending:  # only a well-formed word may depose the primary
        sync = cluster.sync or Sync("")
        assert key in ("leader", "initialize", "sync", "failover", "config")
        assert not cluster.damaged and (cluster.system_id or "0").isdecimal()
        assert f"{cluster.leader}{sync.leader}".isprintable()
        assert not sync.peer_lease or (sync.peer_lease >= 0.25 and sync.voters)
    must_answer(agent)
    must_be_json([cluster_body(cluster, "demo"), cluster.config, cluster.failsafe])
    for known in cluster.members.values():
        assert "\0" not in conninfo.address(known.conn_url)["host"]
    nodes = {n: Node(n, m.api_url, m, error="silent") for n, m in cluster.members.items()}
    survey = Survey("demo", cluster, nodes)
    for show in (listing.listing, why.explain, archiving.archive_state):
        must_be_json(show(survey).data)
    must_be_json(doctor.judge(Facts(survey, ())).data)
    return not cluster.damaged


def peer_message(rng, tmp):
    leader, state = member("a"), StandIn("b", tmp).state
    state.has_view = rng.random() < 0.5
    report = asdict(Report(True, False, True, 1, True, 2, 90, 7, 0.5, 7, 90))
    call = FailsafeCall("a", leader.conn_url, leader.api_url, {"b": 4}, 30)
    who = {"patroni": {"scope": "demo", "name": "c"}, "tags": {"failover_priority": 2}}
    kind, data = rng.choice(
        [
            (Heartbeat, asdict(Heartbeat("a", leader.conn_url))),
            (Seal, asdict(Seal(7, 2))),
            (FailsafeCall, asdict(call)),
            (Report, status_of("c") | who),
            (Report, who | {"ha": {"report": report}}),
        ]
    )
    try:
        document = orjson.loads(spoiled_json(rng, data))
        if kind is Report:
            message = wire.report_from_status(document, "demo", "c")
        elif kind is FailsafeCall:
            message = wire.failsafe_call_from(document if isinstance(document, dict) else {})
        else:
            message = wire.message_from(kind, document)
    except ValueError:
        return False
    accept = {
        Heartbeat: promises.accept_heartbeat,
        Seal: promises.accept_seal,
        FailsafeCall: promises.accept_failsafe,
    }
    if kind in accept:
        accept[kind](state, message, now())
        decide(state, now(), 0)
    assert orjson.loads(orjson.dumps(wire.fields_of(message))) == wire.fields_of(message)
    return True


def node_file(rng, tmp):
    full = sample("secured.yml")
    section = rng.choice(list(full))
    good = sample("minimal.yml") | {section: full[section]}
    (tmp / "node.yml").write_bytes(spoiled_yaml(rng, good))
    try:
        local = load(tmp / "node.yml", {})
    except ConfigError as error:
        must_be_json(error.problems)
        return False
    config = local.resolve(None)
    must_be_json([*map(asdict, explain(local)), *missing_on_host(local), config.notes])
    document = bootstrap_document(local)[0]
    must_read_back("config", document)
    assert not local.bootstrap or local.resolve(document).settings == config.settings
    own = replace(member("a"), api_url=config.rest.api_url, details={"tags": config.published_tags})
    conn_url = f"postgres://{config.postgres.connect_address}/{config.postgres.database}"
    must_read_back("members/a", replace(own, conn_url=conn_url))
    confsyntax.render(config.postgres.parameters).encode()
    return True


def config_edit(rng, _):
    document = spoil(rng, sound_keys()["config"])
    if rng.random() < 0.3:
        with suppress(ConfigError):
            document = files.parse(spoiled_yaml(rng, document), "edit").plain()
    if problems_in(document):
        return False
    must_read_back("config", document)
    confsyntax.render(node_files().resolve(document).postgres.parameters).encode()
    return True


def lab_config(rng, tmp):
    full = sample("secured.yml")
    node = {key: full[key] for key in ("scope", rng.choice(["bootstrap", "postgresql", "tags"]))}
    (tmp / "mine.yml").write_bytes(spoiled_yaml(rng, rng.choice([node, sound_keys()["config"]])))
    try:
        stand, changes = adapt(Stand(), [tmp / "mine.yml"])
    except LabError:
        return False
    must_be_json([stand.dcs, stand.local, stand.tags, changes])
    assert not problems_in(stand.dcs)
    return True


def saved_memory(rng, tmp):
    agent = StandIn("b", tmp / "data")
    takeover = {"wall_time": 1e9, "previous": "a", "cause": "it left", "phases": {"seal": 0.5}}
    saved = {"format": 1, "epoch": 7, "members": {"a": member("a").api_url}, "takeover": takeover}
    saved["roster"] = sound_keys()["roster"]
    path = state_dir(agent.config.postgres) / "memory.json"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(spoiled_json(rng, saved))
    loaded = memory.load(agent.config.postgres, "b")
    agent.local(memory=loaded)
    agent.view(leader=None)
    decide(agent.state, now(), 0)
    must_answer(agent)
    report = orjson.dumps(wire.fields_of(promises.report(agent.state, now())))
    wire.message_from(Report, orjson.loads(report))
    assert all(urlsplit(url).hostname for url in loaded.members.values())
    orjson.dumps(loaded.members)
    return bool(loaded.epoch and loaded.members and loaded.takeover)


def conf_file(rng, tmp):
    text = "work_mem = '4\\115''B' # x\ninclude 'a.conf'\ninclude_dir 'd'\nport 5432\n"
    (tmp / "postgresql.conf").write_bytes(raw(spoil_text(rng, text)))
    try:
        settings = confsyntax.read_settings(tmp / "postgresql.conf")
    except (HaError, OSError):  # its callers report an OSError with the file's name
        return False
    lines = confsyntax.render(settings).split("\n")
    assert dict(filter(None, map(confsyntax.parse_line, lines))) == settings
    return len(settings) == 2


def voter_names(rng, _):
    text = spoil_text(rng, rng.choice(['ANY 1 (a,"B ""x")', "FIRST 2 (a, b)", "1 (*)", "a,b"]))
    names = standby_names.parse(text)
    assert 0 <= names.count < 2**31
    wanted = StandbyNames(frozenset({f"n{text}", "b"}), rng.choice([1, 2]), rng.random() < 0.5)
    assert standby_names.parse(standby_names.render(wanted)) == wanted
    return bool(names.count) and "a" in names.names


def timeline_history(rng, _):
    text = "1\t0/3000000\tno recovery target specified\n\n2\t1/50000A0\tat restore point\n"
    try:
        switches = lsn.parse_history(spoil_text(rng, text))
    except HaError:
        return False
    must_read_back("history", tuple(Fork(s.timeline, s.lsn, s.reason) for s in switches))
    assert all(lsn.parse_lsn(lsn.format_lsn(s.lsn)) == s.lsn for s in switches)
    return True


CONTROLDATA = """\
Database system identifier:           7301234567890123456
Database cluster state:               shut down
Latest checkpoint location:           0/3000028
Latest checkpoint's REDO location:    0/3000028
Latest checkpoint's NextXID:          0:745
Latest checkpoint's TimeLineID:       2
Minimum recovery ending location:     0/0
Min recovery ending loc's timeline:   0
Backup start location:                0/0
wal_log_hints setting:                off
max_connections setting:              100
max_worker_processes setting:         8
max_wal_senders setting:              10
max_prepared_xacts setting:           0
max_locks_per_xact setting:           64
WAL block size:                       8192
Bytes per WAL segment:                16777216
Data page checksum version:           1
"""


def control_data(rng, _):
    try:
        found = control.parse_control(spoil_text(rng, CONTROLDATA, [*TEXTS, "0\n"]))
    except HaError:
        return False
    must_read_back("initialize", found.system_id)
    assert found.page_bytes > 0 and found.timeline >= 0
    assert len(lsn.segment_name(found.timeline, found.checkpoint_lsn, found.segment_bytes)) == 24
    return True


def wal_records(rng, _):
    head = "rmgr: {} len (rec/tot): 59/59, tx: 741, lsn: 0/03000028, prev 0/03000000, desc: {}"
    lines = [
        head.format("Heap2", "MULTI_INSERT ntuples: 3, blkref #0: rel 1663/5/16384 blk 0"),
        head.format("Standby", "LOCK xid 741 db 5 rel 16384"),
        head.format("Storage", "CREATE base/5/16390"),
        head.format("Transaction", "COMMIT 2026-01-02 03:04:05.678 UTC; subxacts: 742 743"),
    ]
    at = rng.randrange(len(lines))
    lines[at] = spoil_text(rng, lines[at], [*TEXTS, "9", ":"])
    transactions = Transactions(0)
    try:
        for line in lines:
            transactions.take(line)
    except HaError:
        return False
    must_be_json([(commit.xid, commit.time.isoformat()) for commit in transactions.commits])
    return len(transactions.nameable()) == 2


@cache
def sound_history():
    script = Script(description="a test", seed=1, published={"outage": "2 s"})
    script.role(100, "pg1", "primary", 1).add("renewal", 100.2, node="pg1")
    script.probe(100.5, "pg1").write(100.5, "pg1").fault(101).heal(104).leader(102, "pg2")
    script.role(102, "pg2", "primary", 2).probe(102.5, "pg2").write(102.5, "pg2", kept=False)
    script.add("phases", 102, node="pg2", seconds={"detect": 1.0})
    script.add("key", 102, key="sync", value='{"leader":"pg2","sync_standby":"pg3"}', revision=9)
    script.add("mark", 104, name="rejoin", node="pg1").role(105, "pg1", "streaming", 2)
    script.add("snapshot", 103, node="pg1", ids=[[1, 2]]).add("digest", 106, node="pg1", value="x")
    sizes = {"fork": 5, "bytes_before_recovery": 8, "bytes_after_recovery": 9, "commits": 1}
    script.add("divergence", 103, node="pg1", **sizes).add("error", 106, text="it broke")
    script.add("bank", 103, end=103.1, node="pg2", total=9, expected=10)
    for t, value in ((103, 2), (104, 1)):
        script.add("read", t, end=t + 0.1, node="pg2", client="outside", value=value)
    script.add("amcheck", 106, node="pg2", clean=False, detail="an index")
    return script.add("figure", 106, name="memory", value=1.5, unit="MiB").finish(106).events


def run_history(rng, tmp):
    lines = [json.dumps(event).encode() for event in sound_history()]
    at = rng.choice([0, 0, 0, *range(len(lines))])
    lines[at] = spoiled_json(rng, sound_history()[at])
    (tmp / "history.jsonl").write_bytes(b"\n".join(lines) + b"\n")
    try:
        write_run_report(tmp)
    except LabError:
        return False
    return True


TRIALS = {
    etcd_value: 500,
    peer_message: 600,
    node_file: 150,
    config_edit: 200,
    lab_config: 100,
    saved_memory: 300,
    conf_file: 500,
    voter_names: 1000,
    timeline_history: 1000,
    control_data: 2000,
    wal_records: 2000,
    run_history: 300,
}


@pytest.mark.parametrize("trial", TRIALS)
def test_spoiled_input_is_refused_or_usable(trial, tmp_path):
    accepted = Counter()
    for seed in range(TRIALS[trial]):
        try:
            accepted[trial(random.Random(seed), tmp_path)] += 1
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    # A sample that is always refused, or never, would test little.
    assert min(accepted[True], accepted[False]) > TRIALS[trial] / 20


def test_an_emoji_saved_as_json_is_one_character():
    assert files.parse(json.dumps({"rack": "😀"}).encode(), "file").plain() == {"rack": "😀"}


def test_an_edit_may_not_make_the_configuration_unreadable():
    assert problems_in({"a": ODD[-1]}) == ["/config: it is nested too deeply"]


def test_one_bad_field_of_the_memory_does_not_cost_the_others(tmp_path, caplog):
    pg = StandIn("b", tmp_path / "data").config.postgres
    state_dir(pg).mkdir()
    (state_dir(pg) / "memory.json").write_text('{"epoch": 7, "takeover": {"phases": 1}}')
    assert memory.load(pg, "b") == Memory(epoch=7)
    assert "takeover in memory.json" in caplog.text


@pytest.mark.parametrize(
    "line", ["work_mem", "work_mem = # unset", "a" + " " * 200_000 + "#"], ids=len
)
def test_a_line_without_a_value_sets_nothing(line):
    assert confsyntax.parse_line(line) is None


def test_a_restore_point_in_another_encoding_can_be_published():
    [switch] = lsn.parse_history("1\t0/3000000\tat restore point caf\udce9")
    assert switch.reason == "at restore point caf?"
