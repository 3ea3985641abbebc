"""A history that the release's lab recorded opens, and gets the verdict that the release gives."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

from lab.history import HISTORY_FILE
from lab.report import write_run_report
from tests.support.release import RELEASE, REPOSITORY

RECORDED = Path(__file__).with_name("released-history.jsonl.gz")
JUDGE = """
import json, pathlib, sys, lab
from lab.history import History
from lab.judge import judge
assert pathlib.Path(lab.__file__).parents[1].samefile(".")
verdict = judge(History.load(pathlib.Path(sys.argv[1])))
findings = {finding.checker: finding.outcome for finding in verdict.findings}
print(json.dumps([verdict.safety, verdict.passed, findings]))
"""


def verdict_by(source, run):
    command = [sys.executable, "-c", JUDGE, run]
    return json.loads(
        subprocess.run(command, cwd=source, stdout=subprocess.PIPE, check=True).stdout
    )


def test_the_verdict_is_the_same(tmp_path):
    archive = tmp_path / "release.tar"
    subprocess.run(["git", "archive", "-o", archive, RELEASE], cwd=REPOSITORY, check=True)
    subprocess.run(["tar", "-xf", archive], cwd=tmp_path, check=True)
    run = tmp_path / "run"
    run.mkdir()
    (run / HISTORY_FILE).write_bytes(gzip.decompress(RECORDED.read_bytes()))

    then = verdict_by(tmp_path, run)
    assert then[2], "the release found nothing to judge"
    assert verdict_by(REPOSITORY, run) == then
    write_run_report(run)
    assert then[0] in (run / "report.md").read_text().lower()
