"""What the agent takes from the host, and from PostgreSQL's throughput."""

from lab import faults
from lab.experiment import experiment
from lab.host import Host
from lab.run import Run

_IDLE_S = 10
_PGBENCH_S = 10
_SWITCHOVERS = 12
_TICKS_PER_S = 100
_USAGE = """
for pid in $(cat /run/lab/agent.pid; pgrep -f '^[^ ]*python.*guard/process.py'); do
    echo $(cut -d' ' -f14,15 /proc/$pid/stat) $(awk '/VmRSS/ {print $2}' /proc/$pid/status)
done
"""


def _usage(host: Host) -> tuple[float, float]:
    """Seconds of CPU so far and resident MiB, of the agent and its guard together."""
    rows = [list(map(int, line.split())) for line in host.shell(_USAGE).splitlines()]
    return sum(row[0] + row[1] for row in rows) / _TICKS_PER_S, sum(row[2] for row in rows) / 1024


@experiment(pgbench=True)
def cost(run: Run) -> None:
    """CPU and memory of the agent and its guard, and pgbench's throughput, in quorum mode."""
    hosts = {"leader": run.cluster[run.leader], "standby": run.cluster[run.standbys[0]]}
    with run.workloads.suspended():
        before = {role: (_usage(host)[0], run.now()) for role, host in hosts.items()}
        run.sleep(_IDLE_S)
        for role, host in hosts.items():
            (used, memory), (earlier, since) = _usage(host), before[role]
            share = 100 * (used - earlier) / (run.now() - since)
            run.figure(f"Idle CPU, {role}", round(share, 2), "% of a core")
            run.figure(f"Idle memory, {role}", round(memory, 1), "MiB")
        run.figure("pgbench, 4 clients", round(run.workloads.throughput(4, _PGBENCH_S)), "tps")
    run.wait_for_writes()  # or their pause would count as an outage
    run.mark("start")
    run.sleep(1)
    run.expect_undisturbed()


@experiment(pgbench=True)
def growth(run: Run) -> None:
    """The largest agent's memory, with its guard, before and after switchovers under pgbench."""
    hosts = [run.cluster[node] for node in run.cluster.nodes]
    for done in range(_SWITCHOVERS + 1):
        if done % (_SWITCHOVERS // 2) == 0:
            memory = max(_usage(host)[1] for host in hosts)
            run.figure(f"Memory after {done} switchovers", round(memory, 1), "MiB")
        if done < _SWITCHOVERS:
            run.pgbench(4)
            run.inject(faults.Switchover(candidate=run.random.choice(run.standbys)))
            run.settle()
    run.expect_safe()
