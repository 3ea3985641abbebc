"""The primary is cut from its standbys only

Writes resume within about `peer_lease`. In strict mode the cut-off primary acknowledges nothing,
and hands over to the standbys.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import PROMPTLY_S, expect_outage_within


@experiment()
def standbys_cut(run: Run) -> None:
    """Drops replication and REST between the leader and the others. etcd and clients stay."""
    run.inject(faults.Partition("leader", peers="nodes"))
    with run.expecting("Writes resume during the cut"):
        run.wait_for_writes()
    expect_outage_within(run, PROMPTLY_S)


@experiment(settings={"synchronous_mode_strict": True})
def standbys_cut_strict(run: Run) -> None:
    """The same under `synchronous_mode_strict`."""
    old = run.leader
    run.inject(faults.Partition(old, peers="nodes"))
    cut = run.now()
    run.sleep(PROMPTLY_S)
    late = [w for w in run.history.of("write") if w["node"] == old and w["t"] > cut]
    run.expect("It acknowledges nothing", all(w["outcome"] != "acknowledged" for w in late))
    run.expect_safe()
