import pytest

from lab.api import Cluster, Stand
from lab.experiment import bundled


@pytest.mark.parametrize("name", ["migrate-from-patroni", "migrate-to-patroni"])
def test_migration(perform, name):
    with Cluster.temporary(bundled()[name].stand_from(Stand())) as cluster:
        perform(name, cluster)
