"""Makes the field experiments' missing runs, each on a new cluster, and reports."""

import ast
import shutil
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from pathlib import Path

from lab.bundled import experiments_dir
from lab.cluster import Cluster
from lab.errors import LabError
from lab.experiment import Experiment, carry_out, load
from lab.history import History
from lab.judge import judge
from lab.report.field import Kind, write_field_table
from lab.stand import Stand

PROFILE = "field"


def kinds() -> dict[Kind, list[Experiment]]:
    """A file's docstring names the kind, and then gives the right result."""
    found = {}
    for path in sorted((experiments_dir() / "field").glob("*.py")):
        title, _, right = (ast.get_docstring(ast.parse(path.read_text())) or "").partition("\n")
        experiments = load(path)
        names = tuple(what.name for what in experiments)
        found[Kind(title, " ".join(right.split()), names)] = experiments
    return found


def run_field(
    agents: Sequence[str],
    only: Sequence[str],
    runs: Path,
    results: Path,
    say: Callable[[str], None],
) -> bool:
    """True if `ha` gave the right result in every chosen experiment."""
    root, known = runs / "field", kinds()
    everything = [what for experiments in known.values() for what in experiments]
    chosen = [what for what in everything if any(fnmatch(what.name, p) for p in only or ["*"])]
    if not chosen:
        raise LabError(f"--only matches no experiment; they are named like {everything[0].name!r}.")
    right = True
    for agent in agents:
        for what in chosen:
            folder = root / f"{what.name}-{agent}"
            if not (folder / "report.md").exists():
                _run(what, agent, folder)
            passed = judge(History.load(folder)).passed
            say(f"{what.name} on {agent}: {'right' if passed else f'WRONG, see {folder}'}")
            right &= passed or agent != "ha"
    say(str(write_field_table(list(known), root, results)))
    return right


def _run(what: Experiment, agent: str, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    command = f"lab experiment {what.name} --agent {agent} --profile {PROFILE}"
    try:
        stand = what.stand_from(Stand(agent, PROFILE))
        with Cluster.temporary(stand, say=lambda _: None) as cluster:
            carry_out(what, cluster, folder, command=command)
    except KeyboardInterrupt:
        shutil.rmtree(folder, ignore_errors=True)  # it says nothing about the agent
        raise
