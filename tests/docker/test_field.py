"""The quick field failures. The real-process tests cover more kinds, and the nightly run all."""

import pytest

from lab.api import Cluster, Stand
from lab.experiment import bundled

# In an order in which none leaves anything behind that the next would notice.
ON_ONE_CLUSTER = [
    "agent-killed",
    "etcd-drops-lease",
    "standbys-cut",
    "conninfo-lost",
    "commit-cancelled",
    "sessions-black-holed",
    "primary-disk-full",
    "blackout",
    "rewind-without-wal",
]


@pytest.fixture(scope="module")
def cluster():
    stand = bundled()["logical-slot"].stand_from(
        Stand(profile="field", small_disk=True, proxy=True)
    )
    with Cluster.temporary(stand) as cluster:
        yield cluster


def test_a_logical_slot_survives_a_failover(perform, cluster, tmp_path):
    perform("logical-slot", cluster, tmp_path)


@pytest.mark.parametrize("name", ON_ONE_CLUSTER)
def test_the_right_result(perform, cluster, name, tmp_path):
    perform(name, cluster, tmp_path)
