"""Marks the tests that need Docker, and leaves them out, audibly, where there is none."""

import os
from pathlib import Path

import pytest

from lab.engine import connect
from lab.errors import LabError

DOCKER_TESTS = Path(__file__).parent / "docker"
LEFT_OUT = pytest.StashKey[str]()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    # Marks go on before `-m` selects; Docker is tried only for the tests that remain after it.
    for item in items:
        if item.path.is_relative_to(DOCKER_TESTS):
            item.add_marker(pytest.mark.docker)
    yield
    needing_docker = [item for item in items if item.get_closest_marker("docker")]
    if not needing_docker:
        return
    try:
        connect().close()
    except LabError as error:
        for item in needing_docker:
            item.add_marker(pytest.mark.skip(reason="needs Docker"))
        files = ", ".join(sorted({item.location[0] for item in needing_docker}))
        config.stash[LEFT_OUT] = f"Left out {len(needing_docker)} tests in {files}. {error}"


def pytest_sessionfinish(session):
    if LEFT_OUT in session.config.stash and in_ci() and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if LEFT_OUT in config.stash:
        terminalreporter.section("no Docker", red=in_ci(), yellow=not in_ci())
        terminalreporter.line(config.stash[LEFT_OUT])
        if in_ci():
            terminalreporter.line("With CI=true that fails the run.")


def in_ci():
    return os.environ.get("CI") == "true"
