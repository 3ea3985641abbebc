import json
from typing import Any

from lab.api import LabError, Run, experiment, faults
from lab.files import DATA_DIR
from lab.migration import migrate, swap

_NODE_FILE = "/etc/lab/node.yml"
# On a copy, as recovery changes the directory. A standby cannot run in single-user mode.
_COUNT_WRITES = """
cp -a "$1" /tmp/aside; cd /tmp/aside; rm -f standby.signal postmaster.pid
echo 'SELECT count(*) > 0 AS kept FROM lab_writes' | postgres --single -D . postgres
rm -r /tmp/aside
"""


@experiment(pgbench=True)
def upgrade(run: Run) -> None:
    """Upgrades a cluster that the build in --ha-from made and used, node by node under load. Its
    keys, memory, saved forks and moved-aside directories must all open afterwards.
    """
    cluster = run.cluster
    if {cluster.agent_of(node) for node in cluster.nodes} != {"ha-other"}:
        raise LabError("Name the build to upgrade from, for every node: --ha-from COMMIT_OR_WHEEL.")
    if cluster.stand.production:
        raise LabError("This experiment needs a stand without --production.")

    forked = run.leader
    run.insert_inside(forked)
    run.inject(faults.Partition(forked))
    leader = run.wait_for_new_leader(forked)
    run.settle()
    recloned = next((node for node in run.standbys if node != forked), forked)
    run.inject(faults.Reinit(recloned))
    run.settle()

    run.wait(lambda: "history" in cluster.present.keys, "The failover did not reach /history")
    keys = {key: cluster.present.keys[key] for key in ("initialize", "config", "history")}
    timelines = cluster.ha(leader, "history")
    takeover = _last_takeover(run, leader)
    forks, aside = _salvage(run, forked)["forks"], _salvage(run, recloned)["moved_aside"]
    if not (takeover and aside and any(fork["commits"] for fork in forks)):
        raise LabError("The old build left no takeover, no fork or no directory moved aside.")

    migrate(run, "ha", first=lambda: _upgrade_in_a_pause(run, [forked, leader], takeover))

    for node in cluster.nodes:
        program = cluster[node].shell("ps -o args= -p $(cat /run/lab/agent.pid)")
        run.expect(f"{node} runs the present build", "/opt/other" not in program, program)
    now = cluster.present
    run.expect("/initialize is the same", now.keys["initialize"] == keys["initialize"])
    run.expect("/config is the same", now.json("config") == json.loads(keys["config"]))
    history = json.loads(keys["history"])
    run.expect("/history goes on", _begins(json.loads(now.keys["history"]), history))
    run.expect("`ha history` reads it", _begins(cluster.ha(leader, "history"), timelines))
    run.expect("The forks list the same commits", _keeps(_salvage(run, forked)["forks"], forks))
    run.expect("What was moved aside is listed", _salvage(run, recloned)["moved_aside"] == aside)
    rows = cluster[recloned].run("sh", "-ec", _COUNT_WRITES, "sh", aside[0], user="postgres")
    run.expect("PostgreSQL opens what was moved aside", 'kept = "t"' in rows)


def _upgrade_in_a_pause(run: Run, nodes: list[str], takeover: Any) -> None:
    """The way of docs/deploying.md. The node that is left gets a plain restart of its agent."""
    cluster, leader = run.cluster, run.leader

    def postmasters() -> list[str]:
        return [cluster[node].run("head", "-1", f"{DATA_DIR}/postmaster.pid") for node in nodes]

    before = postmasters()
    cluster[leader].run("ha", "-c", _NODE_FILE, "pause", user="postgres")
    for node in nodes:
        swap(run, node, "ha")
    cluster[leader].run("ha", "-c", _NODE_FILE, "resume", user="postgres")
    run.settle()
    run.expect("In a pause, PostgreSQL is not restarted", postmasters() == before)
    run.expect("memory.json gives the last takeover", _keeps(_last_takeover(run, leader), takeover))


def _last_takeover(run: Run, node: str) -> Any:
    return json.loads(run.cluster.rest(node, "GET", "/patroni")[1])["ha"].get("last_takeover")


def _salvage(run: Run, node: str) -> Any:
    return json.loads(run.cluster[node].run("ha", "salvage", _NODE_FILE, "--json", user="postgres"))


def _keeps(new: Any, old: Any) -> bool:
    """Equal, but for fields that were added."""
    if isinstance(new, dict) and isinstance(old, dict):
        return all(key in new and _keeps(new[key], value) for key, value in old.items())
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(map(_keeps, new, old))
    return bool(new == old)


def _begins(new: list[Any], old: list[Any]) -> bool:
    return bool(old) and _keeps(new[: len(old)], old)
