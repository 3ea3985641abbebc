"""The agent stalls or dies while PostgreSQL keeps writing

The primary is fenced in time, and replaced like a lost host.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import expect_failover, runs_ha


def lose(run: Run, fault: faults.Fault) -> None:
    run.inject(fault)
    expect_failover(run)
    run.sleep(2)
    run.expect_safe()


@experiment()
def agent_killed(run: Run) -> None:
    """kill -9 of the leader's agent alone."""
    lose(run, faults.KillProcess(process="agent"))


@experiment()
def agent_and_guard_frozen(run: Run) -> None:
    """SIGSTOP to the leader's agent, and to its guard if it has one."""
    lose(run, faults.FreezeProcess(process="agent+guard" if runs_ha(run) else "agent"))
