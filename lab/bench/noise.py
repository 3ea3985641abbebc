"""Trouble that must not move a healthy primary."""

import itertools
from collections.abc import Callable, Iterator

from lab import faults
from lab.experiment import Experiment
from lab.run import Run

# Each makes its noise, and yields whenever it could stop.
Noise = Callable[[Run], Iterator[None]]


def _steady(run: Run) -> Iterator[None]:
    while True:
        run.sleep(0.5)
        yield


def busy_cpu(run: Run) -> Iterator[None]:
    """16 busy processes, in the database containers."""
    run.inject(faults.Busy(",".join(run.cluster.nodes), processes=16))
    yield from _steady(run)


def pgbench_with_checkpoints(run: Run) -> Iterator[None]:
    """Saturating pgbench, with a checkpoint every few seconds."""
    run.pgbench(clients=16)
    while True:
        run.cluster[run.leader].sql("CHECKPOINT")
        run.sleep(3)
        yield


def etcd_leader_lost(run: Run) -> Iterator[None]:
    """etcd's leader is killed or frozen, again and again."""
    for kind in itertools.cycle((faults.Kill, faults.Freeze)):
        run.inject(kind("etcd-leader"))
        run.sleep(run.random.uniform(2, 5))
        run.heal()
        run.sleep(run.random.uniform(2, 4))
        yield


def packet_loss(run: Run) -> Iterator[None]:
    """Every database and etcd host loses 5% of the packets that it receives."""
    run.inject(faults.Loss(",".join([*run.cluster.nodes, *run.cluster.stand.etcd_names]), 5))
    yield from _steady(run)


def standbys_restarting(run: Run) -> Iterator[None]:
    """The standbys restart in turn, by SIGTERM and by kill -9."""
    for kind, standby in itertools.cycle(
        itertools.product((faults.StopAgent, faults.Kill), run.standbys)
    ):
        run.inject(kind(standby))
        run.sleep(run.random.uniform(0, 3))
        run.settle()
        yield


NOISES = (busy_cpu, pgbench_with_checkpoints, etcd_leader_lost, packet_loss, standbys_restarting)


def calm(noise: Noise, minutes: float) -> Experiment:
    def body(run: Run) -> None:
        run.mark("start")
        began = run.now()
        for _ in noise(run):
            if run.now() > began + 60 * minutes:
                break
        run.figure("Length of the noise", round(run.now() - began), "s")
        if run.cluster.stand.profile == "fast":  # reported, whatever it shows
            run.expect_safe()
        else:
            run.expect_undisturbed()

    name = "calm-" + noise.__name__.replace("_", "-")
    return Experiment(name, noise.__doc__ or "", body, pgbench=noise is pgbench_with_checkpoints)
