"""A rewind erases the evidence

The forked WAL is saved first, and its commits, times and tables can be listed.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import expect_failover, expect_salvaged


@experiment(settings={"synchronous_mode": False})
def forked_tail(run: Run) -> None:
    """An asynchronous primary takes writes that no standby gets. It is replaced and rewound."""
    old = run.leader
    run.inject(faults.Partition(old, peers="nodes", port=5432))
    run.sleep(1)
    run.inject(faults.PowerOff(old))
    expect_failover(run)
    run.finish()
    expect_salvaged(run, old)
