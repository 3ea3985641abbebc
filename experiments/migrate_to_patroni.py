from lab.api import Run, experiment
from lab.migration import migrate
from lab.stand import SHORTEST_TIMINGS


@experiment(stand={"agent": "ha"}, settings=SHORTEST_TIMINGS, pgbench=True)
def migrate_to_patroni(run: Run) -> None:
    """Replaces `ha` with Patroni under load. The peer lease is withdrawn as Patroni joins."""
    migrate(run, "patroni")
    sync = run.cluster.present.json("sync")
    run.expect("/sync declares no peer lease", "peer_lease" not in sync)
