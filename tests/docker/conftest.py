from pathlib import Path

import pytest

from lab.experiment import bundled, carry_out, new_folder
from lab.history import History
from lab.judge import judge

RUNS = Path(__file__).parents[2] / "runs"


@pytest.fixture(scope="session")
def perform():
    """Runs a bundled experiment on a cluster, saves it for `lab report`, and asserts on it."""
    experiments = bundled()

    def run(name, cluster, runs=RUNS):
        stand = cluster.stand
        folder = new_folder(runs, name, stand)
        command = f"lab experiment {name} --agent {stand.agent} --profile {stand.profile}"
        cluster.wait_healthy()
        carry_out(experiments[name], cluster, folder, command=command)
        history = History.load(folder)
        missed = [e for e in history.of("expectation") if not e["passed"]] + history.of("error")
        assert not missed, f"see {folder}"
        assert judge(history).passed
        return history

    return run
