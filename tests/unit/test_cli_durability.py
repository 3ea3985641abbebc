"""What the commands say and do about strict mode, the roster and the archive."""

import json
import shlex

import pytest

from ha.config import settings_from
from tests.support.members import status_of

AUTO = {"synchronous_mode": "quorum", "synchronous_mode_strict": "auto", "peer_lease": 2}
END_STRICT = "ha config edit --set synchronous_mode_strict=false"
WAITING = {
    "strict": True,
    "writes_wait": True,
    "blocker": {"reason": "writes wait", "override": "ha member remove b c", "loses": "a copy"},
}
FIRST, SECOND, BOTH = [1, 2**24, 2**25], [1, 2**25, 2**26], [1, 2**24, 2**26]


def roster(voters, others="", **more):
    return {"members": {name: {"could_vote": name in voters} for name in (*voters, *others)}} | more


@pytest.fixture
def cluster(cluster):
    cluster.put("config", AUTO)
    cluster.put("roster", roster("abc"))
    for member in cluster.members.values():
        member.status["ha"] = {"strict": True}
    return cluster


def kill(cluster, names):
    """Their keys linger."""
    for name in names:
        cluster.members[name].status = {}


def data(cluster, *words):
    return json.loads(cluster.ha(*words, "--json").stdout)


def revision(cluster):
    return cluster.etcd.status()["header"]["revision"]


def findings(cluster, topic):
    return [f for f in data(cluster, "doctor")["findings"] if f["topic"] == topic]


def test_dead_members_leave_the_roster_with_their_lingering_keys(cluster):
    kill(cluster, "bc")
    cluster.delete("members/c")
    result = cluster.ha("member", "remove", "B", "c", "b", "--yes", "--json")
    assert (result.exit_code, json.loads(result.stdout)["removed"]) == (0, ["b", "c"])
    assert "Strict mode ends" in result.stderr and "one copy" in result.stderr
    assert cluster.get("roster") == roster("a")
    assert [member["name"] for member in data(cluster, "list")["members"]] == ["a"]


@pytest.mark.parametrize(
    ("strict", "before", "words"),
    [
        ("auto", roster("abcd"), "stays on"),
        ("auto", roster("abd", "c"), "stays on"),
        ("auto", roster("abcd", strict_suspended=True), "stays suspended"),
        ("auto", roster("abc", strict_suspended=True), "Strict mode ends"),
        ("auto", roster("ac"), "does not change"),
        (False, roster("abc"), "does not change"),
        (True, roster("abc"), END_STRICT),
    ],
)
def test_a_removal_says_what_it_means(cluster, strict, before, words):
    kill(cluster, "c")
    cluster.put("config", AUTO | {"synchronous_mode_strict": strict})
    cluster.put("roster", before)
    assert words in cluster.ha("member", "remove", "c", "-y").stderr
    left = {name: entry for name, entry in before["members"].items() if name != "c"}
    assert cluster.get("roster") == before | {"members": left}


@pytest.mark.parametrize(
    ("line", "dead", "code", "words"),
    [
        ("a -y", "a", 1, "a is the leader"),
        ("b c -y", "c", 1, "still answers on b,"),
        ("c z -y", "c", 2, "no member called z; it has a, b, c"),
        ("c", "c", 2, "--yes"),
        ("-y", "c", 2, "NAME"),
    ],
)
def test_a_refused_removal_changes_nothing(cluster, line, dead, code, words):
    kill(cluster, dead)
    before = revision(cluster)
    result = cluster.ha("member", "remove", *line.split())
    assert (result.exit_code, revision(cluster)) == (code, before) and words in result.stderr


def test_a_stuck_standby_that_answers_leaves_the_other_override(cluster):
    cluster.a.status["ha"] = WAITING
    assert END_STRICT in cluster.ha("member", "remove", "b", "c", "-y").stderr
    assert cluster.ha(*END_STRICT.split()[1:], "-y").exit_code == 0
    settings, _ = settings_from(cluster.get("config"))
    assert cluster.get("config")["synchronous_mode_strict"] is False
    assert not (settings.sync_strict or settings.sync_strict_auto)


@pytest.mark.parametrize(
    ("key", "value"), [("roster", roster("abcd")), ("leader", "c"), ("members/c", {})]
)
def test_a_removal_yields_to_a_change_during_the_question(cluster, monkeypatch, key, value):
    kill(cluster, "c")
    monkeypatch.setattr("ha.cli.roster.confirm", lambda *_: cluster.put(key, value))
    assert cluster.ha("member", "remove", "c").exit_code == 1
    assert "c" in cluster.get("roster")["members"] and cluster.get("members/c") is not None


def test_a_key_may_expire_during_the_question(cluster, monkeypatch):
    kill(cluster, "c")
    monkeypatch.setattr("ha.cli.roster.confirm", lambda *_: cluster.delete("members/c"))
    assert cluster.ha("member", "remove", "c").exit_code == 0


@pytest.mark.parametrize("line", ["list", "remove c -y"])
def test_a_missing_or_damaged_roster_is_not_an_empty_one(cluster, line):
    cluster.put("roster", "{")
    damaged = cluster.ha("member", *line.split())
    cluster.delete("roster")
    missing = cluster.ha("member", *line.split())
    assert (damaged.exit_code, missing.exit_code) == (1, 1)
    assert "damaged" in damaged.stderr and "no roster" in missing.stderr


def test_the_roster_is_listed_with_the_dead_and_the_newcomers(cluster):
    cluster.put("roster", roster("ad", "b"))
    kill(cluster, "b")
    rows = [line.split() for line in cluster.ha("member", "list").stdout.splitlines()[1:]]
    expected = ["a yes yes yes yes", "b yes no yes no", "c no yes yes", "d yes yes no no"]
    assert list(map(" ".join, rows)) == expected
    assert "In the roster, but gone: d." in cluster.ha("list").stdout


def test_the_doctors_removal_takes_any_name_as_text(cluster):
    cluster.put("roster", roster(["a", "b", "c", "-y; $(x)"]))
    [gone] = findings(cluster, "members")
    assert cluster.ha("member", "remove", "-y", *shlex.split(gone["command"])[3:]).exit_code == 0
    assert cluster.get("roster") == roster("abc")


@pytest.mark.parametrize(
    ("strict", "members", "own", "expected", "words", "warned"),
    [
        ("auto", roster("abc"), {"strict": True}, "on", "no commit is acknowledged from one", 0),
        ("auto", roster("ab", "c"), {"strict": False}, "too-few-members", "has 3 members", 0),
        ("auto", roster("abc", strict_suspended=True), {"strict": False}, "suspended", "until", 1),
        ("auto", roster("abc"), {"version": "0.1.0"}, "read-as-false", "as false", 1),
        ("auto", roster("abc"), None, "read-as-false", "may rest on one disk", 1),
        ("auto", roster("abc"), {"strict": False}, "unconfirmed", "can confirm", 0),
        (True, roster("a"), None, "on", "Strict mode is in force", 0),
        (True, roster("a"), {"strict": False}, "off", "may rest on one disk", 0),
        (False, roster("abc"), {"strict": False}, "off", "may rest on one disk", 0),
    ],
)
def test_the_guarantee_follows_the_leaders_word(
    cluster, strict, members, own, expected, words, warned
):
    cluster.put("config", AUTO | {"synchronous_mode_strict": strict})
    cluster.put("roster", members)
    cluster.a.status["ha"] = own
    if own is None:
        del cluster.a.status["ha"]
    for command in ("list", "doctor"):
        assert data(cluster, command)["strictness"] == expected
        assert words in cluster.ha(command).stdout.partition("Guarantee:")[2].splitlines()[0]
    assert [f["level"] for f in findings(cluster, "strict mode")] == ["warning"] * warned


def test_a_silent_leader_is_not_taken_for_strict_or_for_old(cluster):
    kill(cluster, "a")
    assert data(cluster, "list")["strictness"] == "unconfirmed"


def test_every_command_names_the_override_for_waiting_writes(cluster):
    cluster.a.status["ha"] = WAITING
    listed, why = cluster.ha("list"), cluster.ha("why")
    assert listed.exit_code == 4 and "Writes are blocked" in listed.stdout
    assert "Its writes wait" in why.stdout and "Override: ha member remove b c" in why.stdout
    [found] = findings(cluster, "strict mode")
    assert (found["level"], found["command"]) == ("problem", "ha member remove b c")
    refused = cluster.ha("failover", "--candidate", "a", "-y")
    assert (refused.exit_code, cluster.orders) == (1, [])
    assert "ha member remove b c" in refused.stderr


@pytest.mark.parametrize(
    ("line", "code"), [("list", 4), ("why", 0), ("doctor", 1), ("failover --candidate a", 1)]
)
def test_every_command_tells_of_a_gate(cluster, line, code):
    cluster.a.status["ha"] |= {"gated": True}
    result = cluster.ha(*line.split())
    assert result.exit_code == code and " out until a voter" in result.output


def test_a_failover_onto_a_lone_survivor_says_twice_that_it_suspends(cluster):
    kill(cluster, "ac")
    cluster.delete("leader")

    def take_over():
        cluster.b.status = status_of("b", primary=True)
        cluster.put("roster", roster("abc", strict_suspended=True))
        cluster.put("leader", "b")

    cluster.b.reply("POST /failover", 200, then=take_over)
    result = cluster.ha("failover", "--candidate", "b", "-y")
    assert result.exit_code == 0
    assert "suspends synchronous_mode_strict: auto until a voter returns" in result.stderr
    assert "suspended until a voter returns" in result.stdout
    assert "suspended" in cluster.ha("why").stdout


@pytest.mark.parametrize(
    ("strict", "members", "dead", "own", "words"),
    [
        ("auto", roster("abc"), "a", {"strict": True}, None),
        ("auto", roster("abd", "c"), "a", {"strict": True}, "suspends"),
        ("auto", roster("abc"), "ac", {}, "survivor: commits will have one copy"),
        (True, roster("abc"), "ac", {"strict": True}, "writes will wait"),
    ],
)
def test_who_is_a_lone_survivor(cluster, strict, members, dead, own, words):
    cluster.put("config", AUTO | {"synchronous_mode_strict": strict})
    cluster.put("roster", members)
    cluster.b.status["ha"] = own
    kill(cluster, dead)
    said = cluster.ha("failover", "--candidate", "b").stderr
    assert words in said if words else "lone survivor" not in said


def test_the_forecast_says_what_strict_mode_would_do_next(cluster):
    assert data(cluster, "doctor")["failover"]["afterwards"] is None
    cluster.c.status["ha"] = {}
    assert "strict mode ends under c," in cluster.ha("doctor").stdout
    kill(cluster, "c")
    cluster.put("sync", {"leader": "a", "sync_standby": "b"})
    assert "writes on b wait until a standby is back" in cluster.ha("doctor").stdout


def leave_unarchived(cluster, held, age):
    archived = {"timeline": 2, "begin": 2**26, "position": 2**27, "since": 2**24}
    cluster.put("status", {"optime": 16, "archived": archived})
    cluster.put("unarchived", [BOTH])
    cluster.put("members/b", cluster.get("members/b") | {"unarchived": held})
    cluster.a.status["ha"] |= {"unarchived_for": age}


@pytest.mark.parametrize(
    ("held", "age", "levels", "code"),
    [
        ([], 60, ["problem"], 1),
        ([], None, ["problem"], 1),
        ([FIRST], 60, ["problem", "warning"], 1),
        ([BOTH], 60, ["warning"], 4),
        ([BOTH], 1, ["note"], 4),
        ([], 0, ["note"], 4),
    ],
)
def test_unarchived_wal_is_judged_once_the_members_have_had_time(cluster, held, age, levels, code):
    leave_unarchived(cluster, held, age)
    assert [f["level"] for f in findings(cluster, "archive")] == levels
    assert cluster.ha("archive").exit_code == code


@pytest.mark.parametrize(
    ("a", "b"),
    [({"unarchived_for": 0.5}, {"unarchived_for": 60}), ({"etcd_reachable": False}, {})],
)
def test_a_member_that_knows_less_does_not_hide_a_gap(cluster, a, b):
    leave_unarchived(cluster, [], 0)
    cluster.a.status["ha"] |= a
    cluster.b.status["ha"] |= b
    assert [f["level"] for f in findings(cluster, "archive")] == ["problem"]


def test_a_gap_is_told_with_its_range_its_meaning_and_the_remedy(cluster):
    assert (cluster.ha("archive").exit_code, findings(cluster, "archive")) == (0, [])
    leave_unarchived(cluster, [FIRST], 60)
    gap, held = (finding["text"] for finding in findings(cluster, "archive"))
    shown = cluster.ha("archive").stdout
    for words in ("from 0/2000000 to 0/4000000", "a restore", "start the", "ha archive forget"):
        assert words in gap and words in shown
    assert "held by b is" in held and "from 0/1000000 to 0/2000000" in held
    assert "up to 0/8000000 on timeline 2" in shown
    state = data(cluster, "archive")
    assert state["holders"] == {"b": [{"timeline": 1, "from": "0/1000000", "to": "0/2000000"}]}
    assert state["held_by_nobody"] == [{"timeline": 1, "from": "0/2000000", "to": "0/4000000"}]


def test_forgetting_says_what_is_given_up_and_asks(cluster):
    leave_unarchived(cluster, [FIRST], 60)
    asked = cluster.ha("archive", "forget")
    misplaced = cluster.ha("archive", "--json", "forget", "-y")
    assert (asked.exit_code, misplaced.exit_code, cluster.get("unarchived")) == (2, 2, [BOTH])
    for words in ("from 0/1000000 to 0/4000000", "a restore", "base backup", "copies on b"):
        assert words in asked.stderr
    assert len(data(cluster, "archive", "forget", "-y")["forgotten"]) == 1
    assert cluster.ha("archive").exit_code == 0
    assert data(cluster, "archive", "forget")["forgotten"] == []


def test_only_what_was_shown_is_forgotten(cluster, monkeypatch):
    cluster.put("unarchived", [FIRST])
    monkeypatch.setattr("ha.cli.archiving.confirm", lambda *_: cluster.put("unarchived", [SECOND]))
    assert (cluster.ha("archive", "forget").exit_code, cluster.get("unarchived")) == (1, [SECOND])


def test_a_damaged_list_is_not_a_whole_archive(cluster):
    cluster.put("unarchived", "[[1]]")
    result = cluster.ha("archive")
    assert result.exit_code == 1 and "damaged" in result.stderr
    assert [cluster.ha("archive", *w).exit_code for w in (["forget", "-y"], [])] == [0, 0]
