"""Swaps a cluster's agent under load, one node at a time, as the docs describe."""

from collections.abc import Callable
from itertools import pairwise

from lab import faults
from lab.faults.process import AGENT_RUNS
from lab.host import CommandFailed, wait_until
from lab.run import Run

_NOTICEABLE_S = 1.0


def swap(run: Run, node: str, agent: str) -> None:
    """Returns once the new agent answers on its REST port."""
    host = run.cluster[node]
    run.mark(f"swapping the agent for {agent}", node)
    host.shell("kill $(cat /run/lab/agent.pid)")
    wait_until(lambda: not host.succeeds(AGENT_RUNS), 60, f"The agent on {node} did not stop")
    host.shell('printf %s "$1" >/etc/lab/agent; /opt/images/start-agent', agent)

    def announced() -> bool:
        try:
            status, _ = run.cluster.rest(node, "GET", "/patroni")
        except CommandFailed:
            return False
        ours = "agent" in run.cluster.present.json(f"members/{node}")
        return status == 200 and ours == (agent != "patroni")

    run.wait(announced, f"{agent} did not announce itself on {node}")


def _swap_the_rest(run: Run, nodes: list[str], agent: str) -> None:
    for node in nodes:
        if run.cluster.agent_of(node) != agent:
            swap(run, node, agent)
            run.settle()


def migrate(run: Run, agent: str, first: Callable[[], None] | None = None) -> None:
    """The standbys first, then a switchover, then the old leader.

    `first` is a step to take under the same load and the same expectations.
    """
    before = {node: run.cluster.data_identity(node) for node in run.cluster.nodes}
    leader, start = run.leader, run.now()
    run.mark("start")
    run.pgbench(2)
    if first:
        first()
    _swap_the_rest(run, [node for node in run.cluster.nodes if node != leader], agent)
    run.inject(faults.Switchover())
    run.settle()
    run.pgbench(2)
    _swap_the_rest(run, [leader], agent)

    figures = run.finish()
    writes = (write for write in run.history.of("write") if write["t"] >= start)
    answered = sorted(write["end"] for write in writes if write["outcome"] == "acknowledged")
    gaps = [f"{b - a:.1f} s" for a, b in pairwise(answered) if b - a > _NOTICEABLE_S]
    run.expect("The leader changes once", figures.leader_changes == 1)
    run.expect("Clients notice nothing but that switchover", len(gaps) <= 1, ", ".join(gaps))
    cloned = [node for node in before if run.cluster.data_identity(node) != before[node]]
    run.expect("No node is cloned", not cloned, ", ".join(cloned))
    run.expect_safe()
