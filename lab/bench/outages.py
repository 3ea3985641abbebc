"""The faults whose outage is timed, each at a random phase."""

from collections.abc import Callable, Mapping
from typing import Any

from lab import faults
from lab.experiment import Experiment
from lab.run import Run

_WATCH_S = 3.0  # for a fault that may cause no outage at all
_HEAVY_CLIENTS = 8


def _timed(
    name: str,
    description: str,
    fault: Callable[[Run], faults.Fault],
    *,
    moves_leader: bool = True,
    load: bool = False,
    settings: Mapping[str, Any] | None = None,
    **stand: Any,
) -> Experiment:
    def body(run: Run) -> None:
        if load:
            run.pgbench(_HEAVY_CLIENTS)
            run.sleep(3)
        run.at_phase()
        run.inject(fault(run))
        if moves_leader:
            run.wait_for_new_leader()
        else:
            run.sleep(_WATCH_S)
            run.wait_for_writes()
        run.sleep(0.3)
        run.expect_between("Clients can write again", run.finish().outage)
        if run.cluster.stand.agent == "ha":
            run.expect_safe()

    return Experiment(name, description, body, settings or {}, stand=stand, pgbench=load)


def _power_off(run: Run) -> faults.Fault:
    return faults.PowerOff("leader")


POWER_OFF = _timed("power-off", "The primary's host vanishes.", _power_off)
PARTITION = _timed("partition", "The primary is cut from everything.", lambda _: faults.Partition())
FROZEN_NODE = _timed("frozen-node", "The primary's host stands still.", lambda _: faults.Freeze())
FROZEN_AGENT = _timed(
    "frozen-agent", "The primary's agent stands still.", lambda _: faults.FreezeProcess()
)
POSTMASTER_KILLED = _timed(
    "postmaster-killed",
    "kill -9 of the primary's postmaster.",
    lambda _: faults.KillProcess(process="postmaster"),
    moves_leader=False,  # by default Patroni restarts it in place
)
AGENT_STOPPED = _timed(
    "agent-stopped", "SIGTERM to the primary's agent.", lambda _: faults.StopAgent()
)
SWITCHOVER = _timed("switchover", "POST /switchover.", lambda _: faults.Switchover())
WITH_ETCD_LEADER = _timed(
    "power-off-with-etcd-leader",
    "The primary and etcd's Raft leader vanish together.",
    lambda _: faults.PowerOff("leader,etcd-leader"),
)
STANDBY_LOST = _timed(
    "standby-lost",
    "One standby's host vanishes.",
    lambda _: faults.PowerOff("standby"),
    moves_leader=False,
)
STANDBYS_LOST = _timed(
    "both-standbys-lost",
    "Both standbys' hosts vanish, with strict mode off.",
    lambda run: faults.PowerOff(",".join(run.standbys)),
    moves_leader=False,
    settings={"synchronous_mode_strict": False},
)
CUT_FROM_STANDBYS = _timed(
    "cut-from-standbys",
    "The primary is cut from its standbys, but not from etcd and the clients.",
    lambda _: faults.Partition("leader", peers="nodes"),
)


def _standby_returns(run: Run) -> None:
    back, other = (run.inject(faults.PowerOff(standby)) for standby in run.standbys)
    run.sleep(_WATCH_S)
    returned = run.now()
    run.heal(back)
    run.wait_for_writes()
    run.figure("From the host's start to a write", run.now() - returned, "s")
    run.heal(other)
    run.expect_safe()


STANDBY_RETURNS = Experiment(
    "standby-returns",
    "Both standbys of a strict primary vanish, and one returns.",
    _standby_returns,
)
TWO_NODES = _timed("power-off-two-nodes", "The primary of two vanishes.", _power_off, nodes=2)
UNDER_LOAD = _timed(
    "power-off-under-pgbench", "The primary vanishes under heavy pgbench.", _power_off, load=True
)
MORE_DATA = _timed(
    "power-off-ten-times-the-data",
    "The primary vanishes under heavy pgbench at scale 50.",
    _power_off,
    load=True,
    scale=50,
)
