import random
from functools import partial

import pytest

from lab.judge import IdSet, measure
from tests.support.histories import Script, failover, split_brain

about = partial(pytest.approx, abs=0.004)


def test_a_clean_failover():
    figures = measure(failover().history())
    assert (figures.old_leader, figures.new_leader, figures.final_timeline) == ("pg1", "pg2", 2)
    assert (figures.fault_at, figures.last_renewal) == (101.01, 100.25)
    assert figures.fault_phase == about(0.76)
    assert figures.failover_latency == about(1.79)
    assert figures.failover_from_renewal == about(2.55)
    assert figures.first_write_latency == about(1.99)
    assert figures.first_commit == about(0.1)
    assert (figures.outage_began, figures.outage) == (about(101), about(2))
    assert figures.no_primary == about(1.9)
    assert (figures.demote, figures.overlap, figures.thaw_to_stop) == (0, 0, None)
    assert (figures.acknowledged, figures.failed, figures.lost) == (152, 99, 0)
    assert (figures.leader_changes, figures.demotions) == (1, 1)


def test_a_split_brain():
    figures = measure(split_brain().history())
    assert figures.demote == about(5)
    assert figures.overlap == about(2)
    assert figures.outage == about(3), "the inside client's writes do not end an outage"
    assert (figures.lost, figures.lost_inside, figures.lost_ids) == (5, 5, (52, 53, 54, 55, 56))


def test_a_calm_run_has_no_failover_figures():
    script = Script().serves("pg1", 100, 104).fault(101, node="pg3").finish(104, "pg1")
    figures = measure(script.probe(102.005, "pg1", "unknown").history())
    assert (figures.new_leader, figures.demote, figures.no_primary) == (None, None, None)
    assert (figures.leader_changes, figures.demotions) == (0, 0)
    assert figures.outage == about(0.02)


def test_a_history_with_only_its_header_can_be_measured():
    figures = measure(Script().history())
    assert (figures.fault_at, figures.outage, figures.lost, figures.overlap) == (None,) * 3 + (0,)


def test_an_open_outage_counts_up_to_the_stop_and_nothing_after_it_counts():
    script = Script().serves("pg1", 100, 101).fault(101).add("mark", 105, name="stop")
    figures = measure(script.leader(109, "pg2").serves("pg2", 110, 111).history())
    assert figures.outage == about(4)
    assert (figures.new_leader, figures.leader_changes) == (None, 0)


def test_a_start_mark_overrides_the_first_fault():
    script = Script().fault(100.5, "etcd-loss", "etcd1").serves("pg1", 100, 101)
    script.serves("pg1", 105, 107).add("mark", 106, name="start").leader(107.5, "pg2")
    figures = measure(script.serves("pg2", 108, 109).finish(109).history())
    assert (figures.failover_latency, figures.outage) == (1.5, about(1))


def test_the_last_renewal_of_a_leader_that_keeps_renewing_is_the_one_before_it_demoted():
    script = Script().serves("pg1", 100, 103.5).probe(103.6, "pg1", "failed").fault(101.5)
    for t in range(100, 108):
        script.add("renewal", t, node="pg1")
    figures = measure(script.finish(108).history())
    assert (figures.last_renewal, figures.fault_phase) == (103, 0.5)
    assert figures.demote_from_renewal == about(0.5)


def test_a_leader_that_comes_back_was_still_demoted():
    script = Script().serves("pg1", 100, 103).probe(103.01, "pg1", "failed").fault(101)
    figures = measure(script.serves("pg1", 106, 107).finish(107, "pg1").history())
    assert (figures.demote, figures.no_primary) == (about(2), about(3))
    assert (figures.demotions, figures.leader_changes) == (1, 0)


def test_writes_with_a_warning_or_no_known_outcome_are_counted_apart():
    script = Script().write(100, "pg1", "warning").write(101, "pg1", "unknown").finish(102)
    figures = measure(script.history())
    assert (figures.lost, figures.lost_with_warning, figures.unknown) == (0, 1, 1)


def test_rejoin_is_the_slowest_node_and_needs_every_one_to_stream():
    script = failover().add("mark", 104, name="rejoin", node="pg1").role(107, "pg1", "streaming")
    script.add("mark", 104, name="rejoin", node="pg3")
    assert measure(script.history()).rejoin is None
    assert measure(script.role(105, "pg3", "streaming").history()).rejoin == 3


def test_divergence_is_taken_from_its_latest_measurement():
    script = Script().add("divergence", 104, node="pg1", fork=7, bytes_before_recovery=9)
    script.add("divergence", 105, node="pg1", fork=7, bytes_after_recovery=99, commits=2)
    figures = measure(script.history())
    assert (figures.divergence_bytes_after_recovery, figures.divergence_commits) == (99, 2)


def test_id_ranges_agree_with_a_plain_set():
    rng = random.Random(1)
    for _ in range(200):
        ranges = [sorted(rng.choices(range(40), k=2)) for _ in range(rng.randrange(5))]
        ids = IdSet(ranges)
        expected = {n for first, last in ranges for n in range(first, last + 1)}
        assert {n for n in range(-1, 42) if n in ids} == expected
