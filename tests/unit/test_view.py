import io
import re
from pathlib import Path

from rich.console import Console

from lab.history import Recorder
from lab.report.sentences import story
from lab.view import print_verdict, watch
from tests.support.histories import Script, failover, split_brain


def watched(tmp_path, script, terminal):
    console = Console(file=io.StringIO(), force_terminal=terminal, width=100, _environ={})
    recorder = Recorder(tmp_path / "history.jsonl")
    with watch(recorder, console):
        for event in script.events:
            recorder.record(event)
    recorder.record({"kind": "mark", "t": 200, "name": "after the view"})
    recorder.close()
    return console.file.getvalue()


def test_a_pipe_gets_the_sentences_of_the_report_as_plain_lines(tmp_path):
    script = failover().fault(104, "[bold]odd[/]\x1b[2J")
    output = watched(tmp_path, script, terminal=False)
    assert "   1.01 s  fault: power-off on pg1\n" in output
    assert "[bold]odd[/]" in output
    assert "\x1b" not in output
    assert "after the view" not in output
    assert all(sentence in output for _, sentence in story(script.history()))
    assert len(output.splitlines()) < 25


def test_a_terminal_shows_roles_lease_faults_and_counts(tmp_path):
    script = failover().add("renewal", 103, node="pg2").fault(103, "slow", "pg3")
    output = watched(tmp_path, script.heal(104, "slow", "pg3"), terminal=True)
    screen = re.sub(r"\x1b\[[\d;?]*\w", "", output.split("\x1b[2K")[-1])
    assert re.search(r"pg1 +down +power-off", screen)
    assert re.search(r"pg2 +primary +2 +held, 2\d\.\d s left", screen)
    assert re.search(r"pg3 +streaming +1 *\n", screen)
    assert "152 acknowledged, 99 failed" in screen


def test_key_changes_are_told_without_their_raw_values():
    script = Script()
    for t, key, value in [
        (100, "config", '{"password": "one"}'),
        (101, "config", '{"password": "two"}'),
        (102, "members/pg1", "a"),
        (103, "members/pg1", "b"),
        (104, "members/pg1", None),
        (105, "sync", '{"leader": "pg1", "sync_standby": "pg2,pg3", "peer_lease": 2}'),
        (106, "sync", "[]"),
    ]:
        script.add("key", t, key=key, value=value)
    assert [sentence for _, sentence in story(script.history())] == [
        "pg1 holds the leader key",
        "/config changed",
        "/members/pg1 is gone",
        "/sync lists pg2,pg3 under pg1, with a peer lease of 2 s",
        "/sync is not a JSON object",
    ]


def test_the_verdict_names_the_harm_the_failed_expectation_and_the_report():
    console = Console(file=io.StringIO(), width=20)
    script = split_brain().add("expectation", 110, text="none lost", passed=False, detail="5 lost")
    print_verdict(console, script.history(), Path("runs/a-long-name/report.md"))
    output = console.file.getvalue()
    assert "Verdict: UNSAFE" in output
    assert "pg1 and pg2 both took writes for 1.999 s" in output
    assert "failed: none lost (5 lost)" in output
    assert output.endswith("Report: runs/a-long-name/report.md\n")
