"""Fixtures for the tests that run real processes."""

from contextlib import ExitStack

import pytest

from tests.support.agents import Agents
from tests.support.postgres import servers

__all__ = ["servers"]


@pytest.fixture
def agents(tmp_path):
    """Makes a cluster with a real etcd and no nodes yet."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            Agents(tmp_path, *arguments, **options)
        )
