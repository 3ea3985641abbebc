"""Fixtures for the tests that run real processes."""

from contextlib import ExitStack

import pytest

from tests.support.agents import Agents
from tests.support.archive import Archive
from tests.support.postgres import servers

__all__ = ["servers"]


@pytest.fixture
def agents(tmp_path):
    """Makes a cluster with a real etcd and no nodes yet."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            Agents(tmp_path, *arguments, **options)
        )


@pytest.fixture(scope="module")
def three_agents(tmp_path_factory):
    with Agents(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start("a", "b", "c")
        yield cluster


@pytest.fixture
def cluster(three_agents):
    """The module's own running cluster, whole again after the test before."""
    three_agents.wait_whole()
    return three_agents


@pytest.fixture
def archive(tmp_path):
    return Archive(tmp_path)
