"""Seeded schedules, and the command that runs them."""

import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from ha.core import permit
from lab.simulator import schedule
from lab.simulator.command import simulate
from tests.support.simulation import mutate

BATCH = 250


@pytest.mark.parametrize("first", range(0, 1250, BATCH))
def test_every_promise_holds(first):
    totals = schedule.Totals()
    for seed in range(first, first + BATCH):
        outcome = schedule.run(seed)
        assert outcome.violation is None, str(outcome)
        totals.add(outcome.world)
    assert totals.takeovers > BATCH / 4


def test_a_seed_replays_exactly_in_another_process():
    program = "from lab.simulator.command import simulate; simulate()"
    stories = {
        subprocess.check_output(
            [sys.executable, "-c", program, "--count", "20", "--nodes", "5", "--story"],
            env={**os.environ, "PYTHONHASHSEED": hash_seed},
            text=True,
        ).rpartition(" in ")[0]
        for hash_seed in ("1", "2")
    }
    assert len(stories) == 1
    assert "taking the lead" in stories.pop()


def test_the_command_reports_what_it_reached():
    result = CliRunner().invoke(simulate, ["--count", "5"])
    assert result.exit_code == 0
    assert result.output.startswith("5 schedules, ")


def test_the_command_prints_a_failure_that_replays(monkeypatch):
    mutate(monkeypatch, (permit.safe_until, "- FENCE_MARGIN", "+ 5"))
    result = CliRunner().invoke(simulate, ["--count", "500"])
    assert result.exit_code == 1
    headline, *_, advice = result.output.splitlines()
    replay = CliRunner().invoke(simulate, advice.partition("lab simulate ")[2].split())
    assert replay.exit_code == 1
    assert headline in replay.output


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(5557, id="a winner loses power before it promotes"),
        pytest.param(18338, id="an agent dies in the middle of a shutdown"),
        pytest.param(20468, id="etcd loses its data under a primary that never stops"),
        pytest.param(35228, id="the leader dies while its withdrawal is on its way"),
        pytest.param(41683, id="the mode is turned off under a cut-off leader's lease"),
        pytest.param(14262, id="the leader dies while its only voter waits to be reinitialized"),
    ],
)
def test_a_schedule_that_once_failed(seed):
    outcome = schedule.run(seed)
    assert outcome.violation is None, str(outcome)
