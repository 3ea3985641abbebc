import subprocess
import sys
from pathlib import Path

import pytest

from lab.bundled import experiments_dir, images_dir

CHECKOUT = Path(__file__).resolve().parents[2]


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {
        path.relative_to(folder): path.read_bytes()
        for path in paths
        if "__pycache__" not in path.parts
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that holds the contents of the wheel, as pip installs them."""
    folder = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder, CHECKOUT], check=True)
    return folder


def evaluate_in(site, expression):
    script = f"import sys; sys.path.insert(0, sys.argv[1]); import lab.images; print({expression})"
    command = [sys.executable, "-I", "-c", script, site]
    return subprocess.check_output(command, cwd="/", text=True).strip()


def test_a_checkout_uses_its_top_level_folders():
    assert images_dir() == CHECKOUT / "images"
    assert experiments_dir() == CHECKOUT / "experiments"


@pytest.mark.parametrize("name", ["images", "experiments"])
def test_an_installation_finds_its_own_complete_copy(site, name):
    found = Path(evaluate_in(site, f"lab.bundled.{name}_dir()"))

    assert found.is_relative_to(site / "lab")
    assert files_in(found)
    assert files_in(found) == files_in(CHECKOUT / name)


def test_an_installation_adds_only_its_two_packages(site):
    assert {path.name for path in site.iterdir() if not path.suffix} == {"bin", "ha", "lab"}


def test_an_installation_builds_the_same_image_as_the_checkout(site):
    source_hash = "lab.images._digest(lab.images._source_files())"

    assert evaluate_in(site, source_hash) == evaluate_in(CHECKOUT, source_hash)
