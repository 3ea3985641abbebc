"""The fence leaks

A session from before the cut commits for the last time before the new primary's first.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import expect_failover


@experiment()
def old_session(run: Run) -> None:
    """Cuts the leader off. Its probe's session stays open, and waits for no standby."""
    old = run.leader
    run.inject(faults.Partition(old))
    cut = run.now()
    expect_failover(run)
    run.expect_safe()
    probes = [probe for probe in run.history.of("probe") if probe["outcome"] == "acknowledged"]
    last = max(probe["t"] for probe in probes if probe["node"] == old)
    first = min((probe["end"] for probe in probes if probe["node"] != old), default=0)
    run.expect("The session outlives the cut, but not the takeover", cut < last < first)
