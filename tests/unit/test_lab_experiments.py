"""The parts of experiments, chaos and the benchmark that need no Docker."""

import re
from unittest.mock import create_autospec, patch

import pytest

from lab import aiming, chaos
from lab.bench.runner import TARGETS, Plan, jobs
from lab.bundled import experiments_dir
from lab.errors import LabError
from lab.experiment import bundled, find, load
from lab.faults import FAULTS
from lab.field.runner import kinds
from lab.run import Run
from lab.stand import Stand
from lab.workloads import read_script


def test_every_bundled_experiment_describes_itself():
    assert len(bundled()) >= 9
    assert all(one.description for one in bundled().values())


def test_the_field_failures_have_their_right_results_and_names_of_their_own():
    found = kinds()
    assert len(found) == 22 and all(kind.title and kind.right_result for kind in found)
    assert len(bundled()) == sum(len(load(path)) for path in experiments_dir().rglob("*.py"))


def test_a_seed_gives_one_schedule_and_it_loads(tmp_path):
    source = chaos.source(7, 3, Stand())
    assert source == chaos.source(7, 3, Stand()) != chaos.source(8, 3, Stand())
    (tmp_path / "saved.py").write_text(source)
    [saved] = load(tmp_path / "saved.py")
    assert saved.stand_from(Stand()).small_disk


PRODUCTION = Stand(production=True, power_cuts=True)


def rounds(stand):
    return chaos.source(1, 180, stand).split("\n\n")[3:-1]


@pytest.mark.parametrize("nodes", [2, 3, 7])
@pytest.mark.parametrize("power_cuts", [False, True])
def test_a_production_schedule_replays_by_itself(tmp_path, nodes, power_cuts):
    stand = Stand(nodes=nodes, production=True, power_cuts=power_cuts)
    source = chaos.source(7, 60, stand)
    assert source == chaos.source(7, 60, stand)
    assert ("FullDisk" in source) <= power_cuts
    (tmp_path / "saved.py").write_text(source)
    [saved] = load(tmp_path / "saved.py")
    assert saved.stand_from(Stand()) == stand

    run = create_autospec(Run, instance=True)
    run.leader, run.standbys = "pg1", stand.ordinary_nodes[1:]
    with (
        patch.object(run, "cluster", create=True),
        patch.object(aiming, "Trap", autospec=True) as trap,
        patch.object(aiming, "await_failover", autospec=True),
    ):
        saved.body(run)
    assert {call.args[1] for call in trap.call_args_list} == set(aiming.PHASES)
    assert run.check_round.call_count == run.settle.call_count > 0


def test_a_disk_is_lost_only_in_a_whole_cluster_and_never_the_delayed_standbys():
    losing = [one for one in rounds(PRODUCTION) if "LostDisk" in one]
    assert len(losing) > 20
    for one in losing:
        kinds = [kind for kind in re.findall(r"faults\.(\w+)", one) if kind != "Archive"]
        assert kinds[0] == "LostDisk" and "LostDisk" not in kinds[1:]
        assert PRODUCTION.delayed_node not in one
    assert any(PRODUCTION.delayed_node in one for one in rounds(PRODUCTION))


@pytest.mark.parametrize("change", [{"agent": "patroni"}, {"profile": "article"}])
def test_an_asynchronous_leader_keeps_its_disk(change):
    assert "LostDisk(leader)" in chaos.source(1, 180, PRODUCTION)
    assert "LostDisk(leader)" not in chaos.source(1, 180, Stand(production=True, **change))


def test_chaos_draws_every_fault_that_spares_the_clocks_and_the_keys():
    source = chaos.source(1, 180, PRODUCTION)
    missing = [kind.NAME for kind in FAULTS.values() if f"faults.{kind.__name__}(" not in source]
    assert missing == ["clock-step", "reinit", "etcd-wipe"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("x = 1", "defines no experiment"), ("\nimport nothing_here", r"line 2"), ("def (", "Syntax")],
)
def test_a_bad_experiment_file_is_explained(tmp_path, text, complaint):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(LabError, match=complaint):
        find(str(tmp_path / "mine.py"))


def test_a_pgbench_script_from_windows_reads_like_any_other(tmp_path):
    (tmp_path / "load.sql").write_bytes(b"\xef\xbb\xbfSELECT 1;\r\n")
    assert read_script(tmp_path / "load.sql") == "SELECT 1;\n"


def test_the_benchmark_has_runs_for_every_target():
    planned = [job.title for job in jobs(Plan(False, (), 3, False))]
    assert all(planned.count(f"{name}/ha/{profile}") >= 5 for name, profile in TARGETS)
    assert planned.count("power-off/ha/default") == 20
    assert planned.count("partition/patroni/tuned") == 3
