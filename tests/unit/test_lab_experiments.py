"""The parts of experiments, chaos and the benchmark that need no Docker."""

import pytest

from lab import chaos
from lab.bench.runner import TARGETS, Plan, jobs
from lab.bundled import experiments_dir
from lab.errors import LabError
from lab.experiment import bundled, find, load
from lab.faults import FAULTS
from lab.field.runner import kinds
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


def test_chaos_draws_every_fault_that_spares_the_clocks_and_the_keys():
    source = chaos.source(1, 180, Stand())
    missing = [kind.NAME for kind in FAULTS.values() if f"faults.{kind.__name__}(" not in source]
    assert missing == ["clock-step", "etcd-wipe"]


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
