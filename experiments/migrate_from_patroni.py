import re
import shlex

from lab.api import Run, experiment
from lab.migration import migrate


@experiment(stand={"agent": "patroni", "profile": "tuned"}, pgbench=True)
def migrate_from_patroni(run: Run) -> None:
    """Replaces Patroni with `ha` under load, then turns on the peer lease as `ha doctor` says."""
    migrate(run, "ha")
    node, env = run.cluster[run.leader], {"HA_CONFIG_FILE": "/etc/lab/node.yml"}
    advice = re.search(r"ha config edit [^`\n]*", node.run("sh", "-c", "ha doctor || :", env=env))
    run.expect("`ha doctor` prints the command for the peer lease", advice)
    if advice:
        node.run(*shlex.split(advice[0]), "--yes", env=env)
        run.wait(lambda: run.cluster.present.json("sync").get("peer_lease"), "No lease came")
