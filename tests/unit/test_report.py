import json
import xml.etree.ElementTree as xml

import pytest

from lab.errors import LabError
from lab.report import Target, compare, write_benchmark, write_results, write_run_report
from tests.support.histories import Script, failover, split_brain

TARGETS = {("power-off", "default"): Target(2.5, 3)}


def saved(folder, *scripts):
    return [script.save(folder / f"run{index}") for index, script in enumerate(scripts)]


def shapes(svg_path, colour):
    return xml.parse(svg_path).findall(f"{{*}}rect[@class='{colour}']")


def test_a_run_report_gives_the_verdict_first_and_the_published_figures_beside_its_own(tmp_path):
    split_brain(published={"demote": "9.3 s", "Loser": "follows"}).save(tmp_path)
    page = write_run_report(tmp_path).read_text()
    assert page.splitlines()[2].startswith("**Verdict: unsafe.** The experiment passed")
    assert "| Fault to demotion | 9.3 s | 5.00 s |" in page
    assert "| Loser | follows | - |" in page
    assert "| +2.90 | pg2 holds the leader key |" in page
    assert "    lab experiment power-off" in page
    assert json.loads((tmp_path / "report.json").read_text())["figures"]["lost"] == 5


def test_the_picture_marks_harm_in_red_and_only_harm(tmp_path):
    clean, harmed = saved(tmp_path, failover(), split_brain())
    write_run_report(clean)
    write_run_report(harmed)
    legend, lost_writes, overlap_lanes = 1, 1, 2
    assert len(shapes(clean / "timeline.svg", "red")) == legend
    assert len(shapes(harmed / "timeline.svg", "red")) == legend + lost_writes + overlap_lanes


@pytest.mark.parametrize(
    ("script", "failures", "errors"),
    [
        (split_brain(), 0, 0),
        (Script().finish(101, passed=False), 1, 0),
        (Script().add("error", 101, text="no Docker"), 0, 1),
        (Script(), 1, 0),
    ],
)
def test_junit_is_red_exactly_when_the_experiment_did_not_pass(tmp_path, script, failures, errors):
    write_run_report(script.save(tmp_path))
    suite = xml.parse(tmp_path / "junit.xml").find("testsuite")
    assert int(suite.get("failures")) == len(suite.findall("*/failure")) == failures
    assert int(suite.get("errors")) == len(suite.findall("*/error")) == errors


def test_users_text_stays_text(tmp_path):
    odd = "<b>a|b</b> [x](y) *z* &\n# \x1b[31m"
    script = failover(experiment=odd, description=odd).fault(102, odd, odd)
    script.add("expectation", 106, text=odd, passed=False, detail=odd).save(tmp_path)
    page = write_run_report(tmp_path).read_text()
    assert r"| \<b\>a\|b\</b\> \[x\](y) \*z\* \& \# \[31m | **failed** |" in page
    assert "<b>" not in page
    for name in ("timeline.svg", "junit.xml"):
        assert xml.parse(tmp_path / name).findall(".//{*}b") == []


def test_results_set_the_latest_finished_runs_side_by_side(tmp_path):
    saved(
        tmp_path / "runs",
        failover(3, started_at="2027-01-02", published={"outage": "24 s"}),
        failover(4, started_at="2027-01-01"),
        failover(5, started_at="2027-01-03").add("error", 110, text="broke"),
        Script(started_at="2027-01-04"),
        failover(6, agent="patroni"),
    )
    index, page = write_results(tmp_path / "runs", tmp_path / "results")
    assert "| Figure | Published | Patroni | ha |" in page.read_text()
    assert "| Outage | 24 s | 6.00 s | 3.00 s |" in page.read_text()
    assert "(power-off/default-ha.svg)" in page.read_text()
    assert (page.parent / "power-off/default-ha.svg").exists()
    assert "| [power-off](power-off.md) | default | ha | safe | 3.00 s | 0 |" in index.read_text()


def test_results_keep_and_list_the_pages_that_they_have_no_runs_for(tmp_path):
    saved(tmp_path / "old", failover())
    saved(tmp_path / "new", failover(experiment="../README"))
    _, old_page = write_results(tmp_path / "old", tmp_path / "results")
    before = old_page.read_text()
    index, new_page = write_results(tmp_path / "new", tmp_path / "results")
    assert old_page.read_text() == before
    assert new_page == tmp_path / "results/README-experiment.md"
    assert "(power-off.md)" in index.read_text()


def test_results_hold_no_absolute_path(tmp_path):
    script = failover(command=f"{tmp_path}/bin/lab experiment --config={tmp_path}/my.yml")
    script.add("expectation", 106, text="/sync is kept", passed=True, detail=f"in '{tmp_path}/a'")
    saved(tmp_path / "runs", script)
    _, page = write_results(tmp_path / "runs", tmp_path / "results")
    assert "    lab experiment --config=my.yml" in page.read_text()
    assert "/sync is kept" in page.read_text()
    for path in (tmp_path / "results").rglob("*.*"):
        assert tmp_path.name not in path.read_text()


def test_results_need_a_finished_run(tmp_path):
    with pytest.raises(LabError, match="no finished run"):
        write_results(tmp_path, tmp_path / "results")


def test_a_benchmark_gives_median_range_ratio_and_phases(tmp_path):
    runs = saved(
        tmp_path,
        *(failover(s).add("figure", 106, name="Memory", value=40, unit="MiB") for s in (1, 2, 2.8)),
        failover(20, agent="patroni", profile="tuned"),
    )
    page = write_benchmark(runs, {**TARGETS, ("other", "fast"): Target(1, 2)}, tmp_path).read_text()
    assert "| 2.00 s (1.00 to 2.80) | 3 | 10.0\N{MULTIPLICATION SIGN} | 2.5 s, 3 s | met |" in page
    assert "| detect (self-reported) | promote (self-reported) | first commit |" in page
    assert "| ha, default | 1.70 s | 0.10 s | 0.10 s |" in page
    assert "| Memory | 40 MiB | 3 |" in page
    assert "1 met, 0 missed, 1 not run" in page
    assert len(shapes(tmp_path / "benchmark.svg", "blue")) == 3


@pytest.mark.parametrize(
    ("scripts", "reason"),
    [
        ([failover(2.8)], "median"),
        ([failover(1), failover(1), failover(4)], "worst"),
        ([failover().write(100.5, "pg1", kept=False)], "safety"),
        ([failover(), Script().add("error", 101, text="broke")], "broken runs"),
    ],
)
def test_a_target_is_missed_for_a_stated_reason(tmp_path, scripts, reason):
    page = write_benchmark(saved(tmp_path, *scripts), TARGETS, tmp_path).read_text()
    assert f"| **missed**: {reason} |" in page


def test_broken_and_unreadable_runs_are_shown_with_what_they_lost(tmp_path):
    runs = saved(tmp_path, failover(), split_brain().add("error", 110, text="no heal"), Script())
    page = write_benchmark([*runs, tmp_path / "gone"], {}, tmp_path).read_text()
    assert "Runs: 4, of which 3 broke" in page
    assert "| 1 unsafe, 1 unknown, 1 safe | 5 | 2.00 s |" in page
    for reason in ("no heal", "it did not finish", "| gone |"):
        assert reason in page
    assert str(tmp_path) not in page


def test_a_comparison_shows_what_differs(tmp_path):
    *left, right = saved(tmp_path, failover(1), failover(3), split_brain(settings={"ttl": 20}))
    page = compare(left, [right])
    assert "| ttl | 30 | 20 |" in page
    assert "PostgreSQL" not in page
    assert "| Verdicts | 2 safe | 1 unsafe |" in page
    assert "| Outage | 2.00 s (1.00 to 3.00) | 3.00 s |" in page
