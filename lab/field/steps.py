"""Steps and expectations that the field experiments share. They ask the same of either agent."""

import json

from lab.faults import Script
from lab.files import PREFIX
from lab.judge import IdSet
from lab.run import Run

# Generous, for a loaded machine: they tell a hiccup from a failover, and that from a wait for ttl.
NO_OUTAGE_S = 1.5
PROMPTLY_S = 8

KILL_AGENT = "kill -9 $(cat /run/lab/agent.pid)"
AS_POSTGRES = "setpriv --reuid postgres --regid postgres --init-groups"


def runs_ha(run: Run) -> bool:
    """What `ha why` and `ha doctor` say is asked only of a cluster that runs `ha`."""
    return run.cluster.stand.agent == "ha"


def switchover_command(leader: str, candidate: str) -> str:
    """Asks through etcd, so that nothing waits for an answer."""
    return f"etcdctl put {PREFIX}failover '{json.dumps({'leader': leader, 'member': candidate})}'"


def switch_over(run: Run, candidate: str) -> None:
    run.inject(Script(run.leader, "switchover", switchover_command(run.leader, candidate)))


def expect_failover(run: Run) -> None:
    with run.expecting("A standby takes over"):
        run.wait_for_new_leader()


def expect_no_outage(run: Run) -> None:
    run.expect_between("Clients notice nothing", run.finish().outage, most=NO_OUTAGE_S)
    run.expect_undisturbed()


def expect_outage_within(run: Run, seconds: float) -> None:
    run.expect_between(f"Writes resume within {seconds:g} s", run.finish().outage, most=seconds)
    run.expect_safe()


def expect_salvaged(run: Run, node: str) -> None:
    """After `finish`: the saved fork lists every lost INSERT, and any other ended unknown."""
    final = run.history.of("final")[0]
    kept = IdSet(final["ids"])
    missing = [w for w in run.history.of("write") if w["node"] == node and w["id"] not in kept]
    lost = {write["xid"] for write in missing if "xid" in write}
    unknown = sum(write["outcome"] == "unknown" for write in missing)
    forks = run.cluster.ha(node, "salvage", "/etc/lab/node.yml")["forks"]
    listed = {
        commit["xid"]
        for fork in forks[-1:]
        for commit in fork["commits"]
        if any(table.endswith("lab_writes") for table in commit["tables"])
    }
    detail = f"{len(lost & listed)} of {len(lost)}"
    run.expect("Every lost INSERT can be listed afterwards", lost and lost <= listed, detail)
    detail = f"{len(listed - lost)} others, {unknown} unknown"
    run.expect("Any other that is listed ended unknown", len(listed - lost) <= unknown, detail)
