"""Clients hang on a vanished primary

The shipped HAProxy and libpq settings move them.
"""

from itertools import pairwise

from lab.api import Run, experiment, faults
from lab.field.steps import PROMPTLY_S, expect_failover

CLIENTS = ("haproxy", "libpq")


@experiment(stand={"proxy": True})
def sessions_black_holed(run: Run) -> None:
    """The primary vanishes under one session through HAProxy and one with a list of hosts."""

    def commits(client: str) -> list[float]:
        writes = (write for write in run.history.of("write") if write["client"] == client)
        return [write["end"] for write in writes if write["outcome"] == "acknowledged"]

    def wait_for_both(failure: str) -> None:
        since = run.now()
        run.wait(lambda: all(max(commits(c), default=0) > since for c in CLIENTS), failure)

    for client in CLIENTS:
        run.workloads.client("client", client)
    wait_for_both("The sessions did not start")
    run.inject(faults.Partition("leader"))
    expect_failover(run)
    wait_for_both("A session still hangs")
    outage = run.finish().outage or 0
    for client in CLIENTS:
        gap = max(later - earlier for earlier, later in pairwise(commits(client)))
        run.figure(f"Outage with {client}", gap, "s")
        run.expect_between(f"{client} follows the failover", gap, most=outage + PROMPTLY_S)
    run.expect_safe()
