"""Mistaken identity

The newcomer refuses, touches nothing, and names the cause.
"""

import re

from lab.api import Run, experiment, faults
from lab.faults.process import START_AGENT
from lab.field.steps import AS_POSTGRES, expect_no_outage

STOP_AGENT = "pkill -F /run/lab/agent.pid && pidwait -F /run/lab/agent.pid || :"
FINGERPRINT = "find /var/lib/postgresql/data/base -type f -printf '%p %s %T@\\n' | md5sum"


def start_as_impostor(run: Run, node: str, disguise: str, unmask: str, cause: str) -> None:
    host = run.cluster[node]
    run.inject(faults.StopAgent(node))
    run.inject(faults.Script(node, "impostor", disguise, heals=f"{STOP_AGENT}\n{unmask}"))
    before, said = host.shell(FINGERPRINT), len(host.container.logs())
    host.shell(START_AGENT)
    with run.expecting("It names the cause"):
        run.wait(lambda: re.search(cause, host.container.logs()[said:].decode()), "No word", 20)
    run.sleep(run.settings.loop_wait + 1)
    untouched = run.cluster.present.role(node) == "down" and host.shell(FINGERPRINT) == before
    run.expect("It leaves its data alone", untouched)
    expect_no_outage(run)


@experiment()
def name_taken(run: Run) -> None:
    """A standby starts under the leader's name."""
    node, name = run.standbys[0], run.leader
    rename = "sed -i 's/^name: .*/name: {}/' /etc/lab/node.yml".format
    start_as_impostor(run, node, rename(name), rename(node), f"name {name}|named '{name}'")


@experiment()
def foreign_data(run: Run) -> None:
    """A standby starts on another cluster's data directory."""
    swap = f"cd /; mv $PGDATA $PGDATA-own; {AS_POSTGRES} initdb --no-sync"
    back = "rm -r $PGDATA; mv $PGDATA-own $PGDATA"
    start_as_impostor(run, run.standbys[0], swap, back, "belongs to")
