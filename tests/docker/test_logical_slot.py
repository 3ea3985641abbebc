from lab.api import Cluster, Stand
from lab.experiment import bundled


def test_a_logical_slot_survives_a_failover(perform):
    with Cluster.temporary(bundled()["logical-slot"].stand_from(Stand())) as cluster:
        perform("logical-slot", cluster)
