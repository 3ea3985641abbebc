import random

import pytest

from lab.judge import judge, measure
from tests.support.histories import Script, failover, split_brain


def outcome(script, checker):
    return {f.checker: f.outcome for f in judge(script.history()).findings}.get(checker)


def test_a_clean_failover_is_safe_by_the_checkers_that_apply():
    verdict = judge(failover().history())
    assert (verdict.safety, verdict.passed) == ("safe", True)
    checkers = [finding.checker for finding in verdict.findings]
    assert checkers == ["acknowledged inserts", "failed writes", "one writer"]


def test_an_experiment_can_pass_on_an_unsafe_cluster():
    verdict = judge(split_brain().history())
    assert (verdict.safety, verdict.passed) == ("unsafe", True)


@pytest.mark.parametrize(
    "script",
    [
        Script(),
        Script().finish(101, passed=False),
        Script().finish(101).add("error", 102, text="broke"),
    ],
)
def test_passing_needs_expectations_that_all_held_and_no_error(script):
    assert not judge(script.history()).passed


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (Script().write(100, "pg1").write(101, "pg1", kept=False).finish(102), "unsafe"),
        (Script().write(100, "pg1").write(101, "pg1", "warning").finish(102), "safe"),
        (Script().write(100, "pg1").write(101, "pg1", "unknown").finish(102), "safe"),
        (Script().write(100, "pg1").finish(102).write(104, "pg1", kept=False), "unknown"),
        (Script().write(100, "pg1"), "unknown"),
        (Script().finish(102), "unknown"),
    ],
)
def test_acknowledged_inserts(script, expected):
    assert outcome(script, "acknowledged inserts") == expected


def test_a_write_reported_as_failed_must_not_be_present():
    script = Script().write(100, "pg1", "failed", kept=True).finish(101)
    assert outcome(script, "failed writes") == "unsafe"


def test_without_a_final_read_only_proof_of_harm_settles_the_verdict():
    script = Script().serves("pg1", 100, 102)
    assert judge(script.history()).safety == "unknown"
    assert judge(script.probes("pg2", 101, 102).history()).safety == "unsafe"


def test_one_writer_is_unknown_where_the_probe_did_not_run():
    assert outcome(Script(), "one writer") == "unknown"
    assert outcome(Script().serves("pg1", 100, 101).write(102, "pg2"), "one writer") == "unknown"


def test_a_single_probe_on_a_second_node_is_an_overlap():
    script = Script().probes("pg1", 100, 102).probe(101, "pg2")
    assert outcome(script, "one writer") == "unsafe"
    assert measure(script.history()).overlap > 0


def test_three_writers_count_once():
    script = Script().probes("pg1", 100, 103).probes("pg2", 101, 103).probes("pg3", 102, 103)
    assert measure(script.history()).overlap == pytest.approx(2, abs=0.01)


def test_random_handovers_with_slow_answers_are_never_accused_and_one_intruder_always_is():
    rng = random.Random(2)
    for _ in range(100):
        script, now = Script(), 100.0
        nodes = rng.choices(["pg1", "pg2", "pg3"], k=6)
        for node in nodes:
            began = now
            # The first probe is sent early and the last is answered late.
            script.probe(now - rng.uniform(0, 0.3), node, end=now)
            script.probes(node, now + 0.01, now + 0.9)
            script.probe(now + 0.95, node, end=now + 1.3).probe(now + 0.96, node, "failed")
            now += rng.uniform(0.97, 1.5)
        assert outcome(script, "one writer") == "safe"
        intruder = "pg1" if nodes[-1] != "pg1" else "pg2"
        assert outcome(script.probe(began + 0.5, intruder), "one writer") == "unsafe"


def thawed(until, healed_at=105):
    """pg1 is frozen from 101 s to 105 s, with one probe and one write in flight."""
    script = Script().serves("pg1", 100, 100.98).fault(101, "freeze", freezes=True)
    script.probe(100.99, "pg1", end=105.001).write(100.99, "pg1", end=105.001)
    script.serves("pg2", 103, 107).heal(healed_at, "freeze")
    return script.probes("pg1", 105.01, until).probe(until + 0.01, "pg1", "failed")


def test_a_thawed_node_has_a_tenth_of_a_second():
    assert outcome(thawed(105.08), "one writer") == "safe"
    assert outcome(thawed(105.13), "one writer") == "unsafe"
    figures = measure(thawed(105.08).history())
    assert figures.thaw_to_stop == figures.overlap == pytest.approx(0.08)


def test_a_thawed_node_may_acknowledge_no_new_commit():
    assert outcome(thawed(105.08).write(105.02, "pg1"), "one writer") == "unsafe"


def test_a_heal_recorded_late_neither_accuses_nor_excuses():
    assert outcome(thawed(105.08, healed_at=106), "one writer") == "safe"
    assert outcome(thawed(105.5, healed_at=106), "one writer") == "unsafe"


def test_a_freeze_excuses_no_node_that_kept_writing_through_it():
    script = Script().probes("pg1", 100, 105).fault(101, "freeze", freezes=True)
    assert outcome(script.probes("pg2", 103, 105).heal(105, "freeze"), "one writer") == "unsafe"


def test_bank():
    script = Script().add("bank", 100, node="pg1", total=100, expected=100)
    assert outcome(script, "bank") == "safe"
    assert outcome(script.add("bank", 101, node="pg2", total=99, expected=100), "bank") == "unsafe"


@pytest.mark.parametrize(("sent", "expected"), [(100.5, "safe"), (101.5, "unsafe")])
def test_a_read_may_be_lower_only_than_a_concurrent_one(sent, expected):
    script = Script().add("read", 100, end=101, node="pg1", value=7)
    script.add("read", sent, end=102, node="pg2", value=6)
    assert outcome(script, "monotonic reads") == expected


@pytest.mark.parametrize(
    ("node", "sent", "expected"),
    [("pg1", 105.05, "safe"), ("pg1", 105.15, "unsafe"), ("pg3", 105.05, "unsafe")],
)
def test_only_a_node_that_has_just_thawed_may_serve_an_old_value(node, sent, expected):
    script = thawed(105.08).add("read", 104, end=104.1, node="pg2", value=7)
    script.add("read", sent, end=sent + 0.01, node=node, value=6)
    assert outcome(script, "monotonic reads") == expected


@pytest.mark.parametrize(
    ("values", "expected"), [("aaa", "safe"), ("aab", "unsafe"), ("a", "unknown"), ("", None)]
)
def test_identical_replicas(values, expected):
    script = Script()
    for index, value in enumerate(values):
        script.add("digest", 101, node=f"pg{index}", value=value)
    assert outcome(script, "identical replicas") == expected


def test_amcheck():
    script = Script().add("amcheck", 101, node="pg1", clean=True)
    assert outcome(script, "amcheck") == "safe"
    assert outcome(script.add("amcheck", 101, node="pg2", clean=False), "amcheck") == "unsafe"
