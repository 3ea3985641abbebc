import re
import shlex

from lab.api import Run, experiment
from lab.migration import migrate


@experiment(stand={"agent": "patroni", "profile": "tuned"}, pgbench=True)
def migrate_from_patroni(run: Run) -> None:
    """Replaces Patroni with `ha` under load, then changes the settings as `ha doctor` says."""
    migrate(run, "ha")
    node, env = run.cluster[run.leader], {"HA_CONFIG_FILE": "/etc/lab/node.yml"}
    advice = re.findall(r"ha config edit [^`\n]*", node.run("sh", "-c", "ha doctor || :", env=env))
    for key in ("peer_lease", "synchronous_mode_strict"):
        run.expect(f"`ha doctor` prints the command for {key}", any(key in a for a in advice))
    for command in advice:
        node.run(*shlex.split(command), "--yes", env=env)
    run.wait(lambda: run.cluster.present.json("sync").get("peer_lease"), "No lease came")
