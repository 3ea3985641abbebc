import subprocess
import zipfile

import pytest

from lab import builds, images
from lab.errors import LabError

POINTS = "pg_ha_lab-0.1.0.dist-info/entry_points.txt"
PROJECT = '[project.scripts]\nha = "ha.cli:main"\n'


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Three commits: one of something else, then builds 1 and 2."""
    root = tmp_path / "repository"
    (root / "ha").mkdir(parents=True)
    monkeypatch.chdir(root)
    git("init")
    git("commit", "--allow-empty", "--message=nothing")
    (root / "pyproject.toml").write_text(PROJECT)
    for number in (1, 2):
        (root / "ha/__init__.py").write_text(f"build = {number}")
        git("add", ".")
        git("commit", f"--message={number}")
    (root / "ha/__init__.py").write_text("not committed")
    return root


def wheel(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return str(path)


def test_a_commit_gives_its_package_from_anywhere_in_the_repository(repository, monkeypatch):
    monkeypatch.chdir(repository / "ha")
    assert builds.read("HEAD~1") == builds.Build({"ha/__init__.py": b"build = 1"}, "ha.cli", "main")


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("nothing-like-it", "has no commit nothing-like-it.$"),
        ("HEAD~2", "holds no build of pg-ha-lab"),
        ("--all", "neither a commit nor a wheel"),
        ("HEAD\0", "neither a commit nor a wheel"),
        ("HEAD; true", "has no commit"),
        ("x" * 5000, "has no commit"),
        ("pyproject.toml", "is not a wheel of pg-ha-lab"),
        ("gone.whl", "Cannot read gone.whl: No such file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_name_is_explained(repository, name, complaint):
    with pytest.raises(LabError, match=complaint):
        builds.read(name)


def test_a_shallow_clone_is_named_as_the_cause(repository, tmp_path, monkeypatch):
    git("clone", "--depth=1", repository.as_uri(), tmp_path / "shallow")
    monkeypatch.chdir(tmp_path / "shallow")
    with pytest.raises(LabError, match="git fetch --unshallow"):
        builds.read("HEAD~1")


def test_no_repository_and_no_git(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    with pytest.raises(LabError, match="Cannot look up the commit HEAD in this directory"):
        builds.read("HEAD")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LabError, match="needs git"):
        builds.read("HEAD")


def test_a_wheel_gives_its_agent_and_nothing_else(tmp_path):
    files = {"ha/__init__.py": "1", "lab/__init__.py": "2", "ha/../lab/run.py": "3"}
    path = wheel(tmp_path / "a.whl", files | {POINTS: "[console_scripts]\nha = ha.cli:main\n"})
    assert builds.read(path) == builds.Build({"ha/__init__.py": b"1"}, "ha.cli", "main")


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"ha/__init__.py": "", "other-1.dist-info/entry_points.txt": ""}, "is not a wheel of"),
        ({"ha/__init__.py": "", POINTS: "no sections"}, "is not a wheel of"),
        ({"ha/__init__.py": "", POINTS: "[console_scripts]\nha = os:abort"}, "holds no package"),
        ({POINTS: "[console_scripts]\nha = ha.cli:main"}, "holds no package"),
    ],
)
def test_another_wheel_is_refused(tmp_path, files, complaint):
    with pytest.raises(LabError, match=complaint):
        builds.read(wheel(tmp_path / "a.whl", files))


def test_the_other_build_goes_beside_the_present_one(repository):
    present = images._source_files()
    both = images._with_other_build(present, builds.read("HEAD"))
    assert both["opt/other/src/ha/__init__.py"] == b"build = 2"
    assert both["opt/lab/src/ha/__init__.py"] == present["opt/lab/src/ha/__init__.py"]
    assert both["opt/other/bin/ha"].startswith(b"#!/opt/other/bin/python\n")
    assert both["opt/lab/present/ha"] == present["opt/lab/bin/ha"]
