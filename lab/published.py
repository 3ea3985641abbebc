"""Expectations that the reference experiments share."""

from lab.judge import Figures
from lab.run import Run

_ELECTION_S = 5


def expect_timely_failover(run: Run, figures: Figures) -> None:
    """Under a peer lease the key is taken before it expires; otherwise soon after."""
    ttl = run.settings.ttl
    if run.cluster.stand.agent == "ha" and run.settings.peer_lease:
        text = "A new leader appears long before the leader key could expire"
        run.expect_between(text, figures.failover_latency, most=ttl - run.settings.loop_wait)
    else:
        text = f"A new leader appears {ttl:g} to {ttl + _ELECTION_S:g} s after the last renewal"
        run.expect_between(text, figures.failover_from_renewal, ttl, ttl + _ELECTION_S)


def expect_timely_demotion(run: Run, figures: Figures, agent: str) -> None:
    ttl, patience = run.settings.ttl, run.settings.retry_timeout
    text = f"The leader demotes before its last renewal + {ttl:g} s"
    run.expect_between(text, figures.demote_from_renewal, float("-inf"), ttl)
    if agent == "ha" and not run.settings.peer_lease:
        run.expect_between(f"It first tries etcd for {patience:g} s", figures.demote, patience)


def expect_one_writer(run: Run) -> None:
    """And nothing lost, where the mode promises that."""
    if run.settings.synchronous:
        run.expect_safe()
    else:
        overlap = run.finish().overlap
        run.expect("There are never two writers", overlap == 0, f"{overlap:.2f} s of overlap")
