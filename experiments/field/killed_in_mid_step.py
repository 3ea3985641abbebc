"""An agent is killed in mid-step

The cluster converges, and a half-copied directory is never started.
"""

from lab.api import Run, experiment, faults
from lab.faults.process import ENSURE_AGENT, START_AGENT
from lab.field.steps import AS_POSTGRES, KILL_AGENT, expect_failover, switchover_command

# Whether it is the leader's step, and how a shell sees that the step is under way.
STEPS = {
    "stopping": (True, "! grep -qs '^ready' $PGDATA/postmaster.pid"),
    "stopped": (True, "[ ! -e $PGDATA/postmaster.pid ]"),
    "detached": (False, "! pgrep -f '^postgres: .*walreceiver'"),
    "promoting": (False, "[ -e $PGDATA/promote -o ! -e $PGDATA/standby.signal ]"),
    "promoted": (False, "[ ! -e $PGDATA/standby.signal ]"),
}


def kill_when(run: Run, node: str, step: str, begin: str, under_way: str, tool: str = "") -> None:
    then = f"pkill -9 -x {tool} || [ $? = 1 ]" if tool else ""  # it may have died with its agent
    do = f"({begin}) &>/dev/null &\nuntil {under_way}; do sleep 0.002; done\n{KILL_AGENT}\n{then}"
    run.inject(faults.Script(node, f"agent killed: {step}", do, heals=ENSURE_AGENT))
    run.sleep(1)
    run.settle()


@experiment()
def killed_in_switchover(run: Run) -> None:
    """Kills the leader's or the candidate's agent at each step of a switchover and promotion."""
    for step, (of_leader, under_way) in STEPS.items():
        leader, candidate = run.leader, run.standbys[0]
        begin = switchover_command(leader, candidate)
        kill_when(run, leader if of_leader else candidate, step, begin, under_way)
    run.finish(check_replicas=True)
    run.expect_safe()


@experiment(pgbench=True)
def killed_in_clone(run: Run) -> None:
    """Kills a standby's agent and its pg_basebackup halfway through a clone."""
    begin = "python -m lab.inside.rest POST /reinitialize '{\"force\": true}'"
    copying = "pgrep -x pg_basebackup && [ -e $PGDATA/backup_label -a -d $PGDATA/base/1 ]"
    kill_when(run, run.standbys[0], "cloning", begin, copying, "pg_basebackup")
    run.finish(check_replicas=True)
    run.expect_safe()


@experiment(pgbench=True)
def killed_in_rewind(run: Run) -> None:
    """Kills the old primary's agent and its pg_rewind halfway through."""
    old = run.leader
    run.pgbench()
    cut = run.inject(faults.Partition(old))
    run.inject(faults.KillProcess(old, "agent+postgres"))
    expect_failover(run)
    run.heal(cut)
    # It has opened a file of the data directory for writing.
    opened = 'ls -l /proc/$(pgrep -xn pg_rewind)/fd | grep -q "^l-w.*$PGDATA"'
    writing = f"{AS_POSTGRES} sh -c '{opened}' 2>/dev/null"
    kill_when(run, old, "rewinding", START_AGENT, writing, "pg_rewind")
    run.finish(check_replicas=True)
    run.expect_safe()
