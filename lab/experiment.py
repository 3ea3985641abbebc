"""Defines, finds and carries out experiments."""

import inspect
import runpy
import secrets
import shlex
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from docker.errors import DockerException
from rich.console import Console

from lab import view
from lab.bundled import experiments_dir
from lab.cluster import Cluster
from lab.errors import LabError
from lab.faults import Switchover
from lab.files import overlay
from lab.history import FORMAT, HISTORY_FILE, Recorder
from lab.report import write_run_report
from lab.run import Run
from lab.stand import DELAY_S, Stand


@dataclass(frozen=True)
class Experiment:
    name: str
    description: str
    body: Callable[[Run], None]
    settings: Mapping[str, Any] = field(default_factory=dict)
    stand: Mapping[str, Any] = field(default_factory=dict)
    published: Mapping[str, str] = field(default_factory=dict)
    pgbench: bool = False

    def stand_from(self, stand: Stand) -> Stand:
        return replace(replace(stand, dcs=overlay(stand.dcs, self.settings)), **self.stand)


def experiment(
    *,
    settings: Mapping[str, Any] | None = None,
    stand: Mapping[str, Any] | None = None,
    published: Mapping[str, str] | None = None,
    pgbench: bool = False,
) -> Callable[[Callable[[Run], None]], Experiment]:
    """Makes an experiment of a function; its name and docstring go into the report.

    `settings` are the keys of `/config` that it needs, `stand` the fields of `Stand`. `published`
    maps a figure's name to somebody's result. `pgbench` loads pgbench's tables beforehand.
    """

    def define(body: Callable[[Run], None]) -> Experiment:
        name, about = body.__name__.replace("_", "-"), inspect.getdoc(body) or ""
        about = " ".join(about.split())
        return Experiment(name, about, body, settings or {}, stand or {}, published or {}, pgbench)

    return define


def load(path: Path) -> list[Experiment]:
    try:
        defined = runpy.run_path(str(path))
    except Exception as error:
        raise LabError(f"Cannot load {path}: {_explain(error, path)}") from error
    found = [value for value in defined.values() if isinstance(value, Experiment)]
    if not found:
        raise LabError(f"{path} defines no experiment: put @experiment() above a function.")
    return found


def bundled() -> dict[str, Experiment]:
    found = (one for path in sorted(experiments_dir().rglob("[!_]*.py")) for one in load(path))
    return {one.name: one for one in found}


def find(name: str) -> list[Experiment]:
    """A bundled experiment by name, or those in a user's file."""
    if name.endswith(".py"):
        return load(Path(name))
    known = bundled()
    if name not in known:
        raise LabError(f"No experiment {name!r}: `lab experiment` lists them.")
    return [known[name]]


def _explain(error: BaseException, source: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(source)]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def new_folder(runs: Path, name: str, stand: Stand) -> Path:
    moment = datetime.now(UTC).strftime("%Y%m%d-%H%M%S")
    return runs / f"{moment}-{name}-{stand.agent}-{secrets.token_hex(2)}"


@contextmanager
def recording(
    what: Experiment,
    cluster: Cluster,
    folder: Path,
    *,
    console: Console | None = None,
    seed: int | None = None,
    script: Path | None = None,
    command: str = "",
) -> Iterator[Run]:
    """A run under way. However the block ends, its history, logs and report are saved."""
    seed = secrets.randbelow(2**31) if seed is None else seed
    if what.settings:
        cluster.configure(what.settings)
    if cluster.stand.leader not in ("", cluster.leader):
        Switchover(cluster.leader, cluster.stand.leader).apply(cluster)
        cluster.wait_healthy()
    recorder = Recorder(folder / HISTORY_FILE)
    run = Run(cluster, recorder, seed, script)
    if what.pgbench or script or cluster.stand.profile == "article":
        run.workloads.load_pgbench()
    run.prepare()
    recorder.record(_header(what, run, seed, command))
    began = datetime.now(UTC)
    shown: AbstractContextManager[None] = (
        view.watch(recorder, console) if console else nullcontext()
    )
    try:
        with shown:
            run.begin()
            if script and not what.pgbench:
                run.pgbench()
            yield run
            run.finish()
    except BaseException as error:
        source = Path(what.body.__code__.co_filename)
        text = str(error) if isinstance(error, LabError) else _explain(error, source)
        recorder.record({"kind": "error", "t": run.now(), "text": text})
        if isinstance(error, Exception):  # not after Ctrl-C
            run.examine_wreck()
        raise
    finally:
        run.abandon()
        recorder.close()
        _save_logs(cluster, folder, began)
        write_run_report(folder)


def carry_out(what: Experiment, cluster: Cluster, folder: Path, **options: Any) -> bool:
    """Runs it to its report. False if it broke, and so may have left the cluster in any state."""
    try:
        with recording(what, cluster, folder, **options) as run:
            what.body(run)
    except Exception:
        if not (folder / "report.md").exists():
            raise
        return False
    return True


def _header(what: Experiment, run: Run, seed: int, command: str) -> dict[str, Any]:
    cluster = run.cluster
    return {
        "kind": "run",
        "t": run.now(),
        "format": FORMAT,
        "experiment": what.name,
        "description": what.description,
        "agent": cluster.stand.agent,
        "profile": cluster.stand.title,
        "nodes": cluster.nodes,
        "settings": asdict(run.settings),
        "versions": cluster.versions,
        "hardware": cluster.hardware,
        "command": command or shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]]),
        "started_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": seed,
        "published": dict(what.published),
        **({"production": _production(cluster.stand)} if cluster.stand.production else {}),
    }


def _production(stand: Stand) -> dict[str, Any]:
    """What the checkers of a production stand cannot learn from the events."""
    tags = stand.tags
    abstains = tags.get("nosync") or tags.get("nofailover")
    abstains = abstains or 0 in (tags.get("sync_priority"), tags.get("failover_priority"))
    return {"delay": DELAY_S, "could_vote": stand.nodes - bool(abstains)}


def _save_logs(cluster: Cluster, folder: Path, since: datetime) -> None:
    """For the reader only: no figure comes from them."""
    for node in {*cluster.nodes, *cluster.stand.etcd_names}:
        try:
            log = cluster[node].container.logs(since=since.timestamp(), timestamps=True)
        except (DockerException, OSError) as error:
            log = str(error).encode()
        (folder / f"{node}.log").write_bytes(log)
