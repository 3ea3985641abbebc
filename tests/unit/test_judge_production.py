"""The checkers of a production stand: each accepts a good history and rejects a short bad one."""

import json

import pytest

from lab.history import History, HistoryError
from lab.judge import judge
from lab.report import write_run_report
from tests.support.histories import Script, failover

NODES = ("pg1", "pg2", "pg3")
TABLES = {"lab_pages": "3:17", "lab_writes": "5:4"}


def production(could_vote=3, **config):
    """pg1 has acknowledged the ids 1 to 6, and everybody streams."""
    script = Script(production={"delay": 10, "could_vote": could_vote})
    script.add("key", 100, key="config", value=json.dumps({"synchronous_mode": "quorum"} | config))
    script.add("mark", 100, name="production").serves("pg1", 100, 100.1)
    for node in NODES:
        script.role(100, node, "primary" if node == "pg1" else "streaming")
        script.add("data", 99.9, node=node, identity="first")
    return script


def finding(script, checker, end=True):
    history = (script.finish(200, "pg1") if end else script).history()
    return next((f for f in judge(history).findings if f.checker == checker), None)


def outcome(script, checker, end=True):
    found = finding(script, checker, end)
    return found and found.outcome


def restored(script, **fields):
    good = {"backup": "F", "outcome": "restored", "ids": script.kept, "digest": "a", "poisoned": 0}
    return script.add("restore", 210, **good | fields)


def whole_run():
    script = production().add("round", 110, number=1, digests=dict.fromkeys(NODES, TABLES))
    script.add("seen", 101, node="pg1", ids=[1, 2]).add("age", 111, node="pg4", seconds=10.05)
    for node in NODES:
        script.add("data", 109, node=node, identity="first").add("poison", 110, node=node, rows=0)
        script.add("digest", 205, node=node, value="a")
    return restored(script).finish(200, "pg1")


def test_a_good_run_is_safe_by_every_checker_and_is_reported(tmp_path):
    verdict = judge(History.load(whole_run().save(tmp_path)))
    assert verdict.safety == "safe" and len(verdict.findings) == 10
    assert "after round 1 the nodes hold the same rows" in write_run_report(tmp_path).read_text()


def test_a_history_without_the_new_kinds_gets_no_new_finding():
    checkers = [found.checker for found in judge(failover().history()).findings]
    assert checkers == ["acknowledged inserts", "failed writes", "one writer"]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("round", {"number": 1, "digests": {"pg1": "a"}}),
        ("seen", {"node": "pg1", "ids": [[1, 2]]}),
        ("age", {"node": "pg4", "seconds": None}),
        ("restore", {"backup": "F", "outcome": "restored", "ids": [1]}),
    ],
)
def test_a_misshapen_event_is_refused(tmp_path, kind, fields):
    with pytest.raises(HistoryError, match="wrong type"):
        History.load(production().add(kind, 101, **fields).save(tmp_path))


@pytest.mark.parametrize("odd", [TABLES | {"lab_pages": "3:18"}, {"lab_writes": "5:4"}])
def test_a_difference_counts_although_a_later_round_has_none(odd):
    script = production().add("round", 110, number=1, digests={"pg1": TABLES, "pg2": odd})
    script.add("round", 120, number=2, digests=dict.fromkeys(NODES, TABLES))
    found = finding(script, "same rows each round")
    assert found.outcome == "unsafe" and "round 1: lab_pages on pg1 against pg2" in found.detail


@pytest.mark.parametrize("digests", [{}, {"pg1": TABLES}, {"pg1": {}, "pg2": {}}])
def test_a_round_that_compared_nothing_is_not_safe(digests):
    script = production().add("round", 110, number=1, digests=digests)
    assert outcome(script, "same rows each round") == "unknown"


def test_poison_is_a_stray_row_on_a_node_and_in_a_restore():
    assert outcome(production().add("poison", 110, node="pg2", rows=3), "no stray rows") == "unsafe"
    clean = production().add("poison", 110, node="pg2", rows=0)
    assert outcome(clean, "no stray rows", end=False) == "unknown"
    assert outcome(restored(clean, poisoned=1), "no stray rows") == "unsafe"


@pytest.mark.parametrize(("ids", "stranger"), [([5, 9], 7), ([0, 2], 0), ([50, 10**11], 50)])
def test_an_id_that_no_client_sent_is_a_stray_row(ids, stranger):
    script = production().add("poison", 110, node="pg1", rows=0)
    script.kept.append(ids)
    assert f"holds id {stranger}," in finding(script, "no stray rows").detail


def test_a_write_of_unknown_outcome_is_no_stray_row():
    script = production().add("poison", 110, node="pg1", rows=0)
    assert outcome(script.write(101, "pg1", "unknown", kept=True), "no stray rows") == "safe"


def shown_and_lost(outcome="unknown", **config):
    return production(**config).write(101, "pg1", outcome).add("seen", 102, node="pg1", ids=[6, 7])


def test_a_row_that_was_read_may_not_vanish_even_if_never_acknowledged():
    found = finding(shown_and_lost(), "no vanished rows")
    assert found.outcome == "unsafe" and "(id 7)" in found.detail


def test_a_cancelled_wait_is_counted_apart():
    terminated = shown_and_lost()
    terminated.events[-2]["warned"] = True
    for script in (shown_and_lost("warning"), terminated):
        found = finding(script, "no vanished rows")
        assert found.outcome == "safe" and "1 vanished" in found.detail


def test_vanished_rows_need_a_promise_and_evidence():
    assert outcome(shown_and_lost(synchronous_mode=False), "no vanished rows") is None
    assert outcome(shown_and_lost(), "no vanished rows", end=False) == "unknown"
    assert outcome(production(), "no vanished rows") == "unknown"


@pytest.mark.parametrize(
    ("stand", "standbys", "expected"),
    [
        ({}, 0, "unsafe"),
        ({"synchronous_mode_strict": "auto"}, 0, "unsafe"),
        ({}, 1, "safe"),
        ({}, None, "unknown"),
        ({"synchronous_mode_strict": False}, 0, None),
        ({"synchronous_mode": "off"}, 0, None),
        ({"could_vote": 2}, 0, None),
    ],
)
def test_an_acknowledgement_with_one_copy(stand, standbys, expected):
    script = production(**stand).add("unawaited", 101, node="pg1", id=3, standbys=standbys)
    assert outcome(script, "two copies") == expected


def test_the_delay_holds_except_for_what_a_copy_brought():
    def aged(**fields):
        return production().add("age", 111, node="pg4", **fields)

    assert outcome(aged(seconds=0.4), "delay held") == "unsafe"
    assert outcome(aged(seconds=0.4, copied=True), "delay held") == "unknown"
    stepped = aged(seconds=0.4).fault(105, "clock-step", "pg4").heal(108, "clock-step", "pg4")
    assert outcome(stepped.add("age", 130, node="pg4", seconds=10), "delay held") == "safe"


def test_a_hole_in_the_archive_is_named():
    found = finding(restored(production(), ids=[[1, 4]], missing=["0002.history"]), "restore")
    assert found.outcome == "unsafe" and "lack 2 of 6" in found.detail
    assert "the archive lacks 0002.history" in found.detail


def test_a_restore_must_succeed_and_match_the_primary_in_every_table():
    assert outcome(restored(production(), outcome="failed"), "restore") == "unsafe"
    assert outcome(restored(production(), outcome="unknown"), "restore") == "unknown"
    differs = restored(production()).add("digest", 205, node="pg1", value="b")
    assert outcome(differs, "restore") == "unsafe"
    assert outcome(production().add("error", 150, text="stuck"), "restore") == "unknown"


def cloned(*faults):
    """pg1 is killed at 110 s, pg2 takes over, and pg1 streams from 120 s on with new data."""
    script = production().fault(110, "kill").role(110.1, "pg1", "down").leader(112, "pg2")
    script.heal(114, "kill").role(120, "pg1", "streaming")
    for t, healed, name, node in faults:
        script.fault(t, name, node)
        script.events[-1]["replaces_data"] = name == "lost-disk"
        script.heal(healed, name, node)
    for node in NODES:
        script.add("data", 125, node=node, identity="second" if node == "pg1" else "first")
    return script


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ([], "unsafe"),
        ([(115, 117, "kill", "pg1")], "safe"),
        ([(115, 117, "kill", "pg2")], "safe"),
        ([(105, 117, "partition", "pg2")], "safe"),
        ([(115, 117, "kill", "pg3")], "unsafe"),
        ([(121, 123, "kill", "pg2")], "unsafe"),
        ([(102, 104, "freeze", "pg1")], "unsafe"),
        ([(102, 104, "full-disk", "pg1")], "safe"),
        ([(102, 104, "lost-disk", "pg1")], "safe"),
        ([(102, 104, "lost-disk", "pg3")], "unsafe"),
        ([(130, 132, "lost-disk", "pg1")], "unsafe"),
    ],
)
def test_a_clone_needs_a_cause(faults, expected):
    assert outcome(cloned(*faults), "no needless clone") == expected


def test_a_cause_excuses_no_clone_of_a_later_round():
    script = cloned((102, 104, "lost-disk", "pg1")).add("round", 126, number=1, digests={})
    script.fault(130, "switchover", "pg2").role(130.1, "pg1", "down").role(133, "pg1", "streaming")
    found = finding(script.add("data", 135, node="pg1", identity="third"), "no needless clone")
    assert found.detail == "1 of 2 clones had no cause, first that of pg1 in round 2"


def test_a_node_that_was_still_recovering_keeps_its_cause_into_the_next_round():
    script = production().fault(110, "kill", "pg3").role(110.1, "pg3", "standby")
    script.heal(111, "kill", "pg3").fault(112, "kill").heal(113, "kill")
    script.add("data", 115, node="pg3", identity="first").role(120, "pg3", "streaming")
    for node in NODES:
        script.add("data", 125, node=node, identity="second" if node == "pg3" else "first")
    assert outcome(script, "no needless clone") == "safe"


def test_one_reading_cannot_show_a_clone():
    assert outcome(production(), "no needless clone") == "unknown"


def test_a_report_says_when_power_cuts_kept_the_page_cache(tmp_path):
    kept, dropped = failover(), failover()
    next(event for event in dropped.events if event["kind"] == "fault")["drops_unsynced"] = True
    pages = [
        write_run_report(script.save(tmp_path / name)).read_text()
        for name, script in (("kept", kept), ("dropped", dropped))
    ]
    assert ["1 of 1 power cuts kept the page cache" in page for page in pages] == [True, False]


@pytest.mark.parametrize(("kept", "verdict"), [(True, "safe"), (False, "unsafe")])
def test_a_disk_must_keep_what_it_flushed(kept, verdict):
    assert outcome(production(), "flushed WAL kept") is None
    script = production().add("flushed", 150, node="pg2", position=5, kept=kept)
    assert outcome(script, "flushed WAL kept") == verdict
