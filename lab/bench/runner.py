"""Decides which runs the benchmark needs, makes those that are missing, and reports."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from lab.bench import cost, noise, outages
from lab.cluster import Cluster
from lab.errors import LabError
from lab.experiment import Experiment, carry_out
from lab.history import History
from lab.judge import judge, measure
from lab.report import Target, write_benchmark
from lab.stand import Stand

_SILENT = (outages.POWER_OFF, outages.PARTITION, outages.FROZEN_NODE, outages.FROZEN_AGENT)
_ANNOUNCED = (outages.POSTMASTER_KILLED, outages.AGENT_STOPPED, outages.SWITCHOVER)
_LOADED = (outages.UNDER_LOAD, outages.MORE_DATA)

TARGETS = {
    **{(what.name, "default"): Target(2.5, 3) for what in _SILENT},
    **{(what.name, "fast"): Target(1.1, 1.5) for what in _SILENT},
    **{(what.name, "default"): Target(0.5, 1) for what in _ANNOUNCED},
    (outages.WITH_ETCD_LEADER.name, "default"): Target(3.5, 5),
    (outages.STANDBY_LOST.name, "default"): Target(0.1, 0.5),
    (outages.STANDBYS_LOST.name, "default"): Target(2.5, 3),
    (outages.CUT_FROM_STANDBYS.name, "default"): Target(3, 3.5),
    (outages.TWO_NODES.name, "default"): Target(6.5, 7),
}


@dataclass(frozen=True)
class Plan:
    quick: bool
    only: tuple[str, ...]
    calm_minutes: float
    tls: bool


@dataclass(frozen=True)
class Job:
    what: Experiment
    stand: Stand
    number: int

    @property
    def title(self) -> str:
        return f"{self.what.name}/{self.stand.agent}/{self.stand.profile}"

    def folder(self, root: Path) -> Path:
        return root / f"{self.title.replace('/', '-')}-{self.number:02}"


def _counts(plan: Plan) -> Iterator[tuple[Experiment, str, str, int, int]]:
    """Experiment, agent, profile, and its runs in the full and in the quick benchmark."""
    named = {what.name: what for what in vars(outages).values() if isinstance(what, Experiment)}
    for name, profile in TARGETS:
        often = named[name] in _SILENT[:2]
        yield named[name], "ha", profile, 20 if often else 5, 3 if often else 2
    yield from ((what, "ha", "default", 5, int(what is outages.UNDER_LOAD)) for what in _LOADED)
    for what in (*_SILENT, *_ANNOUNCED):
        yield what, "patroni", "tuned", 3, int(what in (*_SILENT[:2], outages.SWITCHOVER))
        yield what, "patroni", "default", 3, 0
    yield outages.STANDBY_RETURNS, "ha", "default", 5, 2
    yield cost.cost, "ha", "default", 3, 1
    yield cost.cost, "patroni", "tuned", 3, 1
    yield cost.growth, "ha", "default", 1, 0
    for kind in noise.NOISES:
        yield noise.calm(kind, plan.calm_minutes), "ha", "default", 1, 1
        yield noise.calm(kind, plan.calm_minutes), "ha", "fast", 1, 0


def jobs(plan: Plan) -> list[Job]:
    return [
        Job(what, what.stand_from(Stand(agent, profile, tls=plan.tls, label=profile)), number)
        for what, agent, profile, full, quick in _counts(plan)
        for number in range(1, (quick if plan.quick else full) + 1)
    ]


def run_benchmark(plan: Plan, runs: Path, results: Path, say: Callable[[str], None]) -> bool:
    variant = "bench" + "-quick" * plan.quick + "-tls" * plan.tls
    root, planned = runs / variant, jobs(plan)
    chosen = [job for job in planned if any(fnmatch(job.title, p) for p in plan.only or ["*"])]
    if not chosen:
        raise LabError(f"--only matches no run; they are named like {planned[0].title!r}.")
    missing = [job for job in chosen if not (job.folder(root) / "report.md").exists()]
    say(f"{len(chosen) - len(missing)} of {len(chosen)} runs are saved in {root}")
    # Runs that can share a cluster follow one another; loaded ones get one of their own. So does
    # each crash, since ha takes a second one so soon for a cause that follows the lead.
    groups: dict[str, list[Job]] = {}
    for job in missing:
        apart = job.what is outages.POSTMASTER_KILLED and job.number
        key = repr((job.stand, job.what.pgbench and job.what.name, apart))
        groups.setdefault(key, []).append(job)
    command = "lab bench" + " --quick" * plan.quick + " --tls" * plan.tls
    for group in groups.values():
        while group:
            with Cluster.temporary(group[0].stand, say=say) as cluster:
                while group and _run(group.pop(0), cluster, root, command, say):
                    pass
    saved = [job.folder(root) for job in planned if (job.folder(root) / "report.md").exists()]
    say(str(write_benchmark(saved, TARGETS, results if variant == "bench" else results / variant)))
    return all(judge(History.load(job.folder(root))).passed for job in chosen)


def _run(job: Job, cluster: Cluster, root: Path, command: str, say: Callable[[str], None]) -> bool:
    folder = job.folder(root)
    shutil.rmtree(folder, ignore_errors=True)
    try:
        whole = carry_out(job.what, cluster, folder, command=command)
    except KeyboardInterrupt:
        shutil.rmtree(folder, ignore_errors=True)  # it says nothing about the agent
        raise
    history = History.load(folder)
    outage, verdict = measure(history).outage, judge(history)
    outcome = "ok" if verdict.passed else f"FAILED, see {folder}"
    say(f"{job.title} #{job.number}: outage {outage or 0:.2f} s, {verdict.safety}, {outcome}")
    return whole
