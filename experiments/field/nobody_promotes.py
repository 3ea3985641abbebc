"""Nobody promotes, and nobody knows why

The cluster waits. `ha why` names each blocker, the command that overrides it, and the cost.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import runs_ha


def lose_leader_and_wait(run: Run, *returning: faults.Fault) -> None:
    run.mark("start")
    leader = run.leader
    run.inject(faults.PowerOff(leader))
    run.heal(*returning)
    run.sleep(run.settings.ttl + 5)
    run.expect("Nobody takes over", run.cluster.present.leader in (None, leader))
    if runs_ha(run):
        running = [node for node in run.cluster.nodes if run.cluster[node].status == "running"]
        said = {m["name"]: m["blocker"] for m in run.cluster.ha(running[0], "why")["members"]}
        for node in running:
            blocker = said.get(node) or {"reason": ""}
            run.expect(f"ha why explains {node}", all(blocker.values()), str(blocker["reason"]))
    run.expect_safe()


def wait_until_unlisted(run: Run, *nodes: str) -> None:
    run.wait(lambda: not set(nodes) & set(run.cluster.present.voters), "The voters stayed listed")
    run.wait_for_writes()


@experiment(settings={"synchronous_mode": False, "maximum_lag_on_failover": 1048576})
def standbys_lag(run: Run) -> None:
    """The primary is lost while both asynchronous standbys are past the lag limit."""
    cut = run.inject(faults.Partition(",".join(run.standbys), "nodes", port=5432))
    run.cluster[run.leader].sql("SELECT pg_logical_emit_message(true, '', repeat('x', 4000000))")
    run.sleep(2 * run.settings.loop_wait)
    lose_leader_and_wait(run, cut)


@experiment()
def only_stale_standby(run: Run) -> None:
    """The primary and its voters are lost, and a standby that had been away returns."""
    stale, *voters = run.standbys
    away = run.inject(faults.Kill(stale))
    wait_until_unlisted(run, stale)
    run.inject(faults.PowerOff(",".join(voters)))
    lose_leader_and_wait(run, away)


@experiment(settings={"synchronous_mode_strict": False})
def no_voters_left(run: Run) -> None:
    """The primary writes alone for a while. It is lost, and the standbys return."""
    standbys = run.standbys
    away = run.inject(faults.Kill(",".join(standbys)))
    wait_until_unlisted(run, *standbys)
    lose_leader_and_wait(run, away)
