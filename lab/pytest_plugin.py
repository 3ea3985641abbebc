"""pytest fixtures, so that an application's own tests can ride through a failover.

pytest loads this wherever the package is installed, so it imports the lab only when asked to.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from lab.api import Cluster, Run, Stand


@pytest.fixture(scope="module")
def lab_stand() -> "Stand":
    """The cluster to build. Override it to choose the agent, the profile and the rest."""
    from lab.stand import Stand

    return Stand()


@pytest.fixture(scope="module")
def lab_cluster(lab_stand: "Stand") -> Iterator["Cluster"]:
    """A healthy cluster behind HAProxy; connect with its `conninfo`."""
    from lab.cluster import Cluster

    with Cluster.temporary(lab_stand, port=0) as cluster:
        yield cluster


@pytest.fixture
def lab_run(
    lab_cluster: "Cluster", request: pytest.FixtureRequest, tmp_path: Path
) -> Iterator["Run"]:
    """A run on that cluster. Afterwards it heals, and fails if any expectation did not hold."""
    from lab.experiment import Experiment, recording

    what = Experiment(request.node.name, request.function.__doc__ or "", request.function)
    with recording(what, lab_cluster, tmp_path / "run") as run:
        yield run
    if missed := [e["text"] for e in run.history.of("expectation") if not e["passed"]]:
        pytest.fail(f"Did not hold: {'; '.join(missed)}. See {tmp_path / 'run' / 'report.md'}")
