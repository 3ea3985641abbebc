"""Swaps a cluster's agent under load, one node at a time, as docs/migration.md describes."""

from itertools import pairwise

from lab import faults
from lab.faults.process import AGENT_RUNS
from lab.host import wait_until
from lab.run import Run

_NOTICEABLE_S = 1.0


def _swap(run: Run, node: str, agent: str) -> None:
    host = run.cluster[node]
    run.mark(f"swapping the agent for {agent}", node)
    host.shell("kill $(cat /run/lab/agent.pid)")
    wait_until(lambda: not host.succeeds(AGENT_RUNS), 60, f"The agent on {node} did not stop")
    host.shell('printf %s "$1" >/etc/lab/agent; /opt/images/start-agent', agent)
    run.wait(
        lambda: ("agent" in run.cluster.present.json(f"members/{node}")) == (agent == "ha"),
        f"{agent} did not announce itself on {node}",
    )
    run.settle()


def migrate(run: Run, agent: str) -> None:
    """The standbys first, then a switchover, then the old leader."""
    before = {node: run.cluster.data_identity(node) for node in run.cluster.nodes}
    run.mark("start")
    run.pgbench(2)
    for standby in run.standbys:
        _swap(run, standby, agent)
    run.inject(faults.Switchover())
    run.settle()
    run.pgbench(2)
    _swap(run, run.first_leader, agent)

    figures = run.finish()
    writes = run.history.of("write")
    answered = sorted(write["end"] for write in writes if write["outcome"] == "acknowledged")
    gaps = [f"{b - a:.1f} s" for a, b in pairwise(answered) if b - a > _NOTICEABLE_S]
    run.expect("The leader changes once", figures.leader_changes == 1)
    run.expect("Clients notice nothing but that switchover", len(gaps) <= 1, ", ".join(gaps))
    cloned = [node for node in before if run.cluster.data_identity(node) != before[node]]
    run.expect("No node is cloned", not cloned, ", ".join(cloned))
    run.expect_safe()
